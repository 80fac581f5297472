//! A faster check for runs of similar descriptors.
//!
//! The threads of a warp make the same call, so neighbours in a ring mostly differ only in their
//! peers, offsets and values. Such a *repeat* of a checked descriptor needs only those fields
//! checked.

use super::validate::{Operation, Validator};
use crate::transport::Offsets;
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

/// A checked put, get or `put_value` that repeats are compared with.
pub struct RepeatTemplate {
    /// The descriptor, as the ring held it.
    pub words: [u64; 4],
    pub operation: Operation,
    pub bounds: Bounds,
}

/// The greatest offsets at which a repeat fits every rank's copy of its windows.
#[derive(Clone, Copy)]
pub struct Bounds {
    last_local: u64,
    last_remote: u64,
}

impl RepeatTemplate {
    #[inline(always)]
    pub fn new(validator: &Validator, words: [u64; 4]) -> Option<Self> {
        let descriptor = Descriptor::decode(words);
        let operation = validator.check(0, &descriptor).ok()?;
        let last = |window| validator.least_len(window).checked_sub(operation.len);
        let last_local = match operation.opcode {
            opcode::PUT | opcode::GET => last(descriptor.local_window)?,
            opcode::PUT_VALUE => u64::MAX,
            _ => return None,
        };
        let bounds = Bounds { last_local, last_remote: last(descriptor.remote_window)? };
        Some(Self { words, operation, bounds })
    }
}

impl Bounds {
    /// Checks a repeat, except for its peer. A repeat that fails here may still pass the validator.
    #[inline(always)]
    pub fn check(&self, repeat: &Descriptor) -> Option<Offsets> {
        let offsets = Offsets { local: repeat.operand, remote: repeat.remote_offset };
        (offsets.local <= self.last_local && offsets.remote <= self.last_remote).then_some(offsets)
    }
}
