//! What a MoE plan is made from, and the memory that follows from it.

use crate::Result;
use crate::collectives::plan::invalid;
use gin_moe_kernels::plan::{Area, CURSOR_STRIDE, SCALE_GROUP, Shape};

/// Rows are padded to this many elements, so that each starts on 16 bytes.
const PITCH: usize = 16;
/// A batch's routes are in shared memory.
const MAX_TOPK: usize = 2048;
/// Kernels count in 32 bits.
const MAX_COUNT: usize = i32::MAX as usize;

/// The settings of a [`Moe`](super::Moe). All but the SMs must be the same on every member.
///
/// Start from [`decode`](Self::decode) or [`prefill`](Self::prefill), and give at least `tokens`,
/// `hidden`, `topk` and `experts`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct MoeConfig {
    pub(super) is_prefill: bool,
    tokens: usize,
    hidden: usize,
    topk: usize,
    experts: usize,
    capacity: Option<usize>,
    alignment: usize,
    mask_failures: bool,
    pub(super) sms: Option<usize>,
}

impl MoeConfig {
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
        match limits.into_iter().find(|&(_, value, most)| !(1..=most).contains(&value)) {
            Some((name, value, most)) => Err(invalid(format_args!(
                "a MoE plan's `{name}` is {value}, but must be 1 to {most}"
            ))),
            None => Ok(()),
        }
    }

    /// The layout for a team in which a member has at most `links` carriers and `inboxes` inboxes.
    /// The settings have been checked.
    pub(super) fn lay_out(
        &self,
        team: [usize; 2],
        [links, inboxes]: [usize; 2],
        is_fp8: bool,
    ) -> Result<Layout> {
        let (Self { tokens, hidden, topk, experts, alignment, is_prefill, .. }, [members, member]) =
            (*self, team);
        let count = |what: &str, count: usize| match count {
            ..=MAX_COUNT => Ok(count),
            _ => Err(invalid(format_args!(
                "the MoE plan would have {count} {what}, but the limit is {MAX_COUNT}"
            ))),
        };
        let (choices, local) = (tokens * topk, experts.div_ceil(members));
        count("choices of experts on all members", members * choices)?;
        let worst = members * tokens * if is_prefill { topk.min(local) } else { 1 };
        let capacity = self.capacity.map_or(worst, |capacity| capacity.min(worst));
        let rows = count(
            "rows",
            match is_prefill {
                true => (capacity + local * (alignment - 1)).next_multiple_of(alignment),
                false => local * capacity.next_multiple_of(alignment),
            },
        )?;
        let pitch = hidden.next_multiple_of(PITCH);
        let scales = if is_fp8 { hidden.div_ceil(SCALE_GROUP) } else { 0 };
        let record = if is_fp8 { pitch + (4 * scales).next_multiple_of(16) } else { 2 * pitch };

        let (on_network, prefill) = (usize::from(inboxes != 0), usize::from(is_prefill));
        let mut wire = 0;
        let mut area = |len: usize| {
            let start = wire;
            wire = (start + len).next_multiple_of(128);
            Area { start, len }
        };
        let shape = Shape {
            members,
            member,
            experts,
            tokens,
            hidden,
            pitch,
            topk,
            scales,
            record,
            capacity,
            alignment,
            inboxes,
            is_prefill: prefill,
            masks_failures: self.mask_failures.into(),
            cursors: area(8 * CURSOR_STRIDE * local),
            counts_out: area(prefill * 8 * experts),
            counts_in: area(prefill * 8 * members * local),
            ids_out: area(on_network * 4 * choices),
            ids_in: area(inboxes * 4 * choices),
            records_out: area(on_network * tokens * record),
            records_in: area(inboxes * tokens * record),
            weights_out: area(4 * choices),
            weights_in: area(prefill * inboxes * 4 * choices),
            served_out: area(inboxes * choices),
            served_in: area(links * choices),
            sums_out: area(prefill * inboxes * tokens * 2 * pitch),
            returns: area(
                if is_prefill { links * tokens } else { on_network * choices } * 2 * pitch,
            ),
        };
        Ok(Layout { shape, rows, wire })
    }
}

pub(super) struct Layout {
    pub shape: Shape,
    pub rows: usize,
    /// The bytes of the window that the shape's areas are in.
    pub wire: usize,
}
