//! Ranks that are killed, stopped or cut off. `CHAOS_SEEDS=0..200` sets the seeds of the random
//! trials, and `CHAOS_VARIABLES` is passed on to the ranks.

mod cables;
mod rank;
mod referee;
mod trial;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;
use std::time::Duration;
use trial::{Blow, Phase, Strike, Trial};

/// The test that also serves as each rank's program.
const ENTRY: &str = "chaos::ranks_that_only_wait_learn_that_their_peer_was_killed";
const PATHS: [&str; 3] = ["direct", "shm", "tcp"];
/// Trials spend most of their time waiting.
const AT_ONCE: usize = 3;

/// With a timeout of a day, only the news can end the waits.
fn strike_while_waiting(paths: &[&str], ranks: usize, blow: Blow, words: &str) {
    for path in paths {
        // The watch makes its spare connections in the background.
        let delay = Duration::from_millis(if blow == Blow::Unplug { 1000 } else { 200 });
        let first = Strike { victim: 2, blow, phase: Phase::Waiting, delay };
        let trial = Trial { path: (*path).into(), ranks, first, second: None };
        let verdict =
            referee::run(&trial, "GIN_TIMEOUT=1day").unwrap_or_else(|story| panic!("{story}"));
        assert!(verdict.errors.iter().all(|error| error.contains(words)), "{:?}", verdict.errors);
        println!("{blow:?} on {path}: known to all after {:?}", verdict.noticed_after);
    }
}

fn strike_at_random(paths: &[&str], blows: &[Blow], seeds: Range<usize>) {
    let seeds = Mutex::new(std::env::var("CHAOS_SEEDS").map_or(seeds, |range| {
        let (first, end) = range.split_once("..").expect("CHAOS_SEEDS is a range, such as 0..200");
        first.parse().unwrap()..end.parse().unwrap()
    }));
    let tally = Mutex::new(BTreeMap::new());
    let failures = Mutex::new(Vec::new());
    let next_seed = || seeds.lock().unwrap().next();
    let run_trials = || {
        while let Some(seed) = next_seed() {
            let trial = Trial::from_seed(seed, paths, blows);
            match referee::run(&trial, "GIN_TIMEOUT=8s") {
                Ok(verdict) => {
                    let mut tally = tally.lock().unwrap();
                    let kind = match trial.second {
                        Some(_) => "two blows".into(),
                        None => format!("{:?} in {:?}", trial.first.blow, verdict.phase),
                    };
                    let (count, slowest) =
                        tally.entry((trial.ranks > 9, kind)).or_insert((0, None));
                    (*count, *slowest) = (*count + 1, verdict.noticed_after.max(*slowest));
                }
                Err(story) => {
                    println!("seed {seed}: {story}");
                    failures.lock().unwrap().push(seed);
                }
            }
        }
    };
    // The guest's trials share its RDMA cables.
    let at_once = if paths == ["verbs"] && blows.contains(&Blow::Cut) { 1 } else { AT_ONCE };
    std::thread::scope(|scope| (0..at_once).for_each(|_| _ = scope.spawn(run_trials)));
    for ((is_large, kind), (count, slowest)) in tally.into_inner().unwrap() {
        let size = if is_large { "12" } else { "3 or 4" };
        println!("{size} ranks, {kind}: {count} trials, known to all after at most {slowest:?}");
    }
    assert_eq!(failures.into_inner().unwrap(), [0; 0], "these seeds failed");
}

#[test]
fn ranks_that_only_wait_learn_that_their_peer_was_killed() {
    match std::env::var(referee::TRIAL) {
        Ok(trial) => rank::run(&serde_json::from_str(&trial).unwrap()),
        Err(_) => strike_while_waiting(&PATHS, 3, Blow::Kill, "rank 2"),
    }
}

#[test]
fn ranks_that_only_wait_learn_that_their_peer_is_frozen() {
    strike_while_waiting(&PATHS, 3, Blow::Stop, "frozen or cut off");
}

#[test]
fn ranks_that_only_wait_learn_that_their_peer_has_left() {
    strike_while_waiting(&PATHS, 3, Blow::Leave, "rank 2");
}

#[test]
fn a_rank_is_killed_or_stopped_at_a_random_point() {
    strike_at_random(&PATHS, &[Blow::Kill, Blow::Stop], 0..18);
}

#[test]
#[ignore = "needs root: tests/run netns"]
fn a_rank_is_cut_off_at_a_random_point() {
    strike_at_random(&["auto", "tcp"], &[Blow::Cut], 0..6);
}

#[test]
#[ignore = "needs root: tests/run netns"]
fn a_rank_that_is_cut_off_from_eleven_and_they_all_carry_on() {
    strike_while_waiting(&["auto"], 12, Blow::Cut, "frozen or cut off");
}

#[test]
#[ignore = "needs root: tests/run netns"]
fn no_rank_is_given_up_while_its_host_has_another_cable() {
    strike_while_waiting(&["auto"], 3, Blow::Unplug, "no error is right");
}

#[cfg(feature = "verbs")]
#[test]
#[ignore = "needs Soft-RoCE: tests/run long"]
fn on_soft_roce_a_rank_is_killed_stopped_or_cut_off_at_a_random_point() {
    strike_while_waiting(&["verbs"], 3, Blow::Kill, "rank 2");
    strike_at_random(&["verbs"], &[Blow::Kill, Blow::Stop, Blow::Cut], 4..6);
}

#[cfg(feature = "verbs")]
#[test]
#[ignore = "needs Soft-RoCE: tests/run long"]
fn on_soft_roce_processes_outlive_a_nic_that_their_watch_uses_too() {
    strike_while_waiting(&["verbs"], 3, Blow::Unplug, "no error is right");
}
