//! Running a workload's rounds and summing up their times.

use super::output::Progress;
use super::workload::Workload;
use super::{Plan, gather};
use gin_rt::{Communicator, Result};
use serde::{Deserialize, Serialize};
use std::time::{Duration, Instant};

/// Rounds run in launches of about this long. Ranks outside the pair wait on the host meanwhile, and
/// that wait has to end within the timeout however many rounds there are.
const LAUNCH: Duration = Duration::from_millis(100);
const MAX_ROUNDS_PER_LAUNCH: usize = 1 << 16;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Measured {
    pub p50_us: f64,
    pub p99_us: f64,
    pub mean_us: f64,
    pub wrong: u64,
}

/// Collective. Every rank gets the starting rank's times and the sum of all ranks' wrong bytes.
pub fn measure(
    comm: &Communicator,
    plan: &Plan,
    workload: &Workload,
    progress: &Progress,
) -> Result<Measured> {
    let all_rounds = plan.warmup + plan.iters;
    let mut times = Vec::new();
    let mut left = all_rounds;
    let mut rounds = 1;
    let mut next_round = 1;
    if plan.simulated.is_some() {
        rounds = MAX_ROUNDS_PER_LAUNCH; // The host's clock must have no say.
    }
    while left > 0 {
        progress.rounds(all_rounds - left, all_rounds);
        rounds = rounds.min(left);
        let started = Instant::now();
        // Each launch has one more round, untimed, in which it waits for the peer's to start.
        times.extend(workload.run(next_round, rounds + 1)?.into_iter().skip(1));
        (left, next_round) = (left - rounds, next_round + rounds as u64 + 1);
        if plan.simulated.is_some() {
            comm.host_barrier()?;
            continue;
        }
        let elapsed = gather(comm, Some(&started.elapsed()))?.into_iter().max().unwrap_or(LAUNCH);
        let fitting = rounds as f64 * LAUNCH.div_duration_f64(elapsed);
        rounds = (fitting as usize).clamp(1, MAX_ROUNDS_PER_LAUNCH);
    }
    let timed = times.get_mut(plan.warmup..).unwrap_or_default();
    let mine = Measured { wrong: workload.wrong_bytes(next_round - 1)?, ..summarise(timed) };
    let starts = comm.rank() == plan.pair[0];
    let all = gather(comm, (starts || mine.wrong != 0).then_some(&(starts, mine.clone())))?;
    let wrong = all.iter().map(|(_, rank)| rank.wrong).sum();
    Ok(Measured { wrong, ..all.into_iter().find(|rank| rank.0).unwrap_or_default().1 })
}

pub fn summarise(nanoseconds: &mut [u64]) -> Measured {
    if nanoseconds.is_empty() {
        return Measured::default();
    }
    nanoseconds.sort_unstable();
    let percentile =
        |percent: usize| nanoseconds[(nanoseconds.len() * percent).div_ceil(100) - 1] as f64 / 1e3;
    let mean_us = nanoseconds.iter().sum::<u64>() as f64 / 1e3 / nanoseconds.len() as f64;
    Measured { p50_us: percentile(50), p99_us: percentile(99), mean_us, wrong: 0 }
}

#[cfg(test)]
mod tests {
    #[test]
    fn percentiles_are_by_nearest_rank() {
        let summary =
            super::summarise(&mut (1..=200).rev().map(|us| us * 1000).collect::<Vec<_>>());
        assert_eq!((summary.p50_us, summary.p99_us, summary.mean_us), (100.0, 198.0, 100.5));
        assert_eq!(super::summarise(&mut [500]).p99_us, 0.5);
    }
}
