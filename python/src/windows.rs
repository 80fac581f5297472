//! The windows behind a communicator's symmetric tensors, and which of them a tensor lies in.

use gin_rt::{UntypedBuffer, UntypedWindow};
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Weak};

/// gin-rt's buffers and windows start at a multiple of this.
pub const ALIGNMENT: usize = 16;

/// The window of one symmetric tensor. Its elements are bytes.
pub struct Symmetric {
    pub window: UntypedWindow,
    /// By rank, where the tensor starts in that rank's copy. A registered one may start after the window does.
    pub starts: Vec<usize>,
    /// This rank's.
    pub start: usize,
}

impl Symmetric {
    /// The addresses of this rank's tensor.
    pub fn addresses(&self) -> Range<usize> {
        let base = self.window.as_ptr().addr();
        base + self.start..base + self.window.byte_len()
    }

    /// The offset in `rank`'s copy that corresponds to `address` in this rank's.
    pub fn offset_at(&self, rank: usize, address: usize) -> usize {
        self.starts[rank] + (address - self.addresses().start)
    }
}

/// A communicator's symmetric tensors. No two overlap.
#[derive(Default)]
pub struct Windows {
    /// By first address. An allocated one is gone once its last tensor is.
    all: BTreeMap<usize, (usize, Weak<Symmetric>)>,
    /// These stay until they are deregistered.
    registered: Vec<Arc<Symmetric>>,
}

impl Windows {
    pub fn add(&mut self, symmetric: &Arc<Symmetric>) {
        self.all.retain(|_, (_, known)| known.strong_count() != 0);
        let Range { start, end } = symmetric.addresses();
        self.all.insert(start, (end, Arc::downgrade(symmetric)));
    }

    pub fn add_registered(&mut self, symmetric: Arc<Symmetric>) {
        self.add(&symmetric);
        self.registered.push(symmetric);
    }

    /// Takes out the registered tensor that starts at `address`.
    pub fn take_registered(&mut self, address: usize) -> Option<Arc<Symmetric>> {
        let place = self.registered.iter().position(|known| known.addresses().start == address)?;
        self.all.remove(&address);
        Some(self.registered.swap_remove(place))
    }

    /// The tensor that holds all of `bytes` from `address` on.
    pub fn holding(&self, address: usize, bytes: usize) -> Option<Arc<Symmetric>> {
        let (_, (end, symmetric)) = self.all.range(..=address).next_back()?;
        if address + bytes <= *end { symmetric.upgrade() } else { None }
    }

    /// Whether any tensor has one of `bytes` from `address` on.
    pub fn overlaps(&self, address: usize, bytes: usize) -> bool {
        let before_end = self.all.range(..address + bytes).rev();
        let mut live = before_end.filter(|(_, (_, known))| known.strong_count() != 0);
        live.next().is_some_and(|(_, (end, _))| *end > address)
    }
}

/// A tensor's memory, as a call takes it.
pub struct Lent {
    pub memory: LentMemory,
    /// The bytes between the memory's start and the tensor's.
    pub offset: usize,
}

/// The buffer or window, of bytes, that a lent tensor lies in.
pub enum LentMemory {
    /// It starts less than `ALIGNMENT` before it.
    Buffer(UntypedBuffer),
    /// The tensor starts at the same offset of the window on every rank.
    Window(Arc<Symmetric>),
}

impl Lent {
    pub fn buffer(&self) -> &UntypedBuffer {
        match &self.memory {
            LentMemory::Buffer(buffer) => buffer,
            LentMemory::Window(symmetric) => &symmetric.window,
        }
    }

    pub fn window(&self) -> Option<&UntypedWindow> {
        match &self.memory {
            LentMemory::Buffer(_) => None,
            LentMemory::Window(symmetric) => Some(&symmetric.window),
        }
    }
}
