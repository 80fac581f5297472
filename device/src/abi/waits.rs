//! The records through which the host sees long waits while they last, as in `gin status`.
//!
//! Time is cut into periods. In each, the first few long waits write a record. So nothing has to be
//! cleared when a wait ends, and thousands of waiting warps cause almost no PCIe traffic.

use super::FAULT_WORDS;
use bytemuck::{Pod, Zeroable};

/// The most waits that are recorded in one period.
pub const WAIT_RECORDS: usize = 64;
/// A period is 2 to this power nanoseconds, about 67 ms.
pub const PERIOD_SHIFT: u32 = 26;

/// A snapshot of one wait that has lasted for more than a period.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C, align(16))]
pub struct WaitRecord {
    /// The fault that the wait would return if it timed out now.
    pub fault: [u64; FAULT_WORDS],
    /// The block in the high half, and the thread in the low.
    pub place: u64,
    /// The address of the launch's `FaultRecord`.
    pub launch: u64,
    pub waited_ns: u64,
    pub period: u64,
}

// SAFETY: nothing but words.
unsafe impl Zeroable for WaitRecord {}
// SAFETY: nothing but words, which fill its size.
unsafe impl Pod for WaitRecord {}
