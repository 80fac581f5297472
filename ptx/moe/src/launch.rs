//! How the blocks of a launch begin and end it together, without waiting for each other.
//!
//! Each block takes a ticket as it starts, and counts itself again when it has finished. The block with
//! the first ticket is the *leader*, and the last one to finish moves the rank to its next phase. A
//! block that faults never finishes, so no peer is told that the work is done, and every later launch
//! finds the plan out of step.

use crate::fresh::hidden_zero;
use crate::plan::{KernelPlan, code, rarely_reached};
use crate::state::tickets::{CLOSED, EVICTED, FINISHED, PHASE, STARTED, WRITER};
use crate::state::{CALLS, COMBINES, HAS_MASKED, MASKS_TO_COMPARE, ROUND, TICKETS, WORDS, phase};
use bytemuck::Pod;
use gin_device::Atomic;
use gin_device::collective::CollectiveCall;
use gin_device::prelude::*;

/// The bytes at the start of a block's shared memory that hold its *header*: a copy of the rank's state
/// as the block found it but with the launch's own round, and then the [`flag`]s.
pub const HEADER_BYTES: usize = 128;

/// The words of the header through which a block's threads tell each other something. They start as zero.
pub(crate) mod flag {
    use crate::state::WORDS;

    /// The block was the last to finish.
    pub const IS_LAST: usize = WORDS;
    /// It has masked a member.
    pub const NEWLY_MASKED: usize = WORDS + 1;
    /// It has stopped waiting for a member.
    pub const GAVE_UP: usize = WORDS + 2;
    /// It has left its share to the leader.
    pub const HAS_LEFT: usize = WORDS + 3;
    /// In the leader, one more than the number of a share that was left to it.
    pub const ADOPTED: usize = WORDS + 4;
    /// This one is never read.
    pub const UNUSED: usize = WORDS + 5;
}

/// The thread of each block that updates the state. The first warp is busy with signals meanwhile.
const KEEPER: usize = 32;

/// Whose memory a kernel's blocks store to.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Access {
    /// The blocks end with [`KernelPlan::finish`].
    Local,
    /// The blocks end with [`KernelPlan::finish_writing`].
    Peers,
}

impl KernelPlan {
    /// The block takes its ticket and fills its header. If the rank is in the wrong phase, this
    /// reports an error and returns false, and the block must then do nothing.
    #[inline(always)]
    pub(crate) fn enter(&self, access: Access) -> Result<bool, Fatal> {
        self.take_ticket(access)?;
        self.share_ticket()
    }

    /// The first half of `enter`, which keeps only the first two warps busy.
    #[inline(always)]
    pub(crate) fn take_ticket(&self, access: Access) -> Result<(), Fatal> {
        let block = self.gin.block();
        let header = self.header()?;
        let thread = block.member();
        if thread == KEEPER {
            let added = STARTED + if access == Access::Peers { WRITER } else { 0 };
            let tickets = self.tickets()?;
            let ticket = tickets.fetch_add(added, Ordering::Relaxed);
            header.store(TICKETS, ticket.into())?;
            if !self.is_in_step(ticket) {
                rarely_reached();
                tickets.fetch_or(CLOSED, Ordering::Relaxed);
                tickets.fetch_add(added.wrapping_neg(), Ordering::Relaxed);
                let text = "the MoE plan is out of step: a call has failed, or graphs were replayed out of order; make a new plan";
                self.gin.report(code::OUT_OF_STEP, text, []);
            } else if (ticket % FINISHED) as usize == block.count() - 1 {
                tickets.fetch_or(CLOSED, Ordering::Relaxed);
            }
        } else if thread != TICKETS && thread < flag::UNUSED {
            let word =
                if thread < WORDS { self.state_word(thread)?.load(Ordering::Relaxed) } else { 0 };
            header.store(thread, word + u64::from(thread == ROUND && self.starts_round()))?;
        }
        Ok(())
    }

    /// The second half of `enter`.
    #[inline(always)]
    pub(crate) fn share_ticket(&self) -> Result<bool, Fatal> {
        self.gin.block().sync()?;
        Ok(self.is_in_step(self.ticket()?))
    }

