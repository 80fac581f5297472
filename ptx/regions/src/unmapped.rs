//! The slow way to a direct peer's window that cannot be mapped, such as another process's own host memory.

use crate::copy::look_up;
use crate::tables::Job;
use gin_device::prelude::*;

/// Does a job with a put for each row, or for each element if it transposes.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
pub fn put_rows(
    gin: Gin,
    job: &Job,
    to: Remote<u8>,
    from: Window<u8>,
    indices: Buffer<u32>,
    round: u64,
) -> Result<(), Fatal> {
    let (pieces, len) = if job.transposes == 0 { (1, job.width) } else { (job.width.max(1), 1) };
    let (unit, len) = (job.unit as usize, len as usize);
    for piece in gin.warp().stride((job.rows * pieces) as usize) {
        let (row, column) = (piece as u32 / pieces, piece as u32 % pieces);
        let (to_row, to_column) = if job.transposes == 0 { (row, 0) } else { (column, row) };
        let there = look_up(indices, job.to.list, to_row)? as usize * job.to.stride;
        let here = look_up(indices, job.from.list, row)? as usize * job.from.stride;
        let there = job.to.start_in(round) + there + to_column as usize;
        let here = job.from.start + here + column as usize;
        let to = to.slice(there * unit..(there + len) * unit)?;
        gin.put(
            gin.thread(),
            job.peer as usize,
            to,
            from.slice(here * unit..(here + len) * unit)?,
        )?;
    }
    Ok(())
}
