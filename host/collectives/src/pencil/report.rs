//! How long a plan's transposes have taken.

use super::layout::Transpose;
use std::fmt;
use std::time::Duration;

/// One rank's means for one kind of transpose. They are zero if there are no samples.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TransposeTimes {
    /// Which kind.
    pub operation: Transpose,
    /// How many have run, in graphs too.
    pub samples: u64,
    /// The kernel's time.
    pub total: Duration,
    /// From when it first sends to a peer or waits for one, until the last transfer is complete.
    pub exchange: Duration,
    /// The rest: the packing, unpacking and copying that no transfer overlaps.
    pub local: Duration,
    /// What each one sends to other ranks.
    pub bytes: usize,
}

impl TransposeTimes {
    /// `sums` are the samples, and the nanoseconds that they took in all and in exchanging.
    pub(super) fn new(operation: Transpose, bytes: usize, sums: [u64; 3]) -> Self {
        let [samples, total, exchange] = sums;
        let mean = |sum: u64| Duration::from_nanos(sum.checked_div(samples).unwrap_or(0));
        let exchange = mean(exchange.min(total));
        let total = mean(total);
        Self { operation, samples, total, exchange, local: total - exchange, bytes }
    }

    /// `bytes` over `exchange`, in 10^9 bytes a second. It is zero if there was no exchange.
    pub fn gb_per_s(&self) -> f64 {
        if self.exchange.is_zero() {
            0.0
        } else {
            self.bytes as f64 / self.exchange.as_nanos() as f64
        }
    }

    fn cells(&self) -> [String; 7] {
        let micros = |time: Duration| format!("{:.3}", time.as_secs_f64() * 1e6);
        [
            self.operation.to_string(),
            self.samples.to_string(),
            micros(self.total),
            micros(self.exchange),
            micros(self.local),
            self.bytes.to_string(),
            format!("{:.3}", self.gb_per_s()),
        ]
    }
}

/// The times of one rank's transposes, from the device's clock. It displays as a table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TransposeReport(pub(super) [TransposeTimes; 4]);

impl TransposeReport {
    /// The row of `operation`.
    pub fn times(&self, operation: Transpose) -> TransposeTimes {
        self.0[operation as usize]
    }

    /// A heading, and a line for each operation.
    pub fn to_csv(&self) -> String {
        self.lines().map(|cells| cells.join(",") + "\n").collect()
    }

    fn lines(&self) -> impl Iterator<Item = [String; 7]> {
        let heading =
            ["operation", "samples", "total_us", "exchange_us", "local_us", "bytes", "gb_per_s"];
        [heading.map(String::from)].into_iter().chain(self.0.iter().map(TransposeTimes::cells))
    }
}

impl fmt::Display for TransposeReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for [operation, figures @ ..] in self.lines() {
            write!(f, "{operation:<9}")?;
            for figure in figures.iter() {
                write!(f, " {figure:>12}")?;
            }
            writeln!(f)?;
        }
        Ok(())
    }
}
