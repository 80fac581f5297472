//! MoE: decoding beside DeepEP, prefill beside its floor, and sweeps over shapes.

use super::peers;
use super::runs::Runs;
use crate::part::{PartError, PartResult, Settings};
use crate::program;
use crate::sample::{Sample, Shape};

/// The ranks and experts of the decode rows. All of DeepEP's blocks must be resident, so 8 ranks of 256 experts
/// do not fit on one GPU.
const DECODE_TEAMS: [[usize; 2]; 3] = [[2, 256], [4, 256], [8, 128]];
const DECODE_TOKENS: &str = "1,16,128";

const SWEEP_TOKENS: &str = "1,4,16,64,256,1K,2K,8K";
/// With skew every rank's plan has room for nearly all rows, and more tokens than these do not fit on one GPU.
const SKEWED_TOKENS: &str = "1,4,16,64,256,1K,2K";

/// The rows that `gin bench moe` prints for each shape.
const CALLS: [&str; 3] = ["dispatch", "combine", "in_place"];

pub fn deepep(settings: &Settings) -> PartResult {
    let Some(folder) = &settings.deepep else {
        return Err(PartError::Needs("a copy of DeepEP: give --deepep".into()));
    };
    let mut command = peers::command(settings, "deepep");
    for [ranks, experts] in DECODE_TEAMS {
        command.args(DECODE_TOKENS.split(',').map(|tokens| format!("{ranks},{experts},{tokens}")));
    }
    program::run(command.env("DEEPEP_DIR", folder))
}

pub fn decode(settings: &Settings) -> PartResult {
    let mut samples = Vec::new();
    for [ranks, experts] in DECODE_TEAMS {
        let arguments = format!("moe --ranks {ranks} --experts {experts} --tokens {DECODE_TOKENS}");
        samples.extend(by_shape(&Runs::of_list(settings, &arguments)?, "gin.moe.decode")?);
    }
    Ok(samples)
}

pub fn prefill(settings: &Settings) -> PartResult {
    let runs = Runs::of_list(settings, "moe --ranks 8 --iters 20 --tokens 4096")?;
    let mut samples = Vec::new();
    for (row, call) in CALLS.into_iter().enumerate() {
        samples.push(runs.sample(row, &format!("gin.moe.prefill.{call}"), "p50_us")?);
        samples.push(runs.sample(row, &format!("bare.moe.prefill.{call}"), "floor_us")?);
    }
    Ok(samples)
}

/// No target depends on these, so each shape is run once.
pub fn sweep(settings: &Settings) -> PartResult {
    let once = Settings { repeats: 1, ..settings.clone() };
    let mut samples = Vec::new();
    for shapes in [
        format!("--ranks 2 --tokens {SWEEP_TOKENS}"),
        format!("--ranks 4 --tokens {SWEEP_TOKENS}"),
        format!("--ranks 8 --hidden 2048,4096,7168 --tokens {SWEEP_TOKENS}"),
        format!("--ranks 8 --skew 1 --tokens {SKEWED_TOKENS}"),
    ] {
        let runs = Runs::of(&once, &format!("moe --iters 20 {shapes}"))?;
        samples.extend(by_shape(&runs, "gin.moe.sweep")?);
    }
    Ok(samples)
}

/// For each shape, the samples of each call, and of a *step*: a dispatch and a combine.
fn by_shape(runs: &Runs, prefix: &str) -> PartResult {
    let mut samples = Vec::new();
    for first_row in (0..runs.len()).step_by(CALLS.len()) {
        let field = |name| runs.values(first_row, name).map(|values| values[0]);
        let shape = Shape {
            ranks: field("ranks")? as u64,
            experts: field("experts")? as u64,
            tokens: field("tokens")? as u64,
            hidden: field("hidden")? as u64,
            skew: field("skew")?,
        };
        let call = |index: usize| {
            let name = format!("{prefix}.{}", CALLS[index]);
            let sample = runs.sample(first_row + index, &name, "p50_us")?;
            Ok::<_, PartError>(Sample { bytes: None, shape: Some(shape), ..sample })
        };
        let dispatch = call(0)?;
        for (combine, step) in [(call(1)?, "step"), (call(2)?, "step_in_place")] {
            let times =
                dispatch.runs.iter().zip(&combine.runs).map(|(first, second)| first + second);
            let name = format!("{prefix}.{step}");
            samples.push(Sample { name, runs: times.collect(), ..dispatch.clone() });
            samples.push(combine);
        }
        samples.push(dispatch);
    }
    Ok(samples)
}
