//! [`Gin`], a kernel's handle to its communicator, and the polling loop that all its waits share.

use crate::abi::{FaultRecord, LaunchState, LaunchView, WaitRecord, peer_state};
use crate::arch::{self, Scope};
use crate::call::{Call, CallSite};
use crate::fault::{Fault, FaultKind};
use crate::group::{Block, Thread, Warp};
use crate::observe::{self, KernelEvent};
use crate::ring::{Producer, Slots};
use crate::spin::{SpinWait, WaitLimits, WaitStatus};
use core::marker::PhantomData;
use core::ops::Range;
use core::time::Duration;

/// A kernel's first argument: its handle to the communicator, through which it reaches other ranks.
///
/// Most calls take a [`Group`](crate::Group). All its members make the call with the same
/// arguments, the operation happens once, and every member gets the same result.
///
/// A handle belongs to one *context*, at first context 0. Each context has its own ring and
/// connections, and ordering holds only within one.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Gin {
    pub(crate) view: LaunchView,
    pub(crate) context: u32,
    /// Non-zero if operations skip their release fence.
    pub(crate) released: u32,
    /// The counter of the transfers, or `NO_COUNTER`.
    pub(crate) counter: u32,
    /// Non-zero if waits poll only once.
    pub(crate) is_testing: u8,
    /// Non-zero if an operation that needs the proxy is refused.
    pub(crate) is_direct_only: u8,
    /// Non-zero if a wait continues when its sender has only given up a launch because of a third
    /// rank.
    pub(crate) is_carrying_on: u8,
    /// Non-zero if puts and signals to a failed peer are dropped with no error.
    pub(crate) is_best_effort: u8,
    /// The timeout of each wait, except those for room in a ring.
    pub(crate) wait_ns: u64,
}

/// The value of `Gin::counter` in a handle that counts no transfers.
pub(crate) const NO_COUNTER: u32 = u32::MAX;

impl Gin {
    /// # Safety
    /// The view's pointers are valid for as long as this handle and its copies are used.
    #[doc(hidden)]
    #[inline(always)]
    pub unsafe fn new(view: LaunchView) -> Self {
        Self {
            view,
            context: 0,
            released: 0,
            counter: NO_COUNTER,
            is_testing: 0,
            is_direct_only: 0,
            is_carrying_on: 0,
            is_best_effort: 0,
            wait_ns: view.timeout_ns,
        }
    }

    /// This rank.
    #[inline(always)]
    pub fn rank(self) -> usize {
        self.view.rank as usize
    }

    /// The number of ranks.
    #[inline(always)]
    pub fn world_size(self) -> usize {
        self.view.layout.senders as usize
    }

    /// All ranks, this one included.
    #[inline(always)]
    pub fn ranks(self) -> Range<usize> {
        0..self.world_size()
    }

    /// The number of contexts.
    #[inline(always)]
    pub fn contexts(self) -> usize {
        self.view.contexts as usize
    }

    /// The number of signals that [`Signal::new`](crate::Signal::new) can name, which is also that of counters.
    #[inline(always)]
    pub fn signals(self) -> usize {
        self.view.layout.numbered()
    }

    /// A handle whose operations and flushes use context `index`.
    #[inline(always)]
    #[track_caller]
    pub fn context(self, index: usize) -> Result<Self, Fault> {
        below(Call::Context.here(), FaultKind::BadContext, index, self.contexts())?;
        Ok(Self { context: index as u32, ..self })
    }

    /// A handle to the context that is kept for the host's operations.
    #[doc(hidden)]
    #[inline(always)]
    pub fn host_context(self) -> Self {
        Self { context: self.view.contexts, ..self }
    }

    /// A handle whose waits end after `timeout`, in place of the communicator's. A wait for a signal,
    /// counter, packet or flush that timed out may be tried again.
    ///
    /// Waiting for room in a ring keeps the communicator's timeout, since giving up there blocks the
    /// context for every thread.
    #[inline(always)]
    pub fn with_timeout(self, timeout: Duration) -> Self {
        let whole = timeout.as_secs().saturating_mul(1_000_000_000);
        Self { wait_ns: whole.saturating_add(timeout.subsec_nanos().into()), ..self }
    }

