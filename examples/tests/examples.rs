//! Each example checks its own results, so these only run them. `GIN_BACKEND=cuda` takes them to a GPU.

use gin_rt::Job;
use std::process::{Child, Command, Stdio};

fn start(command: &mut Command) -> Child {
    command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

/// Waits for `child`, which must succeed and print `words`.
#[track_caller]
fn expect(child: Child, words: &str) {
    let output = child.wait_with_output().unwrap();
    let stdout = String::from_utf8_lossy(&output.stdout);
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.success() && stdout.contains(words),
        "{}\n{stdout}{stderr}",
        output.status
    );
}

#[track_caller]
fn run(program: &str, words: &str) {
    expect(start(&mut Command::new(program)), words);
}

/// The simulation has two nodes, so that both the direct path and the network are checked for races.
#[track_caller]
fn run_and_simulate(program: &str, words: &str) {
    run(program, words);
    let simulated = [("GIN_BACKEND", "sim"), ("GIN_PRETEND_NODE_SIZE", "2"), ("GIN_SEED", "1")];
    expect(start(Command::new(program).envs(simulated)), words);
}

#[test]
fn ping_pong() {
    run_and_simulate(env!("CARGO_BIN_EXE_ping_pong"), "200 round trips");
}

#[test]
fn ring_allreduce() {
    run_and_simulate(env!("CARGO_BIN_EXE_ring_allreduce"), "the right sums");
}

#[test]
fn all_to_all() {
    run_and_simulate(env!("CARGO_BIN_EXE_all_to_all"), "rank 3 got the right keys");
}

#[test]
fn moe_layer() {
    run(env!("CARGO_BIN_EXE_moe_layer"), "rank 3: experts 6..8");
}

#[test]
fn matmul_reduce_scatter() {
    run(env!("CARGO_BIN_EXE_matmul_reduce_scatter"), "with overlap");
}

#[test]
fn jacobi() {
    run(env!("CARGO_BIN_EXE_jacobi"), "4 ranks converged");
}

#[test]
fn recovery() {
    run_and_simulate(env!("CARGO_BIN_EXE_recovery"), "ranks [0, 2, 3] go on");
}

#[test]
fn recovery_from_the_end_of_a_process() {
    let program = env!("CARGO_BIN_EXE_recovery");
    // This always runs on the CPU, since processes that share a GPU take turns on it.
    let rank = |job: &Job| start(Command::new(program).envs(job.env()).env("GIN_BACKEND", "cpu"));
    let mut ranks = Vec::from_iter(Job::local_processes(3).unwrap().iter().map(rank));
    assert_eq!(ranks.remove(1).wait().unwrap().code(), Some(1));
    for rank in ranks {
        expect(rank, "got the right line");
    }
}
