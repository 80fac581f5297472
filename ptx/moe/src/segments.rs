//! Each local expert's segment of the rows: where it starts, and how many tokens it got.

use crate::divisor::divide;
use crate::plan::{CURSOR_STRIDE, KernelPlan, code, every};
use gin_device::prelude::*;

/// The number of rows and the first row of each local expert.
#[derive(Clone, Copy)]
pub struct Segments {
    pub counts: Buffer<u32>,
    pub offsets: Buffer<u32>,
}

impl Segments {
    /// Divides each row that holds a token into `tiles`, and deals them to the launch's warps. Each warp calls
    /// `visit` with the row and the number of each of its tiles.
    #[inline(always)]
    pub(crate) fn for_each_tile(
        &self,
        gin: Gin,
        tiles: usize,
        visit: impl Fn(usize, usize) -> Result<(), Fatal>,
    ) -> Result<(), Fatal> {
        let warp = gin.warp();
        let block = gin.block();
        let lane = warp.member();
        let experts = self.counts.len();
        // The tiles are one sequence over all experts, taken 32 experts at a time. It starts at the last, whose
        // rows are the likeliest to be still in the cache.
        let mut next = warp.index_in_block() * block.count() + block.index();
        for done in every(0, 32, experts) {
            let (offset, count) = match experts.checked_sub(done + lane + 1) {
                Some(expert) => (self.offsets.load(expert)?, self.counts.load(expert)?),
                None => (0, 0),
            };
            // The rows of this lane's expert and of the lower lanes' experts.
            let mut end = count;
            for distance in [1, 2, 4, 8, 16] {
                let lower = warp.shuffle(end, lane.wrapping_sub(distance));
                end += if lane >= distance { lower } else { 0 };
            }
            let all_tiles = warp.shuffle(end, 31) as usize * tiles;
            while next < all_tiles {
                let (number, tile) = divide(next, tiles);
                let its_lane = warp.ballot(end as usize <= number).count_ones() as usize;
                let first_row = warp.shuffle((offset + count).wrapping_sub(end), its_lane);
                visit(first_row.wrapping_add(number as u32) as usize, tile)?;
                next += warp.count();
            }
            next -= all_tiles;
        }
        Ok(())
    }
}

/// The word of a member's counts that has its dispatch's tag. Those of the receiver's experts follow.
const TAG: usize = 0;

