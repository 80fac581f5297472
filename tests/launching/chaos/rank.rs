//! The program of each rank: verified traffic, and the same again among the survivors of a failure.

use super::cables;
use super::trial::{Event, Fault, FaultKind, PEER_TIMEOUT, Phase, Trial};
use gin_rt::device::Signal;
use gin_rt::{Backend, Communicator, Config, Error, Job, Result};
use rustix::process::{Signal as OsSignal, getpid, kill_process};
use std::fs;
use std::sync::{Mutex, mpsc};
use std::time::SystemTime;

/// The elements that one rank sends to another in a round.
const SLOT: usize = 3000;

/// Prints an event for the runner.
fn report(event: Event) {
    println!("\n@{}", serde_json::to_string(&event).unwrap());
}

fn payload(rank: usize, round: usize) -> Vec<u32> {
    (0..SLOT).map(|index| (rank << 28 | round << 16 | index) as u32).collect()
}

/// Runs rounds of verified all-to-all traffic. It calls `enter` at the start of each phase, and leaves
/// if that returns false.
fn exchange_data(comm: &Communicator, enter: impl Fn(Phase) -> bool) -> Result<()> {
    let rank = comm.rank();
    let world = comm.world_size();
    let stream = comm.stream();
    // A peer is at most one round ahead, so two inboxes are enough.
    let mut windows = [comm.window(SLOT)?, comm.window(2 * world * SLOT)?];
    let [source, inboxes] = &windows;
    enter(Phase::Traffic);
    // A round takes long with many ranks on few cores, and in the Soft-RoCE guest.
    let is_slow = world > 4 || !comm.placement().nics.is_empty();
    for round in 1..=if is_slow { 4 } else { 24 } {
        if round == 3 && !enter(Phase::Waiting) {
            return Ok(());
        }
        let slot = |sender: usize| (round % 2 * world + sender) * SLOT;
        source.write(0, &payload(rank, round))?;
        stream.group(|| {
            for peer in 0..world {
                stream.put(peer, inboxes, slot(rank), source, ..)?;
                stream.signal(peer, Signal::new(0), 1)?;
            }
            Ok(())
        })?;
        for peer in 0..world {
            stream.wait_from(peer, Signal::new(0), round as u64)?;
        }
        stream.synchronize()?;
        let arrived = inboxes.to_vec()?;
        for sender in 0..world {
            assert!(arrived[slot(sender)..][..SLOT] == payload(sender, round), "wrong data");
        }
        if round % 4 == 0 {
            assert_eq!(comm.host_allgather(&[round as u8])?, vec![[round as u8]; world]);
        }
    }
    enter(Phase::Teardown);
    for window in &mut windows {
        comm.deregister(window)?;
    }
    Ok(())
}

/// `members` gives the original number of each rank of the communicator, if there is one.
fn report_failure(error: Error, members: Option<&[usize]>) {
    let at = SystemTime::now();
    let connected = members.is_some();
    let culprit = error.culprit().and_then(|culprit| Some(members?[culprit]));
    report(Event::Failed { at, connected, culprit, text: format!("{error:?}") });
}

/// Checks that a request to the dead `victim` leaves an error record at once. The NIC itself would take
/// seconds to give up.
fn check_error_record(victim: usize, comm: &Communicator) {
    let stream = comm.stream();
    stream.signal(victim, Signal::new(1), 1).and(stream.synchronize()).unwrap_err();
    let records = gin_rt::ErrorReader::new().read();
    let failed = &records.last().expect("there is no record").error;
    assert_eq!((failed.peer, failed.status.name()), (victim, "PEER_FAILED"), "{failed}");
    assert!(failed.route.device.starts_with("rxe") && failed.route.remote_gid.is_some());
}

