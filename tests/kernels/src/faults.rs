//! Kernels that go wrong.

use gin_device::abi::WindowId;
use gin_device::prelude::*;

const NEVER: Signal = Signal::new(9);

/// Stores the kind of each thread's fault, plus 1000 for each rank that it blames.
fn note(gin: Gin, kinds: Buffer<u32>, outcome: Result<(), Fault>) -> Result<(), Fault> {
    let code = outcome
        .map_or_else(|fault| fault.kind() as u32 + 1000 * fault.peer().unwrap_or(0) as u32, |()| 0);
    kinds.store(gin.thread().index(), code)?;
    outcome
}

/// Block 0 waits as a block, and the others as warps, for a signal that rank 1 never sends.
#[kernel]
pub fn wait_in_vain(gin: Gin, kinds: Buffer<u32>) -> Result<(), Fault> {
    let outcome = match gin.block().index() {
        0 => gin.wait_from(gin.block(), 1, NEVER, 3),
        _ => gin.wait_from(gin.warp(), 1, NEVER, 3),
    };
    note(gin, kinds, outcome)
}

/// Thread `culprit` fails in one of three ways, while block 1 synchronises and block 0 waits.
#[kernel]
pub fn one_thread_fails(
    gin: Gin,
    culprit: usize,
    how: u32,
    kinds: Buffer<u32>,
) -> Result<(), Fault> {
    if gin.thread().index() == culprit {
        return match how {
            0 => Err(Fault::custom(42)),
            1 => kinds.store(kinds.len() + 5, 1),
            _ => panic!("out of cheese"),
        };
    }
    let block = gin.block();
    note(
        gin,
        kinds,
        if block.index() == 0 { gin.wait_total(block, NEVER, 1) } else { block.sync() },
    )
}

/// Every block but the last enters the grid barrier, and ignores its failure.
#[kernel]
pub fn incomplete_grid_barrier(gin: Gin) -> Result<(), Fault> {
    if gin.block().index() + 1 < gin.block().count() {
        let _ = gin.grid_sync();
    }
    Ok(())
}

/// Puts through a handle of another generation, as a dropped window's would be, and then signals.
#[kernel]
pub fn put_to_stale_window(gin: Gin, window: Window<u32>, flushes: u32) -> Result<(), Fault> {
    let me = gin.thread();
    let stale = window.with_id(WindowId(window.id().0 ^ 1 << 12));
    gin.put_value(me, gin.rank(), stale, 0, 7)?;
    gin.signal(me, gin.rank(), NEVER)?;
    if flushes == 0 { Ok(()) } else { gin.flush(me) }
}

/// Calls that are wrong in ways that a script cannot say.
#[kernel]
pub fn misuse(gin: Gin, how: u32, window: Window<u32>) -> Result<(), Fault> {
    let me = gin.thread();
    match how {
        0 => gin.put(me, 0, window.slice(..3)?, window.slice(..4)?),
        1 => gin.put_value(me, 0, window, window.len(), 1),
        2 => window.cast::<u8>()?.slice(1..5)?.cast::<u32>().map(drop),
        3 => window.chunk(usize::MAX, 2).map(drop),
        4 => window.load_vector::<4>(window.len() - 3).map(drop),
        _ => gin.grid_sync(),
    }
}

/// Half a warp waits at the block's barrier, and the other half for a ballot. Only for the CPU
/// backend: a GPU would hang.
#[kernel]
pub fn diverge(gin: Gin) -> Result<(), Fault> {
    if gin.thread().index() < 16 {
        gin.block().sync()
    } else {
        gin.warp().ballot(true);
        Ok(())
    }
}

/// Polls a signal that never comes, in a loop of its own that gives up after `nanoseconds`.
#[kernel]
pub fn poll_in_vain(gin: Gin, nanoseconds: u64) -> Result<(), Fault> {
    let start = gin.now_ns();
    while gin.read_signal(NEVER)? == 0 && gin.now_ns() - start < nanoseconds {}
    Ok(())
}

/// Signals every rank, and waits for every rank.
#[kernel]
pub fn greet_everyone(gin: Gin) -> Result<(), Fault> {
    for peer in gin.ranks() {
        gin.signal(gin.warp(), peer, NEVER)?;
    }
    gin.wait_next_from_each(gin.warp(), NEVER)
}

/// Waits for signal 0, even from a sender that has given up because of another rank.
#[kernel]
pub fn wait_and_carry_on(gin: Gin, sender: usize) -> Result<(), Fault> {
    gin.carrying_on().wait_next_from(gin.thread(), sender, Signal::new(0))
}

/// Stores 1 for each rank that has failed.
#[kernel]
pub fn note_failed_ranks(gin: Gin, failed: Buffer<u32>) -> Result<(), Fault> {
    for rank in gin.ranks() {
        failed.store(rank, gin.has_failed(rank).into())?;
    }
    Ok(())
}

/// A type that differs between the two builds, as one that a Cargo feature chooses can.
#[cfg(target_arch = "nvptx64")]
pub type Real = f32;
/// A type that differs between the two builds, as one that a Cargo feature chooses can.
#[cfg(not(target_arch = "nvptx64"))]
pub type Real = u32;

/// The host and a GPU take its second parameter for different types of one size.
#[kernel]
pub fn store_a_real(_gin: Gin, index: usize, reals: Buffer<Real>) -> Result<(), Fault> {
    reals.store(index, Real::from(1u8))
}
