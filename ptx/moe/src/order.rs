//! The fixed order of rows: by the member that sent them, and then by the token's index there.
//!
//! A choice's *place* is the number of its member's earlier tokens that go to the same segment. From the
//! counts, the receiver gives each member a *range* of each segment. A token's row is then the start of that
//! range plus its place, whoever writes it and whenever.

use crate::choose::Slots;
use crate::ids::NO_EXPERT;
use crate::plan::{CURSOR_STRIDE, KernelPlan, Peer, Program, Shape, every, row_start};
use crate::segments::Segments;
use crate::tables::entry;
use gin_device::prelude::*;

/// The tokens of a word of marks.
const WORD_TOKENS: usize = 32;
/// The words whose marks are also counted together, so that a place takes few loads.
const GROUP_WORDS: usize = 16;
const GROUP_TOKENS: usize = GROUP_WORDS * WORD_TOKENS;

/// For each segment, a bit for each of this rank's tokens that goes there, and a count for each group of
/// tokens. Even and odd rounds have a set each, and each clears the other's.
#[derive(Clone, Copy)]
pub struct Marks {
    segments: usize,
    /// By group and then by segment.
    counts: Buffer<u32>,
    /// By word and then by segment.
    bits: Buffer<u32>,
}

impl Marks {
    /// The words of both sets.
    pub fn words(shape: &Shape) -> usize {
        let words = shape.tokens.div_ceil(GROUP_TOKENS) + shape.tokens.div_ceil(WORD_TOKENS);
        2 * shape.is_ordered * words * shape.experts
    }

    #[inline(always)]
    fn set_of_round(marks: Buffer<u32>, round: u32) -> Result<Buffer<u32>, Fatal> {
        Ok(marks.chunk(round as usize % 2, marks.len() / 2)?)
    }

    #[inline(always)]
    pub(crate) fn of_round(shape: &Shape, marks: Buffer<u32>, round: u32) -> Result<Self, Fatal> {
        let set = Self::set_of_round(marks, round)?;
        let segments = shape.is_ordered * shape.experts;
        let counts = shape.tokens.div_ceil(GROUP_TOKENS) * segments;
        Ok(Self { segments, counts: set.slice(..counts)?, bits: set.slice(counts..)? })
    }

    /// Notes that `token` goes to `segment`, if that is not known yet.
    #[inline(always)]
    pub(crate) fn add(&self, segment: usize, token: usize) -> Result<(), Fatal> {
        let bit = 1 << (token % WORD_TOKENS);
        let word = self.bits.atomic(self.index(token / WORD_TOKENS, segment), Scope::Device)?;
        if word.fetch_or(bit, Ordering::Relaxed) & bit == 0 {
            let group = self.index(token / GROUP_TOKENS, segment);
            self.counts.atomic(group, Scope::Device)?.fetch_add(1, Ordering::Relaxed);
        }
        Ok(())
    }

    /// How many tokens of the first `groups` go to `segment`.
    #[inline(always)]
    fn count_groups(&self, segment: usize, groups: usize) -> Result<u32, Fatal> {
        let mut count = 0;
        for group in 0..groups {
            count += self.counts.load(self.index(group, segment))?;
        }
        Ok(count)
    }

    /// How many tokens before `token` go to `segment`.
    #[inline(always)]
    fn count_before(&self, segment: usize, token: usize) -> Result<u32, Fatal> {
        let group = token / GROUP_TOKENS;
        let own_word = token / WORD_TOKENS;
        let own_bits = self.bits.load(self.index(own_word, segment))?;
        let mut count = (own_bits & ((1 << (token % WORD_TOKENS)) - 1)).count_ones();
        for word in group * GROUP_WORDS..own_word {
            count += self.bits.load(self.index(word, segment))?.count_ones();
        }
        Ok(count + self.count_groups(segment, group)?)
    }

    #[inline(always)]
    fn index(&self, line: usize, segment: usize) -> usize {
        row_start(line as u32, self.segments) + segment
    }
}