    /// Counts the block as finished. Its threads have passed a barrier since they last could have
    /// failed in a way that matters to a peer.
    #[inline(always)]
    pub(crate) fn finish(&self) -> Result<(), Fatal> {
        let block = self.gin.block();
        if block.member() == KEEPER
            && self.is_last(self.tickets()?.fetch_add(FINISHED, Ordering::Relaxed))
        {
            self.advance()?;
        }
        Ok(())
    }

    /// Counts the block as finished, after a barrier that follows its stores. It returns true in the
    /// last block to finish, which then sees what all the others wrote, and must call `advance`.
    #[inline(always)]
    pub(crate) fn finish_writing(&self) -> Result<bool, Fatal> {
        let block = self.gin.block();
        let added = FINISHED.wrapping_sub(WRITER);
        // Partners: the other blocks' additions here, and `KernelPlan::evict_masked`.
        if block.count() == 1 {
            // Nothing waits for the result of this one.
            if block.member() == KEEPER {
                self.tickets()?.fetch_add(added, Ordering::Release);
            }
            return Ok(true);
        }
        if block.member() == KEEPER
            && self.is_last(self.tickets()?.fetch_add(added, Ordering::AcqRel))
        {
            self.raise_flag(flag::IS_LAST)?;
        }
        block.sync()?;
        self.is_raised(flag::IS_LAST)
    }

    /// The last block to finish leaves the state as the next launch expects it.
    #[inline(always)]
    pub(crate) fn advance(&self) -> Result<(), Fatal> {
        let block = self.gin.block();
        if block.member() != KEEPER {
            return Ok(());
        }
        let next = self.program.next;
        let before = self.phase()?;
        let counted = block.count() as u32 * (STARTED + FINISHED) + CLOSED;
        let change = next.wrapping_sub(before).wrapping_mul(PHASE).wrapping_sub(counted);
        self.tickets()?.fetch_add(change, Ordering::Relaxed);
        if self.program.starts_call() {
            let calls = self.call()?.number.wrapping_add(1);
            self.state_word(CALLS)?.store(u64::from(calls) << 32, Ordering::Relaxed);
            self.state_word(ROUND)?.store(self.round()?.into(), Ordering::Relaxed);
            self.state_word(MASKS_TO_COMPARE)?.store(0, Ordering::Relaxed);
        }
        if next == phase::IDLE && before != phase::IDLE {
            self.state_word(COMBINES)?.store(self.combines()? + 1, Ordering::Relaxed);
        }
        Ok(())
    }

    /// The block's shared memory after its header.
    #[inline(always)]
    pub(crate) fn scratch<T: Pod>(&self) -> Result<Buffer<T>, Fatal> {
        Ok(self.gin.block().shared::<T>().slice(HEADER_BYTES / size_of::<T>()..)?)
    }

    #[inline(always)]
    pub(crate) fn is_leader(&self) -> Result<bool, Fatal> {
        Ok(self.ticket()?.is_multiple_of(FINISHED))
    }

    /// The phase that the launch started from.
    #[inline(always)]
    pub(crate) fn phase(&self) -> Result<u32, Fatal> {
        Ok(self.ticket()? % CLOSED / PHASE)
    }

    /// Whether a direct member had masked this rank when the block started. It must then store nothing
    /// to any member.
    #[inline(always)]
    pub(crate) fn is_evicted(&self) -> Result<bool, Fatal> {
        Ok(self.ticket()? & EVICTED != 0)
    }

    /// Brings `is_evicted` up to date, after a wait that may have outlasted an eviction's.
    #[inline(always)]
    pub(crate) fn check_eviction_again(&self) -> Result<(), Fatal> {
        let block = self.gin.block();
        block.sync()?;
        if block.member() == KEEPER {
            let evicted = self.tickets()?.load(Ordering::Relaxed) & EVICTED;
            self.header()?.store(TICKETS, (self.ticket()? | evicted).into())?;
        }
        Ok(block.sync()?)
    }

    /// Whether this is the first launch of a dispatch.
    #[inline(always)]
    pub(crate) fn starts_round(&self) -> bool {
        let program = &self.program;
        program.starts_call()
            && program.after & 1 << phase::IDLE != 0
            && program.next != phase::IDLE
    }

