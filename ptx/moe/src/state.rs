//! How far a rank has got, which lasts from one launch to the next.

use gin_device::prelude::*;

/// The state's words: the phase, the dispatches so far, the blocks that began and did not finish, and
/// the dispatches and combines that have begun.
pub(crate) const PHASE: usize = 0;
pub(crate) const ROUND: usize = 1;
pub(crate) const UNFINISHED: usize = 2;
pub const CALLS: usize = 3;
/// Non-zero once a member has been masked.
pub const HAS_MASKED: usize = 4;
/// A hash of the ranks that the host has masked, until the members have compared theirs. Otherwise zero.
pub const MASKS_TO_COMPARE: usize = 5;
/// Non-zero once a near member has masked this rank. That member writes it.
pub(crate) const IS_EVICTED: usize = 6;
pub const WORDS: usize = 7;

pub mod phase {
    pub const IDLE: u32 = 0;
    pub const SENDING: u32 = 1;
    pub const SENT: u32 = 2;
    pub const FORWARDING: u32 = 3;
    pub const RECEIVED: u32 = 4;
    pub const REDUCING: u32 = 5;
    pub const OUTPUTS_READY: u32 = 6;
    pub const BROKEN: u32 = 7;
}

/// The block does `work` if the rank is in `phase`. If it faults, no peer is told that the work is done.
#[inline(always)]
pub(crate) fn in_phase(
    gin: Gin,
    state: Buffer<u32>,
    phase: u32,
    work: impl FnOnce() -> Result<(), Fatal>,
) -> Result<(), Fatal> {
    let block = gin.block();
    let unfinished = state.atomic(UNFINISHED, Scope::Device)?;
    if state.load(PHASE)? != phase {
        return Ok(());
    } else if block.member() == 0 {
        unfinished.fetch_add(1, Ordering::Relaxed);
    }
    work()?;
    block.sync()?;
    if block.member() == 0 {
        unfinished.fetch_add(u32::MAX, Ordering::Relaxed);
    }
    Ok(())
}