impl KernelPlan {
    /// Moves `send_counts`, which end with the tag, to where they are sent from in `round`, and clears them.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(crate) fn take_counts(&self, send_counts: Buffer<u32>, round: usize) -> Result<(), Fatal> {
        let shape = &self.shape;
        if shape.is_ordered != 0 {
            self.send_table(round as u32)?;
        }
        for expert in self.gin.block().stride(shape.experts) {
            let (member, local) = shape.partition.owner(expert);
            let [counts, _] = self.counts(shape.member, member, round)?;
            counts.store(TAG + 1 + local, send_counts.load(expert)?)?;
            send_counts.store(expert, 0)?;
        }
        for member in self.members_of_thread() {
            let [counts, _] = self.counts(shape.member, member, round)?;
            counts.store(TAG, send_counts.load(shape.experts)?)?;
        }
        Ok(())
    }

    /// Where `from`'s counts for the experts of `to` are sent from in `round`, and where they arrive. A
    /// member can be one round ahead of another, so even and odd rounds use different places.
    #[inline(always)]
    pub(crate) fn counts(
        &self,
        from: usize,
        to: usize,
        round: usize,
    ) -> Result<[Window<u32>; 2], Fatal> {
        let shape = &self.shape;
        let len = 1 + shape.partition.count(0);
        let first = round % 2 * shape.members;
        Ok([
            self.area(shape.counts_out)?.chunk(first + to, len)?,
            self.area(shape.counts_in)?.chunk(first + from, len)?,
        ])
    }

    /// The `word` of the counts that `member` has for this rank in `round`, unless it is masked.
    #[inline(always)]
    fn count_from(&self, member: usize, word: usize, round: usize) -> Result<Option<u32>, Fatal> {
        if self.peers.load(member)?.is_masked != 0 {
            return Ok(None);
        }
        let [own, theirs] = self.counts(member, self.shape.member, round)?;
        Ok(Some(if member == self.shape.member { own } else { theirs }.load(word)?))
    }

    /// Gives each expert room for what the members will send. In prefill, the experts are packed one after
    /// another.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(crate) fn pack(
        &self,
        Segments { counts, offsets }: Segments,
        round: usize,
    ) -> Result<(), Fatal> {
        let block = self.gin.block();
        let shape = &self.shape;
        self.compare_tags(round)?;
        for expert in block.stride(counts.len()) {
            let mut due = 0;
            for member in every(0, 1, shape.members) {
                due += self.count_from(member, TAG + 1 + expert, round)?.unwrap_or(0);
            }
            counts.store(expert, due)?;
        }
        block.sync()?;
        for expert in block.stride(counts.len()) {
            let (offset, room) = if shape.is_prefill != 0 {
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

            let mut start = offset as u32;
            for member in every(0, 1, shape.is_ordered * shape.members) {
                let due = self.count_from(member, TAG + 1 + expert, round)?.unwrap_or(0);
                let end = (start + due).min((offset + room) as u32);
                self.ranges(*self.staging, member)?.store(expert, [start, end])?;
                start = end;
            }
        }
        Ok(())
    }

    /// In prefill, the first row of `expert` and its number of rows, if the experts are due those `counts`.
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
    fn compare_tags(&self, round: usize) -> Result<(), Fatal> {
        let own = self.count_from(self.shape.member, TAG, round)?;
        for member in self.members_of_thread() {
            let theirs = self.count_from(member, TAG, round)?;
            if theirs.is_some() && theirs != own {
                let text = "ranks {} and {} disagree on a dispatch: all members must give ids, or give routings that were saved from the same dispatch, or resume those";
                let rank = self.peers.load(member)?.rank as usize;
                self.gin.report(code::BAD_ROUTING, text, [self.gin.rank(), rank]);
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn report_overflow(&self, expert: usize, tokens: usize, room: usize) {
        let first = self.shape.partition.first(self.shape.member);
        let text = "{} tokens were routed to expert {}, but its receive capacity is {}";
        self.gin.report(code::OVERFLOW, text, [tokens, first + expert, room]);
    }

    /// Counts the rows that were claimed, and frees them for the next dispatch.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(crate) fn count_rows(&self, segments: Segments) -> Result<(), Fatal> {
        let block = self.gin.block();
        for expert in every(block.member(), block.size(), segments.counts.len()) {
            self.row_counter(segments, expert)?.count(self)?;
        }
        Ok(())
    }

    /// It may be made before the members' rows have come.
    #[inline(always)]
    pub(crate) fn row_counter(
        &self,
        segments: Segments,
        expert: usize,
    ) -> Result<RowCounter, Fatal> {
        let cursors = self.area::<u64>(self.shape.cursors)?;
        Ok(RowCounter {
            expert,
            cursor: (*cursors).slice(expert * CURSOR_STRIDE..expert * CURSOR_STRIDE + 1)?,
            offset: segments.offsets.load(expert)?,
            count: segments.counts.slice(expert..expert + 1)?,
        })
    }
}

/// What it takes to count one expert's rows.
#[derive(Clone, Copy)]
pub(crate) struct RowCounter {
    expert: usize,
    cursor: Buffer<u64>,
    offset: u32,
    count: Buffer<u32>,
}

impl RowCounter {
    #[inline(always)]
    pub(crate) fn count(self, plan: &KernelPlan) -> Result<(), Fatal> {
        let cursor = self.cursor.load(0)?;
        let claimed = cursor as u32 - self.offset;
        let room = (cursor >> 32) as u32 - self.offset;
        self.count.store(0, claimed.min(room))?;
        self.cursor.store(0, cursor - u64::from(claimed))?;
        if claimed > room {
            plan.report_overflow(self.expert, claimed as usize, room as usize);
        }
        Ok(())
    }
}
