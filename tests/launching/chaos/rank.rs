//! The program of each rank: verified traffic, and the same again among the survivors of a failure.

use super::cables;
use super::trial::{Blow, Event, PEER_TIMEOUT, Phase, Strike, Trial};
use gin_rt::device::Signal;
use gin_rt::{Backend, Communicator, Config, Error, Job, Result};
use rustix::process::{Signal as Os, getpid, kill_process};
use std::fs;
use std::sync::{Mutex, mpsc};
use std::time::SystemTime;

const SLOT: usize = 3000;

fn tell(event: Event) {
    println!("\n@{}", serde_json::to_string(&event).unwrap());
}

fn payload(rank: usize, round: usize) -> Vec<u32> {
    (0..SLOT).map(|at| (rank << 28 | round << 16 | at) as u32).collect()
}

/// `enter` returns whether to go on.
fn work(comm: &Communicator, enter: impl Fn(Phase) -> bool) -> Result<()> {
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
            (0..world).try_for_each(|peer| {
                stream.put(peer, inboxes, slot(rank), source, ..)?;
                stream.signal(peer, Signal::new(0), 1)
            })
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
    for window in windows.iter_mut() {
        comm.deregister(window)?;
    }
    Ok(())
}

/// `members` has the first number of each rank of the communicator, if there is one.
fn tell_of(error: Error, members: Option<&[usize]>) {
    let at = SystemTime::now();
    let connected = members.is_some();
    let culprit = error.culprit().and_then(|culprit| Some(members?[culprit]));
    tell(Event::Failed { at, connected, culprit, text: format!("{error:?}") });
}

/// A NIC would take seconds to find a dead peer out, and the record must not be left to that.
fn check_the_record_of_a_request_to(victim: usize, comm: &Communicator) {
    let stream = comm.stream();
    stream.signal(victim, Signal::new(1), 1).and(stream.synchronize()).unwrap_err();
    let records = gin_rt::ErrorReader::new().read();
    let failed = &records.last().expect("there is no record").error;
    assert_eq!((failed.peer, failed.status.name()), (victim, "PEER_FAILED"), "{failed}");
    assert!(failed.route.device.starts_with("rxe") && failed.route.remote_gid.is_some());
}

fn live(trial: &Trial, job: &Job, enter: impl Fn(Phase) -> bool) -> Result<()> {
    let config = Config::from_env()?;
    enter(Phase::SetUp);
    let mut comm = match Communicator::connect(job, &config) {
        Ok(comm) => comm,
        Err(error) => {
            tell_of(error, None);
            return Ok(());
        }
    };
    let mut members = Vec::from_iter(0..trial.ranks);
    let mut outcome = work(&comm, &enter);
    while let Err(error) = outcome {
        tell_of(error, Some(&members));
        if (&*trial.path, trial.first.blow, trial.first.phase)
            == ("verbs", Blow::Kill, Phase::Waiting)
        {
            check_the_record_of_a_request_to(trial.first.victim, &comm);
        }
        enter(Phase::Shrink);
        // After a second blow, the survivors may not outnumber a rank that is cut off.
        let may_lack_quorum = trial.first.blow == Blow::Cut && trial.second.is_some();
        comm = if may_lack_quorum { comm.shrink_without_quorum()? } else { comm.shrink()? };
        members = comm.placement().former_ranks.iter().map(|&rank| members[rank]).collect();
        tell(Event::Shrunk { members: members.clone() });
        outcome = work(&comm, |_| true);
    }
    Ok(())
}

fn strike(trial: &Trial, Strike { blow, delay, .. }: Strike, phase: impl Fn() -> Phase) {
    std::thread::sleep(delay);
    tell(Event::Struck { at: SystemTime::now(), phase: phase() });
    match blow {
        Blow::Kill => kill_process(getpid(), Os::KILL).unwrap(),
        Blow::Stop => kill_process(getpid(), Os::STOP).unwrap(),
        Blow::Cut => cables::set(trial, "down"),
        Blow::Unplug => {
            cables::set(trial, "down");
            std::thread::sleep(PEER_TIMEOUT * 5 / 4);
            // Only verbs moves its data to another NIC.
            if trial.path != "verbs" {
                cables::set(trial, "up");
            }
        }
        Blow::Leave => {}
    }
}

fn shared_memory() -> Vec<String> {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let files = fs::read_dir("/proc/self/fd").unwrap().flatten();
    let files = files.filter_map(|file| Some(fs::read_link(file.path()).ok()?.to_str()?.into()));
    let all = maps.lines().map(String::from).chain(files);
    all.filter(|each| each.contains("memfd:") || each.contains("/dev/shm")).collect()
}

pub fn run(trial: &Trial) {
    let job = Job::from_env().unwrap();
    let fate = trial.strike_on(job.rank());
    let now_in = &Mutex::new(Phase::SetUp);
    let outcome = std::thread::scope(|scope| {
        let (start, started) = mpsc::channel();
        scope.spawn(move || {
            if let Ok(fate) = started.recv() {
                strike(trial, fate, || *now_in.lock().unwrap());
            }
        });
        live(trial, &job, move |phase| {
            if phase != Phase::Waiting {
                *now_in.lock().unwrap() = phase;
            }
            let Some(fate) = fate.filter(|fate| fate.phase == phase) else { return true };
            match phase {
                Phase::Waiting => strike(trial, fate, || phase),
                _ => _ = start.send(fate), // Only the first time counts.
            }
            fate.blow != Blow::Leave
        })
    });
    // A victim that comes back finds that it has been given up.
    if trial.spares(job.rank()) {
        outcome.unwrap();
    }
    // CUDA's driver keeps some of its own.
    if !std::env::var("GIN_BACKEND").is_ok_and(|name| name.parse().ok() == Some(Backend::Cuda)) {
        crate::support::eventually(|| shared_memory().is_empty());
    }
    tell(Event::Finished);
}
