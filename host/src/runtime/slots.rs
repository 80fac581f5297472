//! Launch slots. A slot holds a `LaunchState` in device memory and a `FaultRecord` in host memory. Each
//! kernel that is outstanding or in a graph has one, and so has each device handle.

use gin_base::backend::{Device, Running};
use gin_base::error::{Result, fail};
use gin_device::abi::{FaultRecord, LaunchState};
use gin_proxy::{Allocation, Memory, UnseenKernels};
use std::collections::BTreeMap;
use std::mem::offset_of;
use std::sync::{Arc, OnceLock};

const SLOTS_PER_CHUNK: usize = 4096;
const MAX_CHUNKS: usize = 256;
const MAX_SLOTS: usize = MAX_CHUNKS * SLOTS_PER_CHUNK;

/// The bookkeeping of a communicator's slots: which are free, and which kernels may be running.
#[derive(Default)]
pub struct SlotTable {
    slots: NumberPool,
    /// The halt words of the streams, counted from the first that is not the graphs'.
    pub halt_words: NumberPool,
    /// Launches and replays that have not been waited for.
    pub outstanding: usize,
    /// The device handles that exist. Any of them may have kernels running.
    pub handles: usize,
    /// The kernels in the application's own graphs, by slot.
    pub captured: BTreeMap<usize, CapturedKernel>,
}

/// Hands out small numbers, and reuses those that have been given back.
#[derive(Default)]
pub struct NumberPool {
    free: Vec<usize>,
    /// The numbers from this one on have never been taken.
    ever_used: usize,
}

impl NumberPool {
    /// A number below `limit` that nobody has, if there is one.
    pub fn take(&mut self, limit: usize) -> Option<usize> {
        if self.free.is_empty() && self.ever_used < limit {
            self.ever_used += 1;
            return Some(self.ever_used - 1);
        }
        self.free.pop()
    }

    pub fn give_back(&mut self, number: usize) {
        self.free.push(number);
    }
}

/// A kernel in a graph that the application captured, and replays by itself.
pub struct CapturedKernel {
    pub name: &'static str,
    /// It is finished whenever no replay of the graph is queued or running.
    pub replays: Arc<dyn Running>,
    /// Keeps the proxies looking at their rings, since the host is not told of a replay.
    pub _unseen: UnseenKernels,
}

impl SlotTable {
    /// The number of a free slot.
    pub fn take(&mut self) -> Result<usize> {
        let Some(slot) = self.slots.take(MAX_SLOTS) else {
            fail!(
                LaunchRefused,
                "{MAX_SLOTS} launches are in graphs or have not been waited for, which is the limit"
            );
        };
        Ok(slot)
    }

    pub fn give_back(&mut self, slot: usize) {
        self.slots.give_back(slot);
    }

    /// Whether none of the communicator's kernels is queued or running, apart from those of handles.
    pub fn is_idle(&self) -> bool {
        self.outstanding == 0 && self.captured.values().all(|kernel| kernel.replays.is_finished())
    }
}

/// The memory of a communicator's slots. It grows by whole chunks, which never move, since kernels
/// and graphs keep addresses in them.
pub struct SlotMemory {
    chunks: [OnceLock<Box<Chunk>>; MAX_CHUNKS],
}

/// The memory of `SLOTS_PER_CHUNK` consecutive slots.
struct Chunk {
    states: Allocation,
    records: Allocation,
}

/// The byte offset of `slot`'s element in a chunk's array of `T`.
fn offset_in_chunk<T>(slot: usize) -> u64 {
    (slot % SLOTS_PER_CHUNK * size_of::<T>()) as u64
}

fn offset_of_hold(slot: usize) -> u64 {
    offset_in_chunk::<FaultRecord>(slot) + offset_of!(FaultRecord, hold) as u64
}

impl SlotMemory {
    pub fn new(device: &dyn Device) -> Result<Self> {
        let memory = Self { chunks: [const { OnceLock::new() }; MAX_CHUNKS] };
        memory.provide(device, 0)?;
        Ok(memory)
    }

    /// Allocates the chunk that holds `slot`, unless it exists. The other methods need that chunk.
    pub fn provide(&self, device: &dyn Device, slot: usize) -> Result<()> {
        let chunk = &self.chunks[slot / SLOTS_PER_CHUNK];
        if chunk.get().is_none() {
            let allocate = |size: usize, memory| {
                device.allocate((SLOTS_PER_CHUNK * size) as u64, memory, false)
            };
            let states = allocate(size_of::<LaunchState>(), Memory::Device)?;
            let records = allocate(size_of::<FaultRecord>(), Memory::Host)?;
            chunk.get_or_init(|| Box::new(Chunk { states, records }));
        }
        Ok(())
    }

    fn chunk(&self, slot: usize) -> &Chunk {
        self.chunks[slot / SLOTS_PER_CHUNK].get().expect("a slot is provided before it is used")
    }

    /// Where kernels find the slot's state.
    pub fn state_address(&self, slot: usize) -> u64 {
        self.chunk(slot).states.kernel_address() + offset_in_chunk::<LaunchState>(slot)
    }

    /// Where kernels find the slot's record.
    pub fn record_address(&self, slot: usize) -> u64 {
        self.chunk(slot).records.kernel_address() + offset_in_chunk::<FaultRecord>(slot)
    }

    /// The slot whose record kernels find at `address`.
    pub fn slot_of_record(&self, address: u64) -> Option<usize> {
        self.chunks.iter().enumerate().find_map(|(number, chunk)| {
            let offset = address.checked_sub(chunk.get()?.records.kernel_address())?;
            let index = offset as usize / size_of::<FaultRecord>();
            (index < SLOTS_PER_CHUNK).then(|| number * SLOTS_PER_CHUNK + index)
        })
    }

    /// Fills `to` from the start of the slot's record.
    pub fn read_record(&self, slot: usize, to: &mut [u8]) {
        self.chunk(slot).records.read_host(offset_in_chunk::<FaultRecord>(slot), to);
    }

    /// Zeroes the slot's record, but for its `hold`.
    pub fn clear_record(&self, slot: usize) {
        let zeros = [0; offset_of!(FaultRecord, hold)];
        self.chunk(slot).records.write_host(offset_in_chunk::<FaultRecord>(slot), &zeros);
    }

    /// The `hold` of the slot's record.
    pub fn hold(&self, slot: usize) -> u64 {
        let mut value = [0; 8];
        self.chunk(slot).records.read_host(offset_of_hold(slot), &mut value);
        u64::from_ne_bytes(value)
    }

    pub fn set_hold(&self, slot: usize, value: u64) {
        self.chunk(slot).records.write_host(offset_of_hold(slot), &value.to_ne_bytes());
    }

    /// Makes a slot whose kernel faulted ready for the next.
    pub fn reset_state(&self, device: &dyn Device, slot: usize) -> Result<()> {
        let zeros = [0; size_of::<LaunchState>()];
        device.write(&self.chunk(slot).states, offset_in_chunk::<LaunchState>(slot), &zeros)
    }
}
