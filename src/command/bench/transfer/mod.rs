//! The benchmarks of puts, gets and barriers, whose kernels time themselves.

mod measure;
mod settings;
mod workload;

use super::benchmark::{Benchmark, Rounds, Suite};
use super::gather::gather;
use super::report::{Report, add_percentiles, add_rate, add_size};
use crate::{Communicator, Result};
use serde::{Deserialize, Serialize};
use settings::{Kind, Settings};
use workload::Workload;

pub const PUT_LATENCY: Benchmark = Benchmark {
    names: &["put-latency"],
    about: "Round trips of a put with a signal",
    flags: &["memory", "sizes", "pair"],
    iters: 1000,
    checked_unit: "bytes",
    prepare: |request| Ok(Box::new(Settings::new(Kind::PutLatency, request)?)),
};
pub const GET_LATENCY: Benchmark = Benchmark {
    names: &["get-latency"],
    about: "A get and its flush",
    prepare: |request| Ok(Box::new(Settings::new(Kind::GetLatency, request)?)),
    ..PUT_LATENCY
};
pub const BANDWIDTH: Benchmark = Benchmark {
    names: &["bandwidth"],
    about: "Bursts of large puts",
    flags: &["memory", "sizes", "pair", "contexts"],
    iters: 20,
    prepare: |request| Ok(Box::new(Settings::new(Kind::Bandwidth, request)?)),
    ..PUT_LATENCY
};
pub const RATE: Benchmark = Benchmark {
    names: &["rate"],
    about: "Small puts from many threads",
    prepare: |request| Ok(Box::new(Settings::new(Kind::Rate, request)?)),
    ..BANDWIDTH
};
pub const BARRIER: Benchmark = Benchmark {
    names: &["barrier"],
    about: "Barriers among all ranks, each after a put to the next rank unless the size is 0",
    prepare: |request| Ok(Box::new(Settings::new(Kind::Barrier, request)?)),
    ..PUT_LATENCY
};

impl Suite for Settings {
    fn run(&self, comm: &Communicator, rounds: Rounds, report: &mut Report) -> Result<()> {
        let progress = report.progress();
        for (index, bytes) in progress.sizes(&self.sizes).enumerate() {
            let workload = Workload::new(comm, self, bytes)?;
            // The heading says how windows are registered, which is known only once there is one.
            if index == 0 {
                begin_report(comm, self, workload.registration(), report)?;
            }
            let (timing, wrong) = measure::measure(comm, self, rounds, &workload, &progress)?;
            let operations = workload.operations();
            let mops = timing.millions_per_second(operations);

            let mut row = report.new_row();
            add_size(&mut row, bytes);
            row.cell("iters", 9, rounds.iters);
            row.field("ops_per_iter", operations);
            row.cell("ops/iter", 9, operations);
            add_percentiles(&mut row, timing);
            add_rate(&mut row, "gb_per_s", "GB/s", mops * bytes as f64 / 1e3);
            add_rate(&mut row, "mops", "Mops/s", mops);
            report.add(row, wrong)?;
        }
        Ok(())
    }
}

/// Where one rank of the measured pair runs.
#[derive(Serialize, Deserialize)]
struct Side {
    rank: usize,
    host: String,
    pid: u32,
    device: String,
    nic: Option<String>,
    /// The path to the other rank of the pair.
    path: String,
    registration: String,
    signal_memory: String,
}

/// Collective. Prints the heading, and sets the fields that are the same for all sizes.
fn begin_report(
    comm: &Communicator,
    settings: &Settings,
    registration: &str,
    report: &mut Report,
) -> Result<()> {
    let placement = comm.placement();
    let [initiator, responder] = settings.pair;
    let other = if comm.rank() == initiator { responder } else { initiator };
    let own = Side {
        rank: comm.rank(),
        host: placement.host.clone(),
        pid: std::process::id(),
        device: placement.device.clone(),
        nic: placement.nics.first().cloned(),
        path: placement.paths[other].to_string(),
        registration: registration.into(),
        signal_memory: placement.signal_memory.to_string(),
    };
    let mut sides = gather(comm, settings.pair.contains(&comm.rank()).then_some(&own))?;
    // They come in rank order, and the initiator is reported first.
    if initiator > responder {
        sides.reverse();
    }

    report.note(&format!(
        "{} on the {} backend, {} ranks, windows in {} memory",
        report.name(),
        placement.backend,
        comm.world_size(),
        settings.memory
    ))?;
    for Side { rank, host, pid, device, nic, path, registration, .. } in &sides {
        let nic = nic.as_ref().map_or("no NIC".into(), |nic| format!("NIC {nic}"));
        report.note(&format!(
            "rank {rank}: host {host}, pid {pid}, {device}, path {path}, {nic}, registration: {registration}"
        ))?;
    }
    report.describe_network("Both ranks", sides.iter().all(|side| side.host == sides[0].host))?;
    let round = settings.kind.describe_round();
    report.note(&format!(
        "Times are on the device's clock, for {}.",
        round.replacen("round trip", "a round trip", 1)
    ))?;

    report.common_field("transport", sides.first().map(|side| &side.path));
    report.common_field("memory", settings.memory.to_string());
    report.common_field("timing", round);
    report.common_field("sides", sides);
    Ok(())
}
