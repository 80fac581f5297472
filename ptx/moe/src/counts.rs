//! The exchange of counts, with which an ordered dispatch starts.
//!
//! Each member sends each other a *list*: its dispatch's tag, and then how many of its tokens each of the
//! receiver's segments will get. A member can be one round ahead of another, so even and odd rounds keep their
//! lists in different places.

use crate::chunk;
use crate::divisor::divide;
use crate::indices::{every, row_start};
use crate::plan::{Area, CURSOR_STRIDE, DIRECT, KernelPlan, Shape, code};
use crate::segments::{Segments, running_sum};
use crate::tables::note;
use core::ops::Range;
use gin_device::prelude::*;

/// The word of a list that has the tag.
const TAG: usize = 0;
/// The word of a list that has the first expert's count.
const COUNTS: usize = 1;
/// The loads that a thread has under way at once.
const LOADS: usize = 4;

/// The words of a list, for members with at most that many `experts`. Copies of whole 16-byte chunks are faster.
#[inline(always)]
pub fn list_words(experts: usize) -> usize {
    (COUNTS + experts).next_multiple_of(4)
}

/// The lists that have come to this rank in a round.
#[derive(Clone, Copy)]
struct Lists<'a> {
    plan: &'a KernelPlan,
    words: Buffer<u32>,
    has_masked: bool,
}

impl Lists<'_> {
    /// A `word` of the list of `member`, unless that is masked.
    #[inline(always)]
    fn load(&self, member: usize, word: usize) -> Result<Option<u32>, Fatal> {
        if self.has_masked && self.plan.peers.load(member)?.is_masked != 0 {
            return Ok(None);
        }
        Ok(Some(self.words.load(row_start(member as u32, self.plan.shape.list_words()) + word)?))
    }

    /// How many tokens all members have for a `segment`.
    #[inline(always)]
    fn total(&self, segment: usize) -> Result<u32, Fatal> {
        let members = self.plan.shape.members;
        let mut total = 0;
        for first in every(0, LOADS, members) {
            let mut counts = [0; LOADS];
            for (turn, count) in counts.iter_mut().enumerate() {
                if first + turn < members {
                    *count = self.load(first + turn, COUNTS + segment)?.unwrap_or(0);
                }
            }
            total += counts.into_iter().sum::<u32>();
        }
        Ok(total)
    }
}

impl Shape {
    #[inline(always)]
    fn list_words(&self) -> usize {
        list_words(self.partition.count(0))
    }
}

impl KernelPlan {
    /// This rank's lists of `round` in `area`, one for each member.
    #[inline(always)]
    fn lists(&self, area: Area, round: usize) -> Result<Window<u32>, Fatal> {
        Ok(self.area(area)?.chunk(round % 2, self.shape.members * self.shape.list_words())?)
    }

    /// The source and the destination of the put that takes this rank's list to a remote `member`.
    #[inline(always)]
    pub(crate) fn list_put(&self, member: usize, round: usize) -> Result<[Window<u32>; 2], Fatal> {
        let shape = &self.shape;
        Ok([
            self.lists(shape.counts_out, round)?.chunk(member, shape.list_words())?,
            self.lists(shape.counts_in, round)?.chunk(shape.member, shape.list_words())?,
        ])
    }

    /// Stores a `word` of this rank's list for `member`: on that member if it is direct, and otherwise where it
    /// is put from. The message `COUNTS` covers it.
    #[inline(always)]
    fn store_in_list(
        &self,
        member: usize,
        round: usize,
        word: usize,
        value: u32,
    ) -> Result<(), Fatal> {
        let peer = self.peer(member)?;
        let [source, destination] = self.list_put(member, round)?;
        if peer.is_masked == 0 {
            let list =
                if peer.forwarder == DIRECT { self.view(peer.rank, destination)? } else { *source };
            list.store(word, value)?;
        }
        Ok(())
    }

