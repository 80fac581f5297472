//! Runs one trial, and checks the events that its ranks report.

use super::cables::Network;
use super::trial::{Event, Fault, FaultKind, PEER_TIMEOUT, Phase, Trial};
use crate::hosts::{ADDRESSES, Host};
use crate::support::{Finished, Running, command, test_command_line, unique};
use rustix::process::Signal;
use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime};

/// The variable that gives a rank its trial, as JSON.
pub const TRIAL_VARIABLE: &str = "CHAOS_TRIAL";
/// The test that acts as a rank when that variable is set.
const RANK_TEST: &str = "chaos::ranks_that_only_wait_learn_that_their_peer_was_killed";
/// The time after which a trial's ranks count as hung. It is far above every timeout.
const HANG_LIMIT: Duration = Duration::from_secs(120);

/// What happened in a trial that passed.
pub struct Outcome {
    /// The phase in which the first fault came, which may be later than the one it was meant for.
    pub phase: Phase,
    /// The time from that fault until every survivor that had connected had got an error.
    pub noticed_after: Option<Duration>,
    /// The survivors' errors.
    pub errors: Vec<String>,
}

fn start(trial: &Trial, variables: &str, hosts: Option<&[Host; 2]>) -> Vec<Running> {
    let job = unique();
    let words = test_command_line(RANK_TEST);
    let host_of = |rank| usize::from(rank == trial.first.victim);
    let root = match hosts {
        Some(_) => format!("{}:29400", ADDRESSES[host_of(0)]),
        None => format!("@chaos-{job}"),
    };
    let start = |rank| {
        let nics = match (&*trial.path, trial.first.kind) {
            ("verbs", FaultKind::Partition) => format!("GIN_IB_HCA==rxe{}", host_of(rank)),
            _ => String::new(),
        };
        let variables = format!(
            "GIN_RANK={rank} GIN_WORLD_SIZE={} GIN_ROOT={root} GIN_TOKEN={job} GIN_TRANSPORT={} \
             GIN_PEER_TIMEOUT={PEER_TIMEOUT:?} {nics} {variables} {}",
            trial.ranks,
            trial.path,
            std::env::var("CHAOS_VARIABLES").unwrap_or_default()
        );
        let mut command = match hosts {
            Some(hosts) => hosts[host_of(rank)].command(&words, &variables),
            None => command(&words, &variables),
        };
        Running::start(command.env(TRIAL_VARIABLE, serde_json::to_string(trial).unwrap()))
    };
    (0..trial.ranks).map(start).collect()
}

