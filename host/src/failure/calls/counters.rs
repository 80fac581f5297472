//! Reads the counts of calls that kernels keep in device memory.
//!
//! The host does not see the replays of an application's graph, so only the device knows how many calls
//! a captured plan has made. The failure detector's thread must not call the CUDA driver, which can
//! block behind the very kernel that is stalled. So it asks for the counts through the GPU's inbox,
//! which every long wait serves.

use gin_device::abi::SHORT_COPY;
use gin_device::collective::{HISTORY_WORDS, record};
use gin_proxy::{Allocation, CopyQueue, Inbox, Memory};
use std::sync::{Arc, Weak};

/// The place in device memory where a plan's kernels count its calls.
#[derive(Clone)]
pub struct DeviceCounter {
    pub memory: Weak<Allocation>,
    /// In bytes.
    pub offset: u64,
    /// Whether it is `HISTORY_WORDS` entries for the latest calls, and not a single word.
    pub is_history: bool,
    /// The inbox of the GPU that has the memory, if a GPU does.
    pub inbox: Option<Arc<Inbox>>,
}

/// The words of a [`DeviceCounter`] as they were at some moment. The high half of each is a number of
/// calls begun. In a history, the low half is the flag of the last of those calls.
#[derive(Clone, Copy)]
pub struct CounterSnapshot([u64; HISTORY_WORDS]);

impl CounterSnapshot {
    /// The snapshot that a [`CounterReader`] has left in a plan's stall `record`.
    pub fn read(record: &Allocation, is_history: bool) -> Self {
        let mut words = [0; HISTORY_WORDS];
        record.read_host(8 * record::SNAPSHOT as u64, bytemuck::bytes_of_mut(&mut words));
        Self(if is_history { words } else { [words[0]; HISTORY_WORDS] })
    }

    /// The number of the first call that the plan had not begun.
    pub fn next_call(&self) -> u32 {
        let counts = self.0.map(|word| (word >> 32) as u32);
        // Counts wrap, and those of one history lie close together.
        let latest = counts.iter().max_by_key(|count| count.wrapping_sub(counts[0]) as i32);
        *latest.unwrap_or(&counts[0])
    }

    /// The flag of call `number`, if the history still has it.
    pub fn flag_of(&self, number: u32) -> Option<u32> {
        let entry = self.0[number as usize % HISTORY_WORDS];
        ((entry >> 32) as u32 == number.wrapping_add(1)).then_some(entry as u32)
    }
}

/// Copies counters into their plans' stall records, without blocking.
#[derive(Default)]
pub struct CounterReader {
    /// Made for the first counter in GPU memory. Dropping it waits for its copies, so it must be
    /// dropped before `in_use`.
    copies: Option<CopyQueue>,
    /// The memory of the copies that are under way.
    in_use: Vec<Arc<Allocation>>,
}

impl CounterReader {
    /// Starts to copy `counter` to the snapshot's words of `record`.
    pub fn start(&mut self, counter: &DeviceCounter, record: Arc<Allocation>) {
        let Some(memory) = counter.memory.upgrade() else { return };
        let len = if counter.is_history { 8 * HISTORY_WORDS } else { 8 };
        let snapshot_offset = 8 * record::SNAPSHOT as u64;
        assert!(memory.holds(counter.offset, len as u64));
        assert!(record.holds(snapshot_offset, len as u64));
        if memory.memory() == Memory::Host {
            let bytes = &mut [0; 8 * HISTORY_WORDS][..len];
            memory.read_host(counter.offset, bytes);
            record.write_host(snapshot_offset, bytes);
            return;
        }
        let copies = self.copies.get_or_insert_with(|| CopyQueue::new(counter.inbox.clone()));
        let to = record.kernel_address() + snapshot_offset;
        let from = memory.kernel_address() + counter.offset;
        // A waiting kernel carries out short copies by itself, with no launch of the service kernel.
        for done in (0..len as u64).step_by(SHORT_COPY as usize) {
            let piece = (len as u64 - done).min(SHORT_COPY.into());
            // SAFETY: both ranges were checked above, and `in_use` keeps them until the copy is done.
            unsafe { copies.copy(to + done, from + done, piece) };
        }
        self.in_use.extend([memory, record]);
    }

    /// Whether every copy that was started has arrived. If the GPU has failed, they never do.
    pub fn is_done(&mut self) -> bool {
        if let Some(copies) = &mut self.copies
            && (copies.advance().is_err() || !copies.is_idle())
        {
            return false;
        }
        self.in_use.clear();
        true
    }
}
