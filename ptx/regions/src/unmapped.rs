//! The slow path to a direct peer's window that cannot be mapped, such as another process's own
//! host memory.

use crate::copy::look_up;
use crate::tables::CopyJob;
use gin_device::prelude::*;

/// The puts of each row of a job: one, or one for each element if it transposes.
#[inline(always)]
fn pieces_per_row(job: &CopyJob) -> u32 {
    if job.transposes == 0 { 1 } else { job.width.max(1) }
}

/// The number of puts that a job takes.
#[inline(always)]
pub fn pieces(job: &CopyJob) -> usize {
    (job.rows * pieces_per_row(job)) as usize
}

/// The calling thread makes put number `piece` of a job.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
pub fn put_piece(
    gin: Gin,
    job: &CopyJob,
    piece: u32,
    to: Remote<u8>,
    from: Window<u8>,
    indices: Buffer<u32>,
    round: u64,
) -> Result<(), Fatal> {
    let unit = job.unit as usize;
    let len = if job.transposes == 0 { job.width as usize } else { 1 };
    let row = piece / pieces_per_row(job);
    let column = piece % pieces_per_row(job);
    let (to_row, to_column) = if job.transposes == 0 { (row, 0) } else { (column, row) };
    let there = look_up(indices, job.to.list, to_row)? as usize * job.to.stride;
    let here = look_up(indices, job.from.list, row)? as usize * job.from.stride;
    let there = job.to.start_in(round) + there + to_column as usize;
    let here = job.from.start + here + column as usize;
    let to = to.slice(there * unit..(there + len) * unit)?;
    let from = from.slice(here * unit..(here + len) * unit)?;
    Ok(gin.put(gin.thread(), job.peer as usize, to, from)?)
}
