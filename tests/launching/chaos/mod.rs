//! Chaos tests: ranks are killed, stopped or cut off, and the others must recover. `CHAOS_SEEDS=0..200`
//! sets the seeds of the random trials, and `CHAOS_VARIABLES` is passed on to the ranks.

mod cables;
mod rank;
mod runner;
mod trial;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;
use std::time::Duration;
use trial::{Fault, FaultKind, Phase, Trial};

const PATHS: [&str; 3] = ["direct", "shm", "tcp"];
/// How many random trials run at once. Trials spend most of their time waiting.
const AT_ONCE: usize = 3;

/// Injects a fault into rank 2 while the others wait for it. All their errors must contain `words`. The
/// timeout is a day, so only the failure detector can end the waits.
fn inject_while_waiting(paths: &[&str], ranks: usize, kind: FaultKind, words: &str) {
    // The failure detector makes its backup connections in the background.
    let delay = Duration::from_millis(if kind == FaultKind::LinkDown { 1000 } else { 200 });
    let first = Fault { victim: 2, kind, phase: Phase::Waiting, delay };
    let run_trial = |path: &str| {
        let trial = Trial { path: path.into(), ranks, first, second: None };
        let outcome = runner::run(&trial, "GIN_TIMEOUT=1day").unwrap_or_else(|log| panic!("{log}"));
        assert!(outcome.errors.iter().all(|error| error.contains(words)), "{:?}", outcome.errors);
        println!("{kind:?} on {path}: known to all after {:?}", outcome.noticed_after);
    };
    // The trials do little but wait, so they run at the same time.
    std::thread::scope(|scope| {
        for path in paths {
            scope.spawn(|| run_trial(path));
        }
    });
}

/// Runs a random trial for each of `default_seeds`, or of `CHAOS_SEEDS`, and prints a summary.
fn inject_at_random(paths: &[&str], kinds: &[FaultKind], default_seeds: Range<usize>) {
    let seeds = Mutex::new(seeds_from_env().unwrap_or(default_seeds));
    // For each job size and kind of trial, how long each trial's failure took to be known to all.
    let delays = Mutex::new(BTreeMap::<_, Vec<_>>::new());
    let failed_seeds = Mutex::new(Vec::new());
    let next_seed = || seeds.lock().unwrap().next();
    let run_trials = || {
        while let Some(seed) = next_seed() {
            let trial = Trial::from_seed(seed, paths, kinds);
            match runner::run(&trial, "GIN_TIMEOUT=8s") {
                Ok(outcome) => {
                    let size = if trial.ranks > 4 { "12" } else { "3 or 4" };
                    let group = match trial.second {
                        Some(_) => format!("{size} ranks, two faults"),
                        None => {
                            format!("{size} ranks, {:?} in {:?}", trial.first.kind, outcome.phase)
                        }
                    };
                    delays.lock().unwrap().entry(group).or_default().push(outcome.noticed_after);
                }
                Err(log) => {
                    println!("seed {seed}: {log}");
                    failed_seeds.lock().unwrap().push(seed);
                }
            }
        }
    };
    // Trials in the guest share its RDMA cables.
    let shares_cables = paths == ["verbs"] && kinds.contains(&FaultKind::Partition);
    std::thread::scope(|scope| {
        for _ in 0..if shares_cables { 1 } else { AT_ONCE } {
            scope.spawn(run_trials);
        }
    });
    for (group, delays) in delays.into_inner().unwrap() {
        let slowest = delays.iter().flatten().max();
        println!("{group}: {} trials, known to all after at most {slowest:?}", delays.len());
    }
    assert_eq!(failed_seeds.into_inner().unwrap(), [0; 0], "these seeds failed");
}

fn seeds_from_env() -> Option<Range<usize>> {
    let range = std::env::var("CHAOS_SEEDS").ok()?;
    let (first, end) = range.split_once("..").expect("CHAOS_SEEDS is a range, such as 0..200");
    Some(first.parse().unwrap()..end.parse().unwrap())
}

/// This test is also the program of every trial's ranks.
#[test]
fn ranks_that_only_wait_learn_that_their_peer_was_killed() {
    match std::env::var(runner::TRIAL_VARIABLE) {
        Ok(trial) => rank::run(&serde_json::from_str(&trial).unwrap()),
        Err(_) => inject_while_waiting(&PATHS, 3, FaultKind::Kill, "rank 2"),
    }
}

#[test]
fn ranks_that_only_wait_learn_that_their_peer_is_frozen() {
    inject_while_waiting(&PATHS, 3, FaultKind::Stop, "frozen or cut off");
}

#[test]
fn ranks_that_only_wait_learn_that_their_peer_has_left() {
    inject_while_waiting(&PATHS, 3, FaultKind::Leave, "rank 2");
}

#[test]
fn a_rank_is_killed_or_stopped_at_a_random_point() {
    inject_at_random(&PATHS, &[FaultKind::Kill, FaultKind::Stop], 0..18);
}

#[test]
#[ignore = "needs root: tests/run netns"]
fn a_rank_is_cut_off_at_a_random_point() {
    inject_at_random(&["auto", "tcp"], &[FaultKind::Partition], 0..6);
}

#[test]
#[ignore = "needs root: tests/run netns"]
fn eleven_ranks_carry_on_when_the_twelfth_is_cut_off() {
    inject_while_waiting(&["auto"], 12, FaultKind::Partition, "frozen or cut off");
}

#[test]
#[ignore = "needs root: tests/run netns"]
fn no_rank_is_declared_failed_while_its_host_has_another_cable() {
    inject_while_waiting(&["auto"], 3, FaultKind::LinkDown, "no error is right");
}

#[cfg(feature = "verbs")]
#[test]
#[ignore = "needs Soft-RoCE: tests/run long"]
fn on_soft_roce_a_rank_is_killed_stopped_or_cut_off_at_a_random_point() {
    inject_while_waiting(&["verbs"], 3, FaultKind::Kill, "rank 2");
    inject_at_random(&["verbs"], &[FaultKind::Kill, FaultKind::Stop, FaultKind::Partition], 4..6);
}

#[cfg(feature = "verbs")]
#[test]
#[ignore = "needs Soft-RoCE: tests/run long"]
fn on_soft_roce_processes_outlive_a_nic_that_their_failure_detector_uses_too() {
    inject_while_waiting(&["verbs"], 3, FaultKind::LinkDown, "no error is right");
}
