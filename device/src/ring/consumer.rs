//! The proxy's side of a ring.

use super::Slots;
use crate::abi::{LAP_MASK, RingPort, Slot};
use core::sync::atomic::Ordering::{Relaxed, Release};

/// How far the consumer prefetches. A GPU's stores evict the ring's lines from the CPU's nearer
/// caches, and at this distance the load from memory ends before the consumer needs it.
const PREFETCHED_SLOTS: usize = 48;

#[inline(always)]
fn prefetch(_slot: *const Slot) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch is a hint, and any address will do.
    unsafe {
        use core::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(_slot.cast());
    }
}

#[inline(always)]
fn read(slot: &Slot) -> [u64; 4] {
    // Partner: the release fence in `Producer::post`.
    let [a, b] = slot.0[0].load_acquire();
    let [c, d] = slot.0[1].load_acquire();
    [a, b, c, d]
}

/// The proxy's end of one context's ring, and its only reader.
pub struct Consumer {
    slots: Slots,
    port: *const RingPort,
    head: u64,
    published_credit: u64,
    published_completion: u64,
    flush_end: u64,
}

// SAFETY: it points only to atomics, which any thread may use.
unsafe impl Send for Consumer {}

impl Consumer {
    /// An empty ring whose producers' tail and credit start at `first_ticket`.
    ///
    /// # Safety
    /// `port` outlives the consumer.
    pub unsafe fn new(slots: Slots, port: *const RingPort, first_ticket: u64) -> Self {
        let mut consumer = Self {
            slots,
            port,
            head: 0,
            published_credit: 0,
            published_completion: 0,
            flush_end: 0,
        };
        consumer.restart(first_ticket);
        consumer
    }

    #[inline]
    fn port(&self) -> &RingPort {
        // SAFETY: promised to `new`.
        unsafe { &*self.port }
    }

    /// Empties the ring and carries on from `ticket`. No producer may be running.
    pub fn restart(&mut self, ticket: u64) {
        for back in 1..=self.slots.capacity() {
            self.slots.fill(ticket.wrapping_sub(back), [0; 4]);
        }
        (self.head, self.published_credit) = (ticket, ticket);
        self.published_completion = ticket << 1;
        self.port().consumed.atomic().store(ticket, Relaxed);
        self.port().completed.atomic().store(ticket << 1, Relaxed);
        self.port().poisoned.atomic().store(0, Relaxed);
    }

    pub fn capacity(&self) -> u64 {
        self.slots.capacity()
    }

    /// The ticket that `peek` looks at.
    #[inline]
    pub fn head(&self) -> u64 {
        self.head
    }

    /// The next descriptor, once both its halves have arrived.
    #[inline(always)]
    pub fn peek(&self) -> Option<[u64; 4]> {
        self.peek_ahead(0)
    }

    /// The descriptor that is `distance` tickets after the next, once both its halves have arrived.
    #[inline(always)]
    pub fn peek_ahead(&self, distance: u64) -> Option<[u64; 4]> {
        if distance >> self.slots.shift != 0 {
            return None;
        }
        let ticket = self.head.wrapping_add(distance);
        let [a, b, c, d] = read(self.slots.of(ticket));
        let lap = self.slots.lap(ticket);
        (((a ^ lap) | (c ^ lap)) & LAP_MASK == 0).then_some([a, b, c, d])
    }

    /// Moves past the descriptor that `peek` returned.
    #[inline(always)]
    pub fn advance(&mut self) {
        self.head = self.head.wrapping_add(1);
    }

    /// Consumes a run of similar descriptors, and returns its length. It passes up to `most`
    /// descriptors and their tickets to `take`, for as long as they equal `model` in `bits` and
    /// `take` accepts them.
    #[inline(always)]
    pub fn take_like(
        &mut self,
        model: [u64; 4],
        bits: [u64; 4],
        most: usize,
        mut take: impl FnMut(u64, [u64; 4]) -> bool,
    ) -> u64 {
        // With the lap among the bits, the same comparison shows that a slot is whole and fresh.
        let with_lap =
            |[a, b, c, d]: [u64; 4], lap| [a & !LAP_MASK | lap, b, c & !LAP_MASK | lap, d];
        let model = with_lap(model, self.slots.lap(self.head));
        let bits = with_lap(bits, LAP_MASK);
        let first = self.head;
        let mut ticket = self.head;
        for slot in self.slots.within_lap(first, most) {
            prefetch(core::ptr::from_ref(slot).wrapping_add(PREFETCHED_SLOTS));
            let words = read(slot);
            let differing = |word: usize| (words[word] ^ model[word]) & bits[word];
            if (0..4).any(|word| differing(word) != 0) || !take(ticket, words) {
                break;
            }
            ticket = ticket.wrapping_add(1);
        }
        self.head = ticket;
        ticket.wrapping_sub(first)
    }

    /// Gives the consumed slots back to the producers.
    #[inline]
    pub fn publish_credit(&mut self) {
        if self.published_credit != self.head {
            self.published_credit = self.head;
            // Partner: the acquire in `Mirror::refresh`.
            self.port().consumed.atomic().store(self.head, Release);
        }
    }

    /// Whether a kernel has begun a flush of new operations since the last call.
    #[inline]
    pub fn saw_flush(&mut self) -> bool {
        let end = self.port().flush_end.atomic().load(Relaxed);
        core::mem::replace(&mut self.flush_end, end) != end
    }

    /// Tells flushes that every ticket before `ticket` is complete, or was discarded.
    #[inline]
    pub fn publish_completion(&mut self, ticket: u64, discard_cause: Option<u64>) {
        let word = ticket << 1 | u64::from(discard_cause.is_some());
        if self.published_completion != word {
            self.published_completion = word;
            if let Some(cause) = discard_cause {
                self.port().discard_cause.atomic().store(cause, Relaxed);
            }
            // Partner: the acquire in `Gin::await_completion`.
            self.port().completed.atomic().store(word, Release);
        }
    }
}
