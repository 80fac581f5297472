//! The CPU backend with some of its calls replaced, for the tests of what is built on it.

use crate::Cpu;
use gin_base::backend::{Device, Entry, KeepAlive, Queue, Shape};
use gin_base::error::Result;
use gin_proxy::{Allocation, Gpu, Memory};
use std::sync::Arc;
use std::time::Duration;

/// The calls of a [`Device`] that a test can replace.
///
/// # Safety
/// Its queues keep the promises of a `Device`'s.
pub unsafe trait Hooks: Send + Sync {
    /// What [`Device::await_application`] returns.
    fn has_application_finished(&self) -> bool {
        true
    }

    /// As [`Device::open_queue`].
    fn open_queue(&self) -> Result<Arc<dyn Queue>> {
        Cpu.open_queue()
    }
}

/// A device that is the CPU, but for its hooks.
#[derive(Default)]
pub struct Hooked<H>(pub H);

// SAFETY: its memory is the CPU's, and `Hooks` answers for its queues.
unsafe impl<H: Hooks> Device for Hooked<H> {
    fn await_application(&self, _: Duration, _: Duration) -> Result<bool> {
        Ok(self.0.has_application_finished())
    }

    fn open_queue(&self) -> Result<Arc<dyn Queue>> {
        self.0.open_queue()
    }

    fn name(&self) -> String {
        Cpu.name()
    }

    fn identity(&self) -> String {
        Cpu.identity()
    }

    fn uses_host_cores(&self) -> bool {
        Cpu.uses_host_cores()
    }

    fn gpu(&self) -> Option<Arc<dyn Gpu>> {
        Cpu.gpu()
    }

    fn allocate(&self, bytes: u64, memory: Memory, for_peers: bool) -> Result<Allocation> {
        Cpu.allocate(bytes, memory, for_peers)
    }

    unsafe fn adopt(
        &self,
        address: u64,
        bytes: u64,
        memory: Memory,
        owner: KeepAlive,
    ) -> Result<Allocation> {
        // SAFETY: the caller's contract.
        unsafe { Cpu.adopt(address, bytes, memory, owner) }
    }

    fn write(&self, to: &Allocation, offset: u64, from: &[u8]) -> Result<()> {
        Cpu.write(to, offset, from)
    }

    fn read(&self, from: &Allocation, offset: u64, to: &mut [u8]) -> Result<()> {
        Cpu.read(from, offset, to)
    }

    fn resident_blocks(&self, entry: Entry, shape: Shape) -> Result<usize> {
        Cpu.resident_blocks(entry, shape)
    }
}
