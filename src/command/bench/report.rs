//! The parts of a report that all benchmarks share.

use super::gather::gather;
use super::output::{Output, Progress};
use super::simulated::Simulated;
use crate::report::{Row, Timing};
use crate::{Communicator, Result};
use gin_base::units::format_size;

/// One rank's handle to the report. Every rank makes the same calls, and only rank 0's are shown.
pub struct Report<'a> {
    comm: &'a Communicator,
    /// Only rank 0 has one.
    output: Option<&'a Output>,
    name: &'static str,
    simulated: Option<&'a Simulated>,
    /// The fields that every row starts with.
    common: Row,
    wrong: u64,
}

impl<'a> Report<'a> {
    /// `output` is this process's, and is ignored on all ranks but rank 0.
    pub fn new(
        comm: &'a Communicator,
        output: Option<&'a Output>,
        name: &'static str,
        iters: usize,
        simulated: Option<&'a Simulated>,
    ) -> Self {
        let mut common = Row::default();
        common.field("bench", name);
        common.field("backend", comm.placement().backend.to_string());
        common.field("ranks", comm.world_size());
        common.field("iters", iters);
        common.field("simulated", simulated);
        let output = if comm.rank() == 0 { output } else { None };
        Self { comm, output, name, simulated, common, wrong: 0 }
    }

    /// The benchmark's name.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// The progress bar, which is hidden on all ranks but rank 0.
    pub fn progress(&self) -> Progress {
        self.output.map(|output| output.progress.clone()).unwrap_or_default()
    }

    /// Adds a field to all later rows.
    pub fn common_field(&mut self, name: &'static str, value: impl serde::Serialize) {
        self.common.field(name, value);
    }

    /// Prints a remark in the table. The other formats have none.
    pub fn note(&self, text: &str) -> Result<()> {
        match self.output {
            Some(output) => output.note(text),
            None => Ok(()),
        }
    }

    /// Records whether the measured ranks share a host, and warns if the figures say nothing of a
    /// network. `ranks` names them in the warning, as in "Both ranks".
    pub fn describe_network(&mut self, ranks: &str, same_host: bool) -> Result<()> {
        self.common_field("same_host", same_host);
        if let Some(simulated) = self.simulated {
            self.note(&simulated.warning())
        } else if same_host {
            self.note(&format!("{ranks} are on one host, so these are not network figures."))
        } else {
            Ok(())
        }
    }

    /// A row with the common fields, for the benchmark to fill in and pass to [`add`](Self::add).
    pub fn new_row(&self) -> Row {
        self.common.clone()
    }

    /// Collective. Shows rank 0's `row`, with a last column for the sum of all ranks' `wrong`: the bytes
    /// or elements that each found wrong.
    pub fn add(&mut self, mut row: Row, wrong: u64) -> Result<()> {
        let wrong: u64 = gather(self.comm, (wrong != 0).then_some(&wrong))?.iter().sum();
        self.wrong += wrong;
        row.field("wrong", wrong);
        row.cell("wrong", 6, wrong);
        match self.output {
            Some(output) => output.row(row),
            None => Ok(()),
        }
    }

    /// The wrong bytes or elements of all ranks and rows.
    pub fn wrong(&self) -> u64 {
        self.wrong
    }
}

/// Adds the column of the message size.
pub fn add_size(row: &mut Row, bytes: usize) {
    row.field("bytes", bytes);
    row.cell("bytes", 8, format_size(bytes));
}

/// Adds the columns of the median and the 99th percentile.
pub fn add_percentiles(row: &mut Row, timing: Timing) {
    row.field("p50_us", timing.p50_us);
    row.field("p99_us", timing.p99_us);
    row.cell("p50 us", Row::USUAL_WIDTH, format_args!("{:.2}", timing.p50_us));
    row.cell("p99 us", Row::USUAL_WIDTH, format_args!("{:.2}", timing.p99_us));
}

/// Adds the column of a rate, which is the field `name` and is headed by `unit` in the table.
pub fn add_rate(row: &mut Row, name: &'static str, unit: &'static str, rate: f64) {
    row.field(name, rate);
    row.cell(unit, 9, format_args!("{rate:.3}"));
}
