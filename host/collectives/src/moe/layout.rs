//! The sizes and the layout of memory that follow from a MoE plan's options.

use super::expert_map::ExpertMap;
use super::forwarders::Forwarders;
use super::options::{MAX_COUNT, MoeOptions, RowLayout, ScaleFormat};
use gin_base::fail;
use gin_host::{Result, Team};
use gin_moe_kernels::counts::list_words;
use gin_moe_kernels::divisor::Divisor;
use gin_moe_kernels::launch::STAGES;
use gin_moe_kernels::order::Marks;
use gin_moe_kernels::partition::{Partition, Slots};
use gin_moe_kernels::plan::{Area, CURSOR_STRIDE, DISPATCH_PIECE, SUM_PIECE, Shape};
use gin_moe_kernels::route::Route;
use gin_moe_kernels::scales::{ScaleLayout, format};
use gin_moe_kernels::state::MAX_BLOCKS;
use gin_moe_kernels::tables::{entry, note};
use gin_moe_kernels::terms;
use std::time::Duration;

/// The longest that a dispatch waits for a masked member's kernel to stop writing rows.
const EVICTION_WAIT: Duration = Duration::from_millis(500);
/// The shared memory for a batch of tokens. With the headers it is under 48 KiB, which any GPU gives a block.
pub(super) const BATCH_BYTES: usize = 47 << 10;
/// The bytes that a dispatch must keep off NVLink for tokens to cross once. At 450 GB/s, less the time to read and
/// write them at 2,800 GB/s, they pay for a launch of 4 µs.
const LEAST_BYTES_SAVED: f64 = 4e-6 / (1.0 / 450e9 - 2.0 / 2800e9);
/// Rows are padded to this many elements, so that each starts on 16 bytes.
const PITCH: usize = 16;
/// A column of scales has a multiple of this many words, since TMA needs strides of 16 bytes.
const COLUMN_WORDS: usize = 4;

