//! `gin run`: its options, and the process that the user started.
//!
//! That process forks a keeper, which starts the ranks. Each of the two adopts the orphans below it,
//! so whichever is killed, the other still finds and ends every process of the job.

mod descendants;
mod keeper;
mod signals;

use crate::console::print_message;
use clap::Args;
use descendants::{Ending, adopt_orphans, end_all, reap};
use gin_rt::{Error, ErrorKind, Job, Result};
use rustix::process::{Pid, getpid, kill_process};
use signals::{Event, Signals};
use std::collections::HashSet;
use std::ffi::OsString;
use std::io;
use std::time::Duration;

#[derive(Args)]
#[command(after_help = "\
Each rank gets GIN_RANK, GIN_LOCAL_RANK, GIN_WORLD_SIZE, GIN_ROOT and GIN_TOKEN, and rank 0 gets standard input.
If a rank fails, the others are ended, and gin exits with that rank's status.

Example:
  gin run -n 4 -- target/release/my-program --steps 100")]
pub struct Options {
    /// How many ranks to start
    #[arg(short = 'n', long, value_name = "N", value_parser = crate::parse::parse_count)]
    ranks: usize,
    /// Let the job go on, and succeed, as long as this many ranks have not failed [default: all]
    #[arg(long, value_name = "N", value_parser = crate::parse::parse_count)]
    min_ranks: Option<usize>,
    /// How long processes get between SIGTERM and SIGKILL
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = gin_base::units::parse_duration)]
    grace: Duration,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// Returns the exit code, in both processes.
///
/// # Safety
/// No other thread is running.
pub unsafe fn run(options: &Options) -> Result<u8> {
    let Some(spares) = options.ranks.checked_sub(options.min_ranks.unwrap_or(options.ranks)) else {
        let why = format!("--min-ranks is more than the {} ranks of the job", options.ranks);
        return Err(Error::new(ErrorKind::InvalidInput, why));
    };
    let jobs = Job::local_processes(options.ranks)?;
    let signals = Signals::hold();
    let parent = getpid();
    adopt_orphans().map_err(cannot_start)?;
    // SAFETY: with no other thread, the child inherits no lock that is held.
    match unsafe { libc::fork() } {
        -1 => Err(cannot_start(io::Error::last_os_error())),
        child => match Pid::from_raw(child) {
            None => keeper::keep(&options.command, &jobs, spares, options.grace, &signals, parent)
                .map_err(cannot_start),
            Some(keeper) => Ok(wait_for(keeper, &signals, options.grace)),
        },
    }
}

fn wait_for(keeper: Pid, signals: &Signals, grace: Duration) -> u8 {
    loop {
        if let Event::Forward(signal) = signals.next(None) {
            let _ = kill_process(keeper, signal);
        }
        match reap(Some(keeper)).next() {
            None => {}
            Some((_, Ending::Exited(code))) => return code,
            Some((_, killed)) => {
                print_message(format_args!(
                    "the process that watches the ranks {killed}, so the job ends"
                ));
                end_all(signals, grace, &[], HashSet::new());
                return killed.code();
            }
        }
    }
}

fn cannot_start(why: io::Error) -> Error {
    Error::new(ErrorKind::Setup, format_args!("cannot start the ranks: {why}"))
}