    /// A handle for a kernel that carries on without failed ranks. Its wait for a sender ends early
    /// only if that rank itself fails, faults or leaves, and not if it gives up a launch because of another.
    #[inline(always)]
    pub fn carrying_on(self) -> Self {
        Self { is_carrying_on: 1, ..self }
    }

    /// A handle whose puts and signals are dropped if their peer has failed, which fails neither a
    /// [`flush`](Self::flush) nor the launch. A counter or a flush of that peer still tells of it.
    #[inline(always)]
    pub fn best_effort(self) -> Self {
        Self { is_best_effort: 1, ..self }
    }

    /// A handle that uses only the direct path. An operation that would need the proxy fails with
    /// [`FaultKind::Rejected`], so the compiler leaves out the code for the rings. The kernel then
    /// starts sooner and takes fewer registers.
    ///
    /// The host's `Window::is_mapped` says whether a peer's copy of a window can be reached this
    /// way.
    #[inline(always)]
    pub fn direct_only(self) -> Self {
        Self { is_direct_only: 1, view: LaunchView { uses_inbox: 0, ..self.view }, ..self }
    }

    /// Makes `text` the launch's error, with the `values` as signed numbers in place of each `{}`, and
    /// carries on. Unlike a returned fault, it cancels no wait and no peer hears of it, so the ranks
    /// stay in step. It is meant for bad input that the kernel can skip.
    ///
    /// The first report counts, and a fault replaces it. The text is cut at 200 bytes.
    #[inline(always)]
    #[track_caller]
    pub fn report<const N: usize>(self, code: u32, text: &'static str, values: [usize; N]) {
        const { assert!(N <= 3, "a report takes at most three values") };
        let value = |index: usize| values.get(index).map_or(0, |&value| value as u64);
        let fault = Call::Kernel.here().fault(FaultKind::Reported, [value(0), value(1), value(2)]);
        let fault = fault.with_peer(code as usize);
        // SAFETY: promised to `new`.
        unsafe { FaultRecord::report(self.view.record, self.view.state, fault, text) };
    }

    /// Tries a wait without blocking: true if it has succeeded, and false if it would have to wait.
    ///
    /// It works for the waits for signals, counters and packets, for `flush` and for `finish_flush`.
    /// `flush_peer`, `quiet` and barriers start something anew each time, and so still block.
    /// It fails after an abort, a
    /// peer's failure or another thread's fault, so that a loop around it ends.
    ///
    /// ```
    /// # use gin_device::prelude::*;
    /// # fn poll(gin: Gin, peer: usize, ready: Signal) -> Result<(), Fault> {
    /// while !gin.test(|gin| gin.wait_next_from(gin.warp(), peer, ready))? {
    ///     // Other work.
    /// }
    /// # Ok(())
    /// # }
    /// ```
    #[inline(always)]
    pub fn test(self, wait: impl FnOnce(Self) -> Result<(), Fault>) -> Result<bool, Fault> {
        match wait(Self { is_testing: 1, ..self }) {
            Ok(()) => Ok(true),
            Err(fault) if fault.is_not_yet() => Ok(false),
            Err(fault) => Err(fault),
        }
    }

    /// A handle whose waits block even inside `test`, for the calls that cannot be tried again.
    #[inline(always)]
    pub(crate) fn blocking(self) -> Self {
        Self { is_testing: 0, ..self }
    }

    /// The calling thread.
    #[inline(always)]
    pub fn thread(self) -> Thread {
        Thread(PhantomData)
    }

    /// The calling thread's warp.
    #[inline(always)]
    pub fn warp(self) -> Warp {
        Warp { state: self.view.state }
    }

    /// The calling thread's block.
    #[inline(always)]
    pub fn block(self) -> Block {
        Block { warp: self.warp() }
    }

