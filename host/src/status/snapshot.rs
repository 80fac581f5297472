//! This process's report, from its error store and its communicators.

use super::report::{
    CommunicatorState, Detour, DroppedErrors, ErrorEntry, Failovers, Failure, Fault, Peer, Process,
    Report, Requests, Ring, Wait, host_name,
};
use crate::monitor::Monitor;
use crate::runtime::Placement;
use crate::runtime::Runtime;
use crate::runtime::{LastError, inspect::Inspection};
use gin_base::config::Config;
use gin_base::error::Error;
use gin_base::job::Job;
use gin_proxy::{ErrorReader, ErrorRecord, FailureKind, Status, failover};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, SystemTime};

/// A proxy thread that works answers within a step.
const PROXY_PATIENCE: Duration = Duration::from_millis(300);

pub struct Subject {
    pub runtime: Arc<Runtime>,
    pub placement: Placement,
}

impl Subject {
    pub fn id(&self) -> u64 {
        self.runtime.monitor.0.communicator.get()
    }
}

pub fn snapshot(subjects: &[&Subject]) -> Report {
    let process = &this_process();
    // Side by side, since watching a communicator's waits takes a while.
    let states = thread::scope(|scope| {
        let start =
            |&subject| thread::Builder::new().spawn_scoped(scope, move || state(subject, process));
        let started = Vec::from_iter(subjects.iter().map(start));
        let finish =
            |(thread, subject): (std::io::Result<thread::ScopedJoinHandle<_>>, &&Subject)| {
                thread.map_or_else(|_| Some(state(subject, process)), |thread| thread.join().ok())
            };
        started.into_iter().zip(subjects).filter_map(finish).collect()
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

fn state(subject: &Subject, process: &Process) -> CommunicatorState {
    let Subject { runtime, placement } = subject;
    let traffic = runtime.network.traffic(PROXY_PATIENCE);
    let inspection = runtime.inspect();
    let Inspection { job, rank, world_size, rings, failures, last_error, .. } = &inspection;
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
        id: subject.id(),
        job: job.clone(),
        rank: *rank,
        world_size: *world_size,
        backend: placement.backend.to_string(),
        device: placement.device.clone(),
        nics: placement.nics.clone(),
        aborted: runtime.monitor.0.aborted(),
        peers: placement.paths.iter().enumerate().map(peer).collect(),
        rings: rings.collect(),
        waits: waits(&inspection),
        failures: failures.iter().map(failure).collect(),
        last_fault: last_error.as_ref().map(|error| fault(error, *rank)),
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

fn waits(Inspection { waits, collective, .. }: &Inspection) -> Vec<Wait> {
    let wait = |message, waited: Duration, awaited: &[usize]| Wait {
        message,
        waited_ms: waited.as_millis() as u64,
        waiting_for: awaited.to_vec(),
    };
    let on_host = collective
        .iter()
        .map(|call| wait("a collective call on the host".into(), call.waited, &call.waits_for));
    let in_kernels = waits.iter().map(|it| {
        let message = format!(
            "kernel `{}`, block {}, thread {}, line {}: {}",
            it.kernel, it.block, it.thread, it.line, it.what
        );
        wait(message, it.waited, &it.waits_for)
    });
    on_host.chain(in_kernels).collect()
}

/// Spelled out, so that renaming a variant cannot change the format.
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
