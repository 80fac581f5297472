//! Real mpirun, with a stand-in for ssh that enters the other host's namespaces.

use crate::hosts::{Host, assert_crossed_hosts};
use crate::support::{BENCH, Running, Scratch, run};
use std::fs;
use std::os::unix::fs::PermissionsExt;

/// Runs jobs under `launcher`: two at once on one host, one on two hosts, and one on two hosts without
/// GIN_ROOT, which must fail with `advice`.
///
/// `two_host_flags` must end with the flag that takes the path of ssh. `root_flags` pass GIN_ROOT to
/// every rank.
fn check(launcher: &[&str], two_host_flags: &[&str], root_flags: &[&str], advice: &str) {
    let [first, second] = Host::pair();
    let scratch = Scratch::new();
    // Hydra can die of SIGPIPE, with no output, if it forwards the end of input to a job that is over.
    let (input, _kept_open) = std::io::pipe().unwrap();
    let launch = |flags: &[&[&str]]| {
        let mut command =
            first.command(&[launcher, &flags.concat(), &["-n", "4"], &BENCH].concat(), "");
        command.env("TMPDIR", scratch.0.path()).stdin(input.try_clone().unwrap());
        command
    };
    for job in [(); 2].map(|()| Running::start(&mut launch(&[]))) {
        assert_eq!(job.finish().succeeded().row()["same_host"], true);
    }

    let ssh = scratch.path("ssh");
    let enter = format!(r#"exec nsenter -m -n -u -t {} sh -c "$*""#, second.holder);
    fs::write(
        &ssh,
        format!("#!/bin/sh\nwhile [ \"$1\" != node10 ]; do shift; done; shift\n{enter}\n"),
    )
    .unwrap();
    fs::set_permissions(&ssh, fs::Permissions::from_mode(0o755)).unwrap();
    let two_host_flags = [two_host_flags, &[&ssh]].concat();
    assert_crossed_hosts(&run(&mut launch(&[&two_host_flags, root_flags])).succeeded());
    let refused = run(&mut launch(&[&two_host_flags]));
    assert!(refused.code != Some(0) && refused.stderr.contains(advice), "{refused:?}");
}

fn check_open_mpi(mpirun: &str, ssh_setting: [&str; 2]) {
    check(
        &[mpirun, "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"],
        &[&["-H", "node09:2,node10:2"], &ssh_setting[..]].concat(),
        &["-x", "GIN_ROOT=node09:29400"],
        "-x GIN_ROOT=HOST:PORT",
    );
}

#[test]
#[ignore = "needs root and Open MPI: tests/run netns"]
fn open_mpi_4_starts_jobs_on_one_host_and_on_two() {
    check_open_mpi("mpirun.openmpi", ["--mca", "plm_rsh_agent"]);
}

#[test]
#[ignore = "needs root and Open MPI: tests/run netns"]
fn open_mpi_5_starts_jobs_on_one_host_and_on_two() {
    let mpirun = std::env::var("MPIRUN_5").expect("MPIRUN_5 is the path of Open MPI 5's mpirun");
    check_open_mpi(&mpirun, ["--prtemca", "plm_ssh_agent"]);
}

#[test]
#[ignore = "needs root and MPICH: tests/run netns"]
fn hydra_starts_jobs_on_one_host_and_on_two() {
    check(
        &["mpiexec.hydra"],
        &["-hosts", "node09:2,node10:2", "-launcher", "ssh", "-launcher-exec"],
        &["-genv", "GIN_ROOT=node09:29400"],
        "-genv GIN_ROOT=HOST:PORT",
    );
}
