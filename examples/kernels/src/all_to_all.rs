//! An all-to-all whose sizes only the kernel knows.

use gin_device::prelude::*;

/// Tells a peer that it may overwrite its chunk of this rank's inbox.
const READY: Signal = Signal::new(0);
/// Tells a peer that its keys and their count have arrived.
const ARRIVED: Signal = Signal::new(1);

/// Sends each of `keys` to rank `key % world_size`. Afterwards chunk `s` of `inbox` starts with the
/// `counts[s]` keys that rank `s` sent, in any order. Each chunk of `outbox` and `inbox` is as long as `keys`.
///
/// Launch it with one block for each rank, and four bytes of shared memory.
#[kernel]
pub fn shuffle(
    gin: Gin,
    keys: Buffer<u32>,
    outbox: Window<u32>,
    inbox: Window<u32>,
    counts: Window<u32>,
) -> Result<(), Fatal> {
    let block = gin.block();
    let rank = gin.rank();
    let peer = block.index();
    let gin = gin.context(peer % gin.contexts())?;

    // A rank that has started this launch has finished reading the previous launch's keys.
    gin.signal(block, peer, READY)?;

    // The block's threads pack the peer's keys together, and count them in shared memory.
    let packed = outbox.chunk(peer, keys.len())?;
    let cursor = block.shared::<u32>().atomic(0, Scope::Block)?;
    cursor.store(0, Ordering::Relaxed);
    block.sync()?;
    for index in block.stride(keys.len()) {
        let key = keys.load(index)?;
        if key as usize % gin.world_size() == peer {
            packed.store(cursor.fetch_add(1, Ordering::Relaxed) as usize, key)?;
        }
    }

    // Like every call that a block makes, this wait also synchronises the block.
    gin.wait_next_from(block, peer, READY)?;
    let count = cursor.load(Ordering::Relaxed);
    let to = inbox.chunk(rank, keys.len())?;
    let from = packed.slice(..count as usize)?;
    gin.put(block, peer, to.slice(..from.len())?, from)?;
    // This signal covers the earlier put of the keys, as well as their count.
    gin.put_value_signal(block, peer, counts, rank, count, ARRIVED)?;

    gin.wait_next_from(block, peer, ARRIVED)?;
    Ok(gin.flush(block)?)
}
