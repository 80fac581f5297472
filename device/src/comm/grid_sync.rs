//! The barrier across a launch's blocks.

use crate::arch::{self, Scope};
use crate::call::{Call, CallSite};
use crate::fault::{Fault, FaultKind};
use crate::gin::Gin;
use crate::group::{Group, no_arguments};
use crate::observe::{self, KernelEvent};

impl Gin {
    /// Waits for every block of this rank's launch, and makes their earlier writes visible.
    ///
    /// All threads of a block call it together. A block that never arrives ends the wait at the
    /// deadline, and that counts as a fault of the launch for the waits of all its threads.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    #[track_caller]
    pub fn grid_sync(self) -> Result<(), Fault> {
        let site = Call::GridSync.here();
        if self.view.resident == 0 {
            return Err(site.fault(FaultKind::NotResident, [0; 3]));
        }
        self.by_leader(
            self.block(),
            site,
            no_arguments,
            #[inline(always)]
            || {
                observe::note(|| KernelEvent::ReachesGridBarrier);
                // After a failed wait the count of arrivals is wrong, so the fault is raised even
                // if the kernel ignores the result.
                if let Err(fault) = self.blocking().await_blocks(site) {
                    self.raise(fault);
                    return Err(fault);
                }
                observe::note(|| KernelEvent::PassesGridBarrier);
                Ok(())
            },
        )
    }

    /// The sense-reversing barrier, which one thread of each block runs.
    #[inline(always)]
    fn await_blocks(&self, site: CallSite) -> Result<(), Fault> {
        let state = self.state();
        let blocks = self.block().count() as u64;
        let phase = state.phase.load(Scope::Device);
        // Partner: the acquire fence of the last block to arrive.
        arch::fence_release(Scope::Device);
        if state.arrived.fetch_add(1, Scope::Device) + 1 == blocks {
            // Partner: the release fence of each block that arrived.
            arch::fence_acquire(Scope::Device);
            state.arrived.store(0, Scope::Device);
            // Partner: the waiting blocks' acquiring load of the phase.
            arch::fence_release(Scope::Device);
            state.phase.store(phase ^ 1, Scope::Device);
            return Ok(());
        }
        let poll = || match state.phase.load_acquire(Scope::Device) {
            now if now != phase => Ok(()),
            _ => Err([state.arrived.load(Scope::Device), blocks, 0]),
        };
        self.poll_until(site, None, poll, |_| None)
    }
}
