//! The control block: the pinned host memory through which a communicator's kernels and proxies
//! talk.

use crate::memory::{Allocation, Memory};
use gin_device::abi::{CounterPort, RingPort, Slot};
use gin_device::arch::Word;
use gin_device::ring::{Consumer, Slots};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// The offsets of the control block's parts. In order, they are:
///
/// 1. Each context's ring of descriptors.
/// 2. Each context's `RingPort`, with its credit and completion words.
/// 3. The alarm word, which announces an abort or a peer's failure.
/// 4. A state word for each rank.
/// 5. A completion word for each context and peer, for `flush_peer`.
/// 6. The counters.
#[derive(Clone, Copy, Debug)]
pub struct ControlBlockLayout {
    pub world: usize,
    pub contexts: usize,
    pub counters: usize,
    /// Each ring has two to this power slots.
    pub ring_shift: u32,
}

impl ControlBlockLayout {
    fn slots(&self, context: usize) -> u64 {
        ((context << self.ring_shift) * size_of::<Slot>()) as u64
    }

    pub fn port(&self, context: usize) -> u64 {
        self.slots(self.contexts).next_multiple_of(128) + (context * size_of::<RingPort>()) as u64
    }

    pub fn alarm(&self) -> u64 {
        self.port(self.contexts)
    }

    pub fn peer_state(&self, rank: usize) -> u64 {
        self.alarm() + 128 + rank as u64 * 8
    }

    pub fn peer_completed(&self, context: usize, peer: usize) -> u64 {
        self.peer_state(self.world).next_multiple_of(128) + (context * self.world + peer) as u64 * 8
    }

    pub fn counter(&self, index: usize) -> u64 {
        self.peer_completed(self.contexts, 0).next_multiple_of(128)
            + (index * size_of::<CounterPort>()) as u64
    }

    pub fn bytes(&self) -> u64 {
        self.counter(self.counters)
    }
}

/// The host's view of a communicator's control block.
pub struct ControlBlock {
    memory: Arc<Allocation>,
    layout: ControlBlockLayout,
}

impl ControlBlock {
    /// `memory` is zeroed host memory of the layout's size.
    pub fn new(memory: Arc<Allocation>, layout: ControlBlockLayout) -> Self {
        assert!(memory.memory() == Memory::Host && memory.holds(0, layout.bytes()));
        Self { memory, layout }
    }

    pub fn layout(&self) -> ControlBlockLayout {
        self.layout
    }

    /// The address at which kernels find the block. The layout's offsets count from it.
    pub fn kernel_address(&self) -> u64 {
        self.memory.kernel_address()
    }

    fn word(&self, offset: u64) -> &AtomicU64 {
        assert!(self.memory.holds(offset, 8));
        // SAFETY: inside the block, and the layout's offsets are aligned.
        unsafe { &*((self.memory.address() + offset) as *const Word) }.atomic()
    }

    fn port(&self, context: usize) -> &RingPort {
        assert!(context < self.layout.contexts);
        // SAFETY: inside the block and aligned, and a port holds only atomics.
        unsafe { &*((self.memory.address() + self.layout.port(context)) as *const RingPort) }
    }

    /// Returns the reading end of a context's ring.
    ///
    /// # Safety
    /// The control block outlives the consumer.
    pub(crate) unsafe fn consumer(&self, context: usize, first_ticket: u64) -> Consumer {
        let port = self.port(context);
        let first = self.memory.address() + self.layout.slots(context);
        // SAFETY: the ring lies inside the block, and the caller keeps that alive.
        unsafe { Consumer::new(Slots::new(first as _, self.layout.ring_shift), port, first_ticket) }
    }

    /// Whether a kernel has given up a ticket of this context without filling its slot, which
    /// blocks the ring.
    pub fn poisoned(&self, context: usize) -> bool {
        self.port(context).poisoned.atomic().load(Ordering::Relaxed) != 0
    }

    /// Publishes that the context's operations with `peer` before `ticket` are complete, or were
    /// discarded.
    pub(crate) fn publish_peer_completion(
        &self,
        context: usize,
        peer: usize,
        ticket: u64,
        discarded: bool,
    ) {
        // Partner: the acquire in a kernel's `await_peer`.
        self.word(self.layout.peer_completed(context, peer))
            .store(ticket << 1 | u64::from(discarded), Ordering::Release);
    }

    fn counter(&self, index: usize) -> &CounterPort {
        assert!(index < self.layout.counters);
        // SAFETY: inside the block and aligned, and a port holds only atomics.
        unsafe { &*((self.memory.address() + self.layout.counter(index)) as *const CounterPort) }
    }

    /// Increments a counter or, with `lost`, stores the reason why an operation will never be
    /// counted.
    pub(crate) fn count(&self, counter: usize, lost: Option<u64>) {
        match lost {
            // Partner: the acquire fence that ends a kernel's wait for the counter.
            None => _ = self.counter(counter).count.atomic().fetch_add(1, Ordering::Release),
            Some(cause) => self.counter(counter).lost.atomic().store(cause, Ordering::Relaxed),
        }
    }

    /// Lets kernels wait for the counters again, once the host has reported the operations that
    /// were lost.
    pub fn forget_lost_counts(&self) {
        for index in 0..self.layout.counters {
            self.counter(index).lost.atomic().store(0, Ordering::Relaxed);
        }
    }

    pub(crate) fn set_peer_state(&self, rank: usize, state: u64) {
        if rank < self.layout.world {
            self.word(self.layout.peer_state(rank)).store(state, Ordering::Relaxed);
        }
    }

    /// Returns the context's two published words: the first ticket that the proxy has not read, and
    /// twice the first ticket that is not complete.
    pub fn progress(&self, context: usize) -> [u64; 2] {
        [&self.port(context).consumed, &self.port(context).completed]
            .map(|word| word.atomic().load(Ordering::Relaxed))
    }

    /// Clears bits of the alarm word.
    pub(crate) fn lower(&self, alarm: u64) {
        self.word(self.layout.alarm()).fetch_and(!alarm, Ordering::Relaxed);
    }

    /// Sets bits of the alarm word, which waiting kernels poll.
    pub(crate) fn raise(&self, alarm: u64) {
        // Partner: the acquire in a kernel's `SpinWait::pause`.
        self.word(self.layout.alarm()).fetch_or(alarm, Ordering::Release);
    }
}
