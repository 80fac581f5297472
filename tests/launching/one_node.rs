//! Launchers' environments on one node, which need no settings.

use crate::support::{
    BENCH, GIN, Running, command, finish_all, launch_script, launchers, run, unique,
};
use gin_rt::{Communicator, Config, Job};

#[test]
fn two_jobs_of_one_launcher_run_at_once() {
    for launcher in 0..4 {
        // Each job has a shell in place of its launcher. Only that parent process tells Hydra's jobs apart.
        let start_job = |job| {
            let script = launch_script(launcher, job);
            Running::start(command(&["sh", "-c", &script, "sh"], "").args(BENCH))
        };
        for job in [unique(), unique()].map(start_job) {
            let finished = job.finish();
            assert_eq!(finished.row()["same_host"], true);
            assert!(!finished.stderr.contains("GIN_TOKEN"), "{finished:?}");
        }
    }
}

#[test]
fn restarted_workers_do_not_connect_to_those_of_the_attempt_before() {
    let job = unique();
    let start = |restarts, rank| {
        let [(_, variables), ..] = launchers(job, rank, 4);
        Running::start(command(&BENCH, &variables).env("TORCHELASTIC_RESTART_COUNT", restarts))
    };
    let mut stale = [0, 1].map(|rank| start("0", rank));
    finish_all([3, 2, 1, 0].map(|rank| start("1", rank))).row();
    assert!(stale.iter_mut().all(|rank| !rank.has_exited()));
}

#[test]
fn a_batch_script_or_a_launchers_only_task_starts_its_own_ranks() {
    let batch = "SLURM_JOB_ID=1 SLURM_PROCID=0 SLURM_NTASKS=8 GIN_ROOT=localhost:1";
    for variables in [batch, "SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1"] {
        run(command(&BENCH, variables).arg("--ranks=4")).succeeded().row();
    }
}

#[test]
fn a_number_of_ranks_that_is_not_the_launchers_is_refused() {
    let [(_, variables), ..] = launchers(unique(), 0, 4);
    run(command(&BENCH, &variables).arg("--ranks=5")).assert_failed(2, "the job has 4 ranks");
}

#[test]
fn many_wrong_tokens_are_logged_once() {
    let root = format!("@gin-rt-test-{}", unique());
    let start = |rank| {
        let variables = format!("GIN_RANK={rank} GIN_WORLD_SIZE=2 GIN_ROOT={root} GIN_TOKEN=t");
        Running::start(&mut command(&[GIN, "bench", "get-latency", "--iters=1"], &variables))
    };
    let first = start(0);
    for _ in 0..20 {
        let stranger = Job::new(1, 2, &root, "guess").unwrap();
        let error = Communicator::connect(&stranger, &Config::default()).unwrap_err();
        assert!(error.to_string().contains("another token"), "{error}");
    }
    assert_eq!(finish_all([first, start(1)]).stderr.matches("another token").count(), 1);
}
