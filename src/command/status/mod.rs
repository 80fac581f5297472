//! `gin status`: collects the state of live ranks, or reads their dumps, and prints it.

mod text;

use crate::Result;
use crate::command::console::{print, print_json};
use clap::Args;
use gin_host::status::{ask_this_node, read_dumps};
use std::path::PathBuf;

/// The command line of `gin status`.
#[derive(Args)]
#[command(after_help = "\
With no FILE it asks this user's live ranks on this node. A rank that fails writes a dump if
GIN_DUMP_DIR is set. It exits 0 whatever state the ranks are in, and 2 if a file or --pid is wrong.

Examples:
  gin status
  gin status --json > node1.json
  gin status node1.json node2.json
  gin status \"$GIN_DUMP_DIR\"")]
pub struct Options {
    /// Dumps, folders of dumps, or earlier output of --json, to merge; - is standard input
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Ask only these processes
    #[arg(long, value_name = "PID,...", value_delimiter = ',', conflicts_with = "files")]
    pid: Vec<u32>,
    /// Print the report as one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let report = if options.files.is_empty() {
        ask_this_node(&options.pid)?
    } else {
        read_dumps(&options.files)?
    };
    if options.json { print_json(&report) } else { print(&text::text(&report)) }
}
