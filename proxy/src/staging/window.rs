//! This rank's windows, as staged requests name them.

use crate::memory::{Allocation, Memory};
use crate::transport::Place;
use std::sync::Arc;

/// This rank's copy of a region.
#[derive(Clone)]
pub struct Window {
    pub memory: Arc<Allocation>,
    /// The number that each rank gave its copy when it offered it. A frame carries its target's
    /// number, so a late frame cannot land in the next region in that slot.
    pub epochs: Arc<[u32]>,
}

/// This rank's windows, indexed by slot.
pub struct Windows(pub Vec<Option<Window>>);

impl Windows {
    #[inline]
    pub fn get(&self, slot: u32) -> Option<&Window> {
        self.0.get(slot as usize)?.as_ref()
    }

    #[inline]
    pub fn span(&self, place: Place, len: u32) -> Option<Span> {
        Span::within(&self.get(place.slot)?.memory, place.offset, len)
    }
}

/// A range of this rank's memory. It keeps that memory alive.
#[derive(Clone)]
pub struct Span {
    memory: Arc<Allocation>,
    address: u64,
    len: u32,
}

impl Span {
    #[inline]
    pub fn within(memory: &Arc<Allocation>, offset: u64, len: u32) -> Option<Self> {
        let span = || Self { memory: memory.clone(), address: memory.address() + offset, len };
        memory.holds(offset, len.into()).then(span)
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    /// The address that the GPU's own copies use.
    pub fn kernel_address(&self) -> u64 {
        self.memory.kernel_address() + (self.address - self.memory.address())
    }

    pub fn len(&self) -> u32 {
        self.len
    }

    pub fn on_gpu(&self) -> bool {
        self.memory.memory() == Memory::Device
    }

    /// Returns at most the first `len` bytes.
    pub fn first(&self, len: u32) -> Self {
        Self { len: len.min(self.len), ..self.clone() }
    }

    /// Drops at most the first `len` bytes.
    pub fn skip(&mut self, len: u32) {
        let len = len.min(self.len);
        self.address += u64::from(len);
        self.len -= len;
    }
}
