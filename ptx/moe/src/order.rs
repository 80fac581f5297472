//! The fixed order of rows: by the member that sent them, and then by the token's index there.
//!
//! A choice's *place* is the number of its member's earlier tokens that go to the same segment. From the
//! counts, the receiver gives each member a *range* of each segment. A token's row is then the start of that
//! range plus its place, whoever writes it and whenever.

use crate::chunk;
use crate::indices::{every, row_start};
use crate::plan::{CURSOR_STRIDE, KernelPlan, Shape};
use crate::segments::Segments;
use crate::tables::entry;
use core::ops::Range;
use gin_device::prelude::*;

/// The tokens of a word of marks.
const WORD_TOKENS: usize = 32;
/// The words whose marks are also counted together, so that a place takes few loads.
const GROUP_WORDS: usize = 16;
const GROUP_TOKENS: usize = GROUP_WORDS * WORD_TOKENS;
/// The loads that a thread has under way at once.
const LOADS: usize = 8;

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
    pub(crate) fn set_of_round(marks: Buffer<u32>, round: u32) -> Result<Buffer<u32>, Fatal> {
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

    /// How many tokens go to `segment`, of a dispatch that has that many `tokens`.
    #[inline(always)]
    pub(crate) fn count_all(&self, segment: usize, tokens: usize) -> Result<u32, Fatal> {
        self.sum(self.counts, segment, 0..tokens.div_ceil(GROUP_TOKENS), |count| count)
    }

    /// How many tokens before `token` go to `segment`.
    #[inline(always)]
    pub(crate) fn count_before(&self, segment: usize, token: usize) -> Result<u32, Fatal> {
        let group = token / GROUP_TOKENS;
        let word = token / WORD_TOKENS;
        let bits = self.bits.load(self.index(word, segment))?;
        let in_group = self.sum(self.bits, segment, group * GROUP_WORDS..word, u32::count_ones)?;
        let before_group = self.sum(self.counts, segment, 0..group, |count| count)?;
        Ok(before_group + in_group + (bits & ((1 << (token % WORD_TOKENS)) - 1)).count_ones())
    }

    /// The sum of `value` over the words that `segment` has in some `lines` of a `table`.
    #[inline(always)]
    fn sum(
        &self,
        table: Buffer<u32>,
        segment: usize,
        lines: Range<usize>,
        value: impl Fn(u32) -> u32,
    ) -> Result<u32, Fatal> {
        let table = table.slice(..self.index(lines.end, 0))?;
        let mut sum = 0;
        for first in every(lines.start, LOADS, lines.end) {
            let mut words = [0; LOADS];
            for (turn, word) in words.iter_mut().enumerate() {
                *word = chunk::load(table, self.index(first + turn, segment))?;
            }
            for word in words {
                sum += value(word);
            }
        }
        Ok(sum)
    }

    #[inline(always)]
    fn index(&self, line: usize, segment: usize) -> usize {
        row_start(line as u32, self.segments) + segment
    }
}

impl Shape {
    /// The place in the area `ranges` of the start and the end of the rows that `sender` has in `segment`.
    #[inline(always)]
    pub(crate) fn range_index(&self, sender: usize, segment: usize) -> usize {
        row_start(sender as u32, self.partition.count(0)) + segment
    }
}

impl KernelPlan {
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
        let ranges = shape.ranges.of::<[u32; 2]>(its_staging)?;
        let [start, end] = ranges.load(shape.range_index(sender, segment))?;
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
