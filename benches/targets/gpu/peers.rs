//! The programs in `benches/peers`, which measure the other libraries and the bare hardware.

use super::mps;
use crate::part::{PartResult, Settings};
use crate::program;
use crate::sample::best_of;
use std::process::Command;

/// The command that runs the program `name`.
pub fn command(settings: &Settings, name: &str) -> Command {
    let mut command = Command::new("benches/peers/run");
    command.args([name, &settings.repeats.to_string()]);
    command
}

/// Runs the program `name`. It may try several settings, and only its best result for each measurement and
/// size is kept.
pub fn measure(settings: &Settings, name: &str) -> PartResult {
    Ok(best_of(program::run(&mut command(settings, name))?))
}

/// The same for a program whose ranks are processes.
pub fn measure_processes(settings: &Settings, name: &str) -> PartResult {
    let mut command = command(settings, name);
    mps::join(&mut command)?;
    Ok(best_of(program::run(&mut command)?))
}
