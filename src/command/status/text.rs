//! A status report as text.

use gin_host::name_ranks;
use gin_host::status::{CommunicatorState, ErrorEntry, Report};
use std::collections::{BTreeMap, BTreeSet};

/// The most waits shown for one rank. Every warp of a kernel may be waiting for the same thing, and the JSON
/// has them all.
const MAX_WAITS: usize = 4;

/// The errors, then the state of each rank, and then the verdicts.
pub fn text(report: &Report) -> String {
    let mut lines = vec![format!("errors: {}", report.errors.len())];
    lines.extend(report.errors.iter().map(error_line));
    for dropped in &report.errors_dropped {
        let process = &dropped.process;
        let count = dropped.count;
        lines.push(format!("  process {} on {} had {count} more", process.pid, process.host));
    }
    // A rank may have been dumped several times. Only its latest state is shown.
    let by_rank = report.communicators.chunk_by(|a, b| a.job == b.job && a.rank == b.rank);
    for latest in by_rank.filter_map(|states| states.last()) {
        lines.push(String::new());
        lines.extend(communicator_lines(latest));
    }
    lines.push(String::new());
    for silent in &report.unanswered {
        let process = &silent.process;
        let reason = &silent.reason;
        lines.push(format!("no answer from process {} on {}: {reason}", process.pid, process.host));
    }
    for verdict in &report.verdicts {
        lines.push(format!("verdict on job {}: {}", verdict.job, verdict.message));
    }
    if report.communicators.is_empty() && report.unanswered.is_empty() {
        lines.push("no communicator was found".into());
    }
    // The lines quote peers and files, whose control characters must not reach the terminal.
    lines.iter().map(|line| line.replace(char::is_control, " ") + "\n").collect()
}

fn error_line(entry: &ErrorEntry) -> String {
    let ErrorEntry { time, process, message, flushed, survived, .. } = entry;
    let mut line = format!("  {time}, process {} on {}: {message}", process.pid, process.host);
    if *flushed > 0 {
        line += &format!("; requests flushed after it: {flushed}");
    }
    if *survived {
        line += "; survived";
    }
    line
}

fn communicator_lines(state: &CommunicatorState) -> Vec<String> {
    let CommunicatorState { job, rank, world_size, process, time, .. } = state;
    let heading = format!(
        "rank {rank} of {world_size} in job {job}, process {} on {}, at {time}",
        process.pid, process.host
    );
    let mut lines = vec![heading, hardware_line(state)];
    lines.extend(failover_lines(state));
    lines.extend(peer_lines(state));
    lines.push(rings_line(state));
    lines.extend(wait_lines(state));
    for failure in &state.failures {
        let text = format!("rank {} {}: {}", failure.rank, failure.kind, failure.message);
        lines.push(labelled("peer", &text));
    }
    if let Some(fault) = &state.last_fault {
        lines.push(labelled("fault", &format!("{}: {}", fault.time, fault.message)));
    }
    lines
}

fn labelled(label: &str, text: &str) -> String {
    format!("  {label:<9}{text}")
}

fn hardware_line(state: &CommunicatorState) -> String {
    let mut text = state.device.clone();
    for nic in BTreeSet::from_iter(&state.nics) {
        text += &format!(", {nic}");
    }
    if state.aborted {
        text += "; aborted";
    }
    labelled("runs on", &text)
}

fn failover_lines(state: &CommunicatorState) -> Vec<String> {
    let Some(failovers) = &state.failovers else { return Vec::new() };
    let counts = format!("moves: {}, returns: {}", failovers.count, failovers.returns);
    let mut lines = vec![labelled("failover", &counts)];
    let mut peers_by_port = BTreeMap::<_, BTreeSet<_>>::new();
    for lane in &failovers.detours {
        peers_by_port.entry((&lane.device, lane.port.unwrap_or(1))).or_default().insert(lane.peer);
    }
    for ((device, port), peers) in peers_by_port {
        let peers = name_ranks(&Vec::from_iter(peers));
        lines.push(labelled("detour", &format!("lanes to {peers} leave by {device}:{port}")));
    }
    lines
}

/// A line for each path, with all the peers that it reaches, and then a line for each peer with work under way.
fn peer_lines(state: &CommunicatorState) -> Vec<String> {
    let mut by_path = BTreeMap::<_, (Vec<_>, u64)>::new();
    let mut busy_lines = Vec::new();
    for peer in &state.peers {
        let (ranks, posted) = by_path.entry(&peer.path).or_default();
        ranks.push(peer.rank);
        let Some(requests) = peer.requests else { continue };
        *posted = posted.saturating_add(requests.posted);
        if requests.outstanding > 0 || requests.backlog > 0 {
            let text = format!(
                "rank {}: {} requests outstanding, {} operations queued",
                peer.rank, requests.outstanding, requests.backlog
            );
            busy_lines.push(labelled("busy", &text));
        }
    }
    let proxies_answered = state.peers.iter().all(|peer| peer.requests.is_some());
    let mut lines = Vec::new();
    for (path, (ranks, posted)) in by_path {
        let mut text = format!("{path} to {}", name_ranks(&ranks));
        if proxies_answered && path != "direct" {
            text += &format!(", {posted} requests posted");
        }
        lines.push(labelled("path", &text));
    }
    lines.extend(busy_lines);
    if !proxies_answered {
        lines.push(labelled("proxy", "a thread does not answer"));
    }
    lines
}

fn rings_line(state: &CommunicatorState) -> String {
    let mut busy = Vec::new();
    for ring in &state.rings {
        if ring.queued > 0 || ring.in_flight > 0 {
            busy.push(format!(
                "context {}: {} of {} queued, {} in flight",
                ring.context, ring.queued, ring.capacity, ring.in_flight
            ));
        }
    }
    if busy.is_empty() {
        labelled("rings", "all empty")
    } else {
        labelled("rings", &busy.join("; "))
    }
}

fn wait_lines(state: &CommunicatorState) -> Vec<String> {
    let mut lines = Vec::new();
    for wait in state.waits.iter().take(MAX_WAITS) {
        let mut text = format!("{:.1} s", wait.waited_ms as f64 / 1e3);
        if !wait.waiting_for.is_empty() {
            text += &format!(" for {}", name_ranks(&wait.waiting_for));
        }
        lines.push(labelled("waits", &format!("{text}: {}", wait.message)));
    }
    if state.waits.len() > MAX_WAITS {
        lines.push(labelled("waits", &format!("and {} more", state.waits.len() - MAX_WAITS)));
    }
    lines
}
