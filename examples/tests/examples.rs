//! Each example checks its own results, so these only run them. `GIN_BACKEND=cuda` takes them to a GPU.

use gin_rt::Job;
use std::process::{Child, Command, Stdio};

fn start(command: &mut Command) -> Child {
    command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

fn expect(child: Child, words: &str) {
    let output = child.wait_with_output().unwrap();
    let [out, errors] = [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(output.status.success() && out.contains(words), "{}\n{out}{errors}", output.status);
}

macro_rules! examples {
    ($($name:ident prints $words:literal $(and is $simulated:ident)?;)*) => {$(
        #[test]
        fn $name() {
            let mut command = Command::new(env!(concat!("CARGO_BIN_EXE_", stringify!($name))));
            expect(start(&mut command), $words);
            $(expect(start($simulated(&mut command)), $words);)?
        }
    )*};
}

/// Two nodes, so that both the direct path and the network are checked for races.
fn simulated(command: &mut Command) -> &mut Command {
    command.envs([("GIN_BACKEND", "sim"), ("GIN_PRETEND_NODE_SIZE", "2"), ("GIN_SEED", "1")])
}

examples! {
    ping_pong prints "200 round trips" and is simulated;
    ring_allreduce prints "the right sums" and is simulated;
    all_to_all prints "rank 3 got the right keys" and is simulated;
    moe_layer prints "rank 3: experts 6..8";
    matmul_reduce_scatter prints "with overlap";
    jacobi prints "4 ranks converged";
    recovery prints "ranks [0, 2, 3] go on" and is simulated;
}

#[test]
fn recovery_from_the_end_of_a_process() {
    let program = env!("CARGO_BIN_EXE_recovery");
    // Processes would take turns on a GPU.
    let rank = |job: &Job| start(Command::new(program).envs(job.env()).env("GIN_BACKEND", "cpu"));
    let mut ranks = Vec::from_iter(Job::local_processes(3).unwrap().iter().map(rank));
    assert_eq!(ranks.remove(1).wait().unwrap().code(), Some(1));
    for rank in ranks {
        expect(rank, "got the right line");
    }
}
