//! The kernels. The same source runs on a GPU, on the CPU and in the simulator.
#![no_std]

use gin_device::prelude::*;

// One block at a time may wait for a signal. With several, give each its own.
const READY: Signal = Signal::new(0);
const ARRIVED: Signal = Signal::new(1);

/// Adds up all ranks' `values` in `sums`, by passing them round a ring. It runs as one block.
#[kernel]
pub fn ring_sum(
    gin: Gin,
    values: Window<u32>,
    inbox: Window<u32>,
    sums: Buffer<u32>,
) -> Result<(), Fault> {
    let block = gin.block();
    let ranks = gin.world_size();
    let next = (gin.rank() + 1) % ranks;
    let previous = (gin.rank() + ranks - 1) % ranks;

    for index in block.stride(values.len()) {
        sums.store(index, values.load(index)?)?;
    }
    for _ in 1..ranks {
        // Wait until the next rank has read its inbox.
        // Take out these two lines, and `cargo test` shows the race.
        gin.signal(block, previous, READY)?;
        gin.wait_next_from(block, next, READY)?;

        gin.put_signal(block, next, inbox, values, ARRIVED)?;
        gin.wait_next_from(block, previous, ARRIVED)?;
        // The put may be reading `values` until this returns.
        gin.flush(block)?;
        for index in block.stride(values.len()) {
            let value = inbox.load(index)?;
            sums.store(index, sums.load(index)? + value)?;
            values.store(index, value)?;
        }
    }
    Ok(())
}
