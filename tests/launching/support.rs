//! Starting ranks, and reading what they print.

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use std::io::{BufRead, BufReader, Read};
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Command, Output, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

pub const GIN: &str = env!("CARGO_BIN_EXE_gin");
/// A short benchmark between the first and the last of four ranks.
pub const BENCH: [&str; 8] =
    [GIN, "bench", "put-latency", "--pair=0,3", "--sizes=8", "--iters=5", "--warmup=0", "--json"];

/// The command `words`, whose environment has `variables`, given as `A=1 B=2`, and none that a launcher
/// of the tests themselves has set.
pub fn command(words: &[&str], variables: &str) -> Command {
    let mut command = Command::new(words[0]);
    command.args(&words[1..]).env_clear();
    for name in ["PATH", "HOME", "LD_LIBRARY_PATH"] {
        if let Some(value) = std::env::var_os(name) {
            command.env(name, value);
        }
    }
    command.env("GIN_BACKEND", "cpu");
    command.envs(variables.split_whitespace().map(|each| each.split_once('=').unwrap()));
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// Each launcher's name, and the variables that it gives `rank` of four. Each node has `per_node` ranks,
/// and the first node is called `node09`. `job` tells jobs apart.
pub fn launchers(job: u32, rank: usize, per_node: usize) -> [(&'static str, String); 4] {
    let node = rank / per_node;
    let local = rank % per_node;
    let nodes = 4 / per_node;
    let list = if nodes == 1 { "node09" } else { "node[09-10]" };
    let torchrun = format!(
        "RANK={rank} WORLD_SIZE=4 LOCAL_RANK={local} LOCAL_WORLD_SIZE={per_node} GROUP_RANK={node} \
         MASTER_ADDR=node09 MASTER_PORT=29500 TORCHELASTIC_RUN_ID=job{job} TORCHELASTIC_RESTART_COUNT=0"
    );
    let open_mpi = format!(
        "OMPI_COMM_WORLD_RANK={rank} OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK={local} \
         OMPI_COMM_WORLD_LOCAL_SIZE={per_node} PMIX_NAMESPACE=prterun-node09-{job}@1 \
         PMIX_SERVER_URI2=prterun-node09-{job}@0.{node}"
    );
    let hydra =
        format!("PMI_RANK={rank} PMI_SIZE=4 MPI_LOCALRANKID={local} MPI_LOCALNRANKS={per_node}");
    let srun = format!(
        "SLURM_JOB_ID={job} SLURM_STEP_ID=0 SLURM_PROCID={rank} SLURM_LOCALID={local} \
         SLURM_NODEID={node} SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NUM_NODES={nodes} SLURM_STEP_NODELIST={list}"
    );
    [("torchrun", torchrun), ("Open MPI", open_mpi), ("Hydra", hydra), ("srun", srun)]
}

/// A shell script that starts its arguments as the four ranks of `job` on one node, with the variables of
/// the launcher that has this index in [`launchers`].
pub fn launch_script(launcher: usize, job: u32) -> String {
    let mut script = String::new();
    for rank in 0..4 {
        let (_, variables) = &launchers(job, rank, 4)[launcher];
        script += &format!(r#"env {variables} "$@" & "#);
    }
    script + "wait"
}

/// The command line that runs only the test `name` of this program, which is how tests start ranks.
pub fn test_command_line(name: &str) -> [&str; 5] {
    static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| std::env::current_exe().unwrap());
    [PROGRAM.to_str().unwrap(), "--exact", name, "--nocapture", "--include-ignored"]
}

/// The name of the calling test, after which the test harness names its thread.
pub fn this_test() -> String {
    std::thread::current().name().unwrap().to_owned()
}

/// A number that no other test has, in this process or another.
pub fn unique() -> u32 {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    std::process::id() * 256 + NEXT.fetch_add(1, Ordering::Relaxed) as u32
}

/// A child process, which is killed if it is dropped before it has finished.
pub struct Running(Option<Child>);

impl Running {
    pub fn start(command: &mut Command) -> Self {
        Self(Some(command.spawn().unwrap_or_else(|why| panic!("{command:?}: {why}"))))
    }

    pub fn child(&mut self) -> &mut Child {
        self.0.as_mut().unwrap()
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(self.0.as_ref().unwrap())
    }

    #[track_caller]
    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    pub fn has_exited(&mut self) -> bool {
        self.child().try_wait().unwrap().is_some()
    }

    /// Takes its standard output, to read while it runs.
    pub fn lines(&mut self) -> Lines {
        Lines(BufReader::new(self.child().stdout.take().unwrap()))
    }

    /// Closes its input, and waits until every process that shares its output has exited.
    pub fn finish(mut self) -> Finished {
        let Output { status, stdout, stderr } = self.0.take().unwrap().wait_with_output().unwrap();
        let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8_lossy(&bytes).into());
        Finished { code: status.code(), stdout, stderr }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(child) = &mut self.0 {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

/// The standard output of a running process.
pub struct Lines(BufReader<ChildStdout>);

impl Lines {
    /// The next `count` lines, sorted, since ranks print in any order.
    pub fn take(&mut self, count: usize) -> Vec<String> {
        let mut lines: Vec<_> = (&mut self.0).lines().take(count).map(Result::unwrap).collect();
        lines.sort();
        lines
    }

    /// Everything else, up to the end.
    pub fn rest(mut self) -> String {
        let mut rest = String::new();
        self.0.read_to_string(&mut rest).unwrap();
        rest
    }
}

/// The exit status and the output of a process.
#[derive(Debug)]
pub struct Finished {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

pub fn run(command: &mut Command) -> Finished {
    Running::start(command).finish()
}

impl Finished {
    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert_eq!(self.code, Some(0), "{}\n{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn assert_failed(&self, code: i32, words: &str) {
        assert!(self.code == Some(code) && self.stderr.contains(words), "{self:?}");
    }

    /// The one row of [`BENCH`], which shows that all four ranks took part.
    #[track_caller]
    pub fn row(&self) -> Value {
        let row: Value = serde_json::from_str(&self.stdout).unwrap_or_else(|_| panic!("{self:?}"));
        assert_eq!([&row["ranks"], &row["wrong"]], [4, 0]);
        row
    }
}

/// Waits for the processes of a job, all of which must succeed. Returns their output, joined.
#[track_caller]
pub fn finish_all(ranks: impl IntoIterator<Item = Running>) -> Finished {
    // The iterator may start the ranks, and all must be running before the first can finish.
    let ranks: Vec<_> = ranks.into_iter().collect();
    let ranks: Vec<_> = ranks.into_iter().map(Running::finish).collect();
    assert!(ranks.iter().all(|rank| rank.code == Some(0)), "{ranks:#?}");
    let (stdout, stderr) = ranks.into_iter().map(|rank| (rank.stdout, rank.stderr)).unzip();
    Finished { code: Some(0), stdout, stderr }
}

/// Polls until `holds` returns true, and fails after a minute.
#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    let end = Instant::now() + Duration::from_secs(60);
    while !holds() {
        assert!(Instant::now() < end, "the condition did not come true in time");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// A temporary directory, which is removed when this is dropped.
pub struct Scratch(pub tempfile::TempDir);

impl Scratch {
    pub fn new() -> Self {
        Self(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap())
    }

    /// The path of `name` in it.
    pub fn path(&self, name: &str) -> String {
        self.0.path().join(name).to_str().unwrap().into()
    }
}
