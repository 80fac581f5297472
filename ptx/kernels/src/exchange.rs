//! A simple all-to-all, written on puts and signals.

use gin_device::prelude::*;

/// Sends chunk `p` of `send` to rank `p`, where it becomes this rank's chunk of `recv`. Chunks have
/// `n` elements.
///
/// Each block moves its share of every chunk, on a context and two signals of its own. All ranks
/// launch the same grid, as often as they like.
#[kernel]
pub fn all_to_all(gin: Gin, send: Window<f32>, recv: Window<f32>, n: usize) -> Result<(), Fault> {
    let block = gin.block();
    let gin = gin.context(block.index() % gin.contexts())?;
    let ready = Signal::new(2 * block.index());
    let arrived = Signal::new(2 * block.index() + 1);

    // A rank that has started this launch is done with the last one's data.
    for peer in gin.ranks() {
        gin.signal(block, peer, ready)?;
    }
    for peer in gin.ranks() {
        let from = send.chunk(peer, n)?.share_of(block);
        let to = recv.chunk(gin.rank(), n)?.share_of(block);
        gin.wait_next_from(block, peer, ready)?;
        gin.put_signal(block, peer, to, from, arrived)?;
    }
    gin.wait_next_from_each(block, arrived)?;
    gin.flush(block)
}
