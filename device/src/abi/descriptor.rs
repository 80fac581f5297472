//! The descriptor: the 32 bytes with which a kernel asks the proxy for one operation.
//!
//! | Word | Fields, from bit 0 |
//! |---|---|
//! | 0 | lap 2, opcode 4, flags 5, peer 16, remote window 20, signal 17 |
//! | 1 | remote offset 40, low bits of the length 24 |
//! | 2 | lap 2, high bits of the length 16, local window 20, signal amount 26 |
//! | 3 | operand: the value, a lone signal's amount, or the local offset 48 and a counter 16 |

/// Offsets and lengths are below this.
pub const MAX_WINDOW_BYTES: u64 = (1 << 40) - 1;
pub const MAX_RANKS: usize = 1 << 16;
/// The most signals that kernels can number. A descriptor has room for as many reserved ones too.
pub const MAX_SIGNALS: usize = 1 << 16;
/// The largest signal amount that fits in a put's descriptor. A larger one gets its own descriptor.
pub const MAX_ATTACHED_AMOUNT: u64 = (1 << 26) - 1;
/// The low bits of words 0 and 2, in which the ring stores the ticket's lap.
pub const LAP_MASK: u64 = 3;

/// A window's slot in the proxy's table, with a generation that exposes stale handles.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct WindowId(pub u32);

impl WindowId {
    pub const SLOTS: usize = 1 << 12;

    pub const fn new(slot: usize, generation: u8) -> Self {
        Self((generation as u32) << 12 | (slot % Self::SLOTS) as u32)
    }

    #[inline(always)]
    pub const fn slot(self) -> usize {
        self.0 as usize % Self::SLOTS
    }
}

/// The values of `Descriptor::opcode`. They are not an enum, because the proxy may read any byte.
pub mod opcode {
    pub const PUT: u8 = 1;
    pub const PUT_VALUE: u8 = 2;
    pub const GET: u8 = 3;
    pub const SIGNAL: u8 = 4;
    /// An atomic addition to a word of a window.
    pub const ADD: u8 = 5;
    /// Completes once the context's earlier puts are visible at their targets.
    pub const QUIET: u8 = 6;
    /// A put of 8-byte words that are never torn.
    pub const PACKETS: u8 = 7;
}

/// Bits of `Descriptor::flags`.
pub mod flag {
    /// The signal covers only this descriptor's own put.
    pub const WEAK: u8 = 1;
    /// Once it is complete, the proxy adds one to the counter in the operand.
    pub const COUNTED: u8 = 2;
    /// Once it and all before it to its peer are complete, the proxy publishes that.
    pub const PUBLISHED: u8 = 4;
    /// If its peer has failed, dropping it is no error.
    pub const BEST_EFFORT: u8 = 8;
    /// The value of a `PUT_VALUE` is a packet, which its receiver polls and so must not get twice.
    pub const PACKET: u8 = 16;
}

/// Where a counted descriptor's operand holds its counter.
pub const COUNTER_SHIFT: u32 = 48;

/// One operation, as a kernel requested it. The proxy must check every field.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Descriptor {
    pub opcode: u8,
    pub flags: u8,
    pub peer: u32,
    pub remote_window: WindowId,
    pub remote_offset: u64,
    pub local_window: WindowId,
    pub operand: u64,
    pub len: u64,
    pub signal: u32,
    /// Added to `signal` after a put. Zero means no signal.
    pub amount: u32,
}

#[inline(always)]
const fn field(word: u64, from: u32, bits: u32) -> u64 {
    (word >> from) & ((1 << bits) - 1)
}

impl Descriptor {
    /// Packs the descriptor into a ring slot's words. Every field must be within its limit.
    #[inline(always)]
    pub fn encode(&self) -> [u64; 4] {
        [
            u64::from(self.opcode) << 2
                | u64::from(self.flags) << 6
                | u64::from(self.peer) << 11
                | u64::from(self.remote_window.0) << 27
                | u64::from(self.signal) << 47,
            self.remote_offset | self.len << 40,
            (self.len >> 24) << 2
                | u64::from(self.local_window.0) << 18
                | u64::from(self.amount) << 38,
            self.operand,
        ]
    }

    #[inline(always)]
    pub fn decode(words: [u64; 4]) -> Self {
        Self {
            opcode: field(words[0], 2, 4) as u8,
            flags: field(words[0], 6, 5) as u8,
            peer: field(words[0], 11, 16) as u32,
            remote_window: WindowId(field(words[0], 27, 20) as u32),
            signal: field(words[0], 47, 17) as u32,
            remote_offset: field(words[1], 0, 40),
            len: field(words[1], 40, 24) | field(words[2], 2, 16) << 24,
            local_window: WindowId(field(words[2], 18, 20) as u32),
            amount: field(words[2], 38, 26) as u32,
            operand: words[3],
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn every_field_survives_encoding_beside_any_lap(
            (opcode, flags) in (0u8..16, 0u8..32),
            peer in 0..MAX_RANKS as u32,
            windows: [(usize, u8); 2],
            remote_offset in 0..=MAX_WINDOW_BYTES,
            len in 0..=MAX_WINDOW_BYTES,
            operand: u64,
            signal in 0..2 * MAX_SIGNALS as u32,
            amount in 0..=MAX_ATTACHED_AMOUNT as u32,
            lap in 0..=LAP_MASK,
        ) {
            let [remote_window, local_window] = windows.map(|(slot, age)| WindowId::new(slot, age));
            let descriptor = Descriptor {
                opcode, flags, peer, remote_window, remote_offset, local_window, operand, len, signal, amount,
            };
            let [a, b, c, d] = descriptor.encode();
            prop_assert_eq!((a | c) & LAP_MASK, 0);
            prop_assert_eq!(Descriptor::decode([a | lap, b, c | lap, d]), descriptor);
        }
    }
}
