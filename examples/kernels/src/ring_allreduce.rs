//! The bandwidth-optimal allreduce: a reduce-scatter and then an allgather, both around a ring.

use gin_device::prelude::*;

/// Replaces `data` with its sum over all ranks. `inbox` is scratch memory of the same length.
///
/// The data is cut into one piece for each rank. Each block forms its own ring with the same block of
/// the other ranks, and handles its share of every piece.
///
/// No barrier is needed between launches: a launch cannot end on this rank until the next rank has read
/// all of its inbox.
#[kernel]
pub fn ring_allreduce(gin: Gin, data: Window<f32>, inbox: Window<f32>) -> Result<(), Fatal> {
    let block = gin.block();
    let rank = gin.rank();
    let ranks = gin.world_size();
    let next = (rank + 1) % ranks;
    let previous = (rank + ranks - 1) % ranks;
    // With a context and a signal each, the blocks do not hold each other up.
    let gin = gin.context(block.index() % gin.contexts())?;
    let arrived = Signal::new(block.index());

    // This block's share of the piece that this rank sends at `step`, and receives at the step before.
    let piece = |window: Window<f32>, step: usize| {
        let index = (rank + 2 * ranks - step) % ranks;
        let len = window.len();
        Ok::<_, Fatal>(
            window.slice(index * len / ranks..(index + 1) * len / ranks)?.share_of(block),
        )
    };

    // Reduce-scatter: each piece goes around the ring once, and every rank adds its own values to it.
    for step in 0..ranks - 1 {
        gin.put_signal(block, next, piece(inbox, step)?, piece(data, step)?, arrived)?;
        gin.wait_next_from(block, previous, arrived)?;
        let own = piece(data, step + 1)?;
        let theirs = piece(inbox, step + 1)?;
        for index in block.stride(own.len()) {
            own.store(index, own.load(index)? + theirs.load(index)?)?;
        }
    }

    // Allgather: each finished sum goes around again, straight into the next rank's `data`.
    for step in ranks - 1..2 * (ranks - 1) {
        let sum = piece(data, step)?;
        gin.put_signal(block, next, sum, sum, arrived)?;
        gin.wait_next_from(block, previous, arrived)?;
    }
    // The puts may be reading `data` until this returns.
    Ok(gin.flush(block)?)
}
