//! The rate of 8-byte puts through the ring and the engine, into a transport that discards them.

use super::discard_fabric::{DiscardFabric, Totals};
use crate::sample::{Bench, Sample, Samples, Stop};
use gin_kernels::probe::flood;
use gin_rt::{Config, Grid, Job, Memory, Setup, Transport};

#[derive(Clone, Copy)]
struct Flood {
    grid: [usize; 2],
    each: usize,
    proxies: usize,
    released: bool,
}

pub fn measure(bench: &Bench) -> Samples {
    let config = super::config(Transport::Shm)?;
    let warps = Flood { grid: [64, 256], each: 1024, proxies: 1, released: false };
    let alone = Flood { grid: [1, 1], each: 50_000, ..warps };
    let floods = [
        ("gin.ring.1", warps),
        ("gin.ring.4", Flood { proxies: 4, ..warps }),
        ("gin.ring.lone_threads", Flood { grid: [1024, 1], each: 4096, ..warps }),
        ("gin.ring.one_thread", Flood { released: true, ..alone }),
        ("gin.ring.one_thread_fenced", alone),
    ];
    // Each run connects anew, since rates depend on where the threads and the ring's cursor land.
    let sample = |(name, it): (&str, Flood)| {
        let runs: Result<Vec<_>, _> = (0..bench.repeats).map(|_| it.run(&config)).collect();
        Ok(Sample::new(name, "M/s", runs?))
    };
    floods.into_iter().map(sample).collect()
}

impl Flood {
    /// Rank 0 puts to both ranks in turn. Returns the millions a second.
    fn run(self, config: &Config) -> Result<f64, Stop> {
        let Self { grid: [blocks, threads], each, proxies, released } = self;
        let config = config.clone().proxy_threads(proxies);
        let totals = Totals::default();
        let senders = blocks * threads;
        let setups = Job::local(2)?.iter().map(|job| Setup::new(job, &config)).collect();
        let times = gin_host::run_setups(setups, |rank, setup| {
            let comm = setup
                .connect_over(|context| Ok(DiscardFabric::new(context.shm()?, totals.clone())))?;
            // Nothing reads the window. In GPU memory, it would have half the GPU kept for copies.
            let window = comm.window_in::<u64>(Memory::Host, senders)?;
            let time = comm.buffer(1)?;
            let mut times = Vec::new();
            for _ in 0..if rank == 0 { 2 } else { 0 } {
                let arguments = (&window, [each, proxies], u32::from(released), &time);
                comm.run::<flood>(Grid::new(blocks, threads), arguments)?;
                times.extend(time.to_vec()?);
            }
            comm.host_barrier()?;
            Ok::<_, gin_rt::Error>(times)
        })?
        .remove(0);
        let launches = times.len() as u64;
        let puts = (senders * each) as u64;
        let offsets = (8 * senders * (senders - 1) / 2 * each) as u64;
        if *totals.lock().unwrap() != (launches * puts, launches * offsets) {
            return Err(Stop::Failed("the count of puts or the sum of offsets is wrong".into()));
        }
        // The first launch warms up.
        Ok(puts as f64 * 1e3 / times[1] as f64)
    }
}
