//! `gin doctor`, alone and as the ranks of a job.

use crate::hosts::Host;
use crate::support::{Finished, GIN, Running, command, eventually, run};
use gin_rt::Job;
use serde_json::{Value, json};

const DOCTOR: [&str; 3] = [GIN, "doctor", "--json"];

fn report(finished: &Finished) -> Value {
    serde_json::from_str(&finished.stdout).unwrap_or_else(|_| panic!("{finished:?}"))
}

/// Each pair's ranks, followed by its path or by `failed`.
fn pairs(report: &Value) -> Vec<String> {
    let describe = |pair: &Value| {
        let outcome =
            if pair["error"].is_null() { pair["path"].as_str().unwrap() } else { "failed" };
        format!("{}-{} {outcome}", pair["ranks"][0], pair["ranks"][1])
    };
    report["pairs"].as_array().unwrap().iter().map(describe).collect()
}

/// Rank 0's report of a job in which every rank fails.
fn failed_job(ranks: Vec<Running>) -> Value {
    let ranks: Vec<_> = ranks.into_iter().map(Running::finish).collect();
    assert!(ranks.iter().all(|rank| rank.code == Some(1)), "{ranks:#?}");
    assert!(ranks[1..].iter().all(|rank| rank.stdout.is_empty()), "{ranks:#?}");
    report(&ranks[0])
}

#[test]
fn a_machine_needs_no_gpu_or_rdma_to_pass_and_each_note_has_a_remedy() {
    let report = report(&run(&mut command(&DOCTOR, "")).succeeded());
    let findings = report["findings"].as_array().unwrap();
    assert!(findings.iter().any(|finding| finding["check"] == "interface"), "{report}");
    assert!(findings.iter().all(|each| (each["level"] == "ok") == each["remedy"].is_null()));
    assert_eq!(report["pairs"], json!([]));
}

#[test]
fn bad_settings_are_problems_and_the_other_checks_still_run() {
    for (variables, words) in [
        ("GIN_CONTEXTS=many", "GIN_CONTEXTS is `many`"),
        ("GIN_SOCKET_IFNAME=nosuch", "GIN_SOCKET_IFNAME is `nosuch`"),
        ("GIN_RANK=1", "not set: GIN_WORLD_SIZE"),
        ("GIN_RANK=1 GIN_WORLD_SIZE=2 GIN_ROOT=@nobody GIN_TIMEOUT=20ms", "cannot confer"),
    ] {
        let Finished { code, stdout, .. } = run(&mut command(&DOCTOR[..2], variables));
        assert!(code == Some(1) && stdout.contains(words), "{stdout}");
        assert!(
            stdout.contains(" interface ") && stdout.ends_with("1 problem found.\n"),
            "{stdout}"
        );
    }
}

#[test]
fn the_settings_that_apply_are_shown_with_the_variables_that_gave_them() {
    let variables = "GIN_RING_DEPTH=4K NCCL_IB_SL=3";
    let findings = run(&mut command(&DOCTOR[..2], variables)).succeeded().stdout;
    let line = findings.lines().find(|line| line.contains(" settings ")).unwrap();
    assert!(line.contains("GIN_RING_DEPTH=4096") && line.contains("NCCL_IB_SL=3"), "{line}");

    let list = run(&mut command(&[GIN, "doctor", "--settings"], variables)).succeeded().stdout;
    for words in [
        "GIN_RING_DEPTH: 4096\n",
        "It takes 2 to 4194304. The default is 8192.\n",
        "GIN_IB_SL: 3 (from NCCL_IB_SL)\n",
        "GIN_SEED: not set\n",
    ] {
        assert!(list.contains(words), "{words}: {list}");
    }
}

#[test]
fn a_job_gets_one_report_with_the_path_of_each_pair() {
    let words = [&[GIN, "run", "-n", "3", "--"], &DOCTOR[..]].concat();
    let variables = "GIN_PRETEND_NODE_SIZE=2 GIN_IB_DISABLE=1";
    let report = report(&run(&mut command(&words, variables)).succeeded());
    assert_eq!(pairs(&report), ["0-1 direct", "0-2 tcp", "1-2 tcp"]);
    assert_eq!(report["findings"][0]["ranks"], json!([0, 1, 2]));
}

#[test]
fn a_rank_that_fails_the_whole_job_fails_only_its_own_pairs() {
    let start = |job: &Job| {
        let allowed = u8::from(job.rank() != 3);
        let variables =
            format!("GIN_PRETEND_NODE_SIZE=2 GIN_IB_DISABLE=1 GIN_ALLOW_FALLBACK={allowed}");
        Running::start(command(&DOCTOR, &variables).envs(job.env()))
    };
    let report = failed_job(Job::local_processes(4).unwrap().iter().map(start).collect());
    assert_eq!(
        pairs(&report),
        ["0-1 direct", "0-2 tcp", "0-3 failed", "1-2 tcp", "1-3 failed", "2-3 direct"]
    );
    assert!(report["pairs"][2]["error"].as_str().unwrap().contains("GIN_ALLOW_FALLBACK"));
}

#[test]
#[ignore = "needs root: tests/run netns"]
fn a_pair_whose_packets_vanish_is_a_finding_and_not_a_hang() {
    let hosts = Host::pair();
    // Rank 1 offers an address whose packets node10 sends to a neighbour that does not exist.
    hosts[0].shell(
        "ip link add side type veth peer name end; ip address add 10.88.0.1/24 dev side
         ip link set side up; ip link set end up",
    );
    hosts[1].shell(
        "ip neighbour add 10.77.0.9 lladdr 02:00:00:00:00:09 dev eth0
         ip route add 10.88.0.0/24 via 10.77.0.9",
    );
    eventually(|| hosts[0].shell("ip link show side").contains("state UP"));
    let start = |rank: usize| {
        let variables = format!(
            "GIN_RANK={rank} GIN_WORLD_SIZE=3 GIN_ROOT=10.77.0.1:29400 GIN_TOKEN=t GIN_TIMEOUT=2s \
             GIN_SOCKET_IFNAME={}",
            if rank == 1 { "side" } else { "eth0" }
        );
        Running::start(&mut hosts[rank / 2].command(&DOCTOR, &variables))
    };
    let report = failed_job((0..3).map(start).collect());
    assert_eq!(pairs(&report), ["0-1 direct", "0-2 tcp", "1-2 failed"]);
    assert_eq!(report["hosts"], json!(["node09", "node09", "node10"]));
}
