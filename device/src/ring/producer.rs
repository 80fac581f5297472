//! The kernel's side of a ring.

use super::Slots;
use crate::abi::{RingCursor, RingPort, reached};
use crate::arch::{self, Scope};
use crate::fault::FaultKind;
use crate::spin::{SpinWait, WaitLimits};

/// One thread's access to a context's ring.
#[derive(Clone, Copy)]
pub struct Producer<'a> {
    pub context: u32,
    pub slots: Slots,
    pub port: &'a RingPort,
    pub cursor: &'a RingCursor,
    pub limits: WaitLimits<'a>,
}

impl Producer<'_> {
    /// Posts one descriptor and returns its ticket. With `release`, the proxy also sees the caller's earlier accesses.
    ///
    /// Lanes that arrive together claim adjacent slots with one atomic.
    #[inline(always)]
    pub fn post(&self, words: [u64; 4], release: bool) -> Result<u64, FaultKind> {
        let (lanes, ticket, filled, credit, poisoned);
        let take = |count: u32| self.cursor.tail.fetch_add(count.into(), Scope::Device);
        if let Some(together) = arch::lanes_together(self.context) {
            let lane = arch::lane();
            let leader = together.trailing_zeros();
            let first;
            lanes = together;
            // Orders the leader's claim after the tickets that the other lanes took before.
            arch::warp_sync(lanes);
            (first, credit, poisoned) =
                self.claim(release, || if lane == leader { take(lanes.count_ones()) } else { 0 });
            let before = (lanes & ((1 << lane) - 1)).count_ones();
            ticket = arch::shuffle_value(lanes, first, leader).wrapping_add(before.into());
            filled = !poisoned && self.try_fill(ticket, credit, words);
            if arch::ballot(lanes, !filled) == 0 {
                return Ok(ticket);
            }
        } else {
            // A lone thread's rate depends on its number of instructions. `lanes.min(1)` is always
            // 1, but with a constant ptxas would add a vote and shuffles to combine the lanes'
            // atomics.
            lanes = arch::lane_bit();
            (ticket, credit, poisoned) = self.claim(release, || take(lanes.min(1)));
            filled = !poisoned && self.try_fill(ticket, credit, words);
            if filled {
                return Ok(ticket);
            }
        }
        self.fill_when_free(lanes, ticket, words, filled, credit).map(|()| ticket)
    }

    /// Returns the ticket that `take` claims, the ring's credit, and whether the ring is poisoned.
    /// A GPU stalls at the first use of any of them. So all three are requested and the fence is
    /// begun before that, and their latencies overlap.
    #[inline(always)]
    fn claim(&self, release: bool, take: impl FnOnce() -> u64) -> (u64, u64, bool) {
        let poisoned = self.cursor.poisoned.load(Scope::Device);
        if !release && !cfg!(gin_sm90) {
            // Without one-way fences, this is the cheaper acquire.
            return (take(), self.cursor.credit.load_acquire(), poisoned != 0);
        }
        let credit = self.cursor.credit.copy.load(Scope::Device);
        let ticket = take();
        if release {
            // Partners: the release fence in `Mirror::refresh`, and the consumer's load of the slot.
            arch::fence_both_ways(Scope::System);
            arch::keep_order();
        } else {
            arch::fence_acquire(Scope::Device); // Partner: the release fence in `Mirror::refresh`.
        }
        (ticket, credit, poisoned != 0)
    }

    /// Stores the descriptor if `credit` shows that the ticket's slot is free, and returns whether
    /// it was.
    #[inline(always)]
    fn try_fill(&self, ticket: u64, credit: u64, words: [u64; 4]) -> bool {
        let free = ticket.wrapping_sub(credit) < self.slots.capacity();
        if free {
            self.slots.fill(ticket, words);
        }
        free
    }

    /// Waits for room. An unfilled ticket blocks the ring, so only abort, the deadline or an
    /// already poisoned ring ends this wait.
    ///
    /// The lanes loop together and each fills its slot as soon as it is free: in a small ring, the
    /// later lanes' slots are freed only once the earlier lanes' descriptors have been consumed.
    #[cold]
    #[inline(always)]
    fn fill_when_free(
        &self,
        lanes: u32,
        ticket: u64,
        words: [u64; 4],
        mut filled: bool,
        mut best_credit: u64,
    ) -> Result<(), FaultKind> {
        const STOPS: [FaultKind; 3] = [FaultKind::Poisoned, FaultKind::Aborted, FaultKind::Timeout];
        let leader = lanes.trailing_zeros();
        let mut spin = SpinWait::new(self.limits);
        loop {
            let mut stop = 0;
            if arch::lane() == leader {
                if self.cursor.poisoned.load(Scope::Device) != 0 {
                    stop = FaultKind::Poisoned as u32;
                } else if let Some(kind) = spin.pause().and_then(|check| check.stop) {
                    stop = kind as u32;
                    self.cursor.poisoned.store(1, Scope::Device);
                    self.port.poisoned.store(1, Scope::System);
                } else {
                    spin.serve_inbox();
                    self.cursor.credit.refresh(&self.port.consumed);
                }
            }
            let stop = arch::shuffle(lanes, stop, leader);
            if let Some(kind) = STOPS.into_iter().find(|&kind| kind as u32 == stop) {
                return if filled { Ok(()) } else { Err(kind) };
            }
            let credit = self.cursor.credit.load_acquire();
            if !reached(best_credit, credit) {
                best_credit = credit;
                spin.restart_deadline();
            }
            filled = filled || self.try_fill(ticket, credit, words);
            if arch::ballot(lanes, !filled) == 0 {
                return Ok(());
            }
        }
    }
}
