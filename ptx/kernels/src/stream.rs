//! The kernels of the bandwidth and message-rate benchmarks, in which all threads of a launch have
//! puts in flight.
//!
//! A round is `messages` puts of `bytes` each, then a signal, and then the receiver's answer. The
//! kernels run one round for each element of `times`.

use crate::stamp;
use gin_device::prelude::*;

const CHECKED: Signal = Signal::new(1);
const SENT: Signal = Signal::new(2);
const RECEIVED: Signal = Signal::new(3);

/// On the direct path, a warp or a block copies each message of at least this length.
pub const BLOCK_COPY_BYTES: usize = 512;

/// Stores each round's nanoseconds, from before the first put until the answer. The messages take
/// turns among the first `contexts`, and each of those has a signal.
#[kernel]
pub fn send_rounds(
    gin: Gin,
    peer: usize,
    send: Window<u8>,
    recv: Window<u8>,
    [messages, bytes, contexts]: [usize; 3],
    first_round: u64,
    times: Buffer<u64>,
) -> Result<(), Fault> {
    let me = gin.thread();
    for index in 0..times.len() {
        for message in me.grid_stride(messages) {
            stamp::write(*send.chunk(message, bytes)?, first_round + index as u64)?;
        }
        let batch = gin.release(me)?;
        gin.grid_sync()?;
        let start = gin.now_ns();
        gin.grid_sync()?;
        if gin.is_direct(peer) && bytes >= BLOCK_COPY_BYTES {
            // Warps overlap each other's latencies, but only a block keeps all threads busy with few messages.
            if messages >= gin.warp().count() {
                put_each(batch, gin.warp(), peer, [recv, send], [messages, bytes])?;
            } else {
                put_each(batch, gin.block(), peer, [recv, send], [messages, bytes])?;
            }
        } else {
            for message in me.grid_stride(messages) {
                let batch = batch.context((message as u32 % contexts.max(1) as u32) as usize)?;
                batch.put(me, peer, recv.chunk(message, bytes)?, send.chunk(message, bytes)?)?;
            }
        }
        gin.grid_sync()?;
        if me.index() == 0 {
            for context in 0..contexts {
                batch.context(context)?.signal(me, peer, SENT)?;
            }
            gin.wait_next_from(me, peer, RECEIVED)?;
            times.store(index, gin.now_ns() - start)?;
            gin.wait_next_from(me, peer, CHECKED)?;
        }
        gin.grid_sync()?;
    }
    Ok(())
}

/// The launch's groups of this kind divide the messages.
#[inline(always)]
fn put_each(
    gin: Gin,
    group: impl Group,
    peer: usize,
    [recv, send]: [Window<u8>; 2],
    [messages, bytes]: [usize; 2],
) -> Result<(), Fault> {
    for message in (group.index()..messages).step_by(group.count().max(1)) {
        gin.put(group, peer, recv.chunk(message, bytes)?, send.chunk(message, bytes)?)?;
    }
    Ok(())
}

/// Answers each round at once, and then checks it before the next may come.
#[kernel]
pub fn receive_rounds(
    gin: Gin,
    peer: usize,
    recv: Window<u8>,
    [messages, bytes, contexts]: [usize; 3],
    first_round: u64,
    rounds: usize,
    wrong: Buffer<u64>,
) -> Result<(), Fault> {
    let me = gin.thread();
    let wrong = wrong.atomic(0, Scope::Device)?;
    for round in first_round..first_round + rounds as u64 {
        if me.index() == 0 {
            gin.wait_more_from(me, peer, SENT, contexts as u64)?;
            gin.signal(me, peer, RECEIVED)?;
        }
        gin.grid_sync()?;
        for message in me.grid_stride(messages) {
            stamp::check(*recv.chunk(message, bytes)?, round, wrong)?;
        }
        gin.grid_sync()?;
        if me.index() == 0 {
            gin.signal(me, peer, CHECKED)?;
        }
    }
    Ok(())
}