/// Waits for all ranks. It wakes a stopped victim once the survivors are done, and kills ranks that hang.
fn finish(trial: &Trial, mut ranks: Vec<Running>) -> Vec<Finished> {
    let end = Instant::now() + HANG_LIMIT;
    loop {
        let running: Vec<_> = (0..trial.ranks).filter(|&rank| !ranks[rank].has_exited()).collect();
        if running.is_empty() {
            return ranks.into_iter().map(Running::finish).collect();
        }
        let only_victims = !running.iter().any(|&rank| trial.survives(rank));
        for rank in running {
            if Instant::now() > end {
                ranks[rank].signal(Signal::KILL);
            } else if only_victims {
                ranks[rank].signal(Signal::CONT);
            }
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}

fn events(rank: &Finished) -> impl Iterator<Item = Event> {
    let lines = rank.stdout.lines().filter_map(|line| line.strip_prefix('@'));
    lines.map(|line| serde_json::from_str(line).unwrap())
}

/// For the first shrink and each later one: each survivor that made it, with the members that it got.
type Shrinks = BTreeMap<usize, Vec<(usize, Vec<usize>)>>;

fn check(trial: &Trial, ranks: &[Finished]) -> Result<Outcome, String> {
    let injections = trial.faults().filter_map(|fault| injection(fault, ranks));
    let (injected_at, phase) = injections.min().ok_or("the victim failed before its fault")?;
    let mut outcome = Outcome { phase, noticed_after: None, errors: Vec::new() };
    let mut shrinks = Shrinks::new();
    for (rank, finished) in ranks.iter().enumerate() {
        check_ending(trial, phase, rank, finished)?;
        if !trial.survives(rank) {
            continue;
        }
        let mut generation = 0;
        for event in events(finished) {
            match event {
                Event::Failed { connected: true, at, culprit, text } => {
                    if culprit.is_none_or(|culprit| trial.survives(culprit)) {
                        return Err(format!("rank {rank} did not blame a victim"));
                    }
                    if generation == 0 {
                        let after = at.duration_since(injected_at).ok();
                        outcome.noticed_after = outcome.noticed_after.max(after);
                    }
                    outcome.errors.push(text);
                }
                Event::Failed { text, .. } => outcome.errors.push(text),
                Event::Shrunk { members } => {
                    shrinks.entry(generation).or_default().push((rank, members));
                    generation += 1;
                }
                _ => {}
            }
        }
    }
    check_shrinks(trial, phase, &shrinks)?;
    Ok(outcome)
}

/// When and in which phase `fault` was injected, if it was.
fn injection(fault: Fault, ranks: &[Finished]) -> Option<(SystemTime, Phase)> {
    events(&ranks[fault.victim]).find_map(|event| match event {
        Event::Injected { at, phase } => Some((at, phase)),
        _ => None,
    })
}

/// A rank must finish its program unless it was killed, and must not shrink by itself if it was cut off.
fn check_ending(
    trial: &Trial,
    phase: Phase,
    rank: usize,
    finished: &Finished,
) -> Result<(), String> {
    let may_be_killed = match trial.fault_of(rank).map(|fault| fault.kind) {
        Some(FaultKind::Kill) => true,
        // The survivors kill a stopped rank that has their windows mapped.
        Some(FaultKind::Stop) => trial.shares_memory(),
        _ => false,
    };
    let has_finished = matches!(events(finished).last(), Some(Event::Finished));
    if !(has_finished || may_be_killed && finished.code.is_none()) {
        return Err(format!("rank {rank} hung or crashed"));
    }
    let is_cut_off = trial.first.kind == FaultKind::Partition && rank == trial.first.victim;
    let has_shrunk = events(finished).any(|event| matches!(event, Event::Shrunk { .. }));
    if is_cut_off && has_shrunk && trial.second.is_none() && phase == Phase::Waiting {
        return Err(format!("rank {rank} went on alone"));
    }
    Ok(())
}

/// All survivors in a shrink must get the same members, and those must include exactly these survivors.
fn check_shrinks(trial: &Trial, phase: Phase, shrinks: &Shrinks) -> Result<(), String> {
    for shrink in shrinks.values() {
        let (_, members) = &shrink[0];
        let participants = shrink.iter().map(|(rank, _)| rank);
        let surviving_members = members.iter().filter(|&&member| trial.survives(member));
        if shrink.iter().any(|(_, theirs)| theirs != members) || !surviving_members.eq(participants)
        {
            return Err("the survivors disagree on who they are".into());
        }
    }
    let survivors = (0..trial.ranks).filter(|&rank| trial.survives(rank)).count();
    let carried_on = shrinks.values().last().map_or(0, Vec::len);
    if phase == Phase::Waiting && survivors < trial.ranks && carried_on != survivors {
        return Err("not every rank carried on".into());
    }
    Ok(())
}

/// Runs `trial`, whose ranks also get `variables`. An error has every rank's events and messages.
pub fn run(trial: &Trial, variables: &str) -> Result<Outcome, String> {
    let network = Network::for_trial(trial);
    let hosts = network.as_ref().map(|network| &network.hosts);
    let ranks = finish(trial, start(trial, variables, hosts));
    check(trial, &ranks).map_err(|why| {
        let mut log = format!("{why}: {trial:?}\n");
        for (rank, finished) in ranks.iter().enumerate() {
            log += &format!("rank {rank}, exit {:?}\n", finished.code);
            for event in events(finished) {
                log += &format!("  {event:?}\n");
            }
            log += &format!("{}\n", finished.stderr);
        }
        log
    })
}
