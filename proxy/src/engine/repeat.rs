//! A faster check for runs of similar descriptors.
//!
//! The threads of a warp make the same call, so neighbours in a ring mostly differ only in their
//! peers, offsets and values. Such a *repeat* of a checked descriptor needs only those fields
//! checked.

use super::validate::{Operation, Validator};
use crate::transport::Place;
use gin_device::abi::{Descriptor, opcode};

/// Returns the mask of the bits that a descriptor shares with its repeats.
#[inline(always)]
pub fn shared_bits() -> [u64; 4] {
    Descriptor { peer: 0, remote_offset: 0, operand: 0, ..Descriptor::decode([u64::MAX; 4]) }
        .encode()
}

/// Returns a hash that is the same for a descriptor and its repeats, and seldom for any other.
#[inline(always)]
pub fn repeat_signature(words: [u64; 4]) -> u64 {
    (0..4).fold(0, |folded, word| folded ^ (words[word] & shared_bits()[word]))
}

/// A checked put, get or `put_value` that repeats are compared with. It holds the greatest offsets
/// that fit every rank's copy of the windows.
pub struct RepeatTemplate {
    pub operation: Operation,
    last_local: u64,
    last_remote: u64,
}

impl RepeatTemplate {
    #[inline(always)]
    pub fn new(validator: &Validator, descriptor: &Descriptor) -> Option<Self> {
        let operation = validator.check(0, descriptor).ok()?;
        let last = |window| validator.least_len(window).checked_sub(operation.len);
        let last_local = match operation.opcode {
            opcode::PUT | opcode::GET => last(descriptor.local_window)?,
            opcode::PUT_VALUE => u64::MAX,
            _ => return None,
        };
        Some(Self { operation, last_local, last_remote: last(descriptor.remote_window)? })
    }

    /// Checks a repeat, except for its peer. A repeat that fails here may still pass the validator.
    #[inline(always)]
    pub fn check(&self, ticket: u64, repeat: &Descriptor) -> Option<Operation> {
        let local = Place { offset: repeat.operand, ..self.operation.local };
        let remote = Place { offset: repeat.remote_offset, ..self.operation.remote };
        (local.offset <= self.last_local && remote.offset <= self.last_remote)
            .then_some(Operation { ticket, local, remote, ..self.operation })
    }
}
