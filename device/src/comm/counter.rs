//! Counting this rank's own transfers as they complete.

use super::count::{WaitGoal, acquired};
use crate::abi::{CounterPort, CounterState, REJECTED};
use crate::arch::{self, Scope};
use crate::call::{Argument, Call, CallSite};
use crate::fault::{Fault, FaultKind};
use crate::gin::{Gin, NO_COUNTER, below};
use crate::group::Group;
use crate::observe::{self, Count, KernelEvent};

/// One of this rank's counters, which counts the transfers of a [`counting`](Gin::counting) handle.
/// It starts at zero, wraps at 2^64, and keeps its value from one launch to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Counter(usize);

impl Counter {
    /// Counter number `index`, which is checked where it is used.
    #[inline(always)]
    pub const fn new(index: usize) -> Self {
        Self(index)
    }

    /// The counter `offset` places after this one, such as one for each block.
    #[inline(always)]
    pub const fn at(self, offset: usize) -> Self {
        Self(self.0.saturating_add(offset))
    }

    /// This counter's number.
    #[inline(always)]
    pub const fn index(self) -> usize {
        self.0
    }
}

impl Gin {
    /// A handle whose puts each add one to `counter` once their source may be reused, and whose gets
    /// do once their data has arrived. Strided and indexed transfers add one for each row.
    #[inline(always)]
    #[track_caller]
    pub fn counting(self, counter: Counter) -> Result<Self, Fault> {
        self.counter_words(Call::Counter.here(), counter)?;
        Ok(Self { counter: counter.0 as u32, ..self })
    }

    /// What `counter` has counted since its last reset. The data of those gets is visible to the
    /// calling thread.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    #[track_caller]
    pub fn read_counter(self, counter: Counter) -> Result<u64, Fault> {
        let site = Call::Counter.here();
        let words = self.counter_words(site, counter)?;
        self.check_alive(site)?;
        let counted = self.counted(words);
        let seen = acquired(words.0.baseline.since_reset(counted));
        observe::note(|| KernelEvent::Saw {
            count: Count::Counter(counter.0),
            target: Some(counted),
            at: site.line(),
        });
        Ok(seen)
    }

    /// Makes `counter` read as zero, with nothing consumed.
    #[inline(always)]
    #[track_caller]
    pub fn reset_counter(self, group: impl Group, counter: Counter) -> Result<(), Fault> {
        let site = Call::Reset.here();
        let words = self.counter_words(site, counter)?;
        self.by_leader(
            group,
            site,
            |call| call.with(Argument::Counter, counter.0 as u64),
            #[inline(always)]
            || {
                words.0.baseline.reset(self.counted(words));
                Ok(())
            },
        )
    }

    /// Waits until `counter` has reached `count`. It fails if one of its transfers was refused or lost.
    #[inline(always)]
    #[track_caller]
    pub fn wait_counter(
        self,
        group: impl Group,
        counter: Counter,
        count: u64,
    ) -> Result<(), Fault> {
        self.wait_for_counter(group, Call::WaitCounter.here(), counter, WaitGoal::Reach(count))
    }

    /// An incremental wait: waits until `counter` is `count` more than such waits have consumed so
    /// far, and consumes that.
    #[inline(always)]
    #[track_caller]
    pub fn wait_counter_more(
        self,
        group: impl Group,
        counter: Counter,
        count: u64,
    ) -> Result<(), Fault> {
        self.wait_for_counter(group, Call::WaitCounter.here(), counter, WaitGoal::More(count))
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn wait_for_counter(
        self,
        group: impl Group,
        site: CallSite,
        counter: Counter,
        goal: WaitGoal,
    ) -> Result<(), Fault> {
        let words @ (state, port) = self.counter_words(site, counter)?;
        let find_failure = |_| {
            let lost = if self.all_direct() { 0 } else { port.lost.load(Scope::System) };
            match lost {
                0 => None,
                REJECTED => Some(site.fault(FaultKind::Rejected, [0; 3])),
                cause => Some(self.peer_failed_fault(site, cause as usize - 1)),
            }
        };
        self.by_leader(
            group,
            site,
            |call| {
                call.with(Argument::Counter, counter.0 as u64).with(Argument::Count, goal.count())
            },
            #[inline(always)]
            || {
                self.await_goal(
                    site,
                    None,
                    (counter.0, &state.baseline, goal),
                    None,
                    || self.counted(words),
                    find_failure,
                )
            },
        )
    }

    /// Adds transfers that are already complete to this handle's counter, if it has one.
    #[inline(always)]
    pub(super) fn count_now(&self, transfers: u64) {
        if self.counter != NO_COUNTER {
            // Partner: the acquire fence that ends a wait for the counter.
            arch::fence_release(Scope::Device);
            // SAFETY: `counting` has checked the index.
            let state = unsafe { &*self.view.counters.add(self.counter as usize) };
            state.count.fetch_add(transfers, Scope::Device);
        }
    }

    /// The counter's parts in device and host memory, or a fault if there is no such counter.
    #[inline(always)]
    fn counter_words(
        &self,
        site: CallSite,
        counter: Counter,
    ) -> Result<(&CounterState, &CounterPort), Fault> {
        below(site, FaultKind::BadCounter, counter.0, self.signals())?;
        // SAFETY: both tables have an entry for each counter.
        Ok(unsafe {
            (&*self.view.counters.add(counter.0), &*self.view.counter_ports.add(counter.0))
        })
    }

    /// All that a counter has ever counted.
    #[inline(always)]
    fn counted(&self, (state, port): (&CounterState, &CounterPort)) -> u64 {
        let by_proxy = if self.all_direct() { 0 } else { port.count.load(Scope::System) };
        state.count.load(Scope::Device).wrapping_add(by_proxy)
    }
}
