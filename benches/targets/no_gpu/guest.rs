//! Running a part in a guest that has the Soft-RoCE devices `rxe0` and `rxe1`.

use super::child;
use crate::part::{PartError, PartResult, Settings};
use crate::program;
use crate::sample::Sample;

const RUNNER: &str = "tests/softroce-run";
/// The runner's exit status if it cannot set up a guest.
const NO_GUEST: i32 = 125;

pub fn needs_verbs() -> PartError {
    PartError::Needs("--features verbs".into())
}

/// Starts this program again in a guest, where the same call runs `in_guest`.
pub fn measure(
    settings: &Settings,
    part: &str,
    in_guest: fn(&Settings) -> PartResult,
) -> PartResult {
    if !cfg!(feature = "verbs") {
        return Err(needs_verbs());
    }
    if child::is_this_process() {
        child::exit_with(in_guest(settings));
    }
    let mut command = child::command(Some(RUNNER), settings, part)?;
    let seconds = 300 * (1 + settings.repeats);
    command.env("SOFTROCE_TIMEOUT", seconds.to_string());
    let output = command.output().map_err(|why| PartError::Needs(format!("{RUNNER}: {why}")))?;
    if output.status.code() == Some(NO_GUEST) {
        let stderr = String::from_utf8_lossy(&output.stderr);
        return Err(PartError::Needs(format!("a Soft-RoCE guest: {}", stderr.trim())));
    }
    let samples: Vec<Sample> = program::parse_output(&output)?;
    Ok(samples
        .into_iter()
        .map(|sample| sample.with_note("Soft-RoCE, in an emulated guest"))
        .collect())
}
