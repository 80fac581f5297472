//! The allreduce that sends the least: a reduce-scatter and then an allgather, both round a ring.

use gin_device::prelude::*;

/// Replaces `data` with its sum over all ranks. `inbox` is scratch of the same length.
///
/// The data is cut into a piece for each rank. Each block is a ring of its own, for its share of
/// every piece. A launch needs no barrier before it, since the last one could not end here until the
/// next rank had read all of its inbox.
#[kernel]
pub fn ring_allreduce(gin: Gin, data: Window<f32>, inbox: Window<f32>) -> Result<(), Fatal> {
    let block = gin.block();
    let rank = gin.rank();
    let ranks = gin.world_size();
    let next = (rank + 1) % ranks;
    let previous = (rank + ranks - 1) % ranks;
    let gin = gin.context(block.index() % gin.contexts())?;
    let arrived = Signal::new(block.index());

    // At each step, a rank sends the piece that it got at the step before.
    let piece = |window: Window<f32>, step: usize| {
        let index = (rank + 2 * ranks - step) % ranks;
        let len = window.len();
        Ok::<_, Fatal>(
            window.slice(index * len / ranks..(index + 1) * len / ranks)?.share_of(block),
        )
    };

    // Each piece goes round once, and every rank adds its part.
    for step in 0..ranks - 1 {
        gin.put_signal(block, next, piece(inbox, step)?, piece(data, step)?, arrived)?;
        gin.wait_next_from(block, previous, arrived)?;
        let own = piece(data, step + 1)?;
        let theirs = piece(inbox, step + 1)?;
        for at in block.stride(own.len()) {
            own.store(at, own.load(at)? + theirs.load(at)?)?;
        }
    }

    // Then its sum goes round, straight into place.
    for step in ranks - 1..2 * (ranks - 1) {
        let sum = piece(data, step)?;
        gin.put_signal(block, next, sum, sum, arrived)?;
        gin.wait_next_from(block, previous, arrived)?;
    }
    Ok(gin.flush(block)?)
}
