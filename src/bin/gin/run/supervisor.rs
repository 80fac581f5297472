//! The process that starts the ranks and watches them.

use super::descendants::{Ending, adopt_orphans, end_all, reap, signal_each};
use super::signals::{Event, Signals};
use crate::console::print_message;
use gin_rt::Job;
use rustix::process::{Pid, Signal, getpid, getppid, set_parent_process_death_signal, setsid};
use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

#[derive(Default)]
struct Ranks {
    running: HashMap<Pid, usize>,
    /// Those that have had their `SIGTERM`.
    asked_to_end: HashSet<Pid>,
}

/// Runs the job for as long as `parent` lives, and returns the exit code. `spares` ranks may fail.
pub fn keep(
    command: &[OsString],
    jobs: &[Job],
    spares: usize,
    grace: Duration,
    signals: &Signals,
    parent: Pid,
) -> io::Result<u8> {
    adopt_orphans()?;
    // Any signal that ends the wait will do.
    set_parent_process_death_signal(Some(Signal::CHILD))?;
    let mut ranks = Ranks::default();
    let started = jobs.iter().try_for_each(|job| ranks.start(command, job, signals));
    // The ranks stay in the user's process group, for the terminal's sake. The keeper leaves it, so
    // as to outlive a `SIGKILL` to the whole group.
    let _ = setsid();
    let code = started.map_or_else(|code| code, |()| ranks.watch(spares, signals, parent));
    end_all(signals, grace, &ranks.pids(), ranks.asked_to_end);
    Ok(code)
}

impl Ranks {
    fn pids(&self) -> Vec<Pid> {
        self.running.keys().copied().collect()
    }

    /// Fails with the code that a shell would have.
    fn start(&mut self, words: &[OsString], job: &Job, signals: &Signals) -> Result<(), u8> {
        let mut command = Command::new(&words[0]);
        let signals = *signals;
        let keeper = getpid();
        command.args(&words[1..]).envs(job.env());
        if job.rank() != 0 {
            command.stdin(Stdio::null());
        }
        let prepare = move || {
            signals.release();
            set_parent_process_death_signal(Some(Signal::KILL))?;
            if getppid() == Some(keeper) { Ok(()) } else { Err(ErrorKind::Interrupted.into()) }
        };
        // SAFETY: the hook only makes system calls, and allocates nothing.
        let spawned = unsafe { command.pre_exec(prepare) }.spawn();
        let child = spawned.map_err(|why| {
            let (code, remedy) = match why.kind() {
                ErrorKind::NotFound => (127, "; give its path, or put it on PATH"),
                ErrorKind::PermissionDenied => (126, "; it must be an executable file"),
                _ => (126, ""),
            };
            let program = words[0].display();
            let rank = job.rank();
            print_message(format_args!("cannot start `{program}` as rank {rank}: {why}{remedy}"));
            code
        })?;
        self.running.insert(Pid::from_child(&child), job.rank());
        Ok(())
    }

    /// Returns the exit code once all have ended, more than `spares` have failed or `parent` is gone.
    fn watch(&mut self, mut spares: usize, signals: &Signals, parent: Pid) -> u8 {
        while !self.running.is_empty() {
            if getppid() != Some(parent) {
                return 1;
            }
            match signals.next(None) {
                Event::Forward(signal) => {
                    signal_each(&self.pids(), signal);
                    if signal == Signal::TERM {
                        self.asked_to_end.extend(self.pids());
                    }
                }
                // If several have ended, the signal names the first, which the others may have followed.
                Event::Child(first) => {
                    for (pid, ending) in reap(first).chain(reap(None)) {
                        if let Some(rank) = self.running.remove(&pid)
                            && ending != Ending::Exited(0)
                        {
                            if let Some(left) = spares.checked_sub(1) {
                                spares = left;
                                print_message(format_args!(
                                    "rank {rank} (process {pid}) {ending}; the job goes on"
                                ));
                                continue;
                            }
                            let others =
                                if self.running.is_empty() { "" } else { "; ending the others" };
                            print_message(format_args!(
                                "rank {rank} (process {pid}) {ending}{others}"
                            ));
                            return ending.code();
                        }
                    }
                }
                Event::Nothing => {}
            }
        }
        0
    }
}
