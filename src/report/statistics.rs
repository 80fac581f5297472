//! Summaries of repeated measurements.

use serde::{Deserialize, Serialize};

/// The `percent`th percentile of `values`, by the nearest-rank method. It sorts them. With no values it is NaN.
pub fn percentile(values: &mut [f64], percent: usize) -> f64 {
    values.sort_by(f64::total_cmp);
    let rank = (values.len() * percent).div_ceil(100);
    values.get(rank.saturating_sub(1)).copied().unwrap_or(f64::NAN)
}

/// How long one round of a benchmark takes, summarised over many rounds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Timing {
    pub p50_us: f64,
    pub p99_us: f64,
    pub mean_us: f64,
}

impl Timing {
    /// Summarises the time of each round.
    pub fn of_nanoseconds(rounds: &[u64]) -> Self {
        let mut microseconds: Vec<_> = rounds.iter().map(|&ns| ns as f64 / 1e3).collect();
        Self {
            p50_us: percentile(&mut microseconds, 50),
            p99_us: percentile(&mut microseconds, 99),
            mean_us: rounds.iter().sum::<u64>() as f64 / 1e3 / rounds.len() as f64,
        }
    }

    /// The timing of one call, where each round made `calls` of them.
    pub fn per_call(self, calls: usize) -> Self {
        Self {
            p50_us: self.p50_us / calls as f64,
            p99_us: self.p99_us / calls as f64,
            mean_us: self.mean_us / calls as f64,
        }
    }

    /// The rate, in millions a second, of something that each round does `count` times.
    pub fn millions_per_second(self, count: usize) -> f64 {
        // A coarse clock can read no time at all for a round.
        count as f64 / self.mean_us.max(1e-3)
    }
}

/// The median and the range of one quantity over several runs.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Spread {
    pub median: f64,
    pub least: f64,
    pub most: f64,
}

impl Spread {
    /// The median of an even number of runs is the mean of the middle two. With no runs, all is NaN.
    pub fn of(runs: &[f64]) -> Self {
        let mut sorted = runs.to_vec();
        sorted.sort_by(f64::total_cmp);
        let at = |index: usize| sorted.get(index).copied().unwrap_or(f64::NAN);
        let last = sorted.len().saturating_sub(1);
        Self { median: (at(last / 2) + at(sorted.len() / 2)) / 2.0, least: at(0), most: at(last) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_by_nearest_rank() {
        let rounds: Vec<_> = (1..=200).rev().map(|us| us * 1000).collect();
        let expected = Timing { p50_us: 100.0, p99_us: 198.0, mean_us: 100.5 };
        assert_eq!(Timing::of_nanoseconds(&rounds), expected);
        assert_eq!(Timing::of_nanoseconds(&[500]).p99_us, 0.5);
    }

    #[test]
    fn a_spread_has_the_median_and_the_extremes() {
        assert_eq!(Spread::of(&[9.0, 1.0, 2.0]), Spread { median: 2.0, least: 1.0, most: 9.0 });
        assert_eq!(Spread::of(&[9.0, 1.0, 2.0, 4.0]).median, 3.0);
    }
}
