//! The multi-producer, single-consumer ring that carries descriptors from a kernel to the proxy.
//!
//! Ticket `t` owns slot `t mod capacity`. Both halves of a descriptor carry the ticket's lap, so
//! the consumer recognises a whole, fresh descriptor without anyone clearing slots.

#[cfg(not(target_arch = "nvptx64"))]
mod consumer;
mod producer;

pub use crate::spin::WaitLimits;
#[cfg(not(target_arch = "nvptx64"))]
pub use consumer::Consumer;
pub use producer::Producer;

use crate::abi::{LAP_MASK, Slot};

/// A pointer to a ring's array of slots.
#[derive(Clone, Copy)]
pub struct Slots {
    first: *const Slot,
    shift: u32,
}

impl Slots {
    /// # Safety
    /// `first` points to `1 << shift` slots that outlive this value and its copies.
    #[inline(always)]
    pub unsafe fn new(first: *const Slot, shift: u32) -> Self {
        Self { first, shift }
    }

    #[inline(always)]
    pub fn capacity(&self) -> u64 {
        1 << self.shift
    }

    /// The slot that `ticket` owns.
    #[inline(always)]
    fn of(&self, ticket: u64) -> &Slot {
        // SAFETY: the index is below the capacity that `new` was promised.
        unsafe { &*self.first.add((ticket & (self.capacity() - 1)) as usize) }
    }

    /// The slots of up to `most` tickets from `ticket` on. They stop at the end of the array.
    #[cfg(not(target_arch = "nvptx64"))]
    #[inline(always)]
    fn within_lap(&self, ticket: u64, most: usize) -> &[Slot] {
        // SAFETY: promised to `new`.
        let all = unsafe { core::slice::from_raw_parts(self.first, self.capacity() as usize) };
        let rest = &all[(ticket & (self.capacity() - 1)) as usize..];
        &rest[..most.min(rest.len())]
    }

    /// How often the ring has wrapped before `ticket`, in the bits of `LAP_MASK`.
    #[inline(always)]
    fn lap(&self, ticket: u64) -> u64 {
        (ticket >> self.shift) & LAP_MASK
    }

    /// Stores `ticket`'s descriptor, tagged with its lap.
    #[inline(always)]
    fn fill(&self, ticket: u64, [a, b, c, d]: [u64; 4]) {
        let slot = self.of(ticket);
        let lap = self.lap(ticket);
        slot.0[0].store([a | lap, b]);
        slot.0[1].store([c | lap, d]);
    }
}
