//! The CUDA programs in `benches/peers`, which measure NCCL, NVSHMEM and the bare hardware.

use crate::part::{PartResult, Settings};
use crate::program;
use crate::sample::best_of;
use std::process::Command;

/// Runs the program `name`. It may try several settings, and only its best result for each measurement and
/// size is kept.
pub fn measure(settings: &Settings, name: &str) -> PartResult {
    let mut command = Command::new("benches/peers/run");
    command.args([name, &settings.repeats.to_string()]);
    Ok(best_of(program::run(&mut command)?))
}
