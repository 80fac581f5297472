//! The `gin` command. Its program and the Python package both call [`main`].

mod bench;
mod completions;
mod console;
mod doctor;
mod new;
mod parse;
mod run;
mod status;

pub use new::Source;

use crate::{ErrorKind, Result};
use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser, Subcommand};
use std::ffi::OsString;

/// GPU-initiated networking for kernels written in Rust
#[derive(Parser)]
#[command(
    name = "gin",
    version,
    after_help = "\
Examples:
  gin new my-ring                      Start a project
  gin bench put-latency                Measure two ranks on the CPU
  gin run -n 4 -- gin bench allreduce  Run four processes
  gin doctor                           Check this machine
  gin help bench                       Show a command's options and examples"
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

/// The subcommands. Their doc comments are their lines in the help.
#[derive(Subcommand)]
enum Command {
    /// Measure transfers between two ranks, or collectives among all
    Bench(Box<bench::Options>),
    /// Print a script that completes this command in a shell
    Completions(completions::Options),
    /// Check this machine, and inside a job each pair of ranks
    Doctor(doctor::Options),
    /// Make a project with a kernel, a host program and a simulator test
    New(new::Options),
    /// Start a program as the ranks of a job on this host
    Run(run::Options),
    /// Show what this node's ranks are waiting for, or merge their dumps
    Status(status::Options),
}

/// Runs a command line, and returns the exit status. `installed_from` is where `gin new` is to get gin-rt, if the
/// caller knows that.
///
/// # Safety
/// No other thread is running.
pub unsafe fn main(args: impl IntoIterator<Item = OsString>, installed_from: Option<Source>) -> u8 {
    let matches = Cli::command().get_matches_from(args);
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    // SAFETY: the caller's contract.
    unsafe { run(cli.command, &matches, installed_from) }.unwrap_or_else(|error| {
        console::print_message(&error);
        if error.kind() == ErrorKind::InvalidInput { 2 } else { 1 }
    })
}

/// Runs a subcommand, and returns the exit status.
///
/// # Safety
/// No other thread is running.
unsafe fn run(
    command: Command,
    matches: &ArgMatches,
    installed_from: Option<Source>,
) -> Result<u8> {
    match command {
        Command::Bench(options) => {
            // SAFETY: the caller's contract.
            unsafe { crate::launcher::reserve_cuda_queues(options.processes()) };
            gin_host::init_logging(Some("warn"))?;
            bench::run(&options, matches.subcommand_matches("bench").unwrap_or(matches))?;
        }
        Command::Completions(options) => completions::run(&options, Cli::command())?,
        Command::Doctor(options) => {
            gin_host::init_logging(None)?;
            return doctor::run(&options);
        }
        Command::New(options) => {
            new::run(&options, &installed_from.unwrap_or_else(Source::of_this_command))?
        }
        // SAFETY: the caller's contract.
        Command::Run(options) => return unsafe { run::run(&options) },
        Command::Status(options) => status::run(&options)?,
    }
    Ok(0)
}
