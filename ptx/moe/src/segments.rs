//! Each local expert's segment of the rows: where it starts, and how many tokens it got.

use crate::divisor::divide;
use crate::indices::{Share, every};
use crate::plan::{CURSOR_STRIDE, KernelPlan, code};
use gin_device::prelude::*;

/// The sum of the calling lane's `value` and those of the lanes below it. The whole warp calls this.
#[inline(always)]
pub(crate) fn running_sum(warp: Warp, value: u32) -> u32 {
    let mut sum = value;
    for distance in [1, 2, 4, 8, 16] {
        let lower = warp.shuffle(sum, warp.member().wrapping_sub(distance));
        sum += if warp.member() >= distance { lower } else { 0 };
    }
    sum
}

/// The number of rows and the first row of each local expert.
#[derive(Clone, Copy)]
pub struct Segments {
    pub counts: Buffer<u32>,
    pub offsets: Buffer<u32>,
}

impl Segments {
    /// Divides each row that holds a token into `tiles`, and deals them out. The calling `warp` calls `visit` with
    /// the row and the number of each tile of its `share`.
    #[inline(always)]
    pub(crate) fn for_each_tile(
        &self,
        warp: Warp,
        share: Share,
        tiles: usize,
        visit: impl Fn(usize, usize) -> Result<(), Fatal>,
    ) -> Result<(), Fatal> {
        let lane = warp.member();
        let experts = self.counts.len();
        // The tiles are one sequence over all experts, taken 32 experts at a time. It starts at the last, whose
        // rows are the likeliest to be still in the cache.
        let mut next = share.index;
        for done in every(0, 32, experts) {
            let (offset, count) = match experts.checked_sub(done + lane + 1) {
                Some(expert) => (self.offsets.load(expert)?, self.counts.load(expert)?),
                None => (0, 0),
            };
            // The rows of this lane's expert and of the lower lanes' experts.
            let end = running_sum(warp, count);
            let all_tiles = warp.shuffle(end, 31) as usize * tiles;
            while next < all_tiles {
                let (number, tile) = divide(next, tiles);
                let its_lane = warp.ballot(end as usize <= number).count_ones() as usize;
                let first_row = warp.shuffle((offset + count).wrapping_sub(end), its_lane);
                visit(first_row.wrapping_add(number as u32) as usize, tile)?;
                next += share.count;
            }
            next -= all_tiles;
        }
        Ok(())
    }
}

impl KernelPlan {
    #[inline(always)]
    pub(crate) fn report_overflow(&self, expert: usize, tokens: usize, room: usize) {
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
