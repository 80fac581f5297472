//! The record through which a launch's first fault reaches the host.

use bytemuck::{Pod, Zeroable};

/// The words of a fault in a record: its head and three values.
pub const FAULT_WORDS: usize = 4;

/// A string that is cut at 200 bytes.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Text {
    pub(crate) len: u64,
    pub(crate) bytes: [u8; 200],
}

impl Text {
    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.bytes.len().min(self.len as usize)]
    }
}

/// A launch's first fault, in host memory. It is complete once the launch has ended.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct FaultRecord {
    /// The fault, without its source location. All words are zero if there was none.
    pub fault: [u64; FAULT_WORDS],
    pub block: u64,
    pub thread: u64,
    pub line: u64,
    pub file: Text,
    /// A panic's message, or a report's.
    pub message: Text,
}

// SAFETY: integers and arrays of them.
unsafe impl Zeroable for FaultRecord {}
// SAFETY: integers and arrays of them, each a multiple of 8 bytes, so there is no padding.
unsafe impl Pod for FaultRecord {}
