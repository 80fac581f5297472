//! How long waits show themselves to the host while they last.
//!
//! Time is cut into beats. In each, the first few long waits write a record, so nothing has to be
//! cleared when a wait ends, and thousands of waiting warps cost PCIe next to nothing.

use super::FAULT_WORDS;
use bytemuck::{Pod, Zeroable};

pub const WAIT_RECORDS: usize = 64;
/// A beat is 2 to this power nanoseconds, about 67 ms.
pub const BEAT_SHIFT: u32 = 26;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C, align(16))]
pub struct WaitRecord {
    /// The fault that its timeout would be.
    pub fault: [u64; FAULT_WORDS],
    /// The block in the high half, and the thread in the low.
    pub place: u64,
    /// The address of the launch's `FaultRecord`.
    pub launch: u64,
    pub waited_ns: u64,
    pub beat: u64,
}

// SAFETY: nothing but words.
unsafe impl Zeroable for WaitRecord {}
// SAFETY: nothing but words, which fill its size.
unsafe impl Pod for WaitRecord {}
