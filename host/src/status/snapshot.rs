//! Makes this process's report, from its error store and its communicators.

use super::report::{
    CommunicatorState, Detour, DroppedErrors, ErrorEntry, Failovers, Failure, Fault, Peer, Process,
    Report, Requests, Ring, host_name,
};
use super::waits::current_waits;
use crate::monitor::Monitor;
use crate::runtime::{LastError, Placement, Runtime};
use gin_base::config::Config;
use gin_base::error::Error;
use gin_base::job::Job;
use gin_proxy::{ErrorReader, ErrorRecord, FailureKind, Status, failover};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, SystemTime};

/// How long to wait for a proxy thread. One that works answers within a step of its engine.
const PROXY_TIMEOUT: Duration = Duration::from_millis(300);

/// What the registry keeps of a communicator.
pub struct ListedCommunicator {
    pub runtime: Arc<Runtime>,
    pub placement: Placement,
}

impl ListedCommunicator {
    pub fn id(&self) -> u64 {
        self.runtime.monitor.0.communicator.get()
    }
}

/// The report of these communicators. It works while they are stuck.
pub fn snapshot(communicators: &[&ListedCommunicator]) -> Report {
    let process = &this_process();
    // Each gets a thread, since finding a communicator's waits takes a while.
    let mut states = Vec::new();
    thread::scope(|scope| {
        let mut threads = Vec::new();
        for &communicator in communicators {
            let describe = move || state(communicator, process);
            match thread::Builder::new().spawn_scoped(scope, describe) {
                Ok(thread) => threads.push(thread),
                Err(_) => states.push(describe()),
            }
        }
        states.extend(threads.into_iter().filter_map(|thread| thread.join().ok()));
    });
    report_of(states)
}

/// The report of a rank whose set-up has failed. The ranks may not have met, so their root names the job.
pub fn snapshot_of_set_up(job: &Job, config: &Config, monitor: &Monitor, error: &Error) -> Report {
    report_of(vec![CommunicatorState {
        time: SystemTime::now().into(),
        process: this_process(),
        id: monitor.0.communicator.get(),
        job: format!("connecting at {}", job.root),
        rank: job.rank,
        world_size: job.world,
        backend: config.backend.to_string(),
        device: config.backend.to_string(),
        nics: Vec::new(),
        aborted: monitor.0.aborted(),
        peers: Vec::new(),
        rings: Vec::new(),
        waits: Vec::new(),
        failures: monitor.0.failures().iter().map(failure).collect(),
        last_fault: Some(fault(&LastError::of(error), job.rank)),
        failovers: None,
    }])
}

fn this_process() -> Process {
    Process { host: host_name(), pid: std::process::id() }
}

/// Adds the process's error records to the states of its communicators.
fn report_of(communicators: Vec<CommunicatorState>) -> Report {
    let mut report = Report { communicators, ..Report::empty() };
    let mut reader = ErrorReader::new();
    let process = &this_process();
    let entry = |record: ErrorRecord| {
        let state = report.communicators.iter().find(|state| state.id == record.communicator);
        error_entry(&record, process, state.map(|state| state.job.clone()))
    };
    report.errors = reader.read().into_iter().map(entry).collect();
    if reader.missed() > 0 {
        report.errors_dropped =
            vec![DroppedErrors { process: process.clone(), count: reader.missed() }];
    }
    report
}

fn error_entry(record: &ErrorRecord, process: &Process, job: Option<String>) -> ErrorEntry {
    let error = &record.error;
    let route = &record.error.route;
    ErrorEntry {
        time: record.time.into(),
        process: process.clone(),
        sequence: record.sequence,
        communicator: record.communicator,
        job,
        rank: error.rank,
        peer: error.peer,
        status: if let Status::Verbs(code) = error.status { Some(code) } else { None },
        status_name: error.status.name().into(),
        opcode: error.opcode().map(Into::into),
        request: error.kind.to_string(),
        bytes: error.bytes,
        vendor_error: error.vendor_error,
        device: route.device.clone(),
        port: route.port,
        link_layer: route.link_layer.map(|layer| layer.to_string()),
        local_gid: route.local_gid.map(|gid| gid.to_string()),
        remote_gid: route.remote_gid.map(|gid| gid.to_string()),
        flushed: record.flushed,
        survived: record.survived,
        hint: error.hint().into(),
        message: error.to_string(),
    }
}

fn state(communicator: &ListedCommunicator, process: &Process) -> CommunicatorState {
    let ListedCommunicator { runtime, placement } = communicator;
    let traffic = runtime.network.traffic(PROXY_TIMEOUT);
    let waits = current_waits(runtime);
    // It is empty if the device does not answer.
    let rings = runtime.shared.rings(&*runtime.device).unwrap_or_default();
    let peer = |(rank, path): (usize, &crate::Transport)| Peer {
        rank,
        path: path.to_string(),
        requests: traffic.as_ref().and_then(|traffic| traffic.get(rank)).map(|traffic| Requests {
            posted: traffic.posted,
            outstanding: traffic.outstanding,
            backlog: traffic.backlog,
        }),
    };
    let rings = rings.iter().enumerate().map(|(context, ring)| Ring {
        context,
        queued: ring.queued,
        in_flight: ring.in_flight,
        capacity: ring.capacity,
    });
    CommunicatorState {
        time: SystemTime::now().into(),
        process: process.clone(),
        id: communicator.id(),
        job: runtime.identity.clone(),
        rank: runtime.rank(),
        world_size: runtime.world_size(),
        backend: placement.backend.to_string(),
        device: placement.device.clone(),
        nics: placement.nics.clone(),
        aborted: runtime.monitor.0.aborted(),
        peers: placement.paths.iter().enumerate().map(peer).collect(),
        rings: rings.collect(),
        waits,
        failures: runtime.monitor.0.failures().iter().map(failure).collect(),
        last_fault: runtime.last_error().map(|error| fault(&error, runtime.rank())),
        failovers: failovers(runtime.network.failovers()),
    }
}

fn failure(failure: &gin_proxy::Failure) -> Failure {
    Failure {
        time: failure.cause.at.into(),
        rank: failure.rank,
        kind: kind_name(failure.kind).into(),
        culprit: failure.cause.culprit,
        message: failure.to_string(),
    }
}

fn fault(error: &LastError, rank: usize) -> Fault {
    Fault {
        time: error.at.into(),
        message: error.text.clone(),
        timed_out: error.timed_out,
        culprit: error.culprit.unwrap_or(rank),
        waiting_for: error.waited_for.clone(),
    }
}

fn failovers(moves: failover::Failovers) -> Option<Failovers> {
    let detour = |failover::Detour { context, peer, route }| Detour {
        context,
        peer,
        device: route.device,
        port: route.port,
        local_gid: route.local_gid.map(|gid| gid.to_string()),
        remote_gid: route.remote_gid.map(|gid| gid.to_string()),
    };
    let failover::Failovers { count, returns, detours } = moves;
    let detours = detours.into_iter().map(detour).collect();
    (count > 0).then_some(Failovers { count, returns, detours })
}

/// The name of a kind in reports. Each is spelled out, so that renaming a variant cannot change the format.
fn kind_name(kind: FailureKind) -> &'static str {
    match kind {
        FailureKind::Died => "died",
        FailureKind::Silent => "silent",
        FailureKind::Aborted => "aborted",
        FailureKind::Unreachable => "unreachable",
        FailureKind::Left => "left",
        FailureKind::Faulted => "faulted",
        FailureKind::TimedOut => "timed_out",
    }
}
