//! `gin doctor`: its options and its output.

mod probe;
mod settings;

use crate::command::console::{print, print_json};
use crate::{Config, Result};
use clap::Args;
use gin_host::doctor::{Finding, Level, Report, examine};
use gin_host::name_ranks;

/// The command line of `gin doctor`.
#[derive(Args)]
#[command(after_help = "\
It reads the same GIN_* and NCCL_* variables as a job does. Under gin run, torchrun, mpirun or srun it
also sends data between each pair of ranks, and rank 0 reports for all.
It exits 0 if it finds no problem, and 1 otherwise. Notes and warnings are not problems.

Examples:
  gin doctor
  GIN_BACKEND=cuda srun -N 4 --ntasks-per-node 8 gin doctor --json")]
pub struct Options {
    /// Print the report as one JSON object
    #[arg(long)]
    json: bool,
    /// List every setting with its value, range and default, and check nothing
    #[arg(long, conflicts_with = "json")]
    settings: bool,
}

/// Runs the checks and prints the report. Returns the exit status.
pub fn run(options: &Options) -> Result<u8> {
    if options.settings {
        print(&settings::text(&Config::from_env()?))?;
        return Ok(0);
    }
    let mut printed = Ok(());
    let healthy = examine(crate::SHIPPED_KERNELS, probe::probe, |report| {
        printed = if options.json { print_json(report) } else { print(&text(report)) };
    });
    printed.map(|()| u8::from(!healthy))
}

/// The report as text: a line for each finding, and one for its remedy.
fn text(report: &Report) -> String {
    let mut text = String::new();
    for Finding { check, level, summary, remedy, ranks } in &report.findings {
        let level = match level {
            Level::Ok => "ok",
            Level::Note => "note",
            Level::Warning => "warning",
            Level::Problem => "PROBLEM",
        };
        // A finding that is true of only some ranks starts with their numbers. One about pairs already has them.
        let prefix = match ranks.first().and_then(|&rank| report.hosts.get(rank)) {
            Some(host) if ranks.len() < report.hosts.len() && check != "pairs" => {
                let one_host = ranks.iter().all(|&rank| report.hosts.get(rank) == Some(host));
                let on_host = if one_host { format!(" on {host}") } else { String::new() };
                format!("{}{on_host}: ", name_ranks(ranks))
            }
            _ => String::new(),
        };
        text += &format!("{level:<8} {check:<10} {prefix}{summary}\n");
        if let Some(remedy) = remedy {
            text += &format!("{:<19} remedy: {remedy}\n", "");
        }
    }
    text + &match report.problems() {
        0 => "\nNo problem found.\n".into(),
        1 => "\n1 problem found.\n".into(),
        count => format!("\n{count} problems found.\n"),
    }
}
