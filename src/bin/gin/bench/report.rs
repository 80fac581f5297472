//! What rank 0 prints.

use super::measure::Measured;
use super::output::Output;
use super::simulated::Simulated;
use super::{Bench, Plan, gather};
use crate::sizes::format_size;
use clap::ValueEnum;
use gin_rt::{Communicator, Result};
use serde::{Deserialize, Serialize};

/// What one rank of the pair ran on.
#[derive(Clone, Serialize, Deserialize)]
struct Side {
    rank: usize,
    host: String,
    pid: u32,
    device: String,
    nic: Option<String>,
    /// To the other rank of the pair.
    path: String,
    registration: String,
    signal_memory: String,
}

#[derive(Serialize)]
struct Row<'a> {
    bench: &'a str,
    backend: String,
    transport: String,
    memory: String,
    ranks: usize,
    bytes: usize,
    iters: usize,
    ops_per_iter: usize,
    /// What the two percentiles are the time of.
    timing: &'static str,
    p50_us: f64,
    p99_us: f64,
    gb_per_s: f64,
    mops: f64,
    wrong: u64,
    same_host: bool,
    sides: &'a [Side; 2],
    /// Only for figures that were not measured.
    simulated: Option<&'a Simulated>,
}

pub struct Report<'a> {
    comm: &'a Communicator,
    plan: &'a Plan,
    name: String,
    sides: [Side; 2],
    output: &'a Output,
}

fn timing(bench: Bench) -> &'static str {
    match bench {
        Bench::PutLatency => {
            "round trip: a put with a signal each way, each checked by its receiver"
        }
        Bench::GetLatency => "round trip: a get and its flush",
        Bench::Barrier => {
            "one round: a put to the next rank, unless it is empty, and a barrier of all ranks"
        }
        Bench::Bandwidth | Bench::Rate => {
            "one round: its puts one way, then a signal and the peer's answer"
        }
    }
}

impl<'a> Report<'a> {
    /// Collective. Prints the heading.
    pub fn begin(
        comm: &'a Communicator,
        plan: &'a Plan,
        registration: &str,
        output: &'a Output,
    ) -> Result<Self> {
        let placement = comm.placement();
        let mine = Side {
            rank: comm.rank(),
            host: placement.host.clone(),
            pid: std::process::id(),
            device: placement.device.clone(),
            nic: placement.nics.first().cloned(),
            path: placement.paths[plan.pair[usize::from(comm.rank() == plan.pair[0])]].to_string(),
            registration: registration.into(),
            signal_memory: placement.signal_memory.to_string(),
        };
        let pair = gather(comm, plan.pair.contains(&comm.rank()).then_some(&mine))?;
        let side = |rank| pair.iter().find(|side| side.rank == rank).unwrap_or(&mine).clone();
        let name = plan
            .bench
            .to_possible_value()
            .map(|value| value.get_name().to_owned())
            .unwrap_or_default();
        let report = Self { comm, plan, name, sides: plan.pair.map(side), output };
        output.heading(&report.heading())?;
        Ok(report)
    }

    fn same_host(&self) -> bool {
        self.sides[0].host == self.sides[1].host
    }

    fn heading(&self) -> String {
        let backend = self.comm.placement().backend;
        let ranks = self.comm.world_size();
        let mut lines = vec![format!(
            "# {} on the {backend} backend, {ranks} ranks, windows in {} memory",
            self.name, self.plan.memory
        )];
        for Side { rank, host, pid, device, nic, path, registration, .. } in &self.sides {
            let nic = nic.as_ref().map_or("no NIC".into(), |nic| format!("NIC {nic}"));
            lines.push(format!("# rank {rank}: host {host}, pid {pid}, {device}, path {path}, {nic}, registration: {registration}"));
        }
        if let Some(simulated) = &self.plan.simulated {
            lines.push(simulated.heading());
        } else if self.same_host() {
            lines.push("# Both ranks are on one host, so these are not network figures.".into());
        }
        lines.push(format!(
            "# Times are on the device's clock, for {}.",
            timing(self.plan.bench).replacen("round trip", "a round trip", 1)
        ));
        lines.push(format!(
            "{:>8} {:>9} {:>9} {:>11} {:>11} {:>9} {:>9} {:>6}",
            "bytes", "iters", "ops/iter", "p50 us", "p99 us", "GB/s", "Mops/s", "wrong"
        ));
        lines.join("\n")
    }

    pub fn row(
        &self,
        bytes: usize,
        operations: usize,
        &Measured { p50_us, p99_us, mean_us, wrong }: &Measured,
    ) -> Result<()> {
        let placement = self.comm.placement();
        let iters = self.plan.iters;
        // A coarse clock can read no time at all for a round.
        let mops = operations as f64 / mean_us.max(1e-3);
        let gb_per_s = mops * bytes as f64 / 1e3;
        let size = format_size(bytes);
        let line = format!(
            "{size:>8} {iters:>9} {operations:>9} {p50_us:>11.2} {p99_us:>11.2} {gb_per_s:>9.3} {mops:>9.3} {wrong:>6}"
        );
        let row = Row {
            bench: &self.name,
            backend: placement.backend.to_string(),
            transport: self.sides[0].path.clone(),
            memory: self.plan.memory.to_string(),
            ranks: self.comm.world_size(),
            bytes,
            iters,
            ops_per_iter: operations,
            timing: timing(self.plan.bench),
            p50_us,
            p99_us,
            gb_per_s,
            mops,
            wrong,
            same_host: self.same_host(),
            sides: &self.sides,
            simulated: self.plan.simulated.as_ref(),
        };
        self.output.row(&row, &line)
    }
}
