//! Tests of reading a job from environments as the launchers give them, cut down to what matters.

use super::*;

const TORCHRUN: &str = "RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 MASTER_ADDR=head \
    MASTER_PORT=29500 TORCHELASTIC_RUN_ID=none TORCHELASTIC_RESTART_COUNT=0";
const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1 \
    OMPI_COMM_WORLD_LOCAL_SIZE=2 PMIX_NAMESPACE=prterun-head-17729@1";
const HYDRA: &str = "PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2";
const SRUN: &str = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=3 SLURM_LOCALID=1 SLURM_NODEID=1 \
    SLURM_NTASKS=64 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST=n[09-10]";
const SBATCH: &str = "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=64";
/// The step in which mpirun's daemon or torchrun runs, as the only task on its node.
const OUTER_STEP: &str = "SLURM_JOB_ID=7 SLURM_STEP_ID=1 SLURM_PROCID=0 SLURM_LOCALID=0 \
    SLURM_STEP_NUM_TASKS=1 SLURM_STEP_NUM_NODES=1 SLURM_STEP_NODELIST=n10";
/// Each launcher reads only its own of these.
const ONE_NODE: &str =
    "LOCAL_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=4 MPI_LOCALNRANKS=4 SLURM_STEP_NUM_NODES=1";

/// Later assignments win.
fn variables(parts: &[&str]) -> Variables {
    let assignments = parts.iter().flat_map(|part| part.split_whitespace());
    assignments.map(|assignment| assignment.split_once('=').unwrap()).collect()
}

fn job_in(parts: &[&str]) -> Job {
    job(&variables(parts)).unwrap()
}

fn error_in(parts: &[&str]) -> String {
    job(&variables(parts)).unwrap_err().to_string()
}

/// The rank, the world size and the local rank.
fn place(job: &Job) -> (usize, usize, Option<usize>) {
    (job.rank, job.world, job.local_rank)
}

fn root_and_token(parts: &[&str]) -> (String, String) {
    let job = job_in(parts);
    (job.root.to_string(), job.token.text().into())
}

#[test]
fn one_node_needs_no_settings_and_no_port() {
    for launcher in [TORCHRUN, OPEN_MPI, HYDRA, SRUN] {
        let job = job_in(&[launcher, ONE_NODE]);
        assert_eq!(place(&job), (3, 4, Some(1)));
        assert!(matches!(job.root, Root::Local(_)), "{job:?}");
    }
}

#[test]
fn several_nodes_meet_on_the_host_that_the_launcher_names() {
    for (launcher, host) in [(TORCHRUN, "head:2"), (SRUN, "n09:2")] {
        assert!(root_and_token(&[launcher]).0.starts_with(host));
    }
    assert!(root_and_token(&[TORCHRUN, "MASTER_ADDR=fd00::1"]).0.starts_with("[fd00::1]:2"));
}

#[test]
fn a_launcher_that_leaves_something_out_gets_its_own_flag_named() {
    for (parts, words) in [
        (&[OPEN_MPI][..], "`-x GIN_ROOT=HOST:PORT`"),
        (&[HYDRA], "`-genv GIN_ROOT=HOST:PORT`"),
        (&["PMI_ID=1 MPI_LOCALNRANKS=2"], "`-genv GIN_WORLD_SIZE=N`"),
        (&["PMI_RANK=1 PMI_SIZE=2"], "`export GIN_ROOT=HOST:PORT`"),
        (&[SRUN, "SLURM_PROCID=0"], "export GIN_ROOT"),
    ] {
        assert!(error_in(parts).contains(words), "{}", error_in(parts));
    }
}

#[test]
fn a_bad_value_names_its_variable() {
    for (launcher, bad) in [
        (TORCHRUN, "RANK=4"),
        (TORCHRUN, "WORLD_SIZE=0"),
        (TORCHRUN, "LOCAL_RANK=-1"),
        (TORCHRUN, "GIN_ROOT=head"),
        (TORCHRUN, "GIN_LOCAL_RANK=one"),
        (OPEN_MPI, "GIN_WORLD_SIZE=2"),
        (SRUN, "SLURM_STEP_NODELIST=n[09"),
    ] {
        let message = error_in(&[launcher, bad]);
        assert!(message.contains(bad.split('=').next().unwrap()), "{message}");
    }
}

#[test]
fn the_innermost_launcher_counts() {
    let outer_mpirun = "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2";
    for parts in [
        [SBATCH, TORCHRUN],
        [OUTER_STEP, TORCHRUN],
        [outer_mpirun, TORCHRUN],
        [OUTER_STEP, OPEN_MPI],
        [OUTER_STEP, HYDRA],
        ["RANK=0 WORLD_SIZE=64 MASTER_ADDR=head MASTER_PORT=1", SRUN],
    ] {
        assert_eq!(place(&job_in(&[parts[0], parts[1], "GIN_ROOT=n:1"])), (3, 4, Some(1)));
    }
    // mpirun starts the ranks on its own node by itself, and the others through srun.
    assert_eq!(
        root_and_token(&[SBATCH, OPEN_MPI, "GIN_ROOT=n:1"]),
        root_and_token(&[OUTER_STEP, OPEN_MPI, "GIN_ROOT=n:1"])
    );
    assert_eq!(root_and_token(&[SRUN, "PMI_RANK=3 PMI_SIZE=4"]), root_and_token(&[SRUN]));
}

