//! What rank 0 prints: each row as a line of a table, and as JSON fields.

use super::super::gather;
use super::super::output::Output;
use super::Plan;
use super::timer::Timing;
use crate::sizes::format_size;
use gin_rt::{Communicator, Result};
use serde_json::{Map, Value, json};
use std::collections::BTreeSet;

/// One measurement.
pub struct Row {
    bytes: usize,
    timing: Timing,
    bus_factor: f64,
    wrong: u64,
    columns: Vec<(&'static str, Value)>,
}

impl Row {
    /// The algorithm bandwidth is `bytes` over the mean time, and the bus bandwidth is `bus_factor`
    /// times that. `wrong` counts the elements that this rank found wrong.
    pub fn new(bytes: usize, timing: Timing, bus_factor: f64, wrong: u64) -> Self {
        Self { bytes, timing, bus_factor, wrong, columns: Vec::new() }
    }

    /// Adds a column to the table, before the usual ones, and a field to the JSON. Rank 0's counts.
    pub fn with(mut self, name: &'static str, value: impl Into<Value>) -> Self {
        self.columns.push((name, value.into()));
        self
    }
}

pub struct Report<'a> {
    comm: &'a Communicator,
    output: &'a Output,
    /// The fields that every row has.
    fields: Map<String, Value>,
    /// The table's latest line of column names.
    header: String,
    wrong: u64,
}

impl<'a> Report<'a> {
    /// Collective. Prints the heading. `idle` is the time of a phase with no work.
    pub fn begin(
        comm: &'a Communicator,
        plan: &Plan,
        idle: Timing,
        output: &'a Output,
    ) -> Result<Self> {
        let placement = comm.placement();
        let ranks = comm.world_size();
        let paths: BTreeSet<_> = placement.paths.iter().map(ToString::to_string).collect();
        let all = gather(comm, Some(&(placement.host.clone(), placement.node, paths)))?;
        let same_host = all.iter().all(|(host, ..)| *host == placement.host);
        let nodes = all.iter().map(|(_, node, _)| node + 1).max().unwrap_or(1);
        let paths: BTreeSet<_> = all.into_iter().flat_map(|(.., paths)| paths).collect();
        let transport = Vec::from_iter(paths).join("+");
        let fields = [
            ("bench", json!(plan.name)),
            ("backend", json!(placement.backend.to_string())),
            ("device", json!(placement.device)),
            ("transport", json!(transport)),
            ("ranks", json!(ranks)),
            ("nodes", json!(nodes)),
            ("iters", json!(plan.iters)),
            ("idle_us", json!(idle.p50_us)),
            ("same_host", json!(same_host)),
            ("simulated", json!(plan.simulated)),
        ];
        let fields = Map::from_iter(fields.map(|(name, value)| (name.into(), value)));
        let report = Self { comm, output, fields, header: String::new(), wrong: 0 };
        report.note(&format!(
            "{} on the {} backend ({}), ranks: {ranks}, nodes: {nodes}, paths: {transport}",
            plan.name, placement.backend, placement.device
        ))?;
        if let Some(simulated) = &plan.simulated {
            report.note(simulated.heading().trim_start_matches("# "))?;
        } else if same_host {
            report.note("All ranks are on one host, so these are not network figures.")?;
        }
        report.note(&format!(
            "Times are the slowest rank's, on the device's clock, over {} rounds. An empty round takes {:.2} us.",
            plan.iters, idle.p50_us
        ))?;
        Ok(report)
    }

    /// Prints a remark in the table. The other formats have none.
    pub fn note(&self, text: &str) -> Result<()> {
        self.output.heading(&format!("# {text}"))
    }

    /// Collective.
    pub fn row(&mut self, row: Row) -> Result<()> {
        let Row { bytes, timing: Timing { p50_us, p99_us, mean_us, calls }, .. } = row;
        let wrong: u64 = gather(self.comm, (row.wrong != 0).then_some(&row.wrong))?.iter().sum();
        self.wrong += wrong;
        // A coarse clock can read no time at all for a round.
        let algbw = bytes as f64 / 1e3 / mean_us.max(1e-3);
        let busbw = algbw * row.bus_factor;
        let mut fields = self.fields.clone();
        let usual = [
            ("bytes", json!(bytes)),
            ("calls", json!(calls)),
            ("p50_us", json!(p50_us)),
            ("p99_us", json!(p99_us)),
            ("mean_us", json!(mean_us)),
            ("algbw_gb_per_s", json!(algbw)),
            ("busbw_gb_per_s", json!(busbw)),
            ("wrong", json!(wrong)),
        ];
        fields.extend(row.columns.iter().cloned().chain(usual).map(|(name, it)| (name.into(), it)));
        let usual = [
            ("bytes", format_size(bytes)),
            ("p50 us", format!("{p50_us:.2}")),
            ("p99 us", format!("{p99_us:.2}")),
            ("algbw GB/s", format!("{algbw:.3}")),
            ("busbw GB/s", format!("{busbw:.3}")),
            ("wrong", wrong.to_string()),
        ];
        let own = row.columns.into_iter().map(|(name, value)| (name, cell(value)));
        let line = self.table_line(own.chain(usual))?;
        self.output.row(&fields, &line)
    }

    /// The wrong elements of all ranks and rows.
    pub fn wrong(&self) -> u64 {
        self.wrong
    }

    /// Prints the columns' names first, if they have changed.
    fn table_line(
        &mut self,
        cells: impl Iterator<Item = (&'static str, String)>,
    ) -> Result<String> {
        let mut header = String::new();
        let mut line = String::new();
        for (name, text) in cells {
            let width = name.len().max(11);
            header += &format!(" {name:>width$}");
            line += &format!(" {text:>width$}");
        }
        if header != self.header {
            self.output.heading(&header)?;
            self.header = header;
        }
        Ok(line)
    }
}

fn cell(value: Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::String(text) => text,
        Value::Number(number) if number.is_f64() => {
            format!("{:.2}", number.as_f64().unwrap_or_default())
        }
        other => other.to_string(),
    }
}
