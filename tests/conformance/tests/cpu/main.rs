//! What can be tested with no GPU and no NIC.

mod blame;
mod exit;
mod failures;
mod faulty_device;
mod ranks;
mod rendezvous;
mod shrinking;

use gin_conformance::stand_in::StandIn;
use gin_rt::{Config, Transport};
use std::process::Command;

/// Runs `gin-conformance`. Returns its standard output and standard error, or both as one text if it
/// fails.
fn run(arguments: &str, variables: &[(&str, &str)]) -> Result<(String, String), String> {
    let output = Command::new(env!("CARGO_BIN_EXE_gin-conformance"))
        .env("GIN_BACKEND", "cpu")
        .args(arguments.split(' '))
        .envs(variables.iter().copied())
        .output()
        .unwrap();
    let [report, warnings] =
        [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    if output.status.success() {
        Ok((report, warnings))
    } else {
        Err(format!("{report}\n{warnings}"))
    }
}

/// Runs the suite, which must pass, use these `paths`, and show a kernel's printed line.
fn conform(arguments: &str, variables: &[(&str, &str)], paths: &str) {
    let (report, _) = run(arguments, variables).unwrap_or_else(|output| panic!("{output}"));
    assert!(report.contains(&format!("paths: [{paths}]")), "{report}");
    assert!(report.contains("[rank 1 block 0 thread 0] waited 30 ms, 0.03 s, 0xff\n"), "{report}");
}

#[test]
fn three_processes_conform_through_the_proxy() {
    conform("--transport=shm --ranks=3 --processes", &[], "Shm, Shm, Shm");
}

/// One test, since the case that passes 4 GiB needs 8 GiB each time.
#[test]
#[ignore = "takes minutes: tests/run long"]
fn two_threads_conform_on_each_path_and_pass_4_gib() {
    for path in ["Direct", "Shm", "Tcp"] {
        conform(&format!("--transport={path}"), &[], &[path; 2].join(", "));
    }
}

#[test]
#[ignore = "takes minutes: tests/run long"]
fn the_whole_suite_passes_in_the_simulator() {
    conform("--backend=sim --no-large --seeds=3", &[], "Sim, Sim");
    conform("--backend=sim --transport=direct --ranks=3", &[], "Direct, Direct, Direct");
}

#[test]
fn the_simulator_conforms_and_finds_no_race_in_the_suite() {
    let slowest = "any_length_and,split_and_queued,gets_are_visible,small_queues,larger_than";
    conform(
        &format!("--backend=sim --ranks=3 --skip={slowest}"),
        &[("GIN_PRETEND_NODE_SIZE", "2")],
        "Direct, Direct, Sim",
    );
}

#[test]
#[ignore = "takes minutes: tests/run long"]
fn three_processes_conform_on_each_other_path() {
    for path in ["Direct", "Tcp"] {
        conform(&format!("--transport={path} --ranks=3 --processes"), &[], &[path; 3].join(", "));
    }
}

const PRETEND: [(&str, &str); 2] = [("GIN_PRETEND_NODE_SIZE", "2"), ("GIN_IB_DISABLE", "1")];

#[test]
fn five_processes_on_three_pretend_nodes_conform() {
    conform("--ranks=5 --processes", &PRETEND, "Direct, Direct, Tcp, Tcp, Tcp");
}

#[test]
fn gpu_memory_that_the_proxy_cannot_touch_conforms_on_each_path() {
    for path in [Transport::Direct, Transport::Shm, Transport::Tcp] {
        StandIn { orders_rdma_writes: true }
            .conform(&Config::default().transport(path), |name| !name.contains("deadline"));
    }
}

/// A barrier of 11 ranks takes two rounds. One of 65 takes three, of which the last has one step.
#[test]
fn barriers_work_on_teams_that_take_several_rounds() {
    for ranks in [11, 65] {
        run(&format!("barriers_on_several_teams --ranks={ranks}"), &[("GIN_SIGNALS", "16")])
            .unwrap();
    }
}

#[test]
fn auto_logs_each_path_and_why() {
    let (_, log) =
        run("address_itself --ranks=4", &[PRETEND[0], PRETEND[1], ("GIN_LOG", "info")]).unwrap();
    let of_rank_0 =
        |words: &str| log.lines().any(|line| line.contains(words) && line.ends_with("rank=0"));
    assert!(of_rank_0("ranks 0 to 1 is direct: it is on this node"), "{log}");
    assert!(of_rank_0("ranks 2 to 3 is tcp: it is on another node"), "{log}");
}

#[test]
fn a_fallback_warns_and_a_setting_makes_it_an_error() {
    for (case, variables, words) in [
        ("address_itself --ranks=3", &PRETEND[..], "back to tcp"),
        ("plain_vector --processes", &[], "staged through host memory"),
    ] {
        let (_, warnings) = run(case, variables).unwrap();
        let has_warned = warnings.lines().any(|it| it.contains("warning") && it.contains(words));
        assert_eq!(has_warned, variables != PRETEND, "pretend nodes need no warning: {warnings}");
        let refused =
            run(case, &[variables, &[("GIN_ALLOW_FALLBACK", "no")]].concat()).unwrap_err();
        assert!(
            refused.contains(words) && refused.contains("GIN_ALLOW_FALLBACK forbids"),
            "{refused}"
        );
    }
    let asked_for = run("address_itself --transport=tcp", &[("GIN_ALLOW_FALLBACK", "0")]);
    assert_eq!(asked_for.unwrap().1, "");
}