#[test]
fn a_plain_program_in_an_allocation_is_not_a_rank() {
    for extra in ["", "SLURM_STEP_ID=4294967290", "SLURM_STEPID=-6", "GIN_ROOT=n:1 GIN_TOKEN=t"] {
        assert!(!has_job(&variables(&[SBATCH, extra])), "{extra}");
        assert!(error_in(&[SBATCH, extra]).contains("srun"));
    }
}

#[test]
fn our_variables_override_the_launchers() {
    let by_hand = "GIN_RANK=5 GIN_WORLD_SIZE=8 GIN_ROOT=n:1";
    assert_eq!(place(&job_in(&[TORCHRUN, by_hand])), (5, 8, None));
    assert_eq!(root_and_token(&[TORCHRUN, by_hand]), root_and_token(&[by_hand]));
    assert_eq!(place(&job_in(&[SRUN, "GIN_RANK=2 GIN_WORLD_SIZE=4"])), (2, 4, Some(1)));
    assert_eq!(place(&job_in(&[SRUN, "GIN_LOCAL_RANK=0"])), (3, 4, Some(0)));
    assert_eq!(root_and_token(&[SRUN, "GIN_ROOT=n:1 GIN_TOKEN=t"]), ("n:1".into(), "t".into()));
    assert_ne!(root_and_token(&[SRUN, "GIN_TOKEN=t"]).1, root_and_token(&[SRUN, "GIN_TOKEN=u"]).1);
}

#[test]
fn other_jobs_and_earlier_attempts_have_another_root_and_token() {
    for (launcher, other) in [
        (TORCHRUN, "MASTER_PORT=29501"),
        (TORCHRUN, "TORCHELASTIC_RUN_ID=other"),
        (TORCHRUN, "TORCHELASTIC_RESTART_COUNT=1"),
        (OPEN_MPI, "PMIX_NAMESPACE=prterun-head-17730@1"),
        (SRUN, "SLURM_STEP_ID=1"),
        (SRUN, "SLURM_RESTART_COUNT=1"),
    ] {
        let [ours, theirs] =
            ["", other].map(|extra| root_and_token(&[launcher, ONE_NODE, "GIN_TOKEN=t", extra]));
        assert!(ours.0 != theirs.0 && ours.1 != theirs.1, "{other}");
    }
}

#[test]
fn torchrun_nodes_meet_although_they_count_restarts_apart() {
    assert_eq!(
        root_and_token(&[TORCHRUN]),
        root_and_token(&[TORCHRUN, "TORCHELASTIC_RESTART_COUNT=1"])
    );
}

#[test]
fn only_a_random_identity_or_a_given_token_counts_as_secret() {
    for (launcher, extra, guessable) in [
        (TORCHRUN, "", true),
        (TORCHRUN, "TORCHELASTIC_RUN_ID=a-long-name-that-somebody-chose-by-hand", true),
        (TORCHRUN, "TORCHELASTIC_RUN_ID=0b1f6a52-7c1e-4a5b-9d38-6f0c2e9b7a41", false),
        (OPEN_MPI, "", true),
        (
            OPEN_MPI,
            "OMPI_MCA_orte_precondition_transports=1eebea030d38a968-f3aeacdd3427ff24",
            false,
        ),
        (SRUN, "", true),
        (SRUN, "GIN_TOKEN=t", false),
    ] {
        let job = job_in(&[launcher, extra, "GIN_ROOT=n:1"]);
        assert_eq!(job.token.is_guessable(), guessable, "{launcher} {extra}");
    }
}

#[test]
fn a_jobs_variables_give_the_same_job() {
    let job = job_in(&[SRUN]);
    let text: Vec<_> = job.env().map(|(name, value)| format!("{name}={value}")).collect();
    assert_eq!(place(&job_in(&[&text.join(" ")])), place(&job));
    assert_eq!(root_and_token(&[&text.join(" ")]), root_and_token(&[SRUN]));
}

#[test]
fn a_master_on_loopback_can_be_reached_by_its_other_names() {
    for master in ["127.0.0.1", "localhost", "::1"] {
        let script = format!("RANK=1 WORLD_SIZE=2 MASTER_ADDR={master} MASTER_PORT=29500");
        let [own, other] = ["", "MASTER_ADDR=head"].map(|extra| root_and_token(&[&script, extra]));
        assert!(matches!(job_in(&[&script]).root, Root::Tcp { everywhere: true, .. }), "{master}");
        assert_eq!((own.0.rsplit(':').next(), own.1), (other.0.rsplit(':').next(), other.1));
    }
}

#[test]
fn jobs_that_share_a_token_and_a_range_of_ports_stay_apart() {
    let given = "GIN_ROOT=n09:29400-29415 GIN_TOKEN=shared";
    assert_ne!(
        root_and_token(&[SRUN, given]).1,
        root_and_token(&[SRUN, given, "SLURM_STEP_ID=1"]).1
    );
}
