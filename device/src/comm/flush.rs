//! Flush and quiet: waiting for the proxy to complete operations.

use crate::abi::{Descriptor, REJECTED, flag, opcode, reached};
use crate::arch::{self, Scope};
use crate::call::{Argument, Call, CallSite};
use crate::fault::{Fault, FaultKind};
use crate::gin::Gin;
use crate::group::Group;
use crate::observe::{self, Flush};

/// This many flushes of a context poll the host's word themselves. The rest share a mirror of it.
const DIRECT_POLLERS: u64 = 2;

/// A flush that has been started. See [`Gin::start_flush`].
#[derive(Clone, Copy, Debug)]
#[must_use = "a flush promises nothing until `finish_flush` has returned"]
pub struct PendingFlush {
    context: u32,
    /// A rank, `EVERY_PEER` or `NO_PEER`.
    peer: u32,
    /// For one peer, the ticket to wait for. For every peer, the first ticket that is not waited
    /// for.
    ticket: u64,
    trace: FlushTrace,
}

/// What the simulator needs to know of a pending flush. A GPU keeps none of it.
#[derive(Clone, Copy, Debug)]
struct FlushTrace(#[cfg(not(target_arch = "nvptx64"))] Flush);

impl FlushTrace {
    #[inline(always)]
    #[allow(unused_variables)]
    fn new(flush: Flush) -> Self {
        Self(
            #[cfg(not(target_arch = "nvptx64"))]
            flush,
        )
    }

    /// Tells the simulator of the flush if it succeeded, and returns `outcome`.
    #[inline(always)]
    fn record_if_ok(self, outcome: Result<(), Fault>) -> Result<(), Fault> {
        #[cfg(not(target_arch = "nvptx64"))]
        if outcome.is_ok() {
            observe::note(|| observe::KernelEvent::Flushed(self.0));
        }
        outcome
    }
}

/// The `peer` of a pending flush that covers the whole context.
const EVERY_PEER: u32 = u32::MAX;
/// The `peer` of a pending flush that has nothing to wait for.
const NO_PEER: u32 = u32::MAX - 1;

impl Gin {
    /// Waits until the earlier puts on this context no longer need their sources, and the earlier
    /// gets' data is visible to the group.
    ///
    /// It does not promise that a put has arrived: that takes a signal or a [`quiet`](Self::quiet). It fails if any operation on
    /// the context was refused or lost, until the host has waited for all outstanding launches.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    #[track_caller]
    pub fn flush(self, group: impl Group) -> Result<(), Fault> {
        let site = Call::Flush.here();
        self.by_leader(
            group,
            site,
            |call| call.with(Argument::Context, self.context.into()),
            #[inline(always)]
            || {
                self.trace(None, false).record_if_ok(if self.all_direct() {
                    Ok(())
                } else {
                    self.await_completion(site, self.tail())
                })
            },
        )
    }

    /// A [`flush`](Self::flush) of the operations with `peer`, which waits for no other peer's.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    #[track_caller]
    pub fn flush_peer(self, group: impl Group, peer: usize) -> Result<(), Fault> {
        let site = Call::Flush.here();
        self.check_rank(site, peer)?;
        self.by_leader(
            group,
            site,
            |call| {
                call.with(Argument::Context, self.context.into()).with(Argument::Peer, peer as u64)
            },
            #[inline(always)]
            || {
                self.trace(Some(peer), false).record_if_ok(if self.reaches(peer) {
                    Ok(())
                } else {
                    self.blocking().await_peer(
                        site,
                        peer,
                        self.request_peer_completion(site, peer)?,
                    )
                })
            },
        )
    }

    /// The first half of a [`flush`](Self::flush). It covers the operations before this call, and
    /// need not wait for those that come between it and [`finish_flush`](Self::finish_flush).
    #[inline(always)]
    #[track_caller]
    pub fn start_flush(self, group: impl Group) -> Result<PendingFlush, Fault> {
        group
            .enter(Call::Flush.here(), |call| call.with(Argument::Context, self.context.into()))?;
        let (peer, ticket) =
            if self.all_direct() { (NO_PEER, 0) } else { (EVERY_PEER, self.tail()) };
        Ok(PendingFlush { context: self.context, peer, ticket, trace: self.trace(None, false) })
    }

    /// The first half of a [`flush_peer`](Self::flush_peer).
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    #[track_caller]
    pub fn start_flush_peer(self, group: impl Group, peer: usize) -> Result<PendingFlush, Fault> {
        let site = Call::Flush.here();
        self.check_rank(site, peer)?;
        let context = self.context;
        let present = group.enter(site, |call| {
            call.with(Argument::Context, context.into()).with(Argument::Peer, peer as u64)
        })?;
        let trace = self.trace(Some(peer), false);
        if self.reaches(peer) {
            return Ok(PendingFlush { context, peer: NO_PEER, ticket: 0, trace });
        }
        let marked =
            if present.is_leader { self.request_peer_completion(site, peer) } else { Ok(0) };
        group.share_outcome(site, marked.map(drop))?;
        let ticket = group.combine(present, marked.unwrap_or(0), |a, b| a | b);
        Ok(PendingFlush { context, peer: peer as u32, ticket, trace })
    }

    /// The first half of a [`quiet`](Self::quiet).
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    #[track_caller]
    pub fn start_quiet(self, group: impl Group) -> Result<PendingFlush, Fault> {
        let site = Call::Quiet.here();
        self.by_leader(
            group,
            site,
            |call| call.with(Argument::Context, self.context.into()),
            #[inline(always)]
            || {
                self.complete_direct_puts();
                if self.all_direct() { Ok(()) } else { self.ask_for_quiet(site) }
            },
        )?;
        self.start_flush(group).map(|flush| PendingFlush { trace: self.trace(None, true), ..flush })
    }

    /// The second half of a flush or a quiet, on the context that started it.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    #[track_caller]
    pub fn finish_flush(self, group: impl Group, pending: PendingFlush) -> Result<(), Fault> {
        let site = Call::Flush.here();
        let gin = Self { context: pending.context, ..self };
        self.by_leader(
            group,
            site,
            |call| {
                call.with(Argument::Context, pending.context.into())
                    .with(Argument::Pending, pending.peer.into())
            },
            #[inline(always)]
            || {
                pending.trace.record_if_ok(match pending.peer {
                    NO_PEER => Ok(()),
                    EVERY_PEER => gin.await_completion(site, pending.ticket),
                    peer => gin.await_peer(site, peer as usize, pending.ticket),
                })
            },
        )
    }

    /// A [`flush`](Self::flush), after which the earlier puts on this context are also visible at
    /// their targets.
    #[inline(always)]
    #[track_caller]
    pub fn quiet(self, group: impl Group) -> Result<(), Fault> {
        self.quiet_contexts(group, Call::Quiet.here(), self.context, self.context + 1)
    }

    /// A [`quiet`](Self::quiet) of every context.
    #[inline(always)]
    #[track_caller]
    pub fn quiet_all(self, group: impl Group) -> Result<(), Fault> {
        self.quiet_contexts(group, Call::Quiet.here(), 0, self.view.contexts)
    }

    /// A quiet of the contexts from `first` up to `end`.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn quiet_contexts(
        self,
        group: impl Group,
        site: CallSite,
        first: u32,
        end: u32,
    ) -> Result<(), Fault> {
        self.by_leader(
            group,
            site,
            |call| call.with(Argument::Context, first.into()),
            #[inline(always)]
            || {
                let started = observe::moment();
                let trace =
                    FlushTrace::new(Flush { first, end, peer: None, is_quiet: true, started });
                self.complete_direct_puts();
                if self.all_direct() {
                    return trace.record_if_ok(Ok(()));
                }
                // All contexts are asked first, so that their quiets overlap.
                for context in first..end {
                    Self { context, ..self }.ask_for_quiet(site)?;
                }
                for context in first..end {
                    let gin = Self { context, ..self.blocking() };
                    gin.await_completion(site, gin.tail())?;
                }
                trace.record_if_ok(Ok(()))
            },
        )
    }

    #[inline(always)]
    fn trace(&self, peer: Option<usize>, is_quiet: bool) -> FlushTrace {
        let first = self.context;
        let started = observe::moment();
        FlushTrace::new(Flush { first, end: first + 1, peer, is_quiet, started })
    }

    #[inline(always)]
    fn complete_direct_puts(&self) {
        if self.view.direct_peers != 0 {
            // Partner: the acquire of whoever learns of this quiet and then reads the targets.
            arch::fence_both_ways(Scope::System);
        }
    }

    /// Posts a descriptor that completes once this context's earlier puts are visible at their
    /// targets.
    #[inline(always)]
    fn ask_for_quiet(&self, site: CallSite) -> Result<(), Fault> {
        let quiet =
            Descriptor { opcode: opcode::QUIET, peer: self.view.rank, ..Descriptor::default() };
        self.post(site, quiet, false).map(drop)
    }

    /// The next ticket of this context's ring.
    #[inline(always)]
    fn tail(&self) -> u64 {
        self.ring().cursor.tail.load(Scope::Device)
    }

    /// Asks the proxy to publish when the earlier operations with `peer` are complete, and returns
    /// the ticket to wait for. The rank must be in range.
    #[inline(always)]
    fn request_peer_completion(&self, site: CallSite, peer: usize) -> Result<u64, Fault> {
        let opcode = opcode::SIGNAL;
        let flags = flag::PUBLISHED;
        self.post(
            site,
            Descriptor { opcode, flags, peer: peer as u32, ..Descriptor::default() },
            false,
        )
    }

    /// Waits for a descriptor that was posted to the checked `peer` with `flag::PUBLISHED`.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(super) fn await_peer(&self, site: CallSite, peer: usize, ticket: u64) -> Result<(), Fault> {
        let context = self.context as usize;
        let target = ticket.wrapping_add(1) << 1;
        // SAFETY: there is a word for every context and rank.
        let completed =
            unsafe { &*self.view.peer_completed.add(context * self.world_size() + peer) };
        // Partner: the release in `ControlBlock::publish_peer_completion`.
        let poll = || match completed.load_acquire(Scope::System) {
            word if reached(word, target) => Ok(word),
            _ => Err([context as u64, 1, 0]),
        };
        match self.poll_until(site, Some(peer), poll, |_| self.poisoned(site))? & 1 {
            0 => Ok(()),
            _ if self.peer_state(peer) != 0 => Err(self.peer_failed_fault(site, peer)),
            _ => Err(site.fault(FaultKind::Rejected, [0; 3])),
        }
    }

    /// The fault that ends a flush, if this context's ring is poisoned.
    #[inline(always)]
    fn poisoned(&self, site: CallSite) -> Option<Fault> {
        let poisoned = self.ring().cursor.poisoned.load(Scope::Device) != 0;
        poisoned.then(|| site.fault(FaultKind::Poisoned, [self.context.into(), 0, 0]))
    }

    /// Waits for every ticket before `end`.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn await_completion(&self, site: CallSite, end: u64) -> Result<(), Fault> {
        let ring = self.ring();
        let context = u64::from(self.context);
        let target = end << 1;
        let crowded = ring.cursor.flushing.fetch_add(1, Scope::Device) >= DIRECT_POLLERS;
        if !crowded {
            ring.port.flush_end.store(end, Scope::System);
        }
        let poll = || {
            let mut word = 1;
            if crowded {
                ring.cursor.completed.refresh(&ring.port.completed);
                word = ring.cursor.completed.load_acquire();
            }
            // The low bit means that work was discarded. The mirror may show a discard that the
            // host has since reported and cleared, so the host's word decides.
            if word & 1 != 0 {
                // Partner: the release in `Consumer::publish_completion`.
                word = ring.port.completed.load_acquire(Scope::System);
            }
            let incomplete = target.wrapping_sub(word & !1) >> 1;
            if reached(word, target) { Ok(word) } else { Err([context, incomplete, 0]) }
        };
        let outcome = self.poll_until(site, None, poll, |_| self.poisoned(site));
        ring.cursor.flushing.fetch_add(u64::MAX, Scope::Device);
        if outcome? & 1 == 0 {
            return Ok(());
        }
        Err(match ring.port.discard_cause.load(Scope::System) {
            REJECTED => site.fault(FaultKind::Rejected, [0; 3]),
            peer => self.peer_failed_fault(site, peer as usize),
        })
    }
}
