//! The fixed order of rows: by the member that sent them, and then by the token's index there.
//!
//! A choice's *place* is the number of its member's earlier tokens that go to the same segment. From the
//! counts, the receiver gives each member a *range* of each segment. A token's row is then the start of that
//! range plus its place, whoever writes it and whenever.

use crate::chunk;
use crate::indices::{every, row_start};
use crate::plan::{CURSOR_STRIDE, KernelPlan, Shape};
use crate::segments::Segments;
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
/// tokens. They are zero between dispatches.
#[derive(Clone, Copy)]
pub struct Marks {
    segments: usize,
    /// By group and then by segment.
    counts: Buffer<u32>,
    /// By word and then by segment.
    bits: Buffer<u32>,
}

impl Marks {
    /// The words of the marks of that many `tokens` and `segments`.
    pub fn words(tokens: usize, segments: usize) -> usize {
        (tokens.div_ceil(GROUP_TOKENS) + tokens.div_ceil(WORD_TOKENS)) * segments
    }

    /// The `block` clears the marks of that many `tokens`.
    #[inline(always)]
    pub(crate) fn clear(&self, block: Block, tokens: usize) -> Result<(), Fatal> {
        for (table, line_tokens) in [(self.counts, GROUP_TOKENS), (self.bits, WORD_TOKENS)] {
            let words = self.index(tokens.div_ceil(line_tokens), 0);
            for word in every(block.member(), block.size(), words) {
                table.store(word, 0)?;
            }
        }
        Ok(())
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
    #[inline(always)]
    pub(crate) fn marks(&self) -> Result<Marks, Fatal> {
        let Shape { segments, tokens, marks, .. } = self.shape;
        let words = *self.area::<u32>(marks)?;
        let counts = row_start(tokens.div_ceil(GROUP_TOKENS) as u32, segments);
        Ok(Marks { segments, counts: words.slice(..counts)?, bits: words.slice(counts..)? })
    }

    /// Across nodes, the block checks that each segment has got the rows that were set aside for it. If fewer
    /// have come, a member has failed on their way, though this rank may not know of it.
    #[inline(always)]
    pub(crate) fn look_for_missing_rows(&self, segments: Segments) -> Result<(), Fatal> {
        let block = self.gin.block();
        let cursors = self.area::<u64>(self.shape.cursors)?;
        block.sync()?;
        for segment in every(block.member(), block.size(), segments.counts.len()) {
            let cursor = cursors.load(segment * CURSOR_STRIDE)?;
            if (cursor as u32) < (cursor >> 32) as u32 {
                self.note_masked()?;
            }
        }
        Ok(block.sync()?)
    }
}
