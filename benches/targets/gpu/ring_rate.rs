//! The rate of 8-byte puts through the ring and the engine, into a transport that discards them.

use super::config;
use super::discard_fabric::{DiscardFabric, Totals};
use crate::part::{PartError, PartResult, Settings};
use crate::sample::Sample;
use crate::support::discard::Checksum;
use gin_kernels::probe::flood;
use gin_rt::{Config, Grid, Job, Memory, Setup, Transport};

/// The launches in a run, of which only the last is timed.
const LAUNCHES: usize = 2;

/// A launch in which every thread posts puts as fast as it can.
#[derive(Clone, Copy)]
struct Flood {
    /// The blocks, and the threads in each.
    grid: [usize; 2],
    puts_per_thread: usize,
    proxies: usize,
    /// Whether the kernel declares its data as already released, so that a put needs no fence.
    released: bool,
}

pub fn measure(settings: &Settings) -> PartResult {
    let config = config::for_threads(Transport::Shm)?;
    let warps = Flood { grid: [64, 256], puts_per_thread: 1024, proxies: 1, released: false };
    let alone = Flood { grid: [1, 1], puts_per_thread: 50_000, ..warps };
    let floods = [
        ("gin.ring.1", warps),
        ("gin.ring.4", Flood { proxies: 4, ..warps }),
        ("gin.ring.lone_threads", Flood { grid: [1024, 1], puts_per_thread: 4096, ..warps }),
        ("gin.ring.one_thread", Flood { released: true, ..alone }),
        ("gin.ring.one_thread_fenced", alone),
    ];
    let mut samples = Vec::new();
    for (name, case) in floods {
        // Each run connects anew, since rates depend on where the threads and the ring's cursor land.
        let mut rates = Vec::new();
        for _ in 0..settings.repeats {
            rates.push(case.run(&config)?);
        }
        samples.push(Sample::new(name, "M/s", rates));
    }
    Ok(samples)
}

impl Flood {
    /// Rank 0 puts to both ranks in turn. Returns the rate, in millions of puts a second.
    fn run(self, config: &Config) -> Result<f64, PartError> {
        let Self { grid: [blocks, threads], puts_per_thread, proxies, released } = self;
        let config = config.clone().proxy_threads(proxies);
        let totals = Totals::default();
        let senders = blocks * threads;
        let setups = Job::local(2)?.iter().map(|job| Setup::new(job, &config)).collect();
        let times = gin_host::run_setups(setups, |rank, setup| {
            let comm = setup
                .connect_over(|context| Ok(DiscardFabric::new(context.shm()?, totals.clone())))?;
            // Nothing reads the window. If it were in GPU memory, half the GPU would be reserved for copies.
            let window = comm.window_in::<u64>(Memory::Host, senders)?;
            let time = comm.buffer(1)?;
            let mut times = Vec::new();
            if rank == 0 {
                for _ in 0..LAUNCHES {
                    let arguments =
                        (&window, [puts_per_thread, proxies], u32::from(released), &time);
                    comm.run::<flood>(Grid::new(blocks, threads), arguments)?;
                    times.extend(time.to_vec()?);
                }
            }
            comm.host_barrier()?;
            Ok::<_, gin_rt::Error>(times)
        })?
        .remove(0);
        // Each thread always puts to the word with its own index.
        let puts = senders * puts_per_thread;
        let offsets = 8 * senders * (senders - 1) / 2 * puts_per_thread;
        let posted =
            Checksum { puts: (LAUNCHES * puts) as u64, offsets: (LAUNCHES * offsets) as u64 };
        totals.lock().unwrap().verify(posted)?;
        Ok(puts as f64 * 1e3 / times[LAUNCHES - 1] as f64)
    }
}
