//! The memory that follows from a MoE plan's options.

use super::options::{MAX_COUNT, MoeOptions};
use crate::plan::invalid;
use gin_host::Result;
use gin_moe_kernels::plan::{Area, CURSOR_STRIDE, SCALE_GROUP, Shape};
use std::time::Duration;

/// The longest that a dispatch waits for a masked member's kernel to stop writing rows.
const EVICTION_WAIT: Duration = Duration::from_millis(500);
/// Rows are padded to this many elements, so that each starts on 16 bytes.
const PITCH: usize = 16;

impl MoeOptions {
    /// The layout for a team in which a member has at most `links` carriers and `inboxes` inboxes.
    /// The settings have been checked.
    pub(super) fn lay_out(
        &self,
        team: [usize; 2],
        [links, inboxes]: [usize; 2],
        is_fp8: bool,
        timeout: Duration,
    ) -> Result<Layout> {
        let Self { tokens, hidden, topk, experts, alignment, is_prefill, .. } = *self;
        let [members, member] = team;
        let count = |what: &str, count: usize| match count {
            ..=MAX_COUNT => Ok(count),
            _ => Err(invalid(format_args!(
                "the MoE plan would have {count} {what}, but the limit is {MAX_COUNT}"
            ))),
        };
        let choices = tokens * topk;
        let local = experts.div_ceil(members);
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

        let on_network = usize::from(inboxes != 0);
        let prefill = usize::from(is_prefill);
        let mut staging = 0;
        let mut area = |len: usize| {
            let start = staging;
            staging = (start + len).next_multiple_of(128);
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
            eviction_ns: EVICTION_WAIT.min(timeout / 4).as_nanos() as u64,
            first_claim: CURSOR_STRIDE * local,
            first_refusal: CURSOR_STRIDE * local + rows,
            cursors: area(8 * (CURSOR_STRIDE * local + rows + members)),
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
        Ok(Layout { shape, rows, staging })
    }
}

pub(super) struct Layout {
    pub shape: Shape,
    pub rows: usize,
    /// The bytes of the window that the shape's areas are in.
    pub staging: usize,
}
