//! The kernel that moves outputs out of a buffer of the caller's, which no peer can read.
//!
//! In decode, an output whose token is on a direct member is *pushed* there, to the row of `returns` for
//! its choice. Any other output is copied to the plan's own outputs, from which it is sent or read.

use crate::chunk::{self, Chunk, VALUES};
use crate::divisor::divide;
use crate::launch::Access;
use crate::messages::message;
use crate::plan::{DIRECT, KernelPlan, Peer, Program, Shape, every, half, rarely_reached};
use crate::segments::Segments;
use gin_device::prelude::*;

/// The most chunks that a warp copies at a time.
const TILE: usize = 8 * 32;

/// The marks that a member leaves in the area `pushed` of each direct member. With any other value
/// there, its outputs are in the plan's own.
pub(crate) mod mark {
    /// It has pushed its outputs of `round`.
    #[inline(always)]
    pub fn pushed(round: u32) -> u64 {
        u64::from(round) << 2 | 1
    }

    /// It has been evicted, and so may have pushed only some of them.
    #[inline(always)]
    pub fn withheld(round: u32) -> u64 {
        u64::from(round) << 2 | 2
    }
}

/// Moves the experts' rows of `outputs`, unless that is empty. It also copies the weights of the
/// program's tokens to the staging window, from which they are sent to forwarders and read by later
/// kernels.
#[kernel(max_threads = 512)]
pub fn moe_send_outputs(
    gin: Gin,
    shape: Shape,
    program: Program,
    peers: Buffer<Peer>,
    staging: Window<u8>,
    state: Window<u64>,
    stall_record: Buffer<u64>,
    signals: Signal,
    counts: Buffer<u32>,
    offsets: Buffer<u32>,
    origins: Buffer<[u32; 2]>,
    outputs: Buffer<Bf16>,
    own_outputs: Buffer<Bf16>,
    weights: Buffer<f32>,
) -> Result<(), Fatal> {
    // It signals only where all members are direct.
    let gin = KernelPlan::signalling(gin.direct_only(), shape.masks_failures != 0);
    let plan = KernelPlan {
        gin,
        shape,
        program,
        peers,
        staging,
        state,
        stall_record,
        signals,
        has_network: false,
    };
    let segments = Segments { counts, offsets };
    if !plan.enter(Access::Peers)? {
        return Ok(());
    }
    if !outputs.is_empty() {
        move_rows(&plan, segments, origins, outputs, own_outputs)?;
    }
    let weights_out = plan.area(shape.weights_out)?;
    for at in gin.thread().grid_stride(program.count as usize * shape.topk) {
        weights_out.store(at, weights.load(at)?)?;
    }
    gin.block().sync()?;
    if !plan.finish_writing()? {
        return Ok(());
    }
    if !outputs.is_empty() && shape.is_prefill == 0 {
        mark_as_pushed(&plan)?;
    }
    if program.does(half::SENDS) {
        plan.announce_outputs(segments, own_outputs)?;
    }
    plan.advance()
}

impl KernelPlan {
    /// The block tells the members, which are all direct, that they can take their outputs.
    #[inline(always)]
    pub(crate) fn announce_outputs(
        &self,
        segments: Segments,
        own_outputs: Buffer<Bf16>,
    ) -> Result<(), Fatal> {
        if self.tables_may_differ()? {
            rarely_reached();
            let masks = self.masks_to_compare()?;
            if masks != 0 {
                self.exchange(message::MASKS, masks)?;
            }
            self.restore_outputs(segments, own_outputs)?;
        }
        self.send(message::OUTPUTS_READY, 1)
    }
}

/// Each warp moves its share of the rows' tiles.
#[inline(always)]
fn move_rows(
    plan: &KernelPlan,
    segments: Segments,
    origins: Buffer<[u32; 2]>,
    outputs: Buffer<Bf16>,
    own_outputs: Buffer<Bf16>,
) -> Result<(), Fatal> {
    let pitch = plan.shape.pitch;
    let warp = plan.gin.warp();
    let block = plan.gin.block();
    let lane = warp.member();
    let experts = segments.counts.len();
    let chunks = pitch / VALUES;
    let tiles = chunks.div_ceil(TILE);
    let tile_len = divide(chunks + tiles - 1, tiles).0.next_multiple_of(32);
    // Tiles are dealt to the warps in one sequence over all experts, 32 experts at a time. It starts at
    // the last, whose outputs are the likeliest to be still in the cache.
    let mut next = warp.index_in_block() * block.count() + block.index();
    for done in every(0, 32, experts) {
        let (offset, count) = match experts.checked_sub(done + lane + 1) {
            Some(expert) => (segments.offsets.load(expert)?, segments.counts.load(expert)?),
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
            let row = warp
                .shuffle((offset + count).wrapping_sub(end), its_lane)
                .wrapping_add(number as u32) as usize;
            let range = chunks.min(tile * tile_len)..chunks.min((tile + 1) * tile_len);
            let from = outputs.chunk(row, pitch)?.cast::<Chunk>()?.slice(range.clone())?;
            macro_rules! copy {
                ($($turn:literal)+) => {{
                    let loaded = [$(chunk::load(from, lane + 32 * $turn)?),+];
                    if let Some(to) = destination(&plan.fresh(), row, origins, own_outputs)? {
                        let to = to.cast::<Chunk>()?.slice(range)?;
                        $(chunk::store(to, lane + 32 * $turn, loaded[$turn])?;)+
                    }
                }};
            }
            copy!(0 1 2 3 4 5 6 7);
            next += warp.count();
        }
        next -= all_tiles;
    }
    Ok(())
}

/// Where the output of `row` goes, if anywhere.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
fn destination(
    plan: &KernelPlan,
    row: usize,
    origins: Buffer<[u32; 2]>,
    own_outputs: Buffer<Bf16>,
) -> Result<Option<Buffer<Bf16>>, Fatal> {
    let shape = &plan.shape;
    if shape.is_prefill == 0 {
        let choice = plan.area::<u32>(shape.row_choices)?.load(row)?;
        let [member, _] = origins.load(row)?;
        let owner = plan.peers.load(member as usize)?;
        if owner.forwarder == DIRECT {
            if owner.is_masked != 0 || plan.is_evicted()? {
                return Ok(None);
            }
            let returns = plan.view(owner.rank, plan.area(shape.returns)?)?;
            return Ok(Some(returns.chunk(choice as usize, shape.pitch)?));
        }
    }
    Ok(Some(own_outputs.chunk(row, shape.pitch)?))
}

/// The last block tells the direct members, this rank included, where to look. The signal
/// `OUTPUTS_READY` covers that.
#[inline(always)]
fn mark_as_pushed(plan: &KernelPlan) -> Result<(), Fatal> {
    let shape = &plan.shape;
    let round = plan.round()?;
    plan.check_eviction_again()?;
    let mark = if plan.is_evicted()? { mark::withheld(round) } else { mark::pushed(round) };
    for member in plan.members_of_thread() {
        let peer = plan.peers.load(member)?;
        if peer.forwarder == DIRECT && peer.is_masked == 0 {
            plan.view(peer.rank, plan.area(shape.pushed)?)?.store(shape.member, mark)?;
        }
    }
    Ok(())
}
