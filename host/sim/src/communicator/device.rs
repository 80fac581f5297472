//! The simulator as a backend: memory, the host's accesses to it, and streams.

use crate::communicator::connect::MemberHandle;
use crate::memory::allocate;
use crate::race::{AccessKind, Label};
use crate::state::gpus::SimRunner;
use gin_base::backend::{Device, Entry, Keepsake, Queue, Shape};
use gin_base::error::Result;
use gin_cpu::{Cpu, CpuQueue, refuse_foreign};
use gin_device::observe::Line;
use gin_proxy::{Allocation, Gpu, Memory};
use std::sync::Arc;

/// About as many as an H100 has room for.
const RESIDENT_THREADS: usize = 1 << 18;

pub struct SimDevice {
    pub me: MemberHandle,
    pub process: usize,
}

impl SimDevice {
    /// Outside the run, such as when the closure has returned a buffer, there is nothing to check.
    fn check(&self, memory: &Allocation, offset: u64, len: usize, deed: AccessKind) {
        let Ok(world) = self.me.world.get() else { return };
        let Ok(process) = world.host() else { return };
        let state = &mut *world.state();
        let start = memory.address() + offset;
        let host = &mut state.processes[process];
        let Some((checker, at)) = state.checker.as_mut().zip(host.called_from) else { return };
        let verdict = checker.access(&mut host.view, start..start + len as u64, deed, at);
        state.judge(verdict);
    }
}

// SAFETY: its memory is mapped host pages, and a launch is finished once its last block has ended.
unsafe impl Device for SimDevice {
    fn name(&self) -> String {
        "the simulator".into()
    }

    fn identity(&self) -> String {
        format!("{:?} {}", self.me.world, self.process)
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
        owner: Keepsake,
    ) -> Result<Allocation> {
        // SAFETY: the caller's contract.
        unsafe { Cpu.adopt(address, bytes, memory, owner) }
    }

    fn write(&self, to: &Allocation, offset: u64, from: &[u8]) -> Result<()> {
        self.check(to, offset, from.len(), AccessKind::Store);
        Cpu.write(to, offset, from)
    }

    fn read(&self, from: &Allocation, offset: u64, to: &mut [u8]) -> Result<()> {
        self.check(from, offset, to.len(), AccessKind::Load);
        Cpu.read(from, offset, to)
    }

    fn resident_blocks(&self, entry: Entry, shape: Shape) -> Result<usize> {
        refuse_foreign(entry).map(|()| RESIDENT_THREADS / shape.block_size())
    }

    fn open_queue(&self) -> Result<Arc<dyn Queue>> {
        let stream = self.me.world.get()?.state().open_stream(self.me.member);
        Ok(Arc::new(CpuQueue::new(SimRunner { world: self.me.world, stream })))
    }

    /// Each call takes a little time, so that a host which polls lets the others run.
    fn note_call(&self, place: Line) {
        let Ok(world) = self.me.world.get() else { return };
        let Ok(process) = world.host() else { return };
        world.state().processes[process].called_from = Some(place);
        let delay = world.state().poll_delay();
        let _ = world.host_pauses(delay);
    }

    fn note_memory(&self, memory: &Arc<Allocation>, what: &'static str) {
        let Ok(world) = self.me.world.get() else { return };
        let state = &mut *world.state();
        let label = Label {
            what,
            process: self.process,
            made_at: state.processes[self.process].called_from,
        };
        if let Some(checker) = &mut state.checker {
            checker.watch(memory, 0, label);
        }
    }
}