    /// The device's clock, for differences within a rank. It ticks every 32 ns on an H100, and
    /// about every microsecond on older GPUs.
    #[inline(always)]
    pub fn now_ns(self) -> u64 {
        arch::preempt();
        arch::now_ns()
    }

    #[inline(always)]
    pub(crate) fn state(&self) -> &LaunchState {
        // SAFETY: promised to `new`.
        unsafe { &*self.view.state }
    }

    #[inline(always)]
    pub(crate) fn limits(&self) -> WaitLimits<'_> {
        // SAFETY: promised to `new`.
        let (alarm, alarm_mirror) = unsafe { (&*self.view.alarm, &*self.view.alarm_mirror) };
        let LaunchView { timeout_ns, inbox, uses_inbox, .. } = self.view;
        WaitLimits { alarm, alarm_mirror, timeout_ns, inbox, expects_inbox: uses_inbox != 0 }
    }

    /// Lets a block's idle threads serve the inbox while some of its threads wait by themselves.
    /// Call it after those waits and before the barrier that follows.
    ///
    /// It is internal, because it spins until every thread of the block has called it or the launch
    /// has faulted, with no deadline. The waits that take a `Block` call it safely.
    #[doc(hidden)]
    #[inline(always)]
    pub fn help_waiting_threads(self) {
        #[cfg(target_arch = "nvptx64")]
        if self.view.uses_inbox != 0 {
            let crate::abi::InboxView { ring, cursor } = self.view.inbox;
            // SAFETY: the view's own pointers.
            unsafe { crate::inbox::serve_until_block_arrives(ring, cursor, self.view.state) };
        }
    }

    /// The ring of this handle's context.
    #[inline(always)]
    pub(crate) fn ring(&self) -> Producer<'_> {
        let view = &self.view;
        let context = self.context as usize;
        // SAFETY: promised to `new`, and `Gin::context` keeps the index in range.
        unsafe {
            Producer {
                context: self.context,
                slots: Slots::new(view.slots.add(context << view.ring_shift), view.ring_shift),
                port: &*view.ports.add(context),
                cursor: &*view.cursors.add(context),
                limits: self.limits(),
            }
        }
    }

    /// Makes `fault` the launch's error, unless it has one, and cancels its other waits.
    #[inline(always)]
    pub(crate) fn raise(&self, fault: Fault) {
        // SAFETY: promised to `new`.
        unsafe { FaultRecord::raise_returned(self.view.record, self.view.state, fault) };
    }

    #[inline(always)]
    pub(crate) fn check_rank(&self, site: CallSite, rank: usize) -> Result<(), Fault> {
        below(site, FaultKind::BadRank, rank, self.world_size())
    }

    /// Fails after an abort or another thread's fault. Calls that read without waiting use it, so
    /// that a kernel's loop around them ends.
    #[inline(always)]
    pub(crate) fn check_alive(&self, site: CallSite) -> Result<(), Fault> {
        arch::preempt();
        match self.reason_to_stop(self.limits().status_without_waiting()) {
            Some(kind) => Err(site.fault(kind, [0; 3])),
            None => Ok(()),
        }
    }

    #[inline(always)]
    fn reason_to_stop(&self, check: WaitStatus) -> Option<FaultKind> {
        let cancelled = self.state().faulted.load(Scope::Device) != 0;
        check.stop.or(cancelled.then_some(FaultKind::Cancelled))
    }

    /// Whether `rank` is known to have died, frozen, aborted or been cut off. Operations with the
    /// other ranks still work. Each call reads host memory, which takes a GPU about a microsecond.
    #[inline(always)]
    pub fn has_failed(self, rank: usize) -> bool {
        arch::preempt();
        rank < self.world_size() && self.peer_state(rank) & peer_state::FAILED != 0
    }

    /// The `peer_state` bits of `rank`, which must be in range.
    #[inline(always)]
    pub(crate) fn peer_state(&self, rank: usize) -> u64 {
        // SAFETY: there is a word for every rank.
        unsafe { &*self.view.peer_states.add(rank) }.load(Scope::System)
    }

    /// The fault of a call that needed the failed `rank`, which must be in range. It names the rank
    /// that failed first.
    #[inline(always)]
    pub(crate) fn peer_failed_fault(&self, site: CallSite, rank: usize) -> Fault {
        let culprit = (self.peer_state(rank) & peer_state::BLAME).checked_sub(1);
        site.fault(FaultKind::PeerFailed, [0; 3])
            .with_peer(culprit.map_or(rank, |culprit| culprit as usize))
    }

    /// The polling loop of every wait. It runs until `poll` succeeds, the deadline passes, the
    /// communicator is aborted, another thread faults, or `find_failure` returns a fault that makes
    /// the wait futile.
    ///
    /// An unsuccessful poll returns the three values for the message of a timeout. `peer` is the
    /// rank that is waited for, if there is just one.
    #[inline(always)]
    pub(crate) fn poll_until<T>(
        &self,
        site: CallSite,
        peer: Option<usize>,
        mut poll: impl FnMut() -> Result<T, [u64; 3]>,
        find_failure: impl Fn(WaitStatus) -> Option<Fault>,
    ) -> Result<T, Fault> {
        let expects_inbox = self.view.uses_inbox != 0 && site.call() != Call::GridSync;
        let mut spin =
            SpinWait::new(WaitLimits { timeout_ns: self.wait_ns, expects_inbox, ..self.limits() });
        let mut ending = None;
        let fault = |kind, [a, b, c]: [u64; 3]| site.receive([site.head(kind, peer), a, b, c]);
        loop {
            let seen = match poll() {
                Ok(value) => {
                    observe::note(|| KernelEvent::WaitEnded);
                    return Ok(value);
                }
                Err(_) if self.is_testing == 0 && spin.polls_again_at_once() => continue,
                Err(seen) => seen,
            };
            // A reason to end is followed by one more poll, so that what arrived before a failure
            // counts.
            if let Some(fault) = ending {
                observe::note(|| KernelEvent::WaitEnded);
                return Err(fault);
            }
            observe::note(|| KernelEvent::Waits {
                fault: fault(FaultKind::Timeout, seen),
                is_barrier: matches!(site.call(), Call::Barrier | Call::GridSync),
                at: site.line(),
            });
            let check = if self.is_testing != 0 {
                arch::pause(false);
                self.limits().status_without_waiting()
            } else if let Some(check) = spin.pause() {
                check
            } else {
                spin.serve_inbox();
                continue;
            };
            if check.is_new_period {
                let view = &self.view;
                let head = site.head(FaultKind::Timeout, peer);
                let [a, b, c] = seen;
                // SAFETY: the view's own pointers.
                unsafe {
                    WaitRecord::publish(
                        view.waits,
                        view.wait_turn,
                        view.record as u64,
                        head,
                        a,
                        b,
                        c,
                        spin.started,
                    )
                };
            }
            // The host marks this rank as failed after the launch's own fault. `Cancelled` is then
            // the better cause to give than `PeerFailed`.
            let stop = self.reason_to_stop(check);
            let peer_failed_fault =
                find_failure(check).filter(|_| stop != Some(FaultKind::Cancelled));
            ending = peer_failed_fault.or(stop.map(|kind| fault(kind, seen)));
            if self.is_testing != 0 && ending.is_none() {
                observe::note(|| KernelEvent::WaitEnded);
                return Err(fault(FaultKind::Timeout, seen));
            }
        }
    }
}

/// Fails with `kind` unless `index` is below `count`.
#[inline(always)]
pub(crate) fn below(
    site: CallSite,
    kind: FaultKind,
    index: usize,
    count: usize,
) -> Result<(), Fault> {
    if index < count { Ok(()) } else { Err(site.fault(kind, [index as u64, count as u64, 0])) }
}
