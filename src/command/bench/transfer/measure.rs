//! Dividing a workload's rounds among kernel launches.

use super::settings::Settings;
use super::workload::Workload;
use crate::command::bench::benchmark::Rounds;
use crate::command::bench::gather::gather;
use crate::command::bench::output::Progress;
use crate::report::Timing;
use crate::{Communicator, Result};
use std::time::{Duration, Instant};

/// Each launch gets as many rounds as take about this long. Ranks outside the pair wait on the host
/// meanwhile, and that wait has to end within the timeout however many rounds there are in all.
const LAUNCH_TIME: Duration = Duration::from_millis(100);
const MAX_ROUNDS_PER_LAUNCH: usize = 1 << 16;

/// Collective. Runs all the rounds. Returns the initiator's timing, and the number of wrong bytes that
/// this rank found.
pub fn measure(
    comm: &Communicator,
    settings: &Settings,
    rounds: Rounds,
    workload: &Workload,
    progress: &Progress,
) -> Result<(Timing, u64)> {
    // A simulated run must repeat exactly, so its launches do not depend on the host's clock.
    let mut per_launch = if settings.is_simulated { MAX_ROUNDS_PER_LAUNCH } else { 1 };
    let mut nanoseconds = Vec::new();
    let mut done = 0;
    // Messages are stamped with the number of their round.
    let mut next_stamp = 1;
    while done < rounds.total() {
        progress.rounds(done, rounds.total());
        let count = per_launch.min(rounds.total() - done);
        let started = Instant::now();
        // Each launch begins with an extra, untimed round, in which it waits for the peer's to start.
        nanoseconds.extend(workload.run(next_stamp, count + 1)?.into_iter().skip(1));
        done += count;
        next_stamp += count as u64 + 1;
        if settings.is_simulated {
            comm.host_barrier()?;
        } else {
            let slowest = gather(comm, Some(&started.elapsed()))?.into_iter().max();
            let speed_up = LAUNCH_TIME.div_duration_f64(slowest.unwrap_or(LAUNCH_TIME));
            per_launch = ((count as f64 * speed_up) as usize).clamp(1, MAX_ROUNDS_PER_LAUNCH);
        }
    }
    let wrong = workload.wrong_bytes(next_stamp - 1)?;
    let is_initiator = comm.rank() == settings.pair[0];
    let own = is_initiator.then(|| Timing::of_nanoseconds(&nanoseconds[rounds.warmup..]));
    let timing = gather(comm, own.as_ref())?.pop().unwrap_or_default();
    Ok((timing, wrong))
}
