//! The Jacobi update of a rank's `width` × `height` points. Its arrays have a halo of one point on each
//! side, so its own points have the coordinates 1 to `width` and 1 to `height`.

use gin_device::prelude::*;

/// Updates the points that need no halo. Each block leaves its largest change in `changes`.
#[kernel]
pub fn relax_interior(
    gin: Gin,
    new: Buffer<f32>,
    old: Buffer<f32>,
    [width, height]: [usize; 2],
    changes: Buffer<f32>,
) -> Result<(), Fatal> {
    let block = gin.block();
    let mut largest = 0f32;
    for index in gin.thread().grid_stride((width - 2) * (height - 2)) {
        let point = [2 + index % (width - 2), 2 + index / (width - 2)];
        largest = largest.max(relax(new, old, width, point)?);
    }
    let largest = block.max(largest)?;
    if block.member() == 0 {
        changes.store(block.index(), largest)?;
    }
    Ok(())
}

/// Updates the points next to the halo. Each block merges its largest change into `changes`.
#[kernel]
pub fn relax_edges(
    gin: Gin,
    new: Buffer<f32>,
    old: Buffer<f32>,
    [width, height]: [usize; 2],
    changes: Buffer<f32>,
) -> Result<(), Fatal> {
    let block = gin.block();
    let mut largest = 0f32;
    for index in gin.thread().grid_stride(width) {
        for y in [1, height] {
            largest = largest.max(relax(new, old, width, [1 + index, y])?);
        }
    }
    for index in gin.thread().grid_stride(height - 2) {
        for x in [1, width] {
            largest = largest.max(relax(new, old, width, [x, 2 + index])?);
        }
    }
    let largest = block.max(largest)?;
    if block.member() == 0 {
        changes.store(block.index(), largest.max(changes.load(block.index())?))?;
    }
    Ok(())
}

/// Makes a point the mean of its neighbours, and returns by how much it changed.
fn relax(
    new: Buffer<f32>,
    old: Buffer<f32>,
    width: usize,
    [x, y]: [usize; 2],
) -> Result<f32, Fatal> {
    let pitch = width + 2;
    let index = y * pitch + x;
    let sum = old.load(index - 1)?
        + old.load(index + 1)?
        + old.load(index - pitch)?
        + old.load(index + pitch)?;
    new.store(index, sum / 4.0)?;
    Ok((sum / 4.0 - old.load(index)?).abs())
}
