//! `gin run`: starts the ranks of a job on this host, and leaves no process behind.
//!
//! The process that the user started forks a supervisor, which starts the ranks. Both are subreapers, so
//! whichever of the two is killed, the other still finds and ends every process of the job.

mod descendants;
mod signals;
mod supervisor;

use crate::command::console::print_message;
use crate::command::parse::{parse_count, usage_error};
use crate::{Error, ErrorKind, Job, Result};
use clap::Args;
use descendants::{Exit, adopt_orphans, reap, terminate_all};
use gin_base::units::parse_duration;
use rustix::process::{Pid, getpid, kill_process};
use signals::{Event, Signals};
use std::collections::HashSet;
use std::ffi::OsString;
use std::io;
use std::time::Duration;

/// The command line of `gin run`.
#[derive(Args)]
#[command(after_help = "\
Each rank gets GIN_RANK, GIN_LOCAL_RANK, GIN_WORLD_SIZE, GIN_ROOT and GIN_TOKEN, and rank 0 gets standard input.
If a rank fails, the others are ended, and gin exits with that rank's status.

Example:
  gin run -n 4 -- target/release/my-program --steps 100")]
pub struct Options {
    /// How many ranks to start
    #[arg(short = 'n', long, value_name = "N", value_parser = parse_count)]
    ranks: usize,
    /// Let the job go on, and succeed, as long as this many ranks have not failed [default: all]
    #[arg(long, value_name = "N", value_parser = parse_count)]
    min_ranks: Option<usize>,
    /// How long processes get between SIGTERM and SIGKILL
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = parse_duration)]
    grace: Duration,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// Runs the job. It returns the exit status, both in this process and in the supervisor.
///
/// # Safety
/// No other thread is running.
pub unsafe fn run(options: &Options) -> Result<u8> {
    let min_ranks = options.min_ranks.unwrap_or(options.ranks);
    let Some(allowed_failures) = options.ranks.checked_sub(min_ranks) else {
        let ranks = options.ranks;
        return Err(usage_error(format_args!(
            "--min-ranks is more than the {ranks} ranks of the job"
        )));
    };
    let jobs = Job::local_processes(options.ranks)?;
    let signals = Signals::block();
    let parent = getpid();
    adopt_orphans().map_err(cannot_start)?;
    // SAFETY: with no other thread, the child inherits no lock that is held.
    let forked = unsafe { libc::fork() };
    if forked == -1 {
        return Err(cannot_start(io::Error::last_os_error()));
    }
    if let Some(supervisor) = Pid::from_raw(forked) {
        return Ok(wait_for_supervisor(supervisor, &signals, options.grace));
    }
    let Options { command, grace, .. } = options;
    supervisor::supervise(command, &jobs, allowed_failures, *grace, &signals, parent)
        .map_err(cannot_start)
}

/// Forwards signals to the supervisor until it exits. If it is killed, this process ends the job itself.
fn wait_for_supervisor(supervisor: Pid, signals: &Signals, grace: Duration) -> u8 {
    loop {
        if let Event::Forward(signal) = signals.next(None) {
            let _ = kill_process(supervisor, signal);
        }
        match reap(Some(supervisor)).next() {
            None => {}
            Some((_, Exit::Status(code))) => return code,
            Some((_, killed)) => {
                print_message(format_args!(
                    "the process that watches the ranks {killed}, so the job ends"
                ));
                terminate_all(signals, grace, &[], HashSet::new());
                return killed.shell_status();
            }
        }
    }
}

fn cannot_start(why: io::Error) -> Error {
    Error::new(ErrorKind::Setup, format_args!("cannot start the ranks: {why}"))
}
