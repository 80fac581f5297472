//! The layout of a GPU's inbox: the queue in which proxies post copies for the GPU to execute.

use crate::arch::{Half, Word};

/// The number of entries that an inbox holds.
pub const INBOX_SLOTS: u64 = 4096;
/// Every address in an entry is below this.
pub const INBOX_ADDRESSES: u64 = 1 << 48;
/// A waiting thread makes a copy of up to this length at once. Longer ones are for the service kernel.
pub const SHORT_COPY: u32 = 16;

/// The part of an inbox that lies in pinned host memory. Ticket `t` uses slot `t mod INBOX_SLOTS`
/// of both arrays.
#[repr(C)]
pub struct InboxRing {
    /// The proxies write these.
    pub entries: [Half; INBOX_SLOTS as usize],
    /// The GPU writes these: one more than the latest ticket that it has finished in that slot.
    pub done: [Word; INBOX_SLOTS as usize],
}

/// The part of an inbox that lies in device memory, through which GPU threads claim entries.
#[repr(C, align(128))]
pub struct InboxCursor {
    /// Twice the first ticket that nobody has claimed, plus one while a thread has the ring locked.
    pub head: Word,
    /// The blocks of the service kernel that are running.
    pub service_blocks: Word,
    /// When a waiting thread first left a long copy to the service kernel, or zero if that has run since.
    pub passed_over_ns: Word,
    /// The entries that one block of the service kernel has claimed, and offers to the others.
    pub offer: Word,
    /// Copies of those entries, in the same slots as in the ring.
    pub offered: [Half; INBOX_SLOTS as usize],
}

/// A kernel's pointers to its GPU's inbox. Both are null if there is none, as on the CPU.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct InboxView {
    pub ring: *const InboxRing,
    pub cursor: *const InboxCursor,
}

impl InboxView {
    pub const NONE: Self = Self { ring: core::ptr::null(), cursor: core::ptr::null() };
}

/// Values of `InboxEntry::kind`.
pub mod entry_kind {
    /// Copies `len` bytes from the address in `operand`.
    pub const COPY: u32 = 0;
    /// Stores the first `len` bytes of `operand`, in one piece if they are an aligned integer.
    pub const STORE: u32 = 1;
    /// Atomically adds `operand` to an aligned word.
    pub const ADD: u32 = 2;
}

/// One piece of work for the GPU. It fits in 16 bytes, which one thread reads with one PCIe round trip.
///
/// | Word | Fields, from bit 0 |
/// |---|---|
/// | 0 | lap tag 2, kind 2, low bits of the length 12, destination 48 |
/// | 1 | a copy's source 48 and the high bits of its length 16, or else the value |
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InboxEntry {
    pub kind: u32,
    /// Below 2^28.
    pub len: u32,
    pub to: u64,
    pub operand: u64,
}

/// The tag that distinguishes a slot's entry from that of the previous lap. It is never zero, so a
/// zeroed ring is empty.
#[inline(always)]
fn lap_tag(ticket: u64) -> u64 {
    1 + ticket / INBOX_SLOTS % 2
}

impl InboxEntry {
    /// The words of `ticket`'s slot.
    pub fn encode(&self, ticket: u64) -> [u64; 2] {
        let len = u64::from(self.len);
        let first =
            lap_tag(ticket) | u64::from(self.kind) << 2 | (len & 0xfff) << 4 | self.to << 16;
        [first, self.operand | (len >> 12) << 48]
    }

    /// Whether `words`, read from `ticket`'s slot, hold that ticket's entry and not an older one.
    #[inline(always)]
    pub fn is_posted(words: [u64; 2], ticket: u64) -> bool {
        words[0] & 3 == lap_tag(ticket)
    }

    #[inline(always)]
    pub fn decode([first, second]: [u64; 2]) -> Self {
        let kind = first as u32 >> 2 & 3;
        let mut entry =
            Self { kind, len: first as u32 >> 4 & 0xfff, to: first >> 16, operand: second };
        if kind == entry_kind::COPY {
            entry.len |= ((second >> 48) as u32) << 12;
            entry.operand %= INBOX_ADDRESSES;
        }
        entry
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
        fn an_entry_survives_encoding_and_belongs_to_its_lap_alone(
            kind in 0..=entry_kind::ADD,
            len in 0u32..1 << 28,
            to in 0..INBOX_ADDRESSES,
            operand: u64,
            ticket in 0u64..1 << 62,
        ) {
            let entry = match kind {
                entry_kind::COPY => InboxEntry { kind, len, to, operand: operand % INBOX_ADDRESSES },
                _ => InboxEntry { kind, len: len % 9, to, operand },
            };
            let words = entry.encode(ticket);
            prop_assert_eq!(InboxEntry::decode(words), entry);
            prop_assert!(InboxEntry::is_posted(words, ticket));
            prop_assert!(!InboxEntry::is_posted(words, ticket + INBOX_SLOTS));
            prop_assert!(!InboxEntry::is_posted([0; 2], ticket));
        }
    }
}
