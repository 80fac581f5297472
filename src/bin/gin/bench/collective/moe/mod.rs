//! `gin bench moe`: dispatch and combine, each beside the time in which a copy moves as many bytes.

mod batch;
mod layer;

use super::super::usage;
use super::report::Report;
use super::timer::Timer;
use super::{Benchmark, Request, Suite};
use crate::sizes::parse_count;
use clap::{Args, ValueEnum};
use gin_rt::device::{Bf16, F8E4M3};
use gin_rt::{Communicator, Result};

/// With more tokens than this, the default mode is prefill.
const MOST_DECODE_TOKENS: usize = 512;
/// The host makes and checks every element.
const MOST_ELEMENTS: usize = 1 << 30;

pub const BENCHMARK: Benchmark = Benchmark {
    names: &["moe"],
    about: "MoE dispatch and combine, beside a copy of as many bytes",
    flags: &["tokens", "hidden", "topk", "experts", "mode", "dtype", "sms"],
    iters: 100,
    prepare,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Mode {
    Decode,
    Prefill,
}

#[derive(Args)]
#[group(id = "moe")]
pub struct Flags {
    /// For moe: each rank's tokens [default: 128]
    #[arg(long, value_name = "N", value_parser = parse_count)]
    tokens: Option<usize>,
    /// For moe: a token's channels [default: 7168]
    #[arg(long, value_name = "N", value_parser = parse_count)]
    hidden: Option<usize>,
    /// For moe: the experts that each token goes to [default: 8]
    #[arg(long, value_name = "N", value_parser = parse_count)]
    topk: Option<usize>,
    /// For moe: the experts of all ranks [default: 256]
    #[arg(long, value_name = "N", value_parser = parse_count)]
    experts: Option<usize>,
    /// For moe: the algorithm [default: prefill above 512 tokens]
    #[arg(long, ignore_case = true)]
    mode: Option<Mode>,
}

#[derive(Clone, Copy, Debug)]
struct Settings {
    tokens: usize,
    hidden: usize,
    topk: usize,
    experts: usize,
    mode: Mode,
    is_fp8: bool,
    sms: Option<usize>,
}

fn prepare(request: &Request) -> Result<Box<dyn Suite>> {
    let Flags { tokens, hidden, topk, experts, mode } = request.flags.moe;
    let is_fp8 = match request.flags.dtype.as_deref().map(str::trim) {
        None => true,
        Some(name) if name.eq_ignore_ascii_case("fp8") => true,
        Some(name) if name.eq_ignore_ascii_case("bf16") => false,
        Some(name) => return Err(usage(format!("--dtype is {name}, but moe takes bf16 or fp8"))),
    };
    // The simulator checks each access.
    let [few_tokens, channels] = if request.is_simulated { [4, 256] } else { [128, 7168] };
    let tokens = tokens.unwrap_or(few_tokens);
    let hidden = hidden.unwrap_or(channels);
    let experts = experts.unwrap_or(256);
    let topk = topk.unwrap_or(experts.min(8));
    if topk > experts {
        return Err(usage(format!("--topk is {topk}, but there are only {experts} experts")));
    } else if tokens.saturating_mul(hidden.max(topk)).max(experts) > MOST_ELEMENTS {
        return Err(usage(format!(
            "{tokens} tokens of {hidden} channels for {experts} experts are too many; the limit is 1G elements"
        )));
    }
    let mode =
        mode.unwrap_or(if tokens > MOST_DECODE_TOKENS { Mode::Prefill } else { Mode::Decode });
    Ok(Box::new(Settings { tokens, hidden, topk, experts, mode, is_fp8, sms: request.flags.sms }))
}

impl Suite for Settings {
    fn run(&self, comm: &Communicator, timer: &Timer, report: &mut Report) -> Result<()> {
        match self.is_fp8 {
            true => layer::measure::<F8E4M3>(comm, self, timer, report),
            false => layer::measure::<Bf16>(comm, self, timer, report),
        }
    }
}
