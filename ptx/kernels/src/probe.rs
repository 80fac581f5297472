//! Kernels that measure the hardware's least latency, and the most that each path can carry.

use gin_device::prelude::*;

/// The elements of [`bare_crossings`]'s mailbox. Each is on a cache line of its own.
pub mod mailbox {
    /// The kernel's count of requests.
    pub const REQUEST: usize = 0;
    /// The host's count of answers.
    pub const ANSWER: usize = 16;
    /// What the host wrote before its answer: the same count.
    pub const PAYLOAD: usize = 32;
    /// What the kernel wrote before its request, if it writes.
    pub const SOURCE: usize = 48;
    /// The mailbox's length.
    pub const LEN: usize = 64;
}

/// Measures the PCIe crossings of a round trip through two proxies, with none of gin-rt's code. It
/// does this twice for each time: fence, raise a flag in host memory, wait for the host's flag, and
/// read the host's payload. If `writes` is not zero, it first stores a payload of its own.
#[kernel]
pub fn bare_crossings(
    gin: Gin,
    mailbox: Buffer<u64>,
    writes: u32,
    times: Buffer<u64>,
) -> Result<(), Fault> {
    const MAX_POLLS: u32 = 10_000_000;
    let request = mailbox.atomic(mailbox::REQUEST, Scope::System)?;
    let answer = mailbox.atomic(mailbox::ANSWER, Scope::System)?;
    for index in 0..times.len() {
        let start = gin.now_ns();
        for count in [2 * index as u64 + 1, 2 * index as u64 + 2] {
            if writes != 0 {
                mailbox.store(mailbox::SOURCE, count)?;
            }
            request.store(count, Ordering::Release);
            let answered = (0..MAX_POLLS).any(|_| answer.load(Ordering::Acquire) == count);
            if !answered || mailbox.load(mailbox::PAYLOAD)? != count {
                return Err(Fault::custom(count as u32));
            }
        }
        times.store(index, gin.now_ns() - start)?;
    }
    Ok(())
}

/// Every thread puts its own element of `window` to one rank after another, `each` times. Stores the
/// nanoseconds until all are complete. With a non-zero `released`, the puts have no fence. The blocks
/// take turns among the first `contexts`.
#[kernel]
pub fn flood(
    gin: Gin,
    window: Window<u64>,
    [each, contexts]: [usize; 2],
    released: u32,
    time: Buffer<u64>,
) -> Result<(), Fault> {
    let me = gin.thread();
    let mine = window.chunk(me.index(), 1)?;
    let mut peer = me.index() % gin.world_size();
    let sender = gin.context(gin.block().index() % contexts.max(1))?;
    let sender = if released == 0 { sender } else { sender.already_released() };
    let start = gin.now_ns();
    gin.grid_sync()?;
    for _ in 0..each {
        sender.put(me, peer, mine, mine)?;
        peer = if peer + 1 == gin.world_size() { 0 } else { peer + 1 };
    }
    gin.grid_sync()?;
    if me.index() == 0 {
        for context in 0..contexts {
            gin.context(context)?.flush(me)?;
        }
        time.store(0, gin.now_ns() - start)?;
    }
    Ok(())
}

/// Where [`scatter_rows`] puts a row. `rows` is a power of two.
#[inline(always)]
pub fn scattered(row: usize, rows: usize) -> usize {
    (row * 773) & rows.wrapping_sub(1)
}

/// Each warp puts rows of `bytes` to [`scattered`] places, and all are sent `passes` times over. Stores
/// the nanoseconds until they are visible at `peer`.
#[kernel(max_threads = 512)]
pub fn scatter_rows(
    gin: Gin,
    peer: usize,
    send: Window<u8>,
    recv: Window<u8>,
    [rows, bytes, passes]: [usize; 3],
    time: Buffer<u64>,
) -> Result<(), Fatal> {
    let warp = gin.warp();
    let sender = gin.already_released();
    gin.grid_sync()?;
    let start = gin.now_ns();
    for turn in (warp.index()..rows * passes).step_by(warp.count().max(1)) {
        let row = turn & (rows - 1);
        sender.put(
            warp,
            peer,
            recv.chunk(scattered(row, rows), bytes)?,
            send.chunk(row, bytes)?,
        )?;
    }
    gin.grid_sync()?;
    if gin.thread().index() == 0 {
        gin.quiet(gin.thread())?;
        time.store(0, gin.now_ns() - start)?;
    }
    Ok(())
}
