//! The settings of the MoE benchmark.

use crate::Result;
use crate::command::bench::benchmark::Request;
use crate::command::bench::flags::{MoeMode, MoeVariant};
use crate::command::parse::{List, usage_error};

/// With more tokens than this, the default mode is prefill.
const MAX_DECODE_TOKENS: usize = 512;
/// The limit on any array's length, since the host makes and checks every element.
const MAX_ELEMENTS: usize = 1 << 30;

/// The flags of the MoE benchmark, checked and with their defaults filled in: one entry for each
/// combination of the listed values.
#[derive(Debug)]
pub struct Sweep(pub Vec<Settings>);

/// One shape of the MoE benchmark.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub tokens: usize,
    pub hidden: usize,
    pub topk: usize,
    pub experts: usize,
    /// The exponent of Zipf's law, by which tokens choose their experts.
    pub skew: f64,
    pub mode: MoeMode,
    pub variant: MoeVariant,
    /// Whether the experts get FP8 instead of BF16.
    pub is_fp8: bool,
    pub sms: Option<usize>,
}

impl Sweep {
    pub fn new(request: &Request) -> Result<Self> {
        let flags = &request.flags.collective;
        let dtype = flags.dtype.as_deref().unwrap_or("fp8").trim();
        let is_fp8 = dtype.eq_ignore_ascii_case("fp8");
        if !is_fp8 && !dtype.eq_ignore_ascii_case("bf16") {
            return Err(usage_error(format_args!("--dtype is {dtype}, but moe takes bf16 or fp8")));
        }
        // The simulator checks each access, so its default shape is small.
        let all_tokens = listed_or(&flags.tokens, if request.is_simulated { 4 } else { 128 });
        let all_hidden = listed_or(&flags.hidden, if request.is_simulated { 256 } else { 7168 });
        let experts = flags.experts.unwrap_or(256);
        let topk = flags.topk.unwrap_or(experts.min(8));
        if topk > experts {
            return Err(usage_error(format_args!(
                "--topk is {topk}, but there are only {experts} experts"
            )));
        }
        let variants = flags.variant.clone().unwrap_or(vec![MoeVariant::Plain]);
        if !is_fp8 && variants.iter().any(|variant| variant.has_column_scales()) {
            return Err(usage_error("--variant columns and ue8m0 need --dtype fp8"));
        }
        let sms = flags.sms;
        let mut shapes = Vec::new();
        for skew in listed_or(&flags.skew, 0.0) {
            for &hidden in &all_hidden {
                for &tokens in &all_tokens {
                    if tokens.saturating_mul(hidden.max(topk)).max(experts) > MAX_ELEMENTS {
                        return Err(usage_error(format_args!(
                            "{tokens} tokens of {hidden} channels for {experts} experts are too many; the limit is 1G elements"
                        )));
                    }
                    let default_mode =
                        if tokens > MAX_DECODE_TOKENS { MoeMode::Prefill } else { MoeMode::Decode };
                    let mode = flags.mode.unwrap_or(default_mode);
                    for &variant in &variants {
                        shapes.push(Settings {
                            tokens,
                            hidden,
                            topk,
                            experts,
                            skew,
                            mode,
                            variant,
                            is_fp8,
                            sms,
                        });
                    }
                }
            }
        }
        Ok(Self(shapes))
    }
}

impl MoeVariant {
    /// Whether it stores scales by column. It then takes `i64` ids too, as the frameworks that want those do.
    pub fn has_column_scales(self) -> bool {
        matches!(self, Self::Columns | Self::Ue8m0)
    }
}

impl Settings {
    /// How likely a token is to choose `expert`, relative to expert 0.
    pub fn popularity(&self, expert: usize) -> f64 {
        (expert as f64 + 1.0).powf(-self.skew)
    }

    /// At least the share of all rows that the first of `ranks` gets on average. No rank gets more.
    pub fn busiest_share(&self, ranks: usize) -> f64 {
        let of_first = |experts| (0..experts).map(|expert| self.popularity(expert)).sum::<f64>();
        of_first(self.experts.div_ceil(ranks)) / of_first(self.experts).max(1.0)
    }
}

fn listed_or<T: Clone>(list: &Option<List<T>>, default: T) -> Vec<T> {
    match list {
        Some(list) => list.0.clone(),
        None => vec![default],
    }
}
