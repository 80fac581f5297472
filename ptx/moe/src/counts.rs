//! The exchange of counts, with which a dispatch starts in prefill and in ordered plans.
//!
//! Each member sends each other a *list*: its dispatch's tag, and then how many of its tokens each of the
//! receiver's experts will get. A member can be one round ahead of another, so even and odd rounds keep their
//! lists in different places.

use crate::divisor::divide;
use crate::indices::{every, row_start};
use crate::plan::{Area, CURSOR_STRIDE, DIRECT, KernelPlan, Shape, code};
use crate::segments::Segments;
use gin_device::prelude::*;

/// The word of a list that has the tag.
const TAG: usize = 0;
/// The word of a list that has the first expert's count.
const COUNTS: usize = 1;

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

    /// The block makes its lists for `round` from `send_counts`, which end with the tag, and clears the counts.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(crate) fn take_counts(&self, send_counts: Buffer<u32>, round: usize) -> Result<(), Fatal> {
        let shape = &self.shape;
        let block = self.gin.block();
        if shape.is_ordered != 0 && shape.inboxes != 0 {
            self.send_table(round as u32)?;
        }
        // The threads that come after the experts' take the tags.
        for index in every(block.member(), block.size(), shape.experts + shape.members) {
            let value = send_counts.load(index.min(shape.experts))?;
            let (member, word) = match index.checked_sub(shape.experts) {
                Some(member) => (member, TAG),
                None => {
                    send_counts.store(index, 0)?;
                    let (member, expert) = shape.partition.owner(index);
                    (member, COUNTS + expert)
                }
            };
            self.store_in_list(member, round, word, value)?;
        }
        Ok(())
    }

    /// The block gives each expert room for what the members will send. In prefill, the experts are packed one
    /// after another.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(crate) fn pack(&self, segments: Segments, round: usize) -> Result<(), Fatal> {
        let Segments { counts, offsets } = segments;
        let block = self.gin.block();
        let shape = &self.shape;
        let words = *self.lists(shape.counts_in, round)?;
        let lists = Lists { plan: self, words, has_masked: self.has_masked()? };
        self.compare_tags(lists)?;
        for expert in every(block.member(), block.size(), counts.len()) {
            let mut due = 0;
            for member in every(0, 1, shape.members) {
                due += lists.load(member, COUNTS + expert)?.unwrap_or(0);
            }
            counts.store(expert, due)?;
        }
        block.sync()?;

        for expert in every(block.member(), block.size(), counts.len()) {
            let (offset, room) = if shape.is_prefill | shape.is_by_rank != 0 {
                self.packed_rows(counts, expert)?
            } else {
                let due = counts.load(expert)? as usize;
                if due > shape.capacity {
                    self.report_overflow(expert, due, shape.capacity);
                }
                (offsets.load(expert)? as usize, due.min(shape.capacity))
            };
            offsets.store(expert, offset as u32)?;
            self.area(shape.cursors)?
                .store(expert * CURSOR_STRIDE, ((offset + room) << 32 | offset) as u64)?;
            if shape.is_ordered != 0 {
                self.share_out(lists, expert, offset as u32, (offset + room) as u32)?;
            }
        }
        Ok(())
    }

    /// Gives each member its range of the rows of `expert`, which go from `start` to `end`.
    #[inline(always)]
    fn share_out(
        &self,
        lists: Lists,
        expert: usize,
        mut start: u32,
        end: u32,
    ) -> Result<(), Fatal> {
        let shape = &self.shape;
        let ranges = shape.ranges.of::<[u32; 2]>(*self.staging)?;
        for member in every(0, 1, shape.members) {
            let next = end.min(start + lists.load(member, COUNTS + expert)?.unwrap_or(0));
            ranges.store(shape.range_index(member, expert), [start, next])?;
            start = next;
        }
        Ok(())
    }

    /// In prefill or by rank, the first row of `expert` and its number of rows, if the experts are due those `counts`.
    #[inline(always)]
    fn packed_rows(&self, counts: Buffer<u32>, expert: usize) -> Result<(usize, usize), Fatal> {
        let shape = &self.shape;
        let mut offset = 0;
        let mut room = 0;
        let mut all = 0;
        for earlier in 0..=expert {
            offset += divide(room + shape.alignment - 1, shape.alignment).0 * shape.alignment;
            let due = counts.load(earlier)? as usize;
            room = due.min(shape.capacity.saturating_sub(all));
            all += due;
        }
        if expert == counts.len() - 1 && all > shape.capacity {
            let text =
                "{} tokens were routed to this rank's experts, but its receive capacity is {}";
            self.gin.report(code::OVERFLOW, text, [all, shape.capacity]);
        }
        Ok((offset, room))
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
