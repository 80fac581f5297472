//! Running some of a part's work in a child process, which is this program with only that part selected.

use crate::part::{PartError, Settings};
use serde::Serialize;
use std::process::{self, Command};
use std::{env, io};

const CHILD_VARIABLE: &str = "TARGETS_CHILD";

/// Whether this process is such a child.
pub fn is_this_process() -> bool {
    env::var_os(CHILD_VARIABLE).is_some()
}

/// The command that starts a child for `part`. A `runner` is a program that gets the child's command
/// line as its arguments.
pub fn command(runner: Option<&str>, settings: &Settings, part: &str) -> io::Result<Command> {
    let mut command = Command::new(runner.unwrap_or("env"));
    // With no GPU in sight, the child does not spend its start on one.
    command
        .args(["env", &format!("{CHILD_VARIABLE}=1"), "CUDA_VISIBLE_DEVICES="])
        .arg(env::current_exe()?);
    command.args(["--bench", part, "--repeats", &settings.repeats.to_string(), "--gin"]);
    command.arg(&settings.gin);
    Ok(command)
}

/// Ends the child. On success it prints one JSON value for each result, for its parent to read.
pub fn exit_with(outcome: Result<Vec<impl Serialize>, PartError>) -> ! {
    match outcome {
        Ok(results) => {
            for result in results {
                println!("{}", serde_json::json!(result));
            }
            process::exit(0)
        }
        Err(PartError::Needs(why) | PartError::Failed(why)) => {
            eprintln!("{why}");
            process::exit(1)
        }
    }
}
