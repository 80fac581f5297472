//! The first stage of a combine, which sends on their way the outputs that their tokens' owners cannot read.
//!
//! In decode, an output for a remote member is put there. One that lies in a buffer of the caller's is *pushed*
//! to a direct member. Either way it lands in the row of `returns` for its choice. In prefill, the caller's
//! outputs are only copied to the plan's own.

use crate::chunk::{self, Chunk, VALUES};
use crate::divisor::divide;
use crate::plan::{DIRECT, KernelPlan, Peer, input};
use crate::segments::Segments;
use gin_device::prelude::*;

/// The loads that a lane has under way at once, and so the most chunks that a warp pushes at a time.
const LOADS: usize = 14;
const TILE: usize = 32 * LOADS;

/// Where a member's outputs are, which is the data of its notice `OUTPUTS_READY`.
pub(crate) mod place {
    /// They are in its copy of the window of outputs.
    pub const IN_PLACE: u32 = 0;
    /// It has pushed them.
    pub const PUSHED: u32 = 1;
    /// It has been evicted, and so may have pushed only some of them.
    pub const WITHHELD: u32 = 2;
}

/// Where the experts' outputs are.
#[derive(Clone, Copy)]
pub(crate) struct Outputs {
    pub segments: Segments,
    pub origins: Buffer<[u32; 2]>,
    /// The caller's buffer. It is empty if the outputs are in the window already.
    pub private: Buffer<Bf16>,
    /// The window of outputs.
    pub shared: Window<Bf16>,
}

impl Outputs {
    /// Each warp sends its share of the rows.
    #[inline(always)]
    pub(crate) fn send(&self, plan: &KernelPlan) -> Result<(), Fatal> {
        let puts = plan.has_network && plan.shape.is_prefill == 0;
        if self.private.is_empty() && !puts {
            return Ok(());
        }
        // A put takes a whole row.
        let chunks = plan.shape.pitch / VALUES;
        let tiles = if puts { 1 } else { chunks.div_ceil(TILE) };
        let tile_len = divide(chunks + tiles - 1, tiles).0.next_multiple_of(32);
        self.segments.for_each_tile(
            plan.gin,
            tiles,
            #[inline(always)]
            |row, tile| {
                let tile = chunks.min(tile * tile_len)..chunks.min((tile + 1) * tile_len);
                self.send_tile(&plan.fresh(), row, tile)
            },
        )
    }

    /// The calling warp sends the chunks `tile` of a `row`.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn send_tile(
        &self,
        plan: &KernelPlan,
        row: usize,
        tile: core::ops::Range<usize>,
    ) -> Result<(), Fatal> {
        let shape = &plan.shape;
        let warp = plan.gin.warp();
        let shared_row = self.shared.chunk(row, shape.pitch)?;
        let mut to = *shared_row;
        let mut remote = None;
        if shape.is_prefill == 0 {
            let choice = plan.area::<u32>(shape.row_choices)?.load(row)? as usize;
            let member = self.origins.load(row)?[0] as usize;
            let owner = plan.peer(member)?;
            let is_kept = member == shape.member
                && plan.program.has(input::KEEPS_OWN_OUTPUTS)
                && !plan.had_masked()?;
            if owner.is_masked != 0 || is_kept {
                return Ok(());
            } else if owner.forwarder != DIRECT {
                remote = Some((owner, choice));
            } else if plan.is_evicted()? {
                return Ok(());
            } else {
                to =
                    plan.view(owner.rank, plan.area(shape.returns)?)?.chunk(choice, shape.pitch)?;
            }
        }
        if !self.private.is_empty() {
            let from = self.private.chunk(row, shape.pitch)?.cast::<Chunk>()?;
            chunk::copy_row::<LOADS>(warp, to.cast()?.slice(tile.clone())?, from.slice(tile)?)?;
        }
        if let Some((Peer { rank, its_inbox, .. }, choice)) = remote {
            // A forwarder counts the choices over all its inboxes.
            let choice = choice - its_inbox as usize * shape.choices();
            let to = plan.area(shape.returns)?.chunk(choice, shape.pitch)?;
            // The signal that follows the rows reports their loss, unless the plan masks failures.
            let gin = plan.context_for(rank)?.best_effort();
            let gin = if self.private.is_empty() { gin.already_released() } else { gin };
            warp.sync()?;
            if warp.member() == 0 {
                gin.put(gin.thread(), rank as usize, to, shared_row)?;
            }
        }
        Ok(())
    }

    /// What this rank tells the direct members once all its blocks have sent their rows. The whole block calls this.
    #[inline(always)]
    pub(crate) fn place(&self, plan: &KernelPlan) -> Result<u32, Fatal> {
        if self.private.is_empty() || plan.shape.is_prefill != 0 {
            return Ok(place::IN_PLACE);
        }
        plan.check_eviction_again()?;
        Ok(if plan.is_evicted()? { place::WITHHELD } else { place::PUSHED })
    }
}
