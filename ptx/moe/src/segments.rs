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

impl KernelPlan {
    /// Moves `send_counts` to where they are sent from in `round`, and clears them. A member can be
    /// one round ahead of another, so even and odd rounds use different places.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(crate) fn take_counts(&self, send_counts: Buffer<u32>, round: usize) -> Result<(), Fatal> {
        let counts = self.area(self.shape.counts_out)?.chunk(round % 2, send_counts.len())?;
        for expert in self.gin.block().stride(send_counts.len()) {
            counts.store(expert, send_counts.load(expert)?)?;
            send_counts.store(expert, 0)?;
        }
        Ok(())
    }

    /// Where `from`'s counts for the experts of `to` are sent from in `round`, and where they arrive.
    #[inline(always)]
    pub(crate) fn counts(
        &self,
        from: usize,
        to: usize,
        round: usize,
    ) -> Result<[Window<u32>; 2], Fatal> {
        let shape = &self.shape;
        let len = self.shape.experts_of(to);
        let source = self
            .area(shape.counts_out)?
            .slice(round % 2 * shape.experts + shape.first_expert(to)..)?;
        let place = self
            .area(shape.counts_in)?
            .chunk(round % 2 * shape.members + from, shape.experts_of(0))?;
        Ok([source.slice(..len)?, place.slice(..len)?])
    }

    /// In prefill, packs the experts one after another by what the members will send.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(crate) fn pack(
        &self,
        Segments { counts, offsets }: Segments,
        round: usize,
    ) -> Result<(), Fatal> {
        let block = self.gin.block();
        let shape = &self.shape;
        for expert in block.stride(counts.len()) {
            let mut due = 0;
            for member in 0..shape.members {
                let [own, theirs] = self.counts(member, shape.member, round)?;
                if self.peers.load(member)?.is_masked == 0 {
                    due += if member == shape.member { own } else { theirs }.load(expert)?;
                }
            }
            counts.store(expert, due)?;
        }
        block.sync()?;
        for expert in block.stride(counts.len()) {
            let mut offset = 0;
            let mut room = 0;
            let mut all = 0;
            for earlier in 0..=expert {
                offset += divide(room + shape.alignment - 1, shape.alignment).0 * shape.alignment;
                let due = counts.load(earlier)? as usize;
                room = due.min(shape.capacity.saturating_sub(all));
                all += due;
            }
            offsets.store(expert, offset as u32)?;
            self.area(shape.cursors)?
                .store(expert * CURSOR_STRIDE, ((offset + room) << 32 | offset) as u64)?;
            if expert == counts.len() - 1 && all > shape.capacity {
                let text =
                    "{} tokens were routed to this rank's experts, but its receive capacity is {}";
                self.gin.report(code::OVERFLOW, text, [all, shape.capacity]);
            }
        }
        Ok(())
    }

    /// Counts the rows that were claimed, and frees them for the next dispatch.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(crate) fn count_rows(&self, Segments { counts, offsets }: Segments) -> Result<(), Fatal> {
        let shape = &self.shape;
        let cursors = self.area::<u64>(self.shape.cursors)?;
        let block = self.gin.block();
        for expert in every(block.member(), block.size(), counts.len()) {
            let cursor = cursors.load(expert * CURSOR_STRIDE)?;
            let offset = offsets.load(expert)?;
            let claimed = cursor as u32 - offset;
            let room = (cursor >> 32) as u32 - offset;
            counts.store(expert, claimed.min(room))?;
            cursors.store(expert * CURSOR_STRIDE, cursor - u64::from(claimed))?;
            if claimed > room {
                let text = "{} tokens were routed to expert {}, but its receive capacity is {}";
                let values =
                    [claimed as usize, shape.first_expert(shape.member) + expert, room as usize];
                self.gin.report(code::OVERFLOW, text, values);
            }
        }
        Ok(())
    }
}
