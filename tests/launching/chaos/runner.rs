//! Runs one trial, and judges what its ranks print.

use super::cables::Cabled;
use super::trial::{Blow, Event, PEER_TIMEOUT, Phase, Strike, Trial};
use crate::hosts::{ADDRESSES, Host};
use crate::support::{Finished, Running, command, unique};
use rustix::process::{Pid, Signal, kill_process};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

pub const TRIAL: &str = "CHAOS_TRIAL";
/// Far above every timeout, so that only a hang passes it.
const PATIENCE: Duration = Duration::from_secs(120);

pub struct Verdict {
    /// Where the blow landed, which may be later than where it was aimed.
    pub phase: Phase,
    /// From the blow to the latest first error, among the ranks that had connected.
    pub noticed_after: Option<Duration>,
    pub errors: Vec<String>,
}

fn start(trial: &Trial, variables: &str, hosts: Option<&[Host; 2]>) -> Vec<Running> {
    let itself = std::env::current_exe().unwrap();
    let job = unique();
    let words = [itself.to_str().unwrap(), "--exact", super::ENTRY, "--nocapture"];
    let side = |rank| usize::from(rank == trial.first.victim);
    let root = match hosts {
        Some(_) => format!("{}:29400", ADDRESSES[side(0)]),
        None => format!("@chaos-{job}"),
    };
    let start = |rank| {
        let nics = match (&*trial.path, trial.first.blow) {
            ("verbs", Blow::Cut) => format!("GIN_IB_HCA==rxe{}", side(rank)),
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
            Some(hosts) => hosts[side(rank)].command(&words, &variables),
            None => command(&words, &variables),
        };
        Running::start(command.env(TRIAL, serde_json::to_string(trial).unwrap()))
    };
    (0..trial.ranks).map(start).collect()
}

/// Ends every rank that is left at the deadline. A stopped victim is woken once the others are done.
fn finish(trial: &Trial, mut ranks: Vec<Running>) -> Vec<Finished> {
    let end = Instant::now() + PATIENCE;
    loop {
        let is_left = |rank: &usize| ranks[*rank].child().try_wait().unwrap().is_none();
        let left: Vec<_> = (0..trial.ranks).filter(is_left).collect();
        let signal = match left[..] {
            [] => return ranks.into_iter().map(Running::finish).collect(),
            _ if Instant::now() > end => Some(Signal::KILL),
            _ if !left.iter().any(|&rank| trial.spares(rank)) => Some(Signal::CONT),
            _ => None,
        };
        for (&rank, signal) in left.iter().zip(signal.into_iter().cycle()) {
            kill_process(Pid::from_child(ranks[rank].child()), signal).unwrap();
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}

fn events(rank: &Finished) -> impl Iterator<Item = Event> {
    let lines = rank.stdout.lines().filter_map(|line| line.strip_prefix('@'));
    lines.map(|line| serde_json::from_str(line).unwrap())
}

fn judge(trial: &Trial, ranks: &[Finished]) -> Result<Verdict, String> {
    let struck = |strike: Strike| {
        events(&ranks[strike.victim]).find_map(|event| match event {
            Event::Struck { at, phase } => Some((at, phase)),
            _ => None,
        })
    };
    let earliest = [trial.first].into_iter().chain(trial.second).filter_map(struck).min();
    let (struck_at, phase) = earliest.ok_or("the victim failed before the blow")?;
    let mut verdict = Verdict { phase, noticed_after: None, errors: Vec::new() };
    // For the first shrink and each later one, the ranks that made it and whom they took for members.
    let mut shrinks = BTreeMap::<usize, Vec<_>>::new();
    for (rank, finished) in ranks.iter().enumerate() {
        let has_finished = matches!(events(finished).last(), Some(Event::Finished));
        // The survivors kill a stopped rank that has their windows mapped.
        let is_fatal = |blow| blow == Blow::Kill || blow == Blow::Stop && trial.shares_memory();
        let is_killed = trial.strike_on(rank).is_some_and(|strike| is_fatal(strike.blow));
        if !(has_finished || is_killed && finished.code.is_none()) {
            return Err(format!("rank {rank} hung or crashed"));
        }
        let is_cut_off = trial.first.blow == Blow::Cut && rank == trial.first.victim;
        let has_shrunk = events(finished).any(|event| matches!(event, Event::Shrunk { .. }));
        if is_cut_off && has_shrunk && trial.second.is_none() && phase == Phase::Waiting {
            return Err(format!("rank {rank} went on alone"));
        }
        let mut generation = 0;
        for event in events(finished).filter(|_| trial.spares(rank)) {
            match event {
                Event::Failed { connected: true, at, culprit, text } => {
                    if culprit.is_none_or(|culprit| trial.spares(culprit)) {
                        return Err(format!("rank {rank} did not blame a victim"));
                    }
                    let after = at.duration_since(struck_at).ok().filter(|_| generation == 0);
                    verdict.noticed_after = verdict.noticed_after.max(after);
                    verdict.errors.push(text);
                }
                Event::Failed { text, .. } => verdict.errors.push(text),
                Event::Shrunk { members } => {
                    shrinks.entry(generation).or_default().push((rank, members));
                    generation += 1;
                }
                _ => {}
            }
        }
    }
    for shrink in shrinks.values() {
        let members = &shrink[0].1;
        let came = shrink.iter().map(|(rank, _)| rank);
        let spared = members.iter().filter(|&&member| trial.spares(member));
        if shrink.iter().any(|(_, theirs)| theirs != members) || !spared.eq(came) {
            return Err("the survivors disagree on who they are".into());
        }
    }
    let spared = (0..trial.ranks).filter(|&rank| trial.spares(rank)).count();
    let carried_on = shrinks.values().last().map_or(0, Vec::len);
    if phase == Phase::Waiting && spared < trial.ranks && carried_on != spared {
        return Err("not every rank carried on".into());
    }
    Ok(verdict)
}

/// An error holds the whole story.
pub fn run(trial: &Trial, variables: &str) -> Result<Verdict, String> {
    let cabled = Cabled::for_trial(trial);
    let ranks = finish(trial, start(trial, variables, cabled.as_ref().map(|it| &it.hosts)));
    judge(trial, &ranks).map_err(|why| {
        let story = |(rank, each): (usize, &Finished)| {
            let events: String = events(each).map(|event| format!("  {event:?}\n")).collect();
            format!("rank {rank}, exit {:?}\n{events}{}\n", each.code, each.stderr)
        };
        format!("{why}: {trial:?}\n{}", ranks.iter().enumerate().map(story).collect::<String>())
    })
}
