//! A stopwatch on the device's clock, which times the launches between two small kernels.

use gin_device::prelude::*;

/// In a stopwatch: when the current lap began.
const STARTED: usize = 0;
/// In a stopwatch: how many laps have ended.
const LAPS: usize = 1;
/// The length of a stopwatch.
pub const WORDS: usize = 2;

/// One warp waits for every rank, and then starts a lap.
#[kernel]
pub fn start_lap(gin: Gin, barrier: Signal, stopwatch: Buffer<u64>) -> Result<(), Fault> {
    let warp = gin.warp();
    gin.sync_team(warp, gin.world(), barrier)?;
    if warp.member() == 0 { stopwatch.store(STARTED, gin.now_ns()) } else { Ok(()) }
}

/// One thread ends a lap, and adds its nanoseconds to `laps`.
#[kernel]
pub fn end_lap(gin: Gin, stopwatch: Buffer<u64>, laps: Buffer<u64>) -> Result<(), Fault> {
    let now = gin.now_ns();
    let lap = stopwatch.load(LAPS)?;
    laps.store(lap as usize, now - stopwatch.load(STARTED)?)?;
    stopwatch.store(LAPS, lap + 1)
}
