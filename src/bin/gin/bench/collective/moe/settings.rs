//! The settings of the MoE benchmark.

use crate::bench::benchmark::Request;
use crate::bench::flags::MoeMode;
use crate::parse::usage_error;
use gin_rt::Result;

/// With more tokens than this, the default mode is prefill.
const MAX_DECODE_TOKENS: usize = 512;
/// The limit on any array's length, since the host makes and checks every element.
const MAX_ELEMENTS: usize = 1 << 30;

/// The flags of the MoE benchmark, checked and with their defaults filled in.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub tokens: usize,
    pub hidden: usize,
    pub topk: usize,
    pub experts: usize,
    pub mode: MoeMode,
    /// Whether the experts get FP8 instead of BF16.
    pub is_fp8: bool,
    pub sms: Option<usize>,
}

impl Settings {
    pub fn new(request: &Request) -> Result<Self> {
        let flags = &request.flags.collective;
        let dtype = flags.dtype.as_deref().unwrap_or("fp8").trim();
        let is_fp8 = dtype.eq_ignore_ascii_case("fp8");
        if !is_fp8 && !dtype.eq_ignore_ascii_case("bf16") {
            return Err(usage_error(format_args!("--dtype is {dtype}, but moe takes bf16 or fp8")));
        }
        // The simulator checks each access, so its default shape is small.
        let tokens = flags.tokens.unwrap_or(if request.is_simulated { 4 } else { 128 });
        let hidden = flags.hidden.unwrap_or(if request.is_simulated { 256 } else { 7168 });
        let experts = flags.experts.unwrap_or(256);
        let topk = flags.topk.unwrap_or(experts.min(8));
        if topk > experts {
            return Err(usage_error(format_args!(
                "--topk is {topk}, but there are only {experts} experts"
            )));
        }
        if tokens.saturating_mul(hidden.max(topk)).max(experts) > MAX_ELEMENTS {
            return Err(usage_error(format_args!(
                "{tokens} tokens of {hidden} channels for {experts} experts are too many; the limit is 1G elements"
            )));
        }
        let default_mode =
            if tokens > MAX_DECODE_TOKENS { MoeMode::Prefill } else { MoeMode::Decode };
        let mode = flags.mode.unwrap_or(default_mode);
        Ok(Self { tokens, hidden, topk, experts, mode, is_fp8, sms: flags.sms })
    }
}
