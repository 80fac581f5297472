//! Kernels in which many operations or many threads are under way at once. Each rank sends to the next.

use gin_device::prelude::*;

const DONE: Signal = Signal::new(0);

fn neighbours(gin: Gin) -> (usize, usize) {
    ((gin.rank() + gin.world_size() - 1) % gin.world_size(), (gin.rank() + 1) % gin.world_size())
}

/// Every thread puts `1000000 × rank + index` to its own cell with a signal. Neighbouring lanes use
/// different contexts, and every fifth thread uses a plain put. Thread 0 then copies all cells to `seen`.
#[kernel]
pub fn everyone_puts(
    gin: Gin,
    source: Window<u32>,
    cells: Window<u32>,
    seen: Buffer<u32>,
) -> Result<(), Fault> {
    let me = gin.thread();
    let (previous, next) = neighbours(gin);
    let index = me.index();
    let gin = gin.context(me.index() / 3 % gin.contexts())?;
    let value = (1_000_000 * gin.rank() + index) as u32;
    if index.is_multiple_of(5) {
        source.store(index, value)?;
        gin.put_signal(me, next, cells.chunk(index, 1)?, source.chunk(index, 1)?, DONE)?;
    } else {
        gin.put_value_signal(me, next, cells, index, value, DONE)?;
    }
    if gin.block().index() == 0 {
        gin.wait_from(gin.block(), previous, DONE, me.count() as u64)?;
        for at in gin.block().stride(me.count()) {
            seen.store(at, cells.load(at)?)?;
        }
    }
    Ok(())
}

/// Every warp gets its share of the next rank's `source`, flushes, and copies it to `seen`.
#[kernel]
pub fn every_warp_gets(
    gin: Gin,
    source: Window<u32>,
    cells: Window<u32>,
    seen: Buffer<u32>,
) -> Result<(), Fault> {
    let warp = gin.warp();
    let mine = cells.share_of(warp);
    let seen = seen.share_of(warp);
    gin.get(warp, neighbours(gin).1, mine, source.share_of(warp))?;
    gin.flush(warp)?;
    for at in warp.stride(mine.len()) {
        seen.store(at, mine.load(at)?)?;
    }
    Ok(())
}

/// Block 0 puts each chunk of `n` elements with a signal and never flushes. Block 1 copies each to
/// `seen` as soon as its signal is there.
#[kernel]
pub fn signalled_stream(
    gin: Gin,
    source: Window<u32>,
    cells: Window<u32>,
    seen: Buffer<u32>,
    n: usize,
) -> Result<(), Fault> {
    let block = gin.block();
    let (previous, next) = neighbours(gin);
    for chunk in 0..cells.len() / n {
        if block.index() == 0 {
            gin.already_released().put_signal(
                block,
                next,
                cells.chunk(chunk, n)?,
                source.chunk(chunk, n)?,
                DONE,
            )?;
        } else {
            gin.wait_from(block, previous, DONE, chunk as u64 + 1)?;
            for at in block.stride(n) {
                seen.store(chunk * n + at, cells.load(chunk * n + at)?)?;
            }
        }
    }
    Ok(())
}

/// All threads write and put their own element in one released batch. After a grid barrier, a single
/// signal covers them all.
#[kernel]
pub fn one_signal_for_the_grid(
    gin: Gin,
    source: Window<u32>,
    cells: Window<u32>,
    seen: Buffer<u32>,
) -> Result<(), Fault> {
    let me = gin.thread();
    let (previous, next) = neighbours(gin);
    source.store(me.index(), (1_000_000 * gin.rank() + me.index()) as u32)?;
    gin.release(gin.block())?.put(
        me,
        next,
        cells.chunk(me.index(), 1)?,
        source.chunk(me.index(), 1)?,
    )?;
    gin.grid_sync()?;
    if me.index() == me.count() - 1 {
        gin.signal(me, next, DONE)?;
        gin.wait_next_from(me, previous, DONE)?;
    }
    gin.grid_sync()?;
    seen.store(me.index(), cells.load(me.index())?)
}

/// The first `absent` threads return at once. The rest put as a block and as warps, wait for every
/// rank, and store the block's and their warp's sum of thread indices.
#[kernel]
pub fn without_some_members(
    gin: Gin,
    absent: usize,
    cells: Window<u32>,
    sums: Buffer<[u32; 2]>,
) -> Result<(), Fault> {
    let block = gin.block();
    let warp = gin.warp();
    let me = gin.thread().index();
    if me < absent {
        return Ok(());
    }
    gin.put_value(warp, neighbours(gin).1, cells, warp.index(), 7)?;
    for peer in gin.ranks() {
        gin.signal(block, peer, DONE)?;
    }
    gin.wait_next_from_each(block, DONE)?;
    sums.store(me, [block.sum(me as u32)?, warp.sum(me as u32)?])
}

/// One thread puts all of `source`, while every block stays on the device until its own copy is there.
#[kernel]
pub fn everyone_waits(gin: Gin, source: Window<u32>, cells: Window<u32>) -> Result<(), Fault> {
    let me = gin.thread();
    let (previous, next) = neighbours(gin);
    gin.grid_sync()?;
    if me.index() == 0 {
        // A signal needs no copy. After these, both neighbours' blocks are on their devices too.
        for (to, from) in [(next, previous), (previous, next)] {
            gin.signal(me, to, DONE.at(1))?;
            gin.wait_next_from(me, from, DONE.at(1))?;
        }
        gin.put_signal(me, next, cells, source, DONE)?;
        gin.wait_next_from(me, previous, DONE)?;
    }
    gin.grid_sync()
}
