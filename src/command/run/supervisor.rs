//! The supervisor: the process that starts the ranks, and ends them all when too many have failed.

use super::descendants::{Exit, adopt_orphans, reap, signal_each, terminate_all};
use super::signals::{Event, Signals};
use crate::Job;
use crate::command::console::print_message;
use rustix::process::{Pid, Signal, getpid, getppid, set_parent_process_death_signal, setsid};
use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

/// The ranks' processes.
#[derive(Default)]
struct Ranks {
    /// The rank of each process that has not ended.
    running: HashMap<Pid, usize>,
    /// The processes to which a `SIGTERM` has been forwarded.
    sent_sigterm: HashSet<Pid>,
}

/// Runs `command` once for each of `jobs`, for as long as `parent` lives. Returns the exit status.
pub fn supervise(
    command: &[OsString],
    jobs: &[Job],
    allowed_failures: usize,
    grace: Duration,
    signals: &Signals,
    parent: Pid,
) -> io::Result<u8> {
    adopt_orphans()?;
    // This only has to end the wait in `Ranks::wait`, which then sees that the parent has changed.
    set_parent_process_death_signal(Some(Signal::CHILD))?;
    let mut ranks = Ranks::default();
    let started = jobs.iter().try_for_each(|job| ranks.start(command, job, signals));
    // The ranks stay in the user's process group, so that the terminal's input and Ctrl-C reach them.
    // The supervisor leaves it, so as to outlive a `SIGKILL` to the whole group.
    let _ = setsid();
    let code = match started {
        Ok(()) => ranks.wait(allowed_failures, signals, parent),
        Err(code) => code,
    };
    terminate_all(signals, grace, &ranks.pids(), ranks.sent_sigterm);
    Ok(code)
}

impl Ranks {
    fn pids(&self) -> Vec<Pid> {
        self.running.keys().copied().collect()
    }

    /// Starts one rank. If that fails, it says why, and the error is the status that a shell would
    /// report.
    fn start(&mut self, argv: &[OsString], job: &Job, signals: &Signals) -> Result<(), u8> {
        let mut command = Command::new(&argv[0]);
        let signals = *signals;
        let supervisor = getpid();
        command.args(&argv[1..]).envs(job.env());
        if job.rank() != 0 {
            command.stdin(Stdio::null());
        }
        let before_exec = move || {
            signals.unblock();
            set_parent_process_death_signal(Some(Signal::KILL))?;
            // If the supervisor died before that call, the signal will never come.
            if getppid() == Some(supervisor) { Ok(()) } else { Err(ErrorKind::Interrupted.into()) }
        };
        // SAFETY: the hook only makes system calls, and allocates nothing.
        let spawned = unsafe { command.pre_exec(before_exec) }.spawn();
        let child = spawned.map_err(|why| {
            let (code, remedy) = match why.kind() {
                ErrorKind::NotFound => (127, "; give its path, or put it on PATH"),
                ErrorKind::PermissionDenied => (126, "; it must be an executable file"),
                _ => (126, ""),
            };
            let program = argv[0].display();
            let rank = job.rank();
            print_message(format_args!("cannot start `{program}` as rank {rank}: {why}{remedy}"));
            code
        })?;
        self.running.insert(Pid::from_child(&child), job.rank());
        Ok(())
    }

    /// Waits until all ranks have ended, more than `allowed_failures` have failed, or `parent` is gone.
    /// Returns the exit status.
    fn wait(&mut self, mut allowed_failures: usize, signals: &Signals, parent: Pid) -> u8 {
        while !self.running.is_empty() {
            if getppid() != Some(parent) {
                return 1;
            }
            let first_to_end = match signals.next(None) {
                Event::Child(first) => first,
                Event::Forward(signal) => {
                    self.forward(signal);
                    continue;
                }
                Event::Nothing => continue,
            };
            // If several have ended, the first is reaped first, since it may have made the others fail.
            for (pid, exit) in reap(first_to_end).chain(reap(None)) {
                let Some(rank) = self.running.remove(&pid) else { continue };
                if exit == Exit::Status(0) {
                    continue;
                }
                let failure = format!("rank {rank} (process {pid}) {exit}");
                if allowed_failures == 0 {
                    let others = if self.running.is_empty() { "" } else { "; ending the others" };
                    print_message(format_args!("{failure}{others}"));
                    return exit.shell_status();
                }
                allowed_failures -= 1;
                print_message(format_args!("{failure}; the job goes on"));
            }
        }
        0
    }

    fn forward(&mut self, signal: Signal) {
        signal_each(&self.pids(), signal);
        if signal == Signal::TERM {
            self.sent_sigterm.extend(self.pids());
        }
    }
}
