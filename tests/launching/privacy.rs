//! What a job on one host shows to others, and what it leaves behind.

use crate::hosts::Host;
use crate::support::{BENCH, Running, Scratch, eventually, finish_all, launch_script, run};
use rustix::process::{Signal, kill_process_group};
use std::fs;
use std::os::unix::process::CommandExt;

#[test]
#[ignore = "needs root and strace: tests/run netns"]
fn a_job_on_one_host_binds_no_address_but_loopback() {
    let [host, _other] = Host::pair();
    let scratch = Scratch::new();
    let mut scripts =
        vec![r#"./gin run -n 4 "$@""#.to_owned(), r#""$@" --ranks=4 --processes"#.into()];
    scripts.extend((0..4).map(|launcher| launch_script(launcher, 1)));
    // A trace also sees the listeners that live only while the ranks connect.
    let trace = scratch.path("trace");
    for script in scripts {
        for transport in ["auto", "tcp"] {
            let words = [
                "strace",
                "-f",
                "--seccomp-bpf",
                "-ebind",
                "-o",
                &trace,
                "sh",
                "-c",
                &script,
                "sh",
            ];
            run(host.command(&words, &format!("GIN_TRANSPORT={transport}")).args(BENCH)).row();
            let trace = fs::read_to_string(&trace).unwrap();
            let binds: Vec<_> = trace.lines().filter(|line| line.contains("AF_INET")).collect();
            assert!(
                binds.iter().all(|line| line.contains(r#""127.0.0.1""#)),
                "{script}: {binds:#?}"
            );
            assert!(transport != "tcp" || !binds.is_empty(), "the trace has missed them");
        }
    }
}

#[test]
#[ignore = "needs root: tests/run netns"]
fn another_user_cannot_join_on_one_host_even_with_the_token() {
    let [host, _other] = Host::pair();
    let variables = |rank| format!("GIN_RANK={rank} GIN_WORLD_SIZE=4 GIN_ROOT=@job GIN_TOKEN=t");
    let start = |rank| Running::start(&mut host.command(&BENCH, &variables(rank)));
    let first = start(0);
    eventually(|| host.shell("ss -Hlx").contains("@job"));
    // It runs the program by descriptor, since that user may have no access to the build directory.
    let as_nobody = r#"exec setpriv --reuid=65534 /proc/self/fd/3 "$@" 3<"$0""#;
    let mut intruder = host.command(&["sh", "-c", as_nobody], &variables(1));
    run(intruder.args(BENCH).env("GIN_TIMEOUT", "300ms")).assert_failed(1, "another user");
    finish_all([first, start(1), start(2), start(3)]).row();
}

#[test]
#[ignore = "needs root: tests/run netns"]
fn a_killed_job_leaves_no_file_and_no_socket() {
    let [host, _other] = Host::pair();
    host.shell("mount -t tmpfs none /dev/shm; mount -t tmpfs none /tmp");
    let endless = format!("--sizes={}", ["8"; 10_000].join(","));
    for transport in ["direct", "shm", "tcp"] {
        let words = ["./gin", "run", "-n2", "./gin", "bench", "put-latency", "--json", &endless];
        let mut command = host.command(&words, &format!("GIN_TRANSPORT={transport}"));
        let mut job = Running::start(command.process_group(0));
        let mut lines = job.lines();
        assert_eq!(lines.take(1).len(), 1, "{transport}");
        kill_process_group(job.pid(), Signal::KILL).unwrap();
        assert_eq!(job.finish().code, None);
        assert_eq!(host.shell("find /dev/shm /tmp -mindepth 1; ss -Hltx"), "");
    }
}
