//! The kernels that the conformance suite launches as an application would, with a device handle.
//! They are ordinary kernels, in a crate of their own so that the driver compiles them quickly.
#![no_std]
#![forbid(unsafe_code)]

use gin_device::abi::WindowId;
use gin_device::prelude::*;

/// What `rank` sends in element `index` of `round`.
pub fn value(rank: usize, round: u64, index: usize) -> u64 {
    round << 32 | (rank as u64) << 24 | index as u64
}

/// Runs one round, in which each block sends its share of `send` to the next member of `team`.
///
/// `progress[block]` holds the rounds that the block has run, and the sum of all that it has received.
/// So each launch sends other values, even if it is a replay. A block uses two of the `signals`.
#[kernel]
pub fn pass_round(
    gin: Gin,
    team: Team,
    signals: Signal,
    send: Window<u64>,
    recv: Window<u64>,
    progress: Buffer<[u64; 2]>,
) -> Result<(), Fault> {
    let block = gin.block();
    let next = team.world_rank((team.rank() + 1) % team.size())?;
    let previous = team.world_rank((team.rank() + team.size() - 1) % team.size())?;
    let ready = signals.at(2 * block.index());
    let arrived = ready.at(1);
    let send = send.share_of(block);
    let recv = recv.share_of(block);
    let [round, total] = progress.load(block.index())?;

    for index in block.stride(send.len()) {
        send.store(index, value(gin.rank(), round, index))?;
    }
    gin.signal(block, previous, ready)?;
    gin.wait_next_from(block, next, ready)?;
    gin.put_signal(block, next, recv, send, arrived)?;
    gin.wait_next_from(block, previous, arrived)?;

    let mut received = 0;
    for index in block.stride(recv.len()) {
        received += recv.load(index)?;
    }
    let received = block.sum(received)?;
    if block.member() == 0 {
        progress.store(block.index(), [round + 1, total + received])?;
    }
    gin.flush(block)
}

/// Adds one to signal `index` of `peer`.
#[kernel]
pub fn send_signal(gin: Gin, peer: usize, index: usize) -> Result<(), Fault> {
    gin.signal(gin.block(), peer, Signal::new(index))
}

/// Waits until all ranks together have added `total` to signal `index`.
#[kernel]
pub fn wait_for_total(gin: Gin, index: usize, total: u64, timeout_ms: u64) -> Result<(), Fault> {
    gin.with_timeout(Duration::from_millis(timeout_ms)).wait_total(
        gin.block(),
        Signal::new(index),
        total,
    )
}

/// Waits for one more update of signal `index` from `sender`.
#[kernel]
pub fn wait_for_sender(gin: Gin, sender: usize, index: usize) -> Result<(), Fault> {
    gin.wait_next_from(gin.block(), sender, Signal::new(index))
}

/// Waits for `delay_ns`, and then stores `value`. `Fatal` finds its record through the block's header.
#[kernel]
pub fn store_later(
    gin: Gin,
    delay_ns: u64,
    cells: Buffer<u32>,
    index: usize,
    value: u32,
) -> Result<(), Fatal> {
    let start = gin.now_ns();
    while gin.now_ns() - start < delay_ns {}
    Ok(cells.store(index, value)?)
}

/// Each block stores its number, and after a grid barrier the number of the next block.
#[kernel]
pub fn rotate_blocks(gin: Gin, cells: Buffer<[u32; 2]>) -> Result<(), Fault> {
    let block = gin.block();
    let cells = cells.cast::<u32>()?;
    if block.member() == 0 {
        cells.store(2 * block.index(), block.index() as u32 + 1)?;
    }
    gin.grid_sync()?;
    if block.member() == 0 {
        let next = (block.index() + 1) % block.count();
        cells.store(2 * block.index() + 1, cells.load(2 * next)?)?;
    }
    Ok(())
}

/// Puts 7 into this rank's `window` and waits for it. If `is_stale`, it names an older window in that slot.
#[kernel]
pub fn put_and_quiet(gin: Gin, window: Window<u32>, is_stale: u32) -> Result<(), Fault> {
    let window = window.with_id(WindowId(window.id().0 ^ is_stale << 12));
    gin.put_value(gin.thread(), gin.rank(), window, 0, 7)?;
    gin.quiet(gin.thread())
}
