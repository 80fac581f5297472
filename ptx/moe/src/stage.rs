//! The kernel that copies the caller's outputs and weights to where other members can get them.

use crate::chunk::{self, Chunk, VALUES};
use crate::plan::Shape;
use crate::state::{in_phase, phase};
use gin_device::prelude::*;

/// The chunks that a warp copies at a time.
const TILE: usize = 8 * 32;

/// Copies the rows of the first `experts` experts from the caller's `outputs` to the plan's own. It
/// also copies the first `choices` of `weights` to the staging window, from which they are sent to
/// forwarders and read by later kernels.
#[kernel(max_threads = 512)]
pub fn moe_stage(
    gin: Gin,
    shape: Shape,
    staging: Window<u8>,
    state: Buffer<u32>,
    experts: usize,
    counts: Buffer<u32>,
    offsets: Buffer<u32>,
    outputs: Buffer<Bf16>,
    staged: Buffer<Bf16>,
    choices: usize,
    weights: Buffer<f32>,
) -> Result<(), Fatal> {
    in_phase(
        gin,
        state,
        phase::RECEIVED,
        #[inline(always)]
        || {
            let warp = gin.warp();
            // Tiles are dealt to the warps in one sequence over all experts. It starts at the last, whose
            // outputs are the likeliest to be still in the cache.
            let mut tile = warp.index();
            for expert in (0..experts).rev() {
                let first = offsets.load(expert)? as usize;
                let rows = counts.load(expert)? as usize;
                let range = first * shape.pitch..(first + rows) * shape.pitch;
                let to = staged.slice(range.clone())?.cast()?;
                let from = outputs.slice(range)?.cast()?;
                let tiles = (rows * shape.pitch / VALUES).div_ceil(TILE);
                while tile < tiles {
                    copy_tile(to, from, tile * TILE + warp.member())?;
                    tile += warp.count();
                }
                tile -= tiles;
            }
            let weights_out = staging.slice(shape.weights_out.start..)?.cast::<f32>()?;
            for at in gin.thread().grid_stride(choices) {
                weights_out.store(at, weights.load(at)?)?;
            }
            Ok(())
        },
    )
}

#[inline(always)]
fn copy_tile(to: Buffer<Chunk>, from: Buffer<Chunk>, first: usize) -> Result<(), Fatal> {
    macro_rules! copy {
        ($($turn:literal)+) => {{
            let chunks = [$(chunk::load(from, first + 32 * $turn)?),+];
            $(chunk::store(to, first + 32 * $turn, chunks[$turn])?;)+
        }};
    }
    copy!(0 1 2 3 4 5 6 7);
    Ok(())
}
