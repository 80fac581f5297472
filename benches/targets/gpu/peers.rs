//! The CUDA programs in `benches/peers`, which measure NCCL, NVSHMEM and the bare hardware.

use crate::part::{PartResult, Settings};
use crate::program;
use crate::sample::Sample;
use std::process::Command;

/// Runs the program `name`. It may try several settings, and only its best result for each measurement and
/// size is kept.
pub fn measure(settings: &Settings, name: &str) -> PartResult {
    let mut command = Command::new("benches/peers/run");
    command.args([name, &settings.repeats.to_string()]);
    let mut best: Vec<Sample> = Vec::new();
    for sample in program::run::<Sample>(&mut command)? {
        match best.iter_mut().find(|kept| kept.name == sample.name && kept.bytes == sample.bytes) {
            Some(kept) if is_better(&sample, kept) => *kept = sample,
            Some(_) => {}
            None => best.push(sample),
        }
    }
    Ok(best)
}

/// Times are better when lower, and rates when higher.
fn is_better(sample: &Sample, other: &Sample) -> bool {
    let median = sample.spread().median;
    let other_median = other.spread().median;
    if sample.unit == "us" { median < other_median } else { median > other_median }
}
