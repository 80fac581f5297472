//! One rank's part of a step of gradient descent.

use gin_device::prelude::*;

/// Leaves in `sums` the gradient of half the squared error of a line, by its slope and its intercept,
/// over this rank's share of `points`. It takes one block.
#[kernel]
pub fn gradient(
    gin: Gin,
    points: Buffer<[f64; 2]>,
    [slope, intercept]: [f64; 2],
    sums: Buffer<f64>,
) -> Result<(), Fault> {
    let block = gin.block();
    let rank = gin.rank();
    let ranks = gin.world_size();
    let share = points.slice(rank * points.len() / ranks..(rank + 1) * points.len() / ranks)?;
    let mut by_slope = 0.0;
    let mut by_intercept = 0.0;
    for at in block.stride(share.len()) {
        let [x, y] = share.load(at)?;
        let error = slope * x + intercept - y;
        by_slope += error * x;
        by_intercept += error;
    }
    let totals = [block.sum(by_slope)?, block.sum(by_intercept)?];
    if block.member() == 0 {
        sums.store_vector(0, totals)?;
    }
    Ok(())
}
