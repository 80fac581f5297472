//! The settings of a MoE plan.

use gin_base::fail;
use gin_host::Result;

/// The limit that lets a token's routes fit in shared memory.
const MAX_TOPK: usize = 2048;
/// The limit on rows and choices, which the kernels count in 32 bits.
pub(super) const MAX_COUNT: usize = i32::MAX as usize;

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
            mask_failures: false,
            sms: None,
        }
    }

    /// For many tokens. The members first exchange counts, so that a rank's experts are packed, and a
    /// token crosses the network once for each node.
    pub fn prefill() -> Self {
        Self { is_prefill: true, ..Self::decode() }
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

    /// The most tokens that can be received: in decode by each expert, and in prefill by all of a
    /// member's together. The default is the worst case.
    pub fn capacity(self, tokens: usize) -> Self {
        Self { capacity: Some(tokens), ..self }
    }

    /// Makes each expert's first row a multiple of `rows`, such as a GEMM's tile. The default is 1.
    pub fn alignment(self, rows: usize) -> Self {
        Self { alignment: rows, ..self }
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

    pub(super) fn check(&self) -> Result<()> {
        let Self { tokens, hidden, topk, experts, alignment, .. } = *self;
        let limits = [
            ("tokens", tokens, MAX_COUNT),
            ("hidden", hidden, 1 << 24),
            ("topk", topk, MAX_TOPK),
            ("experts", experts, 1 << 24),
            ("alignment", alignment, 1 << 16),
        ];
        for (name, value, most) in limits {
            if !(1..=most).contains(&value) {
                fail!(InvalidInput, "a MoE plan's `{name}` is {value}, but must be 1 to {most}");
            }
        }
        Ok(())
    }
}
