//! A host's side of a simulated stream: launching kernels, and waiting for them.

use crate::race::VectorClock;
use crate::state::{HostWait, Submission};
use crate::world::{World, WorldId};
use gin_base::backend::Running;
use gin_base::error::Result;
use gin_cpu::{Kernel, Runner};
use gin_device::observe::{EventIndex, Flush};
use std::sync::{Arc, OnceLock};

/// Hands the kernels of a `CpuQueue` to one of the simulator's streams.
pub struct SimRunner {
    pub world: WorldId,
    pub member: usize,
    /// The stream's index.
    pub stream: usize,
}

impl Runner for SimRunner {
    unsafe fn start(&self, kernels: Vec<Kernel>) -> Result<Arc<dyn Running>> {
        let world = self.world.get()?;
        let process = world.running_host()?;
        let mut state = world.state();
        let ended = Arc::new(OnceLock::new());
        let submission = Submission {
            kernels: kernels.into(),
            host_clock: state.hosts[process].clock.clone(),
            called_from: state.hosts[process].called_from,
            ended: ended.clone(),
        };
        state.gpus.submit(self.stream, submission);
        state.scheduler.note_progress();
        state.advance_stream(self.stream);
        Ok(Arc::new(SimRunning { world: self.world, member: self.member, ended }))
    }
}

/// A launch or replay that a host can wait for.
struct SimRunning {
    world: WorldId,
    member: usize,
    /// Set at its end, to all that happened before that.
    ended: Arc<OnceLock<VectorClock>>,
}

impl SimRunning {
    /// Whether it has ended. If so, all of it happens before the next events of that process's host.
    fn observe_end(&self, world: &World, process: usize) -> bool {
        let Some(clock) = self.ended.get() else { return false };
        world.state().hosts[process].clock.acquire(clock);
        true
    }
}

impl Running for SimRunning {
    fn is_finished(&self) -> bool {
        if let Ok(world) = self.world.get()
            && world.pause_polling_host().is_ok()
            && let Ok(process) = world.running_host()
        {
            return self.observe_end(&world, process);
        }
        self.ended.get().is_some()
    }

    fn wait(&self) -> Result<()> {
        let Ok(world) = self.world.get() else {
            // This is another OS thread, which cannot run the kernel. It must still wait, since its caller
            // will free the kernel's memory.
            self.ended.wait();
            return Ok(());
        };
        let process = world.running_host()?;
        let poll = |_| self.observe_end(&world, process).then_some(Ok(()));
        world.block_host(HostWait::Launch, u64::MAX, poll)?;

        // The caller goes on to wait for the kernel's operations, which amounts to a flush of every context.
        let state = &mut *world.state();
        if let Some(checker) = &mut state.checker {
            let started = EventIndex(checker.time());
            let flush = Flush { first: 0, end: u32::MAX, peer: None, is_quiet: false, started };
            checker.flush(&mut state.hosts[process].clock, self.member, flush);
        }
        Ok(())
    }
}
