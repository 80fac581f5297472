//! The sizes and the layout of memory that follow from a MoE plan's options.

use super::forwarders::Forwarders;
use super::options::{MAX_COUNT, MoeOptions};
use gin_base::fail;
use gin_host::{Result, Team};
use gin_moe_kernels::divisor::Divisor;
use gin_moe_kernels::plan::{Area, CURSOR_STRIDE, DISPATCH_PIECE, SCALE_GROUP, SUM_PIECE, Shape};
use gin_moe_kernels::state::MAX_BLOCKS;
use std::time::Duration;

/// The longest that a dispatch waits for a masked member's kernel to stop writing rows.
const EVICTION_WAIT: Duration = Duration::from_millis(500);
/// Rows are padded to this many elements, so that each starts on 16 bytes.
const PITCH: usize = 16;

/// The sizes of a plan's memory on one member.
pub(super) struct Layout {
    pub shape: Shape,
    /// The rows that this member can receive.
    pub rows: usize,
    /// The length of the window that holds the shape's areas.
    pub staging_bytes: usize,
}

/// Fails if the kernels cannot count that many of `what`.
fn check_count(what: &str, count: usize) -> Result<()> {
    if count > MAX_COUNT {
        fail!(InvalidInput, "the MoE plan would have {count} {what}, but the limit is {MAX_COUNT}");
    }
    Ok(())
}

impl Layout {
    /// `options` have been checked, and `timeout` is the communicator's. A block that moves rows has `threads`.
    pub fn new(
        options: &MoeOptions,
        team: &Team,
        forwarders: &Forwarders,
        is_fp8: bool,
        threads: usize,
        timeout: Duration,
    ) -> Result<Self> {
        let MoeOptions { tokens, hidden, topk, experts, alignment, is_prefill, .. } = *options;
        let members = team.size();
        let member = team.rank();
        let links = forwarders.most_links();
        let inboxes = forwarders.most_inboxes();
        let choices = tokens * topk;
        let local = experts.div_ceil(members);
        check_count("choices of experts on all members", members * choices)?;
        let worst_case = members * tokens * if is_prefill { topk.min(local) } else { 1 };
        let capacity = options.capacity.map_or(worst_case, |capacity| capacity.min(worst_case));
        let rows = if is_prefill {
            (capacity + local * (alignment - 1)).next_multiple_of(alignment)
        } else {
            local * capacity.next_multiple_of(alignment)
        };
        check_count("rows", rows)?;
        let pitch = hidden.next_multiple_of(PITCH);
        check_count(
            "pieces of rows",
            rows.max(inboxes.max(1) * tokens) * pitch.div_ceil(SUM_PIECE),
        )?;
        let scales = if is_fp8 { hidden.div_ceil(SCALE_GROUP) } else { 0 };
        let record = if is_fp8 { pitch + (4 * scales).next_multiple_of(16) } else { 2 * pitch };

        let on_network = usize::from(inboxes != 0);
        let prefill = usize::from(is_prefill);
        let mut staging_bytes = 0;
        let mut area = |len: usize| {
            let start = staging_bytes;
            staging_bytes = (start + len).next_multiple_of(128);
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
            batch: (threads / topk).max(1),
            by_topk: Divisor::new(topk),
            warps: Divisor::new(threads / 32),
            dispatch_pieces: Divisor::new(pitch.div_ceil(DISPATCH_PIECE)),
            sum_pieces: Divisor::new(pitch.div_ceil(SUM_PIECE)),
            larger_members: experts % members,
            more_experts: Divisor::new(experts / members + 1),
            fewer_experts: Divisor::new(experts / members),
            is_prefill: prefill,
            masks_failures: options.mask_failures.into(),
            eviction_ns: EVICTION_WAIT.min(timeout / 4).as_nanos() as u64,
            first_claim: CURSOR_STRIDE * local,
            first_refusal: CURSOR_STRIDE * local + rows,
            cursors: area(8 * (CURSOR_STRIDE * local + rows + members)),
            row_choices: area(4 * rows),
            pushed: area(8 * members),
            gates: area(4 * MAX_BLOCKS),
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
            returns: area(if is_prefill { links * tokens } else { choices } * 2 * pitch),
        };
        Ok(Self { shape, rows, staging_bytes })
    }
}

#[cfg(test)]
mod tests {
    use super::{Divisor, MAX_COUNT};

    #[test]
    fn a_divisor_divides_exactly_up_to_the_limit_on_counts() {
        let large = [65_535, 65_537, (1 << 24) + 1, (1 << 30) + 1, MAX_COUNT];
        for value in (1..2100).chain(large) {
            let last_multiple = MAX_COUNT / value * value;
            for dividend in [0, value - 1, value, last_multiple - 1, last_multiple, MAX_COUNT] {
                assert_eq!(
                    Divisor::new(value).divide(dividend),
                    (dividend / value, dividend % value)
                );
            }
        }
    }
}
