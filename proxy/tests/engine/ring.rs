//! A real ring for the rig's first channel, written as a kernel would write it.

use crate::rig::{CONTEXTS, LAYOUT, WORLD};
use gin_device::abi::LAP_MASK;
use gin_proxy::{Allocation, ControlBlock, ControlBlockLayout};
use std::sync::Arc;

/// A control block, and a kernel's way of filling one of its rings.
pub struct Ring {
    pub control_block: Arc<ControlBlock>,
    pub slots: u64,
    memory: Arc<Allocation>,
}

impl Ring {
    pub fn new(ring_shift: u32) -> Self {
        let world = WORLD as usize;
        let counters = LAYOUT.signals as usize;
        let layout = ControlBlockLayout { world, contexts: CONTEXTS[0] + 1, counters, ring_shift };
        let memory = Arc::new(Allocation::host(layout.bytes()).unwrap());
        Self {
            control_block: Arc::new(ControlBlock::new(memory.clone(), layout)),
            slots: 1 << ring_shift,
            memory,
        }
    }

    /// The first ticket that the engine has not read, and twice the first that is not complete.
    pub fn progress(&self) -> [u64; 2] {
        self.control_block.progress(CONTEXTS[0])
    }

    /// Fills the slot of `ticket`. It overwrites the lap bits of `words`, since a slot with another
    /// lap only counts as not filled yet.
    pub fn post(&self, ticket: u64, words: [u64; 4]) {
        for half in 0..2 {
            self.post_half(ticket, words, half);
        }
    }

    pub fn post_half(&self, ticket: u64, words: [u64; 4], half: usize) {
        let lap = (ticket / self.slots) & LAP_MASK;
        let words = [words[2 * half] & !LAP_MASK | lap, words[2 * half + 1]];
        let slot = CONTEXTS[0] as u64 * self.slots + ticket % self.slots;
        self.memory.write_host(slot * 32 + half as u64 * 16, bytemuck::bytes_of(&words));
    }
}
