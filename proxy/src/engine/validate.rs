//! Checks descriptors against the registered windows and signals. A kernel can write any bits into
//! a ring, so nothing in a descriptor is trusted.

use crate::memory::Memory;
use crate::transport::{Place, SIGNAL_SLOT};
use gin_device::abi::{Descriptor, SignalLayout, WindowId, flag, opcode};
use std::sync::Arc;

/// A checked descriptor. As it is issued, its offsets advance and `len` shrinks to what remains.
#[derive(Clone, Copy, Debug, Default)]
pub struct Operation {
    pub ticket: u64,
    pub opcode: u8,
    /// Whether its signal covers only its own data.
    pub weak: bool,
    /// Whether the value of a `PUT_VALUE` is a packet.
    pub is_packet: bool,
    pub is_best_effort: bool,
    pub local_on_gpu: bool,
    pub remote_on_gpu: bool,
    /// For a `PUT_VALUE`, the offset holds the value.
    pub local: Place,
    /// For an `ADD`, the word to add to.
    pub remote: Place,
    pub len: u64,
    pub signal: u32,
    /// What to add to the signal. It is zero if there is no signal.
    pub amount: u64,
}

/// Why a descriptor is invalid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("opcode {0} is unknown")]
    Opcode(u8),
    #[error("there is no rank {0}")]
    Rank(u32),
    #[error("there is no signal {0}")]
    Signal(u32),
    #[error("there is no counter {0}")]
    Counter(usize),
    #[error("packets and window signals must be whole, aligned words")]
    Alignment,
    #[error("window {0:#x} is stale or was never registered")]
    Window(u32),
    #[error("{len} bytes at offset {offset} are outside a window of {window} bytes")]
    Range { offset: u64, len: u64, window: u64 },
    #[error("a value of {0} bytes is too long")]
    Value(u64),
}

/// What the fast check needs to know of the window in one slot.
#[derive(Clone, Copy)]
struct Entry {
    id: WindowId,
    on_gpu: bool,
    /// The length of the shortest rank's copy.
    least: u64,
}

/// The entry of an empty slot. No descriptor can hold this id.
const VACANT: Entry = Entry { id: WindowId(u32::MAX), on_gpu: false, least: 0 };

/// The table of windows and signals that descriptors are checked against.
pub struct Validator {
    windows: Box<[Entry; WindowId::SLOTS]>,
    /// For each slot, the length of each rank's copy.
    lens: Vec<Option<Arc<[u64]>>>,
    layout: SignalLayout,
    rank: u32,
}

impl Validator {
    pub fn new(layout: SignalLayout, rank: usize) -> Self {
        Self {
            windows: Box::new([VACANT; WindowId::SLOTS]),
            lens: vec![None; WindowId::SLOTS],
            layout,
            rank: rank as u32,
        }
    }

    pub fn insert(&mut self, id: WindowId, lens: Arc<[u64]>, memory: Memory) {
        assert_ne!(id.slot(), SIGNAL_SLOT as usize);
        let least = lens.iter().copied().min().unwrap_or(0);
        self.windows[id.slot()] = Entry { id, on_gpu: memory == Memory::Device, least };
        self.lens[id.slot()] = Some(lens);
    }

    pub fn remove(&mut self, id: WindowId) {
        self.windows[id.slot()] = VACANT;
        self.lens[id.slot()] = None;
    }

    /// Checks a range in `rank`'s copy of a window. Returns its start, and whether it is in GPU
    /// memory.
    #[inline(always)]
    fn locate(
        &self,
        id: WindowId,
        rank: u32,
        offset: u64,
        len: u64,
    ) -> Result<(Place, bool), Refusal> {
        let entry = &self.windows[id.slot()];
        if entry.id != id {
            return Err(Refusal::Window(id.0));
        }
        let outside = |window: u64| offset.checked_add(len).is_none_or(|end| end > window);
        if outside(entry.least) {
            let window = self.len_at(id, rank);
            if outside(window) {
                return Err(Refusal::Range { offset, len, window });
            }
        }
        Ok((Place { slot: id.slot() as u32, offset }, entry.on_gpu))
    }

    #[cold]
    fn len_at(&self, id: WindowId, rank: u32) -> u64 {
        let lens = self.lens[id.slot()].as_deref().unwrap_or_default();
        lens.get(rank as usize).copied().unwrap_or(0)
    }

    /// Returns the length of a registered window's shortest copy.
    #[inline(always)]
    pub fn least_len(&self, id: WindowId) -> u64 {
        self.windows[id.slot()].least
    }

    pub fn check_counter(&self, counter: usize) -> Result<(), Refusal> {
        if counter < self.layout.signals as usize { Ok(()) } else { Err(Refusal::Counter(counter)) }
    }

    #[inline(always)]
    pub fn check(&self, ticket: u64, descriptor: &Descriptor) -> Result<Operation, Refusal> {
        let &Descriptor { opcode, peer, len, signal, operand, remote_offset, .. } = descriptor;
        if peer >= self.layout.senders {
            return Err(Refusal::Rank(peer));
        }
        if signal >= self.layout.signals {
            return Err(Refusal::Signal(signal));
        }
        let weak = descriptor.flags & flag::WEAK != 0;
        let is_packet = descriptor.flags & flag::PACKET != 0;
        let is_best_effort = descriptor.flags & flag::BEST_EFFORT != 0;
        let bare = Operation {
            ticket,
            opcode,
            weak,
            is_packet,
            is_best_effort,
            signal,
            ..Operation::default()
        };
        let remote = |len| self.locate(descriptor.remote_window, peer, remote_offset, len);
        let (local, local_on_gpu) = match opcode {
            opcode::PACKETS if (len | operand | remote_offset) % 8 != 0 => {
                return Err(Refusal::Alignment);
            }
            opcode::PUT | opcode::GET | opcode::PACKETS => {
                self.locate(descriptor.local_window, self.rank, operand, len)?
            }
            opcode::PUT_VALUE if len > 8 => return Err(Refusal::Value(len)),
            opcode::PUT_VALUE => (Place { slot: SIGNAL_SLOT, offset: operand }, false),
            opcode::SIGNAL => return Ok(Operation { amount: operand, ..bare }),
            opcode::ADD if remote_offset % 8 != 0 => return Err(Refusal::Alignment),
            opcode::ADD => {
                let (remote, remote_on_gpu) = remote(8)?;
                return Ok(Operation { remote, remote_on_gpu, amount: operand, ..bare });
            }
            opcode::QUIET => return Ok(bare),
            _ => return Err(Refusal::Opcode(opcode)),
        };
        let (remote, remote_on_gpu) = remote(len)?;
        let amount = descriptor.amount.into();
        Ok(Operation { local_on_gpu, remote_on_gpu, local, remote, len, amount, ..bare })
    }
}
