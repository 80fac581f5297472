//! The heading and the columns that the collectives' reports share.

use super::timer::Timer;
use crate::command::bench::benchmark::Rounds;
use crate::command::bench::gather::gather;
use crate::command::bench::report::{Report, add_percentiles, add_rate, add_size};
use crate::report::{Row, Timing};
use crate::{Communicator, Result};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

/// Where a rank runs, and the kinds of path that it has to its peers.
#[derive(Serialize, Deserialize)]
struct RankLocation {
    host: String,
    node: usize,
    paths: BTreeSet<String>,
}

/// Collective. Makes the benchmark's timer, times an empty round, and prints the heading.
pub fn begin<'a>(comm: &'a Communicator, rounds: Rounds, report: &mut Report) -> Result<Timer<'a>> {
    let timer = Timer::new(comm, rounds, report.progress())?;
    let [idle] = timer.time([&|_| Ok(())])?;

    let placement = comm.placement();
    let own = RankLocation {
        host: placement.host.clone(),
        node: placement.node,
        paths: placement.paths.iter().map(ToString::to_string).collect(),
    };
    let all = gather(comm, Some(&own))?;
    let nodes = all.iter().map(|rank| rank.node + 1).max().unwrap_or(1);
    let paths: BTreeSet<_> = all.iter().flat_map(|rank| &rank.paths).cloned().collect();
    let transport = Vec::from_iter(paths).join("+");

    report.note(&format!(
        "{} on the {} backend ({}), ranks: {}, nodes: {nodes}, paths: {transport}",
        report.name(),
        placement.backend,
        placement.device,
        comm.world_size()
    ))?;
    report.describe_network("All ranks", all.iter().all(|rank| rank.host == own.host))?;
    report.note(&format!(
        "Times are the slowest rank's, on the device's clock, over {} rounds. An empty round takes {:.2} us.",
        rounds.iters, idle.p50_us
    ))?;

    report.common_field("device", &placement.device);
    report.common_field("transport", transport);
    report.common_field("nodes", nodes);
    report.common_field("idle_us", idle.p50_us);
    Ok(timer)
}

/// The result of timing and checking one call of a collective.
pub struct Measurement {
    /// The algorithm bandwidth is this over the mean time.
    pub bytes: usize,
    /// The timing of one call.
    pub timing: Timing,
    /// The calls that each round made.
    pub calls: usize,
    /// The bus bandwidth is this times the algorithm bandwidth, as in nccl-tests.
    pub bus_factor: f64,
    /// The elements that this rank found wrong.
    pub wrong: u64,
}

impl Measurement {
    /// Collective. Adds the usual columns to `row`, after the benchmark's own, and adds it to `report`.
    pub fn report(self, mut row: Row, report: &mut Report) -> Result<()> {
        let algbw = self.timing.millions_per_second(self.bytes) / 1e3;
        add_size(&mut row, self.bytes);
        row.field("calls", self.calls);
        add_percentiles(&mut row, self.timing);
        row.field("mean_us", self.timing.mean_us);
        add_rate(&mut row, "algbw_gb_per_s", "algbw GB/s", algbw);
        add_rate(&mut row, "busbw_gb_per_s", "busbw GB/s", algbw * self.bus_factor);
        report.add(row, self.wrong)
    }
}
