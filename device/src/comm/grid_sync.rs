//! The barrier across a launch's blocks.

use super::count::is_soon;
use crate::arch::{self, Scope};
use crate::call::{Call, CallSite};
use crate::fault::{Fault, FaultKind};
use crate::gin::Gin;
use crate::group::{Group, no_arguments};
use crate::observe::{self, KernelEvent};

/// The bit of `LaunchState::barrier` that flips each time the barrier opens.
const PHASE: u64 = 1 << 63;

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
    ///
    /// Each block adds one to the same word, and block 0 adds what is missing from `PHASE` too. So the last
    /// addition itself opens the barrier.
    #[inline(always)]
    fn await_blocks(&self, site: CallSite) -> Result<(), Fault> {
        let barrier = &self.state().barrier;
        let blocks = self.block().count() as u64;
        let extra = if self.block().index() == 0 { PHASE - blocks } else { 0 };
        // Partner: the acquire fence below, in every other block.
        arch::fence_release(Scope::Device);
        let before = barrier.fetch_add(1 + extra, Scope::Device);
        let is_open = |word: u64| (word ^ before) & PHASE != 0;
        let is_last = is_open(before.wrapping_add(1 + extra));
        let opens_soon =
            || cfg!(target_arch = "nvptx64") && is_soon(|| is_open(barrier.load(Scope::Device)));
        if !is_last && !opens_soon() {
            let poll = || match barrier.load(Scope::Device) {
                word if is_open(word) => Ok(()),
                word if word % PHASE < blocks => Err([word % PHASE, blocks, 0]),
                word => Err([word % PHASE - (PHASE - blocks), blocks, 0]),
            };
            self.poll_until(site, None, poll, |_| None)?;
        }
        // Partner: the release fence above, in every other block.
        arch::fence_acquire(Scope::Device);
        Ok(())
    }
}
