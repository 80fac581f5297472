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
    /// One of the values in [`hold`].
    pub hold: u64,
}

/// The handshake that keeps a kernel with an error from ending before the host's hook has run.
pub mod hold {
    /// The host has no hook, or that has run.
    pub const OFF: u64 = 0;
    /// The host has a hook that has not run.
    pub const ARMED: u64 = 1;
    /// The record is complete, and its writer waits for `OFF`.
    pub const WAITING: u64 = 2;
    /// The longest that a kernel waits for the hook.
    pub const LIMIT_NS: u64 = 5_000_000_000;
}

// SAFETY: integers and arrays of them.
unsafe impl Zeroable for FaultRecord {}
// SAFETY: integers and arrays of them, each a multiple of 8 bytes, so there is no padding.
unsafe impl Pod for FaultRecord {}
