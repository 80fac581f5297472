//! Timing the work on a stream by the device's clock, with the host out of the way.

use super::super::measure::summarise;
use super::super::output::Progress;
use gin_kernels::stopwatch::{self, end_lap, start_lap};
use gin_rt::{Communicator, Grid, Result, Signals, Stream};

/// The rounds that are queued before the ranks compare their times.
const BATCH: usize = 256;

/// Queues some work. It is captured once and replayed in every round.
pub type Phase<'a> = &'a dyn Fn(&Stream) -> Result<()>;

/// A phase's time over the rounds, where a round's is that of its slowest rank.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    pub p50_us: f64,
    pub p99_us: f64,
    pub mean_us: f64,
    /// The calls in a row that each round's time was divided by.
    pub calls: usize,
}

pub struct Timer<'a> {
    comm: &'a Communicator,
    barrier: Signals,
    warmup: usize,
    iters: usize,
    pub progress: &'a Progress,
}

impl<'a> Timer<'a> {
    /// Collective.
    pub fn new(
        comm: &'a Communicator,
        warmup: usize,
        iters: usize,
        progress: &'a Progress,
    ) -> Result<Self> {
        Ok(Self { comm, barrier: comm.reserve_signals(1)?, warmup, iters, progress })
    }

    /// Collective. Each round runs the phases in order on the communicator's stream, each after a
    /// barrier of all ranks. Every rank gets the same times, and all ranks' work has then ended.
    pub fn time<const N: usize>(&self, phases: [Phase; N]) -> Result<[Timing; N]> {
        self.time_calls(1, phases)
    }

    /// As [`time`](Self::time), but a round runs each phase `calls` times with no barrier between,
    /// and the times are for one of those.
    pub fn time_calls<const N: usize>(
        &self,
        calls: usize,
        phases: [Phase; N],
    ) -> Result<[Timing; N]> {
        let laps = self.slowest_laps(calls, &phases)?;
        Ok(std::array::from_fn(|phase| {
            let timed = laps.chunks(N).skip(self.warmup).map(|round| round[phase]);
            let summary = summarise(&mut timed.collect::<Vec<_>>());
            let [p50_us, p99_us, mean_us] =
                [summary.p50_us, summary.p99_us, summary.mean_us].map(|us| us / calls as f64);
            Timing { p50_us, p99_us, mean_us, calls }
        }))
    }

    /// The nanoseconds of each phase of each round.
    fn slowest_laps(&self, calls: usize, phases: &[Phase]) -> Result<Vec<u64>> {
        let comm = self.comm;
        let stream = self.comm.stream();
        let watch = comm.buffer(stopwatch::WORDS)?;
        let laps = comm.buffer(BATCH * phases.len())?;
        let round = stream.capture(|| {
            phases.iter().try_for_each(|phase| {
                stream.launch::<start_lap>(Grid::new(1, 32), (&self.barrier, &watch))?;
                for _ in 0..calls {
                    phase(stream)?;
                }
                stream.launch::<end_lap>(Grid::new(1, 1), (&watch, &laps))
            })
        })?;
        let all_rounds = self.warmup + self.iters;
        let mut slowest = Vec::new();
        let mut left = all_rounds;
        while left > 0 {
            self.progress.rounds(all_rounds - left, all_rounds);
            let rounds = left.min(BATCH);
            watch.write(0, &[0; stopwatch::WORDS])?;
            comm.host_barrier()?;
            for _ in 0..rounds {
                stream.replay(&round)?;
            }
            stream.synchronize()?;
            let mut mine = vec![0; rounds * phases.len()];
            laps.read(0, &mut mine)?;
            slowest.extend(greatest_of_all(comm, mine)?);
            left -= rounds;
        }
        Ok(slowest)
    }
}

/// Collective: for each place, the greatest value that a rank has there.
fn greatest_of_all(comm: &Communicator, mut values: Vec<u64>) -> Result<Vec<u64>> {
    let bytes: Vec<_> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
    for rank in comm.host_allgather(&bytes)? {
        for (value, &theirs) in values.iter_mut().zip(rank.as_chunks().0) {
            *value = u64::from_le_bytes(theirs).max(*value);
        }
    }
    Ok(values)
}
