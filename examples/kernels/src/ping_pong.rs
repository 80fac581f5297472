//! A value that goes to and fro.

use gin_device::prelude::*;

const ARRIVED: Signal = Signal::new(0);

/// Ranks 0 and 1 take turns to add the round's number to `ball` and put it in the other's copy.
/// One thread does it all, and leaves the time that it took in `elapsed_ns`.
#[kernel]
pub fn ping_pong(
    gin: Gin,
    ball: Window<u64>,
    rounds: u64,
    elapsed_ns: Buffer<u64>,
) -> Result<(), Fault> {
    let me = gin.thread();
    let peer = 1 - gin.rank();
    let start = gin.now_ns();
    let serves = gin.rank() == 0;
    for round in 1..=rounds {
        if !serves {
            gin.wait_next_from(me, peer, ARRIVED)?;
        }
        gin.put_value_signal(me, peer, ball, 0, ball.load(0)? + round, ARRIVED)?;
        if serves {
            gin.wait_next_from(me, peer, ARRIVED)?;
        }
    }
    elapsed_ns.store(0, gin.now_ns() - start)
}
