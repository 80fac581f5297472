//! The simulator as a backend: memory, the host's accesses to it, and streams.

use super::runner::SimRunner;
use crate::memory::allocate;
use crate::race::{AccessKind, MemoryLabel};
use crate::report::report_if_race;
use crate::world::WorldId;
use gin_base::backend::{Device, Entry, KeepAlive, Queue, Shape};
use gin_base::error::Result;
use gin_cpu::{Cpu, CpuQueue, refuse_foreign};
use gin_device::observe::SourceLine;
use gin_proxy::{Allocation, Gpu, Memory};
use std::sync::Arc;

/// How many threads can be resident: about as many as on an H100.
const RESIDENT_THREADS: usize = 1 << 18;

/// One member's simulated GPU.
pub struct SimDevice {
    pub world: WorldId,
    pub member: usize,
    pub process: usize,
}

impl SimDevice {
    /// Tells the race checker of a host's read or write. Outside the run, as when the closure has returned
    /// a buffer, there is nothing to check.
    fn check_access(&self, memory: &Allocation, offset: u64, len: usize, kind: AccessKind) {
        let Ok(world) = self.world.get() else { return };
        let Ok(process) = world.running_host() else { return };
        let state = &mut *world.state();
        let host = &mut state.hosts[process];
        let (Some(checker), Some(at)) = (&mut state.checker, host.called_from) else { return };
        let start = memory.address() + offset;
        let result = checker.access(&mut host.clock, start..start + len as u64, kind, at);
        report_if_race(state, result);
    }
}

// SAFETY: its memory is host memory aligned to 256 bytes, and a launch is finished once its last block has
// ended.
unsafe impl Device for SimDevice {
    fn name(&self) -> String {
        "the simulator".into()
    }

    fn identity(&self) -> String {
        format!("{:?} {}", self.world, self.process)
    }

    fn uses_host_cores(&self) -> bool {
        true
    }

    fn gpu(&self) -> Option<Arc<dyn Gpu>> {
        None
    }

    fn allocate(&self, bytes: u64, _: Memory, _: bool) -> Result<Allocation> {
        allocate(bytes)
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
        self.check_access(to, offset, from.len(), AccessKind::Store);
        Cpu.write(to, offset, from)
    }

    fn read(&self, from: &Allocation, offset: u64, to: &mut [u8]) -> Result<()> {
        self.check_access(from, offset, to.len(), AccessKind::Load);
        Cpu.read(from, offset, to)
    }

    fn resident_blocks(&self, entry: Entry, shape: Shape) -> Result<usize> {
        refuse_foreign(entry)?;
        Ok(RESIDENT_THREADS / shape.block_size())
    }

    fn open_queue(&self) -> Result<Arc<dyn Queue>> {
        let Self { world, member, process } = *self;
        let stream = world.get()?.state().gpus.open_stream(member, process);
        Ok(Arc::new(CpuQueue::new(SimRunner { world, member, stream })))
    }

    /// Each call also takes a little time, so that a host which polls lets the others run.
    fn note_call(&self, place: SourceLine) {
        let Ok(world) = self.world.get() else { return };
        let Ok(process) = world.running_host() else { return };
        world.state().hosts[process].called_from = Some(place);
        _ = world.pause_polling_host();
    }

    fn note_memory(&self, memory: &Arc<Allocation>, what: &'static str) {
        let Ok(world) = self.world.get() else { return };
        let state = &mut *world.state();
        if let Some(checker) = &mut state.checker {
            let made_at = state.hosts[self.process].called_from;
            checker.track(memory, 0, MemoryLabel { what, process: self.process, made_at });
        }
    }
}
