//! The settings of a MoE plan.

use gin_base::fail;
use gin_host::Result;

/// The limit that lets a token's routes fit in shared memory.
const MAX_TOPK: usize = 2048;
/// The limit on experts, and on their slots.
const MAX_EXPERTS: usize = 1 << 24;
/// The limit on rows and choices, which the kernels count in 32 bits.
pub(super) const MAX_COUNT: usize = i32::MAX as usize;

/// Which rows a rank gets in a dispatch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum RowLayout {
    /// A row for each token and local expert, grouped by expert.
    #[default]
    ByExpert,
    /// One row for each token that names any local expert, grouped by the member that sent it. The rows are
    /// [`ordered`](MoeOptions::ordered), have ids and weights, and are combined unweighted.
    ByRank,
}

/// The form of the scales of FP8 tokens. Each scale belongs to 128 channels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ScaleFormat {
    /// The largest magnitude of those channels divided by 448, as an `f32`.
    #[default]
    F32,
    /// That value rounded up to a power of two, as an `f32`.
    PowerOfTwo,
    /// That power of two as a byte, which is its exponent plus 127. Four are packed in a `u32`, with the first
    /// in its lowest byte.
    Ue8m0,
}

/// The settings of a [`Moe`](super::Moe). All but the SMs must be the same on every member.
///
/// Start from [`decode`](Self::decode) or [`prefill`](Self::prefill), and give at least `tokens`,
/// `hidden`, `topk` and `experts`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct MoeOptions {
    pub(super) is_prefill: bool,
    pub(super) tokens: usize,
    pub(super) hidden: usize,
    pub(super) topk: usize,
    pub(super) experts: usize,
    pub(super) capacity: Option<usize>,
    pub(super) alignment: usize,
    pub(super) layout: RowLayout,
    pub(super) ordered: bool,
    pub(super) send_weights: bool,
    pub(super) expert_slots: Option<usize>,
    pub(super) scale_format: ScaleFormat,
    pub(super) scales_by_column: bool,
    pub(super) cross_once: Option<bool>,
    pub(super) mask_failures: bool,
    pub(super) sms: Option<usize>,
}

impl MoeOptions {
    /// For few tokens and the lowest latency. Each expert has rows of its own, and a token goes
    /// straight to each rank that needs it.
    pub fn decode() -> Self {
        Self {
            is_prefill: false,
            tokens: 0,
            hidden: 0,
            topk: 0,
            experts: 0,
            capacity: None,
            alignment: 1,
            layout: RowLayout::ByExpert,
            ordered: false,
            send_weights: false,
            expert_slots: None,
            scale_format: ScaleFormat::F32,
            scales_by_column: false,
            cross_once: None,
            mask_failures: false,
            sms: None,
        }
    }

    /// For many tokens. The members first exchange counts, so that a rank's experts are packed, and a
    /// token crosses the network once for each node.
    pub fn prefill() -> Self {
        Self { is_prefill: true, ordered: true, ..Self::decode() }
    }

    /// The most tokens that a member dispatches at once.
    pub fn tokens(self, tokens: usize) -> Self {
        Self { tokens, ..self }
    }

    /// A token's channels.
    pub fn hidden(self, hidden: usize) -> Self {
        Self { hidden, ..self }
    }

    /// The ids that each token has, at most 2,048.
    pub fn topk(self, topk: usize) -> Self {
        Self { topk, ..self }
    }

    /// The experts of the whole team.
    pub fn experts(self, experts: usize) -> Self {
        Self { experts, ..self }
    }

    /// The most tokens that can be received: in decode by each expert, and in prefill or by rank by all
    /// of a member's together. The default is the worst case.
    pub fn capacity(self, tokens: usize) -> Self {
        Self { capacity: Some(tokens), ..self }
    }

    /// Makes each expert's first row a multiple of `rows`, such as a GEMM's tile. The default is 1.
    pub fn alignment(self, rows: usize) -> Self {
        Self { alignment: rows, ..self }
    }

    /// Which rows a rank gets. The default is [`RowLayout::ByExpert`].
    pub fn layout(self, layout: RowLayout) -> Self {
        Self { layout, ..self }
    }

    /// Gives the rows the same order in every run: by the member that sent them, and then by the token's
    /// index there. In prefill they always have it. In decode it costs an exchange of counts.
    pub fn ordered(self, ordered: bool) -> Self {
        Self { ordered, ..self }
    }

    /// Gives each row its weight, in [`row_weights`](super::Moe::row_weights). The rows are then
    /// [`ordered`](Self::ordered).
    pub fn send_weights(self, send_weights: bool) -> Self {
        Self { send_weights, ..self }
    }

    /// Makes room for that many experts on the whole team, which is at least `experts`. The plan then has an
    /// [expert map](super::Moe::set_expert_map), which says what each slot holds.
    pub fn expert_slots(self, slots: usize) -> Self {
        Self { expert_slots: Some(slots), ..self }
    }

    /// The form of an FP8 plan's scales. The default is [`ScaleFormat::F32`].
    pub fn scale_format(self, scale_format: ScaleFormat) -> Self {
        Self { scale_format, ..self }
    }

    /// Stores an FP8 plan's scales by column, as DeepGEMM reads them. See
    /// [`scale_stride`](super::Moe::scale_stride).
    pub fn scales_by_column(self, scales_by_column: bool) -> Self {
        Self { scales_by_column, ..self }
    }

    /// Whether a token crosses just once to a member of its node that has several of its experts. That member
    /// then copies it for the others. By default it does where that is faster over NVLink.
    pub fn cross_once(self, cross_once: bool) -> Self {
        Self { cross_once: Some(cross_once), ..self }
    }

    /// Masks a member as soon as it is found to have failed, even in the middle of a call, which then
    /// finishes without it. By default that call fails.
    pub fn mask_failures(self, mask_failures: bool) -> Self {
        Self { mask_failures, ..self }
    }

    /// The most SMs that a call uses. The default is this rank's share of its GPU.
    pub fn sms(self, sms: usize) -> Self {
        Self { sms: Some(sms), ..self }
    }

    /// The same options, with those switched on that others imply.
    pub(super) fn with_implied(self) -> Self {
        let send_weights = self.send_weights || self.layout == RowLayout::ByRank;
        Self { send_weights, ordered: self.ordered || send_weights || self.is_prefill, ..self }
    }

    pub(super) fn check(&self, is_fp8: bool) -> Result<()> {
        let Self { tokens, hidden, topk, experts, alignment, .. } = *self;
        let limits = [
            ("tokens", tokens, MAX_COUNT),
            ("hidden", hidden, 1 << 24),
            ("topk", topk, MAX_TOPK),
            ("experts", experts, MAX_EXPERTS),
            ("alignment", alignment, 1 << 16),
        ];
        for (name, value, most) in limits {
            if !(1..=most).contains(&value) {
                fail!(InvalidInput, "a MoE plan's `{name}` is {value}, but must be 1 to {most}");
            }
        }
        if let Some(slots) = self.expert_slots
            && !(experts..=MAX_EXPERTS).contains(&slots)
        {
            fail!(
                InvalidInput,
                "a MoE plan's `expert_slots` is {slots}, but must be {experts} to {MAX_EXPERTS}"
            );
        }
        if !is_fp8 && (self.scale_format != ScaleFormat::F32 || self.scales_by_column) {
            fail!(InvalidInput, "`scale_format` and `scales_by_column` need a MoE plan for FP8");
        }
        Ok(())
    }
}
