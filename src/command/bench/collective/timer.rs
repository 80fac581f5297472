//! Timing the work on a stream by the device's clock, so that the host's delays do not count.

use crate::command::bench::benchmark::Rounds;
use crate::command::bench::output::Progress;
use crate::report::Timing;
use crate::{Communicator, Grid, Result, Signals, Stream};
use gin_kernels::stopwatch::{self, end_lap, start_lap};

/// The rounds that are queued before the ranks compare their times.
const BATCH: usize = 256;

/// A timed part of a round: a function that queues work. It is captured once, and replayed in every round.
pub type Phase<'a> = &'a dyn Fn(&Stream) -> Result<()>;

/// Times phases on the communicator's stream. A phase's time in a round is that of the slowest rank.
pub struct Timer<'a> {
    comm: &'a Communicator,
    /// The signal of the barrier that starts each phase.
    barrier: Signals,
    rounds: Rounds,
    progress: Progress,
}

impl<'a> Timer<'a> {
    /// Collective.
    pub fn new(comm: &'a Communicator, rounds: Rounds, progress: Progress) -> Result<Self> {
        Ok(Self { comm, barrier: comm.reserve_signals(1)?, rounds, progress })
    }

    /// Collective. Each round runs the phases in order, each after a barrier of all ranks. Every rank gets
    /// the same timings, and all ranks' work has then ended.
    pub fn time<const N: usize>(&self, phases: [Phase; N]) -> Result<[Timing; N]> {
        self.time_calls(1, phases)
    }

    /// As [`time`](Self::time), but a round runs each phase `calls` times with no barrier between,
    /// and the timings are for one of those calls.
    pub fn time_calls<const N: usize>(
        &self,
        calls: usize,
        phases: [Phase; N],
    ) -> Result<[Timing; N]> {
        let laps = self.slowest_laps(calls, &phases)?;
        Ok(std::array::from_fn(|phase| {
            let timed_rounds = laps.chunks(N).skip(self.rounds.warmup);
            let nanoseconds: Vec<_> = timed_rounds.map(|round| round[phase]).collect();
            Timing::of_nanoseconds(&nanoseconds).per_call(calls)
        }))
    }

    /// The nanoseconds of each phase of each round, on whichever rank took longest.
    fn slowest_laps(&self, calls: usize, phases: &[Phase]) -> Result<Vec<u64>> {
        let comm = self.comm;
        let stream = comm.stream();
        let stopwatch = comm.buffer(stopwatch::WORDS)?;
        let laps = comm.buffer(BATCH * phases.len())?;
        let round = stream.capture(|| {
            for phase in phases {
                stream.launch::<start_lap>(Grid::new(1, 32), (&self.barrier, &stopwatch))?;
                for _ in 0..calls {
                    phase(stream)?;
                }
                // A dependent launch would read the clock sooner than those that time other libraries.
                stream.launch::<end_lap>(Grid::new(1, 1).plain_launch(), (&stopwatch, &laps))?;
            }
            Ok(())
        })?;

        let total = self.rounds.total();
        let mut slowest = Vec::new();
        for done in (0..total).step_by(BATCH) {
            self.progress.rounds(done, total);
            let batch = BATCH.min(total - done);
            stopwatch.write(0, &[0; stopwatch::WORDS])?;
            comm.host_barrier()?;
            for _ in 0..batch {
                stream.replay(&round)?;
            }
            stream.synchronize()?;
            let mut own = vec![0; batch * phases.len()];
            laps.read(0, &mut own)?;
            slowest.extend(max_over_ranks(comm, own)?);
        }
        Ok(slowest)
    }
}

/// Collective. The element-wise maximum of all ranks' `values`.
fn max_over_ranks(comm: &Communicator, mut values: Vec<u64>) -> Result<Vec<u64>> {
    let bytes: Vec<_> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
    for rank_bytes in comm.host_allgather(&bytes)? {
        for (value, &theirs) in values.iter_mut().zip(rank_bytes.as_chunks().0) {
            *value = u64::from_le_bytes(theirs).max(*value);
        }
    }
    Ok(values)
}
