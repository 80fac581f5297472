//! A ping-pong between two ranks.

use gin_device::prelude::*;

/// Counts the peer's puts.
const ARRIVED: Signal = Signal::new(0);

/// Ranks 0 and 1 take turns to add the round's number to `value` and put it in the other's copy.
/// One thread does it all, and leaves the time that it took in `elapsed_ns`.
#[kernel]
pub fn ping_pong(
    gin: Gin,
    value: Window<u64>,
    rounds: u64,
    elapsed_ns: Buffer<u64>,
) -> Result<(), Fault> {
    let thread = gin.thread();
    let peer = 1 - gin.rank();
    let start = gin.now_ns();
    let goes_first = gin.rank() == 0;
    for round in 1..=rounds {
        if !goes_first {
            gin.wait_next_from(thread, peer, ARRIVED)?;
        }
        // The peer's signal goes up only once the value is in element 0 of its window.
        gin.put_value_signal(thread, peer, value, 0, value.load(0)? + round, ARRIVED)?;
        if goes_first {
            gin.wait_next_from(thread, peer, ARRIVED)?;
        }
    }
    elapsed_ns.store(0, gin.now_ns() - start)
}
