//! The `gin` command, as a user runs it.

mod bench;
mod manners;
mod new;
mod output;
#[cfg(feature = "verbs")]
mod without_libibverbs;

use serde_json::Value;
use std::process::{Command, Output, Stdio};

const PROGRAM: &str = env!("CARGO_BIN_EXE_gin");

fn gin(arguments: &str) -> Command {
    let mut command = Command::new(PROGRAM);
    command.args(arguments.split_whitespace()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command.env("GIN_BACKEND", "cpu");
    command
}

fn bench(arguments: &str) -> Command {
    gin(&format!("bench {arguments}"))
}

#[track_caller]
fn printed(output: &Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}

#[track_caller]
fn rows(output: &Output) -> Vec<Value> {
    printed(output).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[track_caller]
fn assert_fails(command: &mut Command, code: i32, words: &str) {
    let output = command.output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.code() == Some(code) && message.contains(words),
        "{:?}: {message}",
        output.status
    );
}
