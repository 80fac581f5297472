//! A warp's copy of rows into columns. It goes through shared memory, so that both sides are read and
//! written in whole cache lines.

use crate::copy::{Rows, Vector, unrolled};
use crate::tables::CopyJob;
use bytemuck::Pod;
use gin_device::prelude::*;

const LANES: u32 = 32;

/// The shared memory that each warp needs if any job transposes.
pub const SHARED_BYTES_PER_WARP: usize = 16 * 17 * 16;

/// Elements of `unit` bytes are transposed in squares of this side.
pub const fn tile_side(unit: usize) -> usize {
    if unit == 4 { 32 } else { 16 }
}

#[cfg_attr(target_arch = "nvptx64", inline(always))]
pub fn transpose(gin: Gin, job: &CopyJob, to: Rows<u8>, from: Rows<u8>) -> Result<(), Fatal> {
    match job.unit {
        4 => tiles::<u32, 8>(gin, job, to.cast()?, from.cast()?),
        8 => tiles::<u64, 8>(gin, job, to.cast()?, from.cast()?),
        _ => tiles::<Vector, 4>(gin, job, to.cast()?, from.cast()?),
    }
}

/// `N` is the number of loads that a lane starts before it waits for one.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
fn tiles<U: Pod, const N: usize>(
    gin: Gin,
    &CopyJob { rows, width, .. }: &CopyJob,
    to: Rows<U>,
    from: Rows<U>,
) -> Result<(), Fatal> {
    let warp = gin.warp();
    let side = tile_side(size_of::<U>()) as u32;
    let shared = gin.block().shared::<u8>();
    let tile = shared.chunk(warp.index_in_block(), SHARED_BYTES_PER_WARP)?.cast::<U>()?;
    // The warp covers `lines` lines of the tile at once, and this lane is `along` the `first`.
    let lane = warp.member() as u32 % LANES;
    let lines = LANES / side;
    let first = lane / side;
    let along = lane % side;
    // A spare element in each row spreads a column over all the banks.
    let pitch = side as usize + 1;
    let step = lines as usize;

    let mut top = 0;
    let mut left = 0;
    while top < rows {
        let height = side.min(rows - top);
        let breadth = side.min(width - left);
        let mut row = first;
        while row < height && along < breadth {
            let cells = tile.slice(row as usize * pitch + along as usize..)?;
            let cells = cells.slice(..=(N - 1) * step * pitch)?;
            let values = unrolled!(turn in [0, 1, 2, 3, 4, 5, 6, 7] => {
                let row = row + turn as u32 * lines;
                if turn < N && row < height { from.load(top + row, left + along)? } else { U::zeroed() }
            });
            unrolled!(turn in [0, 1, 2, 3, 4, 5, 6, 7] => if turn < N {
                cells.store(turn * step * pitch, values[turn])?;
            });
            row += N as u32 * lines;
        }
        warp.sync()?;

        let mut column = first;
        while column < breadth && along < height {
            let cells =
                tile.slice(along as usize * pitch + column as usize..)?.slice(..=3 * step)?;
            let values = unrolled!(turn in [0, 1, 2, 3] => cells.load(turn * step)?);
            unrolled!(turn in [0, 1, 2, 3] => {
                let column = column + turn as u32 * lines;
                if column < breadth {
                    to.store(left + column, top + along, values[turn])?;
                }
            });
            column += 4 * lines;
        }
        warp.sync()?;
        (top, left) = if left + side < width { (top, left + side) } else { (top + side, 0) };
    }
    Ok(())
}
