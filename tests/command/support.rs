//! Running the command, and reading what it prints.

use serde_json::Value;
use std::process::{Command, Output, Stdio};

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_gin");

/// The command with these space-separated arguments, on the CPU backend.
pub fn gin(arguments: &str) -> Command {
    let mut command = Command::new(PROGRAM);
    command.args(arguments.split_whitespace()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command.env("GIN_BACKEND", "cpu");
    command
}

pub fn bench(arguments: &str) -> Command {
    gin(&format!("bench {arguments}"))
}

/// The standard output of a command, which must have succeeded.
#[track_caller]
pub fn printed(output: &Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}

/// The same, parsed as one JSON value a line.
#[track_caller]
pub fn rows(output: &Output) -> Vec<Value> {
    printed(output).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Runs `command`, which must exit with `code` and have `words` in its standard error.
#[track_caller]
pub fn assert_fails(command: &mut Command, code: i32, words: &str) {
    let output = command.output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.code() == Some(code) && message.contains(words),
        "{:?}: {message}",
        output.status
    );
}
