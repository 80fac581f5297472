//! Running the programs that print their results as JSON.

use crate::part::PartError;
use serde::de::DeserializeOwned;
use std::process::{Command, Output, Stdio};

/// The status with which a script says that something it needs is missing.
const CANNOT_RUN: i32 = 77;

/// Runs `command`, and returns the JSON values that it printed.
pub fn run<T: DeserializeOwned>(command: &mut Command) -> Result<Vec<T>, PartError> {
    let output = command.stdin(Stdio::null()).output();
    match output.map_err(PartError::from).and_then(|output| parse_output(&output)) {
        Err(PartError::Failed(why)) => Err(PartError::Failed(format!("{command:?}: {why}"))),
        outcome => outcome,
    }
}

/// The JSON values that a finished process printed, or why it failed.
pub fn parse_output<T: DeserializeOwned>(output: &Output) -> Result<Vec<T>, PartError> {
    let stderr = String::from_utf8_lossy(&output.stderr);
    match output.status.code() {
        Some(0) => {}
        Some(CANNOT_RUN) => return Err(PartError::Needs(format!("more: {}", stderr.trim()))),
        _ => return Err(PartError::Failed(format!("{}: {}", output.status, stderr.trim()))),
    }
    let values = serde_json::Deserializer::from_slice(&output.stdout).into_iter();
    Ok(values.collect::<Result<_, _>>()?)
}