/// Follows `moe_choose`. It stores each choice's place, and each segment's count. In the layout by rank,
/// it also stores the member that each choice sends its token to, unless an earlier choice does that.
#[kernel(max_threads = 512)]
pub fn moe_place(
    gin: Gin,
    shape: Shape,
    program: Program,
    peers: Buffer<Peer>,
    staging: Window<u8>,
    state: Window<u64>,
    stall_record: Buffer<u64>,
    signals: Signal,
    slots: Slots,
    chosen: Buffer<i32>,
    chosen_members: Buffer<i32>,
    marks: Buffer<u32>,
    send_counts: Buffer<u32>,
    expert_counts: Buffer<u32>,
) -> Result<(), Fatal> {
    let plan = KernelPlan {
        gin,
        shape,
        program,
        peers,
        staging,
        state,
        stall_record,
        signals,
        has_network: true,
    };
    let thread = gin.thread();
    let round = plan.rounds_begun()?.wrapping_add(1);
    let table = plan.table(round, 0)?;
    let next_marks = Marks::set_of_round(marks, !round)?;
    let marks = Marks::of_round(&shape, marks, round)?;
    let tokens = program.count as usize;
    for index in thread.grid_stride(tokens * shape.topk) {
        let (token, choice) = shape.by_topk.divide(index);
        let mut segment = slots.segment(&shape, chosen.load(index)?);
        if shape.is_by_rank != 0 {
            for earlier in every(index - choice, 1, index) {
                if segment >= 0 && slots.segment(&shape, chosen.load(earlier)?) == segment {
                    segment = NO_EXPERT;
                }
            }
            chosen_members.store(index, segment)?;
        }
        if segment >= 0 {
            let place = marks.count_before(segment as usize, token)?;
            table.store(index * shape.entry_words + entry::PLACE, place)?;
        }
    }
    for segment in thread.grid_stride(shape.experts) {
        send_counts.store(segment, marks.count_groups(segment, tokens.div_ceil(GROUP_TOKENS))?)?;
    }
    for expert in thread.grid_stride(expert_counts.len()) {
        expert_counts.store(expert, 0)?;
    }
    for word in thread.grid_stride(next_marks.len()) {
        next_marks.store(word, 0)?;
    }
    Ok(())
}

impl KernelPlan {
    /// The start and the end of the rows that `sender` has in each segment, on the member whose staging
    /// window is given.
    #[inline(always)]
    pub(crate) fn ranges(
        &self,
        staging: Buffer<u8>,
        sender: usize,
    ) -> Result<Buffer<[u32; 2]>, Fatal> {
        let shape = &self.shape;
        Ok(shape.ranges.of(staging)?.chunk(sender, shape.partition.count(0))?)
    }

    /// The row for choice `index` of `sender` in a direct member's `segment`, and the end of the rows that
    /// the sender may use. A forwarder counts `index` over all its inboxes.
    #[inline(always)]
    pub(crate) fn ordered_row(
        &self,
        its_staging: Buffer<u8>,
        segment: usize,
        sender: usize,
        index: usize,
    ) -> Result<(u32, u32), Fatal> {
        let shape = &self.shape;
        let [start, end] = self.ranges(its_staging, sender)?.load(segment)?;
        let first_table = usize::from(sender != shape.member);
        let entry = (first_table * shape.choices() + index) * shape.entry_words;
        let place = self.tables(*self.staging, self.round()?)?.load(entry + entry::PLACE)?;
        Ok((start.saturating_add(place), end))
    }

    /// The block gives each segment all the rows that were set aside for it. If fewer have come, a member
    /// has failed on their way, though this rank may not know of it.
    #[inline(always)]
    pub(crate) fn count_ordered_rows(&self, segments: Segments) -> Result<(), Fatal> {
        let block = self.gin.block();
        let cursors = self.area::<u64>(self.shape.cursors)?;
        block.sync()?;
        for segment in every(block.member(), block.size(), segments.counts.len()) {
            let cursor = cursors.load(segment * CURSOR_STRIDE)?;
            let end = (cursor >> 32) as u32;
            segments.counts.store(segment, end - segments.offsets.load(segment)?)?;
            if (cursor as u32) < end {
                self.note_masked()?;
            }
        }
        Ok(block.sync()?)
    }
}