    /// The block makes its lists from the marks.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(crate) fn make_lists(&self) -> Result<(), Fatal> {
        let shape = &self.shape;
        let block = self.gin.block();
        // The threads that come after the segments' take the tags.
        for index in every(block.member(), block.size(), shape.segments + shape.members) {
            let (member, word, value) = match index.checked_sub(shape.segments) {
                Some(member) => (member, TAG, self.notes()?.load(note::TAG)?),
                None => {
                    let (member, segment) = shape.partition.owner(index);
                    let count = self.marks()?.count_all(index, self.program.count as usize)?;
                    (member, COUNTS + segment, count)
                }
            };
            self.store_in_list(member, self.round()? as usize, word, value)?;
        }
        Ok(())
    }

    /// The block gives each segment room for what the members will send. In prefill, the segments are packed one
    /// after another. By rank, `sources` gets each member's rows.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(crate) fn pack(&self, segments: Segments, sources: Segments) -> Result<(), Fatal> {
        let Segments { counts, offsets } = segments;
        let warp = self.gin.warp();
        let shape = &self.shape;
        let capacity = shape.capacity as u32;
        let words = *self.lists(shape.counts_in, self.round()? as usize)?;
        let lists = Lists { plan: self, words, has_masked: self.has_masked()? };
        self.compare_tags(lists)?;

        // Packed segments depend on all those before them, so one warp takes them all.
        let is_packed = shape.is_prefill != 0;
        let warps = if is_packed { 1 } else { shape.warps.get() };
        let end = if warp.index_in_block() < warps { counts.len() } else { 0 };
        let mut earlier_tokens = 0;
        let mut earlier_rows = 0;
        for first in every(32 * warp.index_in_block(), 32 * warps, end) {
            let segment = first + warp.member();
            let has_segment = segment < counts.len();
            let due = if has_segment { lists.total(segment)? } else { 0 };
            let mut room = due.min(capacity);
            let mut offset = 0;
            if is_packed {
                let tokens = earlier_tokens + running_sum(warp, due);
                room = due.min(capacity.saturating_sub(tokens - due));
                let tiles = divide(room as usize + shape.alignment - 1, shape.alignment).0;
                let aligned = (tiles * shape.alignment) as u32;
                offset = earlier_rows + running_sum(warp, aligned) - aligned;
                earlier_tokens = warp.shuffle(tokens, 31);
                earlier_rows = warp.shuffle(offset + aligned, 31);
            } else if has_segment {
                offset = offsets.load(segment)?;
                earlier_tokens = due;
            }
            if !has_segment {
                continue;
            }

            if shape.is_by_rank != 0 {
                self.notes()?.store(note::STALE_ROWS, counts.load(0)?)?;
            }
            offsets.store(segment, offset)?;
            counts.store(segment, room)?;
            if self.has_network {
                let cursor = u64::from(offset + room) << 32 | u64::from(offset);
                self.area(shape.cursors)?.store(segment * CURSOR_STRIDE, cursor)?;
            }
            self.share_out(lists, segment, offset..offset + room, sources)?;
            if earlier_tokens > capacity && (!is_packed || segment == counts.len() - 1) {
                self.report_no_room(segment, earlier_tokens as usize);
            }
        }
        Ok(())
    }

    /// Reports that there are more `tokens` than the capacity: for a `segment`, or for all of them together.
    #[inline(always)]
    fn report_no_room(&self, segment: usize, tokens: usize) {
        let shape = &self.shape;
        if shape.is_prefill | shape.is_by_rank == 0 {
            return self.report_overflow(segment, tokens, shape.capacity);
        }
        let text = "{} tokens were routed to this rank's experts, but its receive capacity is {}";
        self.gin.report(code::OVERFLOW, text, [tokens, shape.capacity]);
    }

    /// Gives each member its range of the `rows` of a `segment`. By rank, it stores them in `sources` too.
    #[inline(always)]
    fn share_out(
        &self,
        lists: Lists,
        segment: usize,
        rows: Range<u32>,
        sources: Segments,
    ) -> Result<(), Fatal> {
        let shape = &self.shape;
        let ranges = shape.ranges.of::<[u32; 2]>(*self.staging)?;
        let mut start = rows.start;
        for member in every(0, 1, shape.members) {
            let count = lists.load(member, COUNTS + segment)?.unwrap_or(0).min(rows.end - start);
            ranges.store(shape.range_index(member, segment), [start, start + count])?;
            chunk::store(sources.offsets, member, start)?;
            chunk::store(sources.counts, member, count)?;
            start += count;
        }
        Ok(())
    }

    /// Reports it unless all members follow the same saved routing, or none does.
    #[inline(always)]
    fn compare_tags(&self, lists: Lists) -> Result<(), Fatal> {
        for member in self.share_from_end(self.shape.members) {
            let theirs = lists.load(member, TAG)?;
            if theirs.is_some() && theirs != lists.load(self.shape.member, TAG)? {
                let text = "ranks {} and {} disagree on a dispatch: all members must give ids, or give routings that were saved from the same dispatch, or resume those";
                let rank = self.peers.load(member)?.rank as usize;
                self.gin.report(code::BAD_ROUTING, text, [self.gin.rank(), rank]);
            }
        }
        Ok(())
    }
}
