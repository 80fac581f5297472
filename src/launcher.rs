//! How `gin bench` and the conformance suite get their ranks: by joining a launcher's job, or by
//! starting threads or processes of their own.

use gin_host::{Error, ErrorKind, Job, Monitor, Result, Setup, run_setups};
use rustix::process::{Signal, set_parent_process_death_signal};
use std::env;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

/// The ranks that run in this process, and the processes that it started for the other ranks.
pub struct Ranks {
    jobs: Vec<Job>,
    /// The processes of ranks 1 and up, if this process started them.
    children: Vec<Child>,
}

/// Raises `CUDA_DEVICE_MAX_CONNECTIONS` if the ranks will be threads of this process, so that their streams
/// do not share hardware queues. It keeps a value that the user has set.
///
/// A process with one rank needs no more than CUDA's default, and MPS would run out of queues if many
/// clients asked for more. `processes` is as for [`Ranks::start`].
///
/// # Safety
/// No other thread is running.
pub unsafe fn reserve_cuda_queues(processes: bool) {
    let is_one_of_a_job = Job::is_in_env() && Job::from_env().is_ok_and(|job| job.world_size() > 1);
    if !processes && !is_one_of_a_job && env::var_os("CUDA_DEVICE_MAX_CONNECTIONS").is_none() {
        // SAFETY: the caller's contract.
        unsafe { env::set_var("CUDA_DEVICE_MAX_CONNECTIONS", "32") };
    }
}

impl Ranks {
    /// The number of ranks to pass to `start`, given the user's `--ranks`.
    pub fn count(requested: Option<usize>) -> Result<usize> {
        if !Job::is_in_env() {
            return Ok(requested.unwrap_or(2));
        }
        match (requested, Job::from_env()?.world_size()) {
            // A launcher's only task, as under `srun -n 1`, may start ranks of its own.
            (Some(requested), 1) => Ok(requested),
            (Some(requested), world) if requested != world => Err(Error::new(
                ErrorKind::InvalidInput,
                format_args!("--ranks is {requested}, but the job has {world} ranks; leave it out"),
            )),
            (_, world) => Ok(world),
        }
    }

    /// Joins the environment's job if it has `count` ranks. Otherwise starts `count` ranks: threads, or this
    /// process and copies of it with the same arguments.
    pub fn start(count: usize, processes: bool) -> Result<Self> {
        let jobs = match Job::is_in_env().then(Job::from_env).transpose()? {
            Some(job) if job.world_size() == count => vec![job],
            _ => Job::local(count)?,
        };
        let mut ranks = Self { jobs, children: Vec::new() };
        if processes {
            for job in ranks.jobs.split_off(1) {
                let failed = |why| {
                    Error::new(
                        ErrorKind::Setup,
                        format_args!("starting rank {}: {why}", job.rank()),
                    )
                };
                ranks.children.push(spawn(&job).map_err(failed)?);
            }
        }
        Ok(ranks)
    }

    /// Whether rank 0 is in this process.
    pub fn has_root(&self) -> bool {
        self.jobs[0].rank() == 0
    }

    pub fn world_size(&self) -> usize {
        self.jobs[0].world_size()
    }

    /// Runs `body` for each rank of this process, on a thread of its own. If one fails, or a child
    /// process does, the others are aborted.
    pub fn run<T: Send>(
        &mut self,
        setup: impl Fn(&Job) -> Setup,
        body: impl Fn(Setup) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let setups: Vec<_> = self.jobs.iter().map(setup).collect();
        let monitor = setups[0].monitor();
        let children = &mut self.children;
        std::thread::scope(|scope| {
            let (running, ended) = mpsc::channel::<()>();
            let watcher = scope.spawn(move || abort_if_a_child_fails(children, &monitor, &ended));
            let result = run_setups(setups, |_, setup| body(setup));
            drop(running);
            match (result, watcher.join()) {
                (Err(error), Ok(Err(cause))) => {
                    Err(Error::new(error.kind(), format_args!("{cause}, so {error}")))
                }
                (result, _) => result,
            }
        })
    }

    /// Waits for the child processes, for at most `limit`, and fails if any of them did.
    pub fn finish(mut self, limit: Duration) -> Result<()> {
        let end = Instant::now() + limit;
        while !all_succeeded(&mut self.children)? {
            if Instant::now() >= end {
                return Err(Error::new(ErrorKind::Timeout, "a rank's process has not exited"));
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        Ok(())
    }
}

impl Drop for Ranks {
    fn drop(&mut self) {
        // Each child gets a moment to say why it is failing, and to end its kernels, before it is killed.
        let end = Instant::now() + Duration::from_secs(1);
        for child in &mut self.children {
            while matches!(child.try_wait(), Ok(None)) && Instant::now() < end {
                std::thread::sleep(Duration::from_millis(5));
            }
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

/// Starts this program again as the rank of `job`. It is killed if this process dies.
fn spawn(job: &Job) -> std::io::Result<Child> {
    let mut command = Command::new(env::current_exe()?);
    // If the program is Python, it finds its virtual environment by the name that it was started with.
    let mut args = env::args_os();
    command.arg0(args.next().unwrap_or_default()).args(args).envs(job.env()).stdin(Stdio::null());
    // SAFETY: the hook makes one system call and allocates nothing.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
    command.spawn()
}

/// Whether all the children have exited. It is an error if one has failed.
fn all_succeeded(children: &mut [Child]) -> Result<bool> {
    let mut all_exited = true;
    for (child, rank) in children.iter_mut().zip(1..) {
        match child.try_wait() {
            Ok(Some(status)) if !status.success() => {
                return Err(Error::new(
                    ErrorKind::Setup,
                    format_args!("the process of rank {rank} ended with {status}"),
                ));
            }
            Ok(None) => all_exited = false,
            _ => {}
        }
    }
    Ok(all_exited)
}

/// Polls the children until the sender of `ended` is dropped, and aborts `monitor`'s rank if one of them
/// fails.
fn abort_if_a_child_fails(
    children: &mut [Child],
    monitor: &Monitor,
    ended: &mpsc::Receiver<()>,
) -> Result<()> {
    while ended.recv_timeout(Duration::from_millis(50)) == Err(RecvTimeoutError::Timeout) {
        if let Err(error) = all_succeeded(children) {
            monitor.abort();
            return Err(error);
        }
    }
    Ok(())
}
