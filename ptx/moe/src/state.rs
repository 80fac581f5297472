//! The words of a rank's state, which lasts from one launch to the next.

/// The low half counts the running launch's blocks, and holds the rank's [`phase`]. See [`tickets`].
pub(crate) const TICKETS: usize = 0;
/// The high half is the number of dispatches and combines that have begun.
pub const CALLS: usize = 1;
/// The number of dispatches so far.
pub(crate) const ROUND: usize = 2;
/// The number of combines that have ended.
pub(crate) const COMBINES: usize = 3;
/// Non-zero once a member has been masked.
pub const HAS_MASKED: usize = 4;
/// A hash of the ranks that the host has masked and of its expert map, from a change of either until the
/// members have compared theirs. Otherwise zero.
pub const MASKS_TO_COMPARE: usize = 5;
pub const WORDS: usize = 6;

/// The fields of the word [`TICKETS`]. They share a word so that a block needs one atomic to enter a
/// launch, and so that a member which evicts this rank is ordered with every block without a fence.
pub(crate) mod tickets {
    /// One in the count of the launch's blocks that have started.
    pub const STARTED: u32 = 1;
    /// One in the count of those that have finished.
    pub const FINISHED: u32 = 1 << 9;
    /// One in the count of those that may be writing to other members' memory.
    pub const WRITER: u32 = 1 << 18;
    /// One in the rank's phase.
    pub const PHASE: u32 = 1 << 27;
    /// No further block may start. It is set from the start of a launch's last block to the end of
    /// that launch, and so stays set after a fault.
    pub const CLOSED: u32 = 1 << 30;
    /// A direct member has masked this rank. That member sets it.
    pub const EVICTED: u32 = 1 << 31;
}

/// The most blocks in a launch. The counts of blocks have room for a failed launch and the next.
pub const MAX_BLOCKS: usize = 255;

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
}
