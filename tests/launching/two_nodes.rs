//! Four ranks on two hosts.

use crate::hosts::{ADDRESSES, Host, assert_crossed_hosts, by_hand, start_four};
use crate::support::{
    BENCH, Running, Scratch, eventually, finish_all, launchers, run, test_command_line, this_test,
};
use gin_rt::{Communicator, Config, Job, Transport};
use std::{env, fs};

#[test]
#[ignore = "needs root: tests/run netns"]
fn each_launchers_environment_joins_two_hosts() {
    let hosts = Host::pair();
    for launcher in 0..4 {
        let (name, _) = launchers(1, 0, 2)[launcher];
        let root = if ["torchrun", "srun"].contains(&name) { "" } else { "GIN_ROOT=node09:29400" };
        for (token, warnings) in [("", 1), ("GIN_TOKEN=secret", 0)] {
            let variables = |rank| format!("{} {root} {token}", launchers(1, rank, 2)[launcher].1);
            let finished = finish_all(start_four(&hosts, &BENCH, variables));
            assert_crossed_hosts(&finished);
            let warned = finished.stderr.matches("GIN_TOKEN is not set").count();
            assert_eq!(warned, warnings, "{name}: {finished:?}");
        }
    }
}

#[test]
#[ignore = "needs root: tests/run netns"]
fn torchruns_own_port_is_left_alone_and_its_nodes_may_name_the_master_differently() {
    let hosts = Host::pair();
    // This stands in for torchrun's own store, which listens on MASTER_PORT.
    let _store = Running::start(&mut hosts[0].command(&BENCH, &by_hand(0, "node09:29500", "t")));
    eventually(|| hosts[0].shell("ss -Hltn").contains(":29500"));
    let master = ["localhost", ADDRESSES[0]];
    let variables =
        |rank| format!("{} MASTER_ADDR={}", launchers(1, rank, 2)[0].1, master[rank / 2]);
    assert_crossed_hosts(&finish_all(start_four(&hosts, &BENCH, variables)));
}

#[test]
#[ignore = "needs root: tests/run netns"]
fn ranks_that_were_started_by_hand_join_two_hosts() {
    let hosts = Host::pair();
    for (host, address) in hosts.iter().zip(["fd00::1", "fd00::2"]) {
        host.shell(&format!("ip address add {address}/64 dev eth0 nodad"));
    }
    for root in ["node09:29400", "10.77.0.1:29400", "[fd00::1]:29400"] {
        assert_crossed_hosts(&finish_all(start_four(&hosts, &BENCH, |rank| {
            by_hand(rank, root, "t")
        })));
    }
}

#[test]
#[ignore = "needs root: tests/run netns"]
fn a_job_moves_past_ports_that_are_taken() {
    let hosts = Host::pair();
    let root = "node09:29400-29403";
    let other_jobs = [1, 2].map(|count| {
        let other_job = Running::start(&mut hosts[0].command(&BENCH, &by_hand(0, root, "other")));
        eventually(|| hosts[0].shell("ss -Hltn").lines().count() == count);
        other_job
    });
    // One of them never answers.
    hosts[0].shell(&format!("kill -STOP {}", other_jobs[0].pid()));
    assert_crossed_hosts(&finish_all(start_four(&hosts, &BENCH, |rank| by_hand(rank, root, "t"))));
    run(&mut hosts[0].command(&BENCH, &by_hand(0, "node09:29400", "t")))
        .assert_failed(1, "set GIN_ROOT to its host and a free port");
}

#[test]
#[ignore = "needs root: tests/run netns"]
fn four_ranks_on_two_hosts_conform() {
    let suite = ["./gin-conformance", "--no-large", "--transport=auto"];
    let hosts = Host::pair();
    let ranks = start_four(&hosts, &suite, |rank| by_hand(rank, "node09:29400", "t"));
    let report = finish_all(ranks).stdout;
    assert!(report.contains("Direct, Tcp, Tcp]") && report.contains(" 0 failed"), "{report}");
}

/// Runs itself as each rank, with files for the application's allgather.
#[test]
#[ignore = "needs root: tests/run netns"]
fn an_applications_allgather_joins_two_hosts_with_direct_paths_within_each() {
    if let (Ok(rank), Ok(files)) = (env::var("TEST_RANK"), env::var("TEST_FILES")) {
        return run_rank(rank.parse().unwrap(), &files);
    }
    let hosts = Host::pair();
    let scratch = Scratch::new();
    let test = this_test();
    let words = test_command_line(&test);
    let start = |rank: usize| {
        let mut command = hosts[rank / 2].command(&words, &format!("TEST_RANK={rank}"));
        Running::start(command.env("TEST_FILES", scratch.path("message")))
    };
    assert_eq!(finish_all((0..4).map(start)).stdout.matches("1 passed").count(), 4);
}

fn run_rank(rank: usize, files: &str) {
    let config = Config::default();
    let mut round = 0;
    let allgather = |mine: &[u8], all: &mut [u8]| {
        round += 1;
        fs::write(format!("{files}-{round}-{rank}"), mine)?;
        for (peer, part) in all.chunks_mut(mine.len()).enumerate() {
            let read = || fs::read(format!("{files}-{round}-{peer}"));
            eventually(|| read().is_ok_and(|bytes| bytes.len() == part.len()));
            part.copy_from_slice(&read()?);
        }
        std::io::Result::Ok(())
    };
    let job = Job::from_allgather(rank, 4, &config, allgather).unwrap();
    assert!(format!("{job:?}").contains(ADDRESSES[0]), "{job:?}");
    let comm = Communicator::connect(&job, &config).unwrap();
    assert_eq!(comm.host_allgather(&[rank as u8]).unwrap(), [[0], [1], [2], [3]]);
    let expected =
        |peer: usize| if peer / 2 == rank / 2 { Transport::Direct } else { Transport::Tcp };
    assert_eq!(comm.placement().paths, [0, 1, 2, 3].map(expected));
    comm.host_barrier().unwrap();
}
