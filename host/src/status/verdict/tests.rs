//! Verdicts on made-up reports.

use super::*;
use serde_json::{Value, json};

fn at(second: u32) -> String {
    format!("2026-01-01T00:00:{second:02}Z")
}

/// A rank at second 50, with `fields` in place of those of an idle one.
fn rank(rank: usize, fields: Value) -> Report {
    let mut state = json!({
        "time": at(50), "host": "node", "pid": rank, "id": 0, "job": "j", "rank": rank,
        "world_size": 4, "backend": "cpu", "device": "", "nics": [], "aborted": false,
        "peers": [], "rings": [], "waits": [], "failures": [],
    });
    state.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    Report { communicators: vec![serde_json::from_value(state).unwrap()], ..Report::empty() }
}

/// A rank that has waited for `awaited` since second 40.
fn waiting(waiter: usize, awaited: &[usize]) -> Report {
    rank(waiter, json!({"waits": [{"message": "", "waited_ms": 10_000, "waiting_for": awaited}]}))
}

/// A rank whose launch failed at that second. It is a timeout unless `timed_out_on` is empty.
fn faulted(own: usize, second: u32, timed_out_on: &[usize]) -> Report {
    let fault = json!({
        "time": at(second), "message": "its fault", "timed_out": !timed_out_on.is_empty(),
        "culprit": own, "waiting_for": timed_out_on,
    });
    rank(own, json!({"last_fault": fault}))
}

/// A rank that has known of the failure of `other` since that second.
fn knowing(own: usize, (other, kind): (usize, &str), second: u32) -> Report {
    let failure =
        json!({"time": at(second), "rank": other, "kind": kind, "culprit": other, "message": kind});
    rank(own, json!({"failures": [failure]}))
}

#[track_caller]
fn assert_verdict<const N: usize>(reports: [Report; N], kind: &str, ranks: &[usize], words: &str) {
    let verdicts = conclude(reports).verdicts;
    let [verdict] = &verdicts[..] else { panic!("{verdicts:?}") };
    assert_eq!((verdict.kind, &verdict.ranks[..]), (kind, ranks), "{verdict:?}");
    assert!(verdict.message.contains(words), "{verdict:?}");
}

#[test]
fn a_chain_of_waits_leads_to_the_rank_that_waits_for_nobody() {
    let ranks = [waiting(0, &[1]), waiting(1, &[3]), waiting(2, &[0]), rank(3, json!({}))];
    assert_verdict(ranks, "awaited", &[3], "ranks 0-2 lead to rank 3; rank 3 has no wait");
}

#[test]
fn a_rank_with_no_report_can_be_the_one_that_is_waited_for() {
    let ranks = [waiting(0, &[0, 1, 2, 3]), waiting(1, &[0, 2])];
    assert_verdict(ranks, "awaited", &[2], "rank 2 has no report");
}

#[test]
fn a_cycle_leaves_out_the_ranks_that_only_wait_behind_it() {
    let ranks = [waiting(0, &[2]), waiting(1, &[2]), waiting(2, &[3]), waiting(3, &[1])];
    let words = "rank 2 waits for rank 3, which waits for rank 1, which waits for rank 2";
    assert_verdict(ranks, "cycle", &[2, 3, 1], words);
}

#[test]
fn the_earliest_cause_goes_before_the_timeouts_and_deaths_that_follow() {
    let ranks = [knowing(0, (1, "died"), 48), faulted(1, 47, &[0]), knowing(3, (2, "silent"), 45)];
    assert_verdict(ranks, "cause", &[2], "silent");
}

#[test]
fn the_first_rank_to_time_out_and_exit_is_not_blamed_for_that() {
    let ranks = [faulted(0, 45, &[1]), waiting(1, &[2]), knowing(2, (0, "died"), 46)];
    assert_verdict(ranks, "awaited", &[2], "ranks 0-1 lead to rank 2");
}

#[test]
fn a_fault_explains_only_the_waits_that_had_begun() {
    assert_verdict([faulted(0, 45, &[]), waiting(1, &[2])], "cause", &[0], "its fault");
    assert_verdict([faulted(0, 30, &[]), waiting(1, &[2])], "awaited", &[2], "rank 1 lead");
}

#[test]
fn nobody_is_blamed_without_evidence() {
    assert_verdict([knowing(0, (1, "left"), 45)], "healthy", &[], "nothing");
    assert_verdict([waiting(0, &[]), waiting(1, &[1])], "waiting", &[0, 1], "no other rank");
}

#[test]
fn each_job_has_its_own_verdict() {
    let verdicts = conclude([waiting(0, &[1]), rank(1, json!({"job": "k"}))]).verdicts;
    let kinds = Vec::from_iter(verdicts.iter().map(|verdict| (&*verdict.job, verdict.kind)));
    assert_eq!(kinds, [("j", "awaited"), ("k", "healthy")]);
}
