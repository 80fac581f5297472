//! Kernels that use what a kernel has for computing.

use gin_device::prelude::*;

/// Each thread stores where it is.
#[kernel]
pub fn thread_positions(gin: Gin, out: Buffer<[usize; 19]>) -> Result<(), Fault> {
    let me = gin.thread();
    let warp = gin.warp();
    let block = gin.block();
    let [tx, ty, tz] = me.coords();
    let [bx, by, bz] = block.coords();
    let [dx, dy, _] = block.dims();
    let [gx, gy, _] = block.grid_dims();
    let groups = [
        block.index(),
        block.member(),
        block.size(),
        block.count(),
        warp.index(),
        warp.member(),
        warp.size(),
        warp.count(),
    ];
    let [a, b, c, d, e, f, g, h] = groups;
    out.store(
        me.index(),
        [tx, ty, tz, bx, by, bz, dx, dy, gx, gy, a, b, c, d, e, f, g, h, me.count()],
    )
}

/// Each thread stores what its warp and its block make of `values`.
#[kernel]
pub fn cooperate(gin: Gin, values: Buffer<i64>, out: Buffer<[i64; 9]>) -> Result<(), Fault> {
    let warp = gin.warp();
    let block = gin.block();
    let value = values.load(gin.thread().index())?;
    // Composing affine maps is associative but not commutative, so it shows the order.
    let compose =
        |[a, b]: [i64; 2], [c, d]: [i64; 2]| [a.wrapping_mul(c), b.wrapping_mul(c).wrapping_add(d)];
    let results = [
        warp.sum(value)?,
        warp.min(value)?,
        warp.shuffle(value, (warp.member() + 1) % warp.size()),
        warp.ballot(value % 3 == 0).into(),
        warp.broadcast(value, warp.size() - 1)?,
        block.sum(value)?,
        block.max(value)?,
        block.broadcast(value, block.size() / 2)?,
        block.reduce([3, value], compose)?[1],
    ];
    out.store(gin.thread().index(), results)
}

/// Each block reverses its share of `data` through shared memory.
#[kernel]
pub fn reverse_shares(gin: Gin, data: Buffer<u32>) -> Result<(), Fault> {
    let block = gin.block();
    let share = data.share_of(block);
    let tile = block.shared::<u32>().slice(..share.len())?;
    for at in block.stride(share.len()) {
        tile.store(share.len() - 1 - at, share.load(at)?)?;
    }
    block.sync()?;
    for at in block.stride(share.len()) {
        share.store(at, tile.load(at)?)?;
    }
    Ok(())
}

/// Copies vectors of 8 elements from each offset, aligned or not.
#[kernel]
pub fn copy_vectors(gin: Gin, from: Buffer<u16>, to: Buffer<u16>) -> Result<(), Fault> {
    let index = gin.thread().index();
    to.store_vector::<8>(index * 9, from.load_vector(index)?)
}

/// Every thread applies each atomic operation to its cell. `unsigned` has 8 cells and `signed` 2.
#[kernel]
pub fn contend(
    gin: Gin,
    unsigned: Buffer<u64>,
    signed: Buffer<i32>,
    single: Buffer<f32>,
    double: Buffer<f64>,
) -> Result<(), Fault> {
    let index = gin.thread().index() as u64;
    let block = gin.block();
    let relaxed = Ordering::Relaxed;
    let cell = |at| unsigned.atomic(at, Scope::Device);
    cell(0)?.fetch_add(index << 24, relaxed);
    cell(1)?.fetch_max(index << 40, relaxed);
    cell(2)?.fetch_or(1 << (index % 61), relaxed);
    cell(3)?.fetch_xor(index * index, Ordering::SeqCst);
    cell(4)?.fetch_and(!(1 << (index % 7)), relaxed);
    signed.atomic(0, Scope::System)?.fetch_min(50 - index as i32, relaxed);
    signed.atomic(1, Scope::Device)?.fetch_max(50 - index as i32, relaxed);
    single.atomic(0, Scope::Device)?.fetch_add(0.5, relaxed);
    double.atomic(0, Scope::Device)?.fetch_add(index as f64, relaxed);

    // Each block counts its threads in shared memory, and adds that to a plain cell under a lock.
    let count = block.shared::<u32>().atomic(0, Scope::Block)?;
    count.store(0, relaxed);
    block.sync()?;
    count.fetch_add(1, relaxed);
    block.sync()?;
    if block.member() == 0 {
        let lock = cell(5)?;
        if !(0..10_000_000).any(|_| lock.compare_exchange(0, 1, Ordering::Acquire).is_ok()) {
            return Err(Fault::custom(0));
        }
        unsigned.store(6, unsigned.load(6)? + u64::from(count.load(relaxed)))?;
        cell(7)?.fetch_add(lock.swap(0, Ordering::Release), relaxed);
    }
    Ok(())
}

/// In each round every thread takes the value of a thread in another block and adds one.
#[kernel]
pub fn rotate(gin: Gin, cells: Buffer<u32>, distance: usize, rounds: usize) -> Result<(), Fault> {
    let me = gin.thread();
    for _ in 0..rounds {
        let value = cells.load((me.index() + distance) % me.count())?;
        gin.grid_sync()?;
        cells.store(me.index(), value + 1)?;
        gin.grid_sync()?;
    }
    Ok(())
}

/// Watches the clock for `nanoseconds`, stores how long that was, and prints a line.
#[kernel]
pub fn busy_wait(gin: Gin, nanoseconds: u64, elapsed: Buffer<u64>) -> Result<(), Fault> {
    let start = gin.now_ns();
    while gin.now_ns() - start < nanoseconds {}
    debug_print!(
        gin,
        "waited {} ms, {:.2} s, {:#x}",
        nanoseconds / 1_000_000,
        nanoseconds as f32 / 1e9,
        255
    );
    elapsed.store(0, gin.now_ns() - start)
}
