//! The first stage of a combine, which sends on their way the outputs that their tokens' owners cannot read.
//!
//! An output that lies in a buffer of the caller's is *pushed* to a direct member, and in decode any output for a remote
//! member is put there. Either way it lands in its row of `returns`. In prefill across nodes, forwarders read the
//! outputs too, so the caller's are only copied to the plan's own.

use crate::chunk::{self, Chunk, VALUES};
use crate::divisor::divide;
use crate::indices::{Share, row_start};
use crate::launch::note;
use crate::plan::{DIRECT, KernelPlan, input};
use crate::route::Destination;
use crate::segments::Segments;
use crate::unfenced;
use core::ops::Range;
use gin_device::prelude::*;

/// The loads that a lane has under way at once, and so the most chunks that a warp pushes at a time.
const LOADS: usize = 14;
const TILE: usize = 32 * LOADS;

/// Where a member's outputs are, which is the data of its notice `OUTPUTS_READY`.
pub mod place {
    /// They are in its copy of the window of outputs.
    pub const IN_PLACE: u32 = 0;
    /// It has pushed them.
    pub const PUSHED: u32 = 1;
    /// It has been evicted, and so may have pushed only some of them.
    pub const WITHHELD: u32 = 2;
    /// It is pushing them with no fence.
    pub const UNFENCED: u32 = 3;
}

/// Where the experts' outputs are.
#[derive(Clone, Copy)]
pub(crate) struct Outputs {
    pub segments: Segments,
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
            plan.gin.warp(),
            Share::of(plan.gin.block()).of_warp(plan.gin),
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
    fn send_tile(&self, plan: &KernelPlan, row: usize, tile: Range<usize>) -> Result<(), Fatal> {
        let shape = &plan.shape;
        let warp = plan.gin.warp();
        let shared_row = self.shared.chunk(row, shape.pitch)?;
        let mut to = *shared_row;
        let mut remote = None;
        if shape.returns_per_token != 0 {
            let Destination { owner, row } = plan.destinations(*plan.staging)?.load(row)?;
            let peer = plan.peer(owner as usize)?;
            let its_row = plan.area(shape.returns)?.chunk(row as usize, shape.pitch)?;
            if peer.is_masked != 0 || is_kept(plan, owner) && !plan.had_masked()? {
                return Ok(());
            } else if peer.forwarder != DIRECT {
                remote = Some((peer.rank, its_row));
            } else if plan.is_evicted()? {
                return Ok(());
            } else {
                to = plan.view(peer.rank, its_row)?;
            }
        }
        if !self.private.is_empty() {
            let from = self.private.chunk(row, shape.pitch)?.cast::<Chunk>()?;
            chunk::copy_row::<LOADS>(warp, to.cast()?.slice(tile.clone())?, from.slice(tile)?)?;
        }
        if let Some((rank, to)) = remote {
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

    /// Brings what `push_unfenced` will look up into a GPU's L1 cache. The block's threads share that.
    #[inline(always)]
    pub(crate) fn prefetch(&self, plan: &KernelPlan) -> Result<(), Fatal> {
        let index = plan.thread_from_end() - 32;
        let Segments { counts, offsets } = self.segments;
        let mut words = chunk::load(counts, index)? ^ chunk::load(offsets, index)?;
        if index < plan.shape.members as u32 as usize {
            let rank = plan.peer(index)?.rank as usize;
            words ^= plan.gin.world().view_or_empty(rank, plan.staging).as_ptr() as u32;
        }
        // The assembler would drop loads whose values are not used.
        plan.header()?.atomic(note::UNUSED, Scope::Block)?.store(words, Ordering::Relaxed);
        Ok(())
    }

    /// In a usual launch, the calling warp pushes its `share` of the rows with no fence.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(crate) fn push_unfenced(&self, plan: &KernelPlan, share: Share) -> Result<(), Fatal> {
        const TILE: u32 = 32 * unfenced::LOADS as u32;
        let warp = plan.gin.warp();
        let tiles = ((plan.shape.pitch / VALUES) as u32).div_ceil(TILE) as usize;
        self.segments.for_each_tile(
            warp,
            share,
            tiles,
            #[inline(always)]
            |row, tile| {
                let plan = plan.fresh();
                let chunks = (plan.shape.pitch / VALUES) as u32;
                let first = tile as u32 * TILE;
                let tile_of = |row: u32| {
                    let start = row_start(row, chunks as usize) + first as usize;
                    start..start + TILE.min(chunks - first) as usize
                };
                let destination = plan.destinations(*plan.staging)?.load(row)?;
                let from = self.private.slice(..self.private.len() & !(VALUES - 1))?.cast()?;
                let from = from.slice(tile_of(row as u32))?;
                // A GPU fetches the tile while it finds out where that goes.
                from.prefetch(unfenced::LOADS * warp.member());
                if is_kept(&plan, destination.owner) {
                    return Ok(());
                }
                let to = plan.area(plan.shape.unfenced_returns)?.slice(tile_of(destination.row))?;
                let rank = plan.peer(destination.owner as usize)?.rank;
                unfenced::push(warp, plan.view(rank, to)?, from)
            },
        )
    }

    /// What this rank tells the direct members once all its blocks have sent their rows. The whole block calls this.
    #[inline(always)]
    pub(crate) fn place(&self, plan: &KernelPlan) -> Result<u32, Fatal> {
        if self.private.is_empty() || plan.shape.returns_per_token == 0 {
            return Ok(place::IN_PLACE);
        }
        plan.check_eviction_again()?;
        Ok(if plan.is_evicted()? { place::WITHHELD } else { place::PUSHED })
    }
}

/// Whether the sums read the outputs for the tokens of `owner` from the caller's buffer, unless a member is masked.
#[inline(always)]
fn is_kept(plan: &KernelPlan, owner: u32) -> bool {
    owner as usize == plan.shape.member && plan.program.has(input::KEEPS_OWN_OUTPUTS)
}
