//! The wire format between agents. A frame is a header of 32 little-endian bytes, and for some
//! kinds a payload.

use bytemuck::{Pod, Zeroable};

/// The most data in one frame. Longer requests are cut up, so that lanes take turns and GPU copies
/// overlap the network.
pub const CHUNK: u32 = 256 << 10;
/// How many updates a lane may have unacknowledged, and how many reads it may have unanswered.
pub const CREDIT: u64 = 1024;
/// A flag of an `ADD` whose acknowledgement the target may delay.
pub const ACK_MAY_WAIT: u8 = 1;
/// A flag of a `WRITE` that needs no acknowledgement of its own, because that of a later update will
/// cover it.
pub const ACK_NOT_NEEDED: u8 = 2;
/// A flag of a frame with a payload, which asks for a `CONSUMED` once all of that has been read.
pub const REPORT_CONSUMED: u8 = 4;
pub const HEADER: usize = size_of::<Header>();

const _: () = assert!(HEADER == 32 && cfg!(target_endian = "little"));

/// The kinds of frame. The first four are *updates*, which `ACK` counts.
pub mod kind {
    /// Writes the `len` bytes that follow. `operand` is the remaining length of the whole request,
    /// so that a request which is out of range is refused at its first frame.
    pub const WRITE: u8 = 1;
    /// Like `WRITE`, in whole 8-byte words.
    pub const PACKETS: u8 = 2;
    /// Writes the first `len` bytes of `operand`.
    pub const VALUE: u8 = 3;
    /// Adds `operand`.
    pub const ADD: u8 = 4;
    /// Asks for `len` bytes. `operand` is as for `WRITE`.
    pub const READ: u8 = 5;
    /// The `len` bytes that follow answer the lane's oldest unanswered `READ`.
    pub const DATA: u8 = 6;
    /// The lane's first `operand` updates are visible.
    pub const ACK: u8 = 7;
    /// The frame after the lane's first `operand` updates and `offset` reads was refused, and all
    /// later ones are ignored.
    pub const REFUSAL: u8 = 8;
    /// The stream has been read past its first `operand` frames with `REPORT_CONSUMED`. Their sender
    /// may reuse the memory that it has spliced up to there.
    pub const CONSUMED: u8 = 9;
}

/// The header of a frame.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    pub kind: u8,
    /// In a `REFUSAL`, a [`Refusal`]. In other frames, their flags.
    pub reason: u8,
    pub channel: u16,
    pub slot: u32,
    /// The target's epoch for the window in `slot`.
    pub epoch: u32,
    pub len: u32,
    pub offset: u64,
    pub operand: u64,
}

/// A position in a lane's sequence of frames. Updates and reads are counted apart, since they are
/// answered apart.
#[derive(Clone, Copy, Default)]
pub struct FrameCount {
    pub updates: u64,
    pub reads: u64,
}

impl FrameCount {
    #[inline]
    pub fn covers(self, other: Self) -> bool {
        self.updates >= other.updates && self.reads >= other.reads
    }
}

/// Why a target refused a frame.
#[derive(Clone, Copy)]
pub enum Refusal {
    NoWindow,
    StaleWindow,
    OutOfRange,
    Misaligned,
    TooLong,
    NotStaged,
}

impl Refusal {
    pub fn explain(reason: u8) -> &'static str {
        const REASONS: [&str; 6] = [
            "it has no such window",
            "the window has been freed, and its slot holds another",
            "the range is outside its window",
            "the target is not aligned 8-byte words",
            "a value is at most 8 bytes long",
            "it does not stage GPU memory",
        ];
        REASONS.get(usize::from(reason)).unwrap_or(&"for a reason unknown to this release")
    }
}
