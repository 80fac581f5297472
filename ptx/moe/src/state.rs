//! A rank's progress through the calls of a plan, which lasts from one launch to the next.

use gin_device::prelude::*;

/// The word that holds the rank's [`phase`].
pub(crate) const PHASE: usize = 0;
/// The number of dispatches so far.
pub(crate) const ROUND: usize = 1;
/// The blocks that have started and not finished. Between launches, any such block has faulted.
pub(crate) const UNFINISHED: usize = 2;
/// The number of dispatches and combines that have begun.
pub const CALLS: usize = 3;
/// Non-zero once a member has been masked.
pub const HAS_MASKED: usize = 4;
/// A hash of the ranks that the host has masked, until the members have compared theirs. Otherwise zero.
pub const MASKS_TO_COMPARE: usize = 5;
/// Non-zero once a direct member has masked this rank. That member writes it.
pub(crate) const IS_EVICTED: usize = 6;
pub const WORDS: usize = 7;

/// The phases of a dispatch and its combine, in order. Each kernel checks that it runs in the right
/// one.
pub mod phase {
    /// No dispatch is under way.
    pub const IDLE: u32 = 0;
    /// This rank's tokens are being sent.
    pub const SENDING: u32 = 1;
    /// The members have been told that they were.
    pub const SENT: u32 = 2;
    /// The tokens in the inboxes are being delivered.
    pub const FORWARDING: u32 = 3;
    /// The dispatch is complete.
    pub const RECEIVED: u32 = 4;
    /// In prefill, a forwarder is summing the outputs of its node.
    pub const REDUCING: u32 = 5;
    /// The members have been told that they can take their outputs.
    pub const OUTPUTS_READY: u32 = 6;
    /// The control kernel is running, or has failed.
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
