//! One rank's part of a step of gradient descent.

use gin_device::prelude::*;

/// Computes the gradient of half a line's squared error, over this rank's share of `points`. It leaves
/// the derivatives with respect to the slope and the intercept in `sums`. Launch it with one block.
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
    for index in block.stride(share.len()) {
        let [x, y] = share.load(index)?;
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
