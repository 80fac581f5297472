//! What agents send each other: a header of 32 little-endian bytes, and for some kinds a payload.

use bytemuck::{Pod, Zeroable};

/// The most data in one frame. Longer requests are cut up, so that lanes take turns and GPU copies
/// overlap the network.
pub const CHUNK: u32 = 256 << 10;
/// The updates, and also the reads, that a lane may have sent and not had answered.
pub const CREDIT: u64 = 1024;
/// The sender is in no hurry for this signal's acknowledgement.
pub const ACK_MAY_WAIT: u8 = 1;
pub const HEADER: usize = size_of::<Header>();

const _: () = assert!(HEADER == 32 && cfg!(target_endian = "little"));

/// The first four are updates, which `ACK` counts.
pub mod kind {
    /// `len` bytes follow. `operand` is what is left of the whole request, so that a bad one is
    /// refused at its first frame.
    pub const WRITE: u8 = 1;
    /// As `WRITE`, in whole words.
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
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    pub kind: u8,
    /// A `Refusal`, or in an `ADD` possibly `ACK_MAY_WAIT`.
    pub reason: u8,
    pub channel: u16,
    pub slot: u32,
    pub epoch: u32,
    pub len: u32,
    pub offset: u64,
    pub operand: u64,
}

/// A number of a lane's frames.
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