    /// The number of the round that the launch belongs to, from one on.
    #[inline(always)]
    pub(crate) fn round(&self) -> Result<u32, Fatal> {
        Ok(self.header()?.load(ROUND)? as u32)
    }

    /// The number of combines that ended before this launch.
    #[inline(always)]
    pub(crate) fn combines(&self) -> Result<u64, Fatal> {
        Ok(self.header()?.load(COMBINES)?)
    }

    #[inline(always)]
    pub(crate) fn call(&self) -> Result<CollectiveCall, Fatal> {
        let begun = (self.header()?.load(CALLS)? >> 32) as u32;
        let number = begun.wrapping_sub(u32::from(!self.program.starts_call()));
        Ok(CollectiveCall { label: self.program.label, number, record: self.stall_record })
    }

    /// The hash of the masked ranks if this launch has to compare it with the members', or else zero.
    #[inline(always)]
    pub(crate) fn masks_to_compare(&self) -> Result<u32, Fatal> {
        let masks = self.header()?.load(MASKS_TO_COMPARE)? as u32;
        Ok(if self.program.starts_call() { masks } else { 0 })
    }

    /// Whether any member was masked when the block started.
    #[inline(always)]
    pub(crate) fn had_masked(&self) -> Result<bool, Fatal> {
        Ok(self.header()?.load(HAS_MASKED)? != 0)
    }

    /// Whether the host or a kernel has changed the plan's tables in a way that the members may have to
    /// settle before they move rows.
    #[inline(always)]
    pub(crate) fn tables_may_differ(&self) -> Result<bool, Fatal> {
        let header = self.header()?;
        Ok(header.load(HAS_MASKED)? | header.load(MASKS_TO_COMPARE)? != 0)
    }

    /// Whether any member is masked now. The block has passed a barrier since its last wait.
    #[inline(always)]
    pub(crate) fn has_masked(&self) -> Result<bool, Fatal> {
        Ok(self.had_masked()? | self.is_raised(flag::NEWLY_MASKED)?)
    }

    /// Records that the calling thread has masked a member.
    #[inline(always)]
    pub(crate) fn note_masked(&self) -> Result<(), Fatal> {
        self.state_word(HAS_MASKED)?.store(1, Ordering::Relaxed);
        self.raise_flag(flag::NEWLY_MASKED)
    }

    /// Any number of threads may call this. The others see it after a barrier.
    #[inline(always)]
    pub(crate) fn raise_flag(&self, flag: usize) -> Result<(), Fatal> {
        self.header()?.atomic(flag, Scope::Block)?.store(1, Ordering::Relaxed);
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn is_raised(&self, flag: usize) -> Result<bool, Fatal> {
        Ok(self.header()?.load(flag)? != 0)
    }

    #[inline(always)]
    pub(crate) fn header(&self) -> Result<Buffer<u64>, Fatal> {
        // Otherwise each word's address would be kept in registers from its first use to its last.
        let start = hidden_zero();
        Ok(self.gin.block().shared::<u64>().slice(start..start + HEADER_BYTES / 8)?)
    }

    /// The word of tickets just before this block added to it.
    #[inline(always)]
    fn ticket(&self) -> Result<u32, Fatal> {
        Ok(self.header()?.load(TICKETS)? as u32)
    }

    #[inline(always)]
    fn is_in_step(&self, ticket: u32) -> bool {
        ticket & CLOSED == 0 && self.program.after >> (ticket % CLOSED / PHASE) & 1 != 0
    }

    /// Whether all other blocks had finished, according to a value of the word of tickets.
    #[inline(always)]
    fn is_last(&self, tickets: u32) -> bool {
        (tickets % WRITER / FINISHED) as usize == self.gin.block().count() - 1
    }

    /// A member that has masked this rank uses this word too.
    #[inline(always)]
    fn tickets(&self) -> Result<Atomic<u32>, Fatal> {
        Ok((*self.state).cast::<u32>()?.atomic(2 * TICKETS, Scope::System)?)
    }

    #[inline(always)]
    fn state_word(&self, word: usize) -> Result<Atomic<u64>, Fatal> {
        Ok(self.state.atomic(word, Scope::Device)?)
    }
}