/// The sizes of a plan's memory on one member.
pub(super) struct Layout {
    /// The hashes of its slots have yet to be filled in.
    pub shape: Shape,
    /// The distance between a row's words of scales, as the experts get them. Where that differs from the
    /// shape's, each dispatch transposes them.
    pub scale_stride: usize,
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

/// How many rows after the first a token has on a member with `local` of the `experts`, on average, if it
/// chooses `topk` different ones at random.
fn duplicates_per_member(topk: usize, experts: usize, local: usize) -> f64 {
    let topk = topk.min(experts);
    let mut has_none = 1.0;
    for chosen in 0..topk {
        has_none *= (experts - chosen).saturating_sub(local) as f64 / (experts - chosen) as f64;
    }
    (topk * local) as f64 / experts as f64 - (1.0 - has_none)
}

/// The least multiple of `alignment` rows that also suits the plan's scales.
fn matrix_alignment(options: &MoeOptions) -> usize {
    let mut alignment = options.alignment;
    while options.scales_by_column && !alignment.is_multiple_of(COLUMN_WORDS) {
        alignment *= 2;
    }
    alignment
}

/// The kernels' code for a format of scales.
fn format_code(scale_format: ScaleFormat) -> u32 {
    match scale_format {
        ScaleFormat::F32 => format::F32,
        ScaleFormat::PowerOfTwo => format::POWER_OF_TWO,
        ScaleFormat::Ue8m0 => format::UE8M0,
    }
}

impl Layout {
    /// `options` have been checked, and `timeout` is the communicator's. A block that moves rows has `threads`.
    /// Each member has at least that many direct `peers_on_other_gpus`.
    pub fn new(
        options: &MoeOptions,
        team: &Team,
        forwarders: &Forwarders,
        is_fp8: bool,
        threads: usize,
        peers_on_other_gpus: usize,
        timeout: Duration,
    ) -> Result<Self> {
        let MoeOptions { tokens, hidden, topk, is_prefill, .. } = *options;
        let members = team.size();
        let member = team.rank();
        let ranks = team.world_ranks();
        let rank_stride = ranks.get(1).map_or(1, |second| second.wrapping_sub(ranks[0]));
        let is_evenly_spaced =
            ranks.windows(2).all(|pair| pair[1].wrapping_sub(pair[0]) == rank_stride);
        let links = forwarders.most_links();
        let inboxes = forwarders.most_inboxes();
        let choices = tokens * topk;
        let slot_count = options.expert_slots.unwrap_or(options.experts);
        let is_by_rank = options.layout == RowLayout::ByRank;
        let segments = if is_by_rank { members } else { slot_count };
        let local = segments.div_ceil(members);
        check_count("choices of experts on all members", members * choices)?;
        let worst_case = members * tokens * if is_prefill { topk.min(local) } else { 1 };
        let capacity = options.capacity.map_or(worst_case, |capacity| capacity.min(worst_case));
        // In decode each expert's rows are a matrix of their own.
        let alignment = if is_prefill { options.alignment } else { matrix_alignment(options) };
        let padding = if is_prefill { local * (alignment - 1) } else { 0 };
        let matrix_rows = (capacity + padding).next_multiple_of(matrix_alignment(options));
        let rows = if is_prefill { matrix_rows } else { local * matrix_rows };
        check_count("rows", rows)?;
        let pitch = hidden.next_multiple_of(PITCH);
        check_count(
            "pieces of rows",
            rows.max(inboxes.max(1) * tokens) * pitch.div_ceil(SUM_PIECE),
        )?;
        let scale_stride = if options.scales_by_column { matrix_rows.max(1) } else { 1 };
        let written_stride = if is_prefill { 1 } else { scale_stride };
        let scales = ScaleLayout::new(
            format_code(options.scale_format),
            if is_fp8 { hidden } else { 0 },
            written_stride,
        );
        check_count("words of scales", rows * scales.words())?;
        let record =
            if is_fp8 { pitch + (4 * scales.words()).next_multiple_of(16) } else { 2 * pitch };
        let entry_words = if options.send_weights { entry::WORDS } else { options.ordered.into() };
        let ordered = usize::from(options.ordered);
        let counts = ordered * 8 * members * list_words(local);
        let marks = ordered * Marks::words(tokens, segments);
        check_count("words to order its rows", marks)?;
        check_count("ids of rows", usize::from(is_by_rank) * rows * topk)?;
        let map_words =
            options.expert_slots.map_or(0, |slots| ExpertMap::table_len(options.experts, slots));

        // In prefill across nodes, forwarders read the outputs too, so they are never pushed.
        let returns_per_token = match (is_prefill && inboxes != 0, is_by_rank && inboxes == 0) {
            (true, _) => 0,
            (false, true) => topk.min(members),
            (false, false) => topk,
        };
        let return_rows = tokens * if returns_per_token == 0 { links } else { returns_per_token };
        let may_push_unfenced =
            !is_prefill && inboxes == 0 && topk <= terms::GROUP && !options.mask_failures;

        let duplicates = duplicates_per_member(topk, segments, local) * peers_on_other_gpus as f64;
        // Decode's batches are often far from full.
        let usual_tokens = if is_prefill { tokens } else { tokens / 2 };
        let crosses_once = options
            .cross_once
            .unwrap_or(duplicates * (usual_tokens * record) as f64 >= LEAST_BYTES_SAVED);
        let has_records_out = inboxes != 0 || record + topk * size_of::<Route>() > BATCH_BYTES;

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
            slots: Slots {
                experts: options.experts as u32,
                count: slot_count as u32,
                partition: Partition::new(slot_count, members),
                ..Slots::default()
            },
            segments,
            tokens,
            hidden,
            pitch,
            row_chunks: (pitch / if is_fp8 { 16 } else { 8 }) as u32,
            crosses_once: crosses_once.into(),
            topk,
            scales,
            column_stride: if scale_stride == written_stride { 0 } else { scale_stride },
            record,
            capacity,
            alignment,
            inboxes,
            by_topk: Divisor::new(topk),
            warps: Divisor::new(threads / 32),
            dispatch_pieces: Divisor::new(pitch.div_ceil(DISPATCH_PIECE)),
            sum_pieces: pitch.div_ceil(SUM_PIECE),
            partition: Partition::new(segments, members),
            is_prefill: prefill,
            is_ordered: ordered,
            is_by_rank: is_by_rank.into(),
            entry_words,
            returns_per_token,
            first_rank: ranks[0] as u32,
            rank_stride: if is_evenly_spaced { rank_stride as u32 } else { 0 },
            is_known_usual: 0,
            masks_failures: options.mask_failures.into(),
            eviction_ns: EVICTION_WAIT.min(timeout / 4).as_nanos() as u64,
            first_claim: CURSOR_STRIDE * local,
            cursors: area(8 * (CURSOR_STRIDE * local + rows)),
            destinations: area(returns_per_token.min(1) * 2 * 8 * rows),
            row_sources: area(usize::from(crosses_once) * 4 * rows),
            evicted: area(4 * members),
            left_shares: area(STAGES * MAX_BLOCKS / 8),
            senders: area(4 * inboxes),
            expert_map: area(4 * map_words),
            chosen: area(usize::from(options.ordered || map_words != 0) * 4 * choices),
            marks: area(4 * marks),
            notes: area(4 * note::WORDS),
            counts_out: area(counts),
            counts_in: area(counts),
            ranges: area(ordered * 8 * members * local),
            tables: area(4 * (2 + inboxes) * choices * entry_words),
            id_counts: area(usize::from(is_by_rank) * 4 * slot_count.div_ceil(members)),
            ids_out: area(on_network * 4 * choices),
            ids_in: area(inboxes * 4 * choices),
            records_out: area(usize::from(has_records_out) * tokens * record),
            records_in: area(inboxes * tokens * record),
            weights_out: area(4 * choices),
            weights_in: area(prefill * inboxes * 4 * choices),
            served_out: area(inboxes * choices),
            served_in: area(links * choices),
            sums_out: area(prefill * inboxes * tokens * 2 * pitch),
            zeros: area(2 * pitch),
            returns: area(return_rows * 2 * pitch),
            unfenced_returns: area(usize::from(may_push_unfenced) * return_rows * 2 * pitch),
        };
        Ok(Self { shape, scale_stride, rows, staging_bytes })
    }
}

#[cfg(test)]
mod tests {
    use super::{Divisor, MAX_COUNT, duplicates_per_member};

    #[test]
    fn duplicates_are_the_average_over_all_choices_of_experts() {
        for (topk, experts, local) in [(1, 6, 3), (3, 8, 2), (4, 12, 6), (5, 5, 1), (6, 8, 4)] {
            let choices = Vec::from_iter((0..1u32 << experts).filter(|it| it.count_ones() == topk));
            let duplicates = |choice: &u32| (choice % (1 << local)).count_ones().saturating_sub(1);
            let average =
                f64::from(choices.iter().map(duplicates).sum::<u32>()) / choices.len() as f64;
            assert!((duplicates_per_member(topk as usize, experts, local) - average).abs() < 1e-9);
        }
    }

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
