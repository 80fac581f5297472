//! A report, for people.

use gin_host::name_ranks;
use gin_host::status::{CommunicatorState, ErrorEntry, Report};
use std::collections::{BTreeMap, BTreeSet};

/// Every warp of a kernel may be waiting for the same thing. The JSON has them all.
const MAX_WAITS: usize = 4;

pub fn text(report: &Report) -> String {
    let mut lines = vec![format!("errors: {}", report.errors.len())];
    lines.extend(report.errors.iter().map(error));
    lines.extend(report.errors_dropped.iter().map(|dropped| {
        let process = &dropped.process;
        let count = dropped.count;
        format!("  process {} on {} had {count} more", process.pid, process.host)
    }));
    // A rank may have been dumped several times.
    let ranks = report.communicators.chunk_by(|a, b| (&a.job, a.rank) == (&b.job, b.rank));
    for latest in ranks.filter_map(<[_]>::last) {
        lines.push(String::new());
        lines.extend(communicator(latest));
    }
    lines.push(String::new());
    for silent in &report.unanswered {
        let process = &silent.process;
        let reason = &silent.reason;
        lines.push(format!("no answer from process {} on {}: {reason}", process.pid, process.host));
    }
    lines.extend(
        report.verdicts.iter().map(|it| format!("verdict on job {}: {}", it.job, it.message)),
    );
    if report.communicators.is_empty() && report.unanswered.is_empty() {
        lines.push("no communicator was found".into());
    }
    // Reports quote peers and files, which must not drive the terminal.
    lines.iter().map(|line| line.replace(char::is_control, " ") + "\n").collect()
}

fn error(ErrorEntry { time, process, message, flushed, survived, .. }: &ErrorEntry) -> String {
    let mut line = format!("  {time}, process {} on {}: {message}", process.pid, process.host);
    if *flushed > 0 {
        line += &format!("; requests flushed after it: {flushed}");
    }
    line + if *survived { "; survived" } else { "" }
}

fn communicator(state: &CommunicatorState) -> Vec<String> {
    let CommunicatorState { job, rank, world_size, process, time, .. } = state;
    let mut lines = vec![format!(
        "rank {rank} of {world_size} in job {job}, process {} on {}, at {time}",
        process.pid, process.host
    )];
    let mut add = |label: &str, text: String| lines.push(format!("  {label:<9}{text}"));
    let mut nics = state.nics.clone();
    nics.sort();
    nics.dedup();
    nics.insert(0, state.device.clone());
    add("runs on", nics.join(", ") + if state.aborted { "; aborted" } else { "" });

    if let Some(moves) = &state.failovers {
        add("failover", format!("moves: {}, returns: {}", moves.count, moves.returns));
        let mut away = BTreeMap::<_, BTreeSet<_>>::new();
        for lane in &moves.detours {
            away.entry((&lane.device, lane.port.unwrap_or(1))).or_default().insert(lane.peer);
        }
        for ((device, port), peers) in away {
            let peers = name_ranks(&Vec::from_iter(peers));
            add("detour", format!("lanes to {peers} leave by {device}:{port}"));
        }
    }

    // Peers with nothing under way share a line.
    let mut paths = BTreeMap::<_, (Vec<_>, u64)>::new();
    let mut busy = Vec::new();
    for peer in &state.peers {
        let (ranks, posted) = paths.entry(&peer.path).or_default();
        ranks.push(peer.rank);
        *posted = posted.saturating_add(peer.requests.map_or(0, |requests| requests.posted));
        busy.extend(peer.requests.filter(|it| it.outstanding > 0 || it.backlog > 0).map(|it| {
            let rank = peer.rank;
            let outstanding = it.outstanding;
            let backlog = it.backlog;
            format!("rank {rank}: {outstanding} requests outstanding, {backlog} operations queued")
        }));
    }
    let counted = state.peers.iter().all(|peer| peer.requests.is_some());
    for (path, (ranks, posted)) in paths {
        let posted = if counted && path != "direct" {
            format!(", {posted} requests posted")
        } else {
            "".into()
        };
        add("path", format!("{path} to {}{posted}", name_ranks(&ranks)));
    }
    for line in busy {
        add("busy", line);
    }
    if !counted {
        add("proxy", "a thread does not answer".into());
    }
    let rings = state.rings.iter().filter(|ring| ring.queued > 0 || ring.in_flight > 0);
    let rings = Vec::from_iter(rings.map(|ring| {
        let context = ring.context;
        let queued = ring.queued;
        let capacity = ring.capacity;
        format!("context {context}: {queued} of {capacity} queued, {} in flight", ring.in_flight)
    }));
    add("rings", if rings.is_empty() { "all empty".into() } else { rings.join("; ") });

    for wait in state.waits.iter().take(MAX_WAITS) {
        let whom = match &wait.waiting_for[..] {
            [] => String::new(),
            ranks => format!(" for {}", name_ranks(ranks)),
        };
        add("waits", format!("{:.1} s{whom}: {}", wait.waited_ms as f64 / 1e3, wait.message));
    }
    if state.waits.len() > MAX_WAITS {
        add("waits", format!("and {} more", state.waits.len() - MAX_WAITS));
    }
    for failure in &state.failures {
        add("peer", format!("rank {} {}: {}", failure.rank, failure.kind, failure.message));
    }
    if let Some(fault) = &state.last_fault {
        add("fault", format!("{}: {}", fault.time, fault.message));
    }
    lines
}
