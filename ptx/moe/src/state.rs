//! The words of a rank's state, which lasts from one launch to the next.

/// The low half counts the running launch's blocks, and holds the rank's [`phase`]. See [`tickets`].
pub const TICKETS: usize = 0;
/// The high half is the number of dispatches and combines that have begun.
pub const CALLS: usize = 1;
/// The number of dispatches so far.
pub(crate) const ROUND: usize = 2;
/// Non-zero once a member has been masked.
pub const HAS_MASKED: usize = 3;
/// A hash of the ranks that the host has masked and of its expert map, from a change of either until the
/// members have compared theirs. Otherwise zero.
pub const MASKS_TO_COMPARE: usize = 4;
/// The number of this rank's tokens in the latest call.
pub(crate) const STEP_TOKENS: usize = 5;
/// Each block keeps a copy of the words before this one.
pub(crate) const COPIED: usize = 6;
/// Each half of this word and of the next counts the blocks that have finished one of the running launch's stages.
pub(crate) const FINISHED: usize = 6;
/// It names the latest wait that a launch's leader has ended. Blocks poll it, so it starts a cache line.
pub(crate) const GATE: usize = 16;
/// From this word on, which starts another, each of the `NOTICES` has a word for each member.
pub(crate) const FIRST_NOTICE: usize = 32;
pub(crate) const NOTICES: usize = 5;

/// The length of the state of a rank in a team of that many `members`.
pub fn words(members: usize) -> usize {
    FIRST_NOTICE + NOTICES * members
}

/// The fields of the word [`TICKETS`]. They share a word so that a block needs one atomic to enter a
/// launch, and so that a member which evicts this rank is ordered with every block without a fence.
pub(crate) mod tickets {
    /// A direct member has masked this rank. That member sets it.
    pub const EVICTED: u32 = 1;
    /// One in the count of the launch's blocks that have started.
    pub const STARTED: u32 = 1 << 1;
    /// One in the count of those that may be writing to other members' memory.
    pub const WRITER: u32 = 1 << 12;
    /// All the bits of that count.
    pub const WRITERS: u32 = PHASE - WRITER;
    /// One in the rank's phase.
    pub const PHASE: u32 = 1 << 28;
    /// No further block may start. It is set from the start of a launch's last block to the end of
    /// that launch, and so stays set after a fault.
    pub const CLOSED: u32 = 1 << 31;
}

/// The [`phase`] of a rank whose word [`TICKETS`] has that value.
pub fn phase_of(tickets: u64) -> u32 {
    tickets as u32 % tickets::CLOSED / tickets::PHASE
}

/// The most blocks in a launch.
pub const MAX_BLOCKS: usize = 256;

/// The phases of a dispatch and its combine, in order. Each kernel checks that it runs in the right
/// one.
pub mod phase {
    /// No dispatch is under way.
    pub const IDLE: u32 = 0;
    /// This rank's tokens have been sent.
    pub const SENT: u32 = 1;
    /// The dispatch is complete.
    pub const RECEIVED: u32 = 2;
    /// The members have been told that they can take their outputs.
    pub const OUTPUTS_READY: u32 = 3;
}