/// Connects and exchanges data. After each failure, it shrinks the communicator and starts again.
fn run_and_recover(trial: &Trial, job: &Job, enter: impl Fn(Phase) -> bool) -> Result<()> {
    let config = Config::from_env()?;
    enter(Phase::SetUp);
    let mut comm = match Communicator::connect(job, &config) {
        Ok(comm) => comm,
        Err(error) => {
            report_failure(error, None);
            return Ok(());
        }
    };
    let mut members = Vec::from_iter(0..trial.ranks);
    let mut outcome = exchange_data(&comm, &enter);
    while let Err(error) = outcome {
        report_failure(error, Some(&members));
        if (&*trial.path, trial.first.kind, trial.first.phase)
            == ("verbs", FaultKind::Kill, Phase::Waiting)
        {
            check_error_record(trial.first.victim, &comm);
        }
        enter(Phase::Shrink);
        // After a second fault, the survivors may not outnumber a rank that is cut off.
        let may_lack_quorum = trial.first.kind == FaultKind::Partition && trial.second.is_some();
        comm = if may_lack_quorum { comm.shrink_without_quorum()? } else { comm.shrink()? };
        members = comm.placement().former_ranks.iter().map(|&rank| members[rank]).collect();
        report(Event::Shrunk { members: members.clone() });
        outcome = exchange_data(&comm, |_| true);
    }
    Ok(())
}

/// Waits for the fault's delay, and then injects it into this process. `phase` tells where the rank is
/// by then.
fn inject(trial: &Trial, Fault { kind, delay, .. }: Fault, phase: impl Fn() -> Phase) {
    std::thread::sleep(delay);
    report(Event::Injected { at: SystemTime::now(), phase: phase() });
    match kind {
        FaultKind::Kill => kill_process(getpid(), OsSignal::KILL).unwrap(),
        FaultKind::Stop => kill_process(getpid(), OsSignal::STOP).unwrap(),
        FaultKind::Partition => cables::set(trial, "down"),
        FaultKind::LinkDown => {
            cables::set(trial, "down");
            std::thread::sleep(PEER_TIMEOUT * 5 / 4);
            // Only verbs moves its data to another NIC.
            if trial.path != "verbs" {
                cables::set(trial, "up");
            }
        }
        FaultKind::Leave => {}
    }
}

/// This process's mappings and descriptors of shared memory.
fn shared_memory() -> Vec<String> {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let files = fs::read_dir("/proc/self/fd").unwrap().flatten();
    let files = files.filter_map(|file| Some(fs::read_link(file.path()).ok()?.to_str()?.into()));
    let all = maps.lines().map(String::from).chain(files);
    all.filter(|each| each.contains("memfd:") || each.contains("/dev/shm")).collect()
}

pub fn run(trial: &Trial) {
    let job = Job::from_env().unwrap();
    let fault = trial.fault_of(job.rank());
    let current_phase = &Mutex::new(Phase::SetUp);
    let outcome = std::thread::scope(|scope| {
        // This thread injects the fault in the background, its delay after the phase begins.
        let (start, started) = mpsc::channel();
        scope.spawn(move || {
            if let Ok(fault) = started.recv() {
                inject(trial, fault, || *current_phase.lock().unwrap());
            }
        });
        run_and_recover(trial, &job, move |phase| {
            if phase != Phase::Waiting {
                *current_phase.lock().unwrap() = phase;
            }
            let Some(fault) = fault.filter(|fault| fault.phase == phase) else { return true };
            match phase {
                Phase::Waiting => inject(trial, fault, || phase),
                _ => _ = start.send(fault), // Only the first message is received.
            }
            fault.kind != FaultKind::Leave
        })
    });
    // A victim that comes back finds that it has been declared failed.
    if trial.survives(job.rank()) {
        outcome.unwrap();
    }
    // No shared memory may be left, except with CUDA, whose driver keeps some of its own.
    if !std::env::var("GIN_BACKEND").is_ok_and(|name| name.parse().ok() == Some(Backend::Cuda)) {
        crate::support::eventually(|| shared_memory().is_empty());
    }
    report(Event::Finished);
}
