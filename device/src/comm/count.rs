//! Waiting for a count that is never cleared, which signals and counters have in common.

use crate::abi::{Baseline, peer_state, reached};
use crate::arch::{self, Scope, Word};
use crate::call::{Call, CallSite};
use crate::fault::Fault;
use crate::gin::Gin;
use crate::observe::{self, Count, KernelEvent};
use crate::spin::WaitStatus;

/// The polls with which a wait for one word begins on a GPU. They take about 4 µs on device memory and 30 µs on
/// host memory, and the deadline starts after them.
const QUICK_POLLS: u32 = 24;

/// Whether `is_done` holds within the quick polls.
///
/// The compiler unrolls all of them. In a loop ptxas would make the thread yield to the other lanes of its warp.
/// Those would run ahead of it, and each of the warp's next barriers would take several times as long.
#[inline(always)]
pub(super) fn is_soon(is_done: impl Fn() -> bool) -> bool {
    let mut polls = QUICK_POLLS;
    loop {
        if is_done() || is_done() || is_done() || is_done() {
            return true;
        }
        polls -= 4;
        if polls == 0 {
            return false;
        }
    }
}

/// The condition that ends a wait for a count.
#[derive(Clone, Copy)]
pub enum WaitGoal {
    /// This much since the last reset.
    Reach(u64),
    /// This much beyond what earlier incremental waits have consumed.
    More(u64),
}

impl WaitGoal {
    #[inline(always)]
    pub(super) fn count(self) -> u64 {
        let (Self::Reach(count) | Self::More(count)) = self;
        count
    }
}

impl Baseline {
    /// The count at which `goal` is met.
    #[inline(always)]
    pub(super) fn target(&self, goal: WaitGoal) -> u64 {
        match goal {
            WaitGoal::Reach(count) => self.zero.load(Scope::Device).wrapping_add(count),
            WaitGoal::More(count) => self.taken.load(Scope::Device).wrapping_add(count),
        }
    }

    #[inline(always)]
    pub(super) fn since_reset(&self, count: u64) -> u64 {
        count.wrapping_sub(self.zero.load(Scope::Device))
    }

    #[inline(always)]
    pub(super) fn reset(&self, count: u64) {
        self.zero.store(count, Scope::Device);
        self.taken.store(count, Scope::Device);
    }
}

/// Names the count that a wait is for, for the simulator.
#[inline(always)]
fn awaited(site: CallSite, index: usize, sender: Option<usize>) -> Count {
    match site.call() {
        Call::WaitCounter => Count::Counter(index),
        _ => Count::Signal { index, sender },
    }
}

/// Tells the simulator of an incremental wait, so that it can check that no other group is
/// consuming the same count.
#[inline(always)]
pub(super) fn note_take(site: CallSite, index: usize, sender: Option<usize>) {
    observe::note(|| KernelEvent::Takes { count: awaited(site, index, sender), at: site.line() });
}

impl Gin {
    /// Waits until `read` has reached `target`, and acquires what was released with the count.
    ///
    /// A timeout's message names the count by `index`, and subtracts `zero` from the values that it
    /// shows. `word` is the count's address if it is a single word, which allows a tighter loop.
    #[inline(always)]
    pub(super) fn await_count(
        &self,
        site: CallSite,
        sender: Option<usize>,
        [index, target, zero]: [u64; 3],
        word: Option<&Word>,
        read: impl Fn() -> u64,
        find_failure: impl Fn(WaitStatus) -> Option<Fault>,
    ) -> Result<(), Fault> {
        let poll = || match read() {
            seen if reached(seen, target) => Ok(()),
            seen => Err([index, target.wrapping_sub(zero), seen.wrapping_sub(zero)]),
        };
        let word = word.filter(|_| cfg!(target_arch = "nvptx64") && self.is_testing == 0);
        let is_there = |word: &Word| reached(word.load(Scope::System), target);
        if !word.is_some_and(|word| is_soon(|| is_there(word))) {
            self.poll_until(site, sender, poll, find_failure)?;
        }
        // Partner: the release with which a transport or a direct sender updates the count.
        arch::fence_acquire(Scope::System);
        // For a window signal the caller reports this, since only it has the word's address.
        if site.call() != Call::WaitWord {
            let count = awaited(site, index as usize, sender);
            observe::note(|| KernelEvent::Saw { count, target: Some(target), at: site.line() });
        }
        Ok(())
    }

    /// Waits until the count meets `goal`. If that is `More`, a successful wait consumes the
    /// amount.
    #[inline(always)]
    pub(super) fn await_goal(
        &self,
        site: CallSite,
        sender: Option<usize>,
        (index, baseline, goal): (usize, &Baseline, WaitGoal),
        word: Option<&Word>,
        read: impl Fn() -> u64,
        find_failure: impl Fn(WaitStatus) -> Option<Fault>,
    ) -> Result<(), Fault> {
        if let WaitGoal::More(_) = goal {
            note_take(site, index, sender);
        }
        let target = baseline.target(goal);
        self.await_count(
            site,
            sender,
            [index as u64, target, baseline.zero.load(Scope::Device)],
            word,
            read,
            find_failure,
        )?;
        if let WaitGoal::More(_) = goal {
            baseline.taken.store(target, Scope::Device);
        }
        Ok(())
    }

    /// The fault that ends a wait for `sender`, if that rank has failed. It must be in range.
    #[inline(always)]
    pub(crate) fn sender_failure(
        &self,
        site: CallSite,
        check: WaitStatus,
        sender: usize,
    ) -> Option<Fault> {
        let is_senders_own_failure = |state: u64| {
            state & (peer_state::FAILED | peer_state::LEFT) != 0
                || state & peer_state::BLAME == sender as u64 + 1
        };
        let ends =
            |state| state != 0 && (self.is_carrying_on == 0 || is_senders_own_failure(state));
        (check.peer_failed && ends(self.peer_state(sender)))
            .then(|| self.peer_failed_fault(site, sender))
    }
}

/// Returns `count` after the fence that makes the data which it covers visible.
#[inline(always)]
pub(super) fn acquired(count: u64) -> u64 {
    // Partner: the release with which a transport or a direct sender updates the count.
    arch::fence_acquire(Scope::System);
    count
}
