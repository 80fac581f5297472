//! How the blocks of a launch begin and end it together, without waiting for each other.
//!
//! Each block takes a ticket as it starts, and counts itself when it has finished a stage. The last one to
//! finish the first stage signals the members, and the last one to finish the launch moves the rank to its
//! next phase. A block that faults never finishes, so no peer is told that the work is done, and every later
//! launch finds the plan out of step.

use crate::plan::{KernelPlan, code};
use crate::state::tickets::{CLOSED, EVICTED, PHASE, STARTED, WRITER, WRITERS};
use crate::state::{
    CALLS, COPIED, FINISHED, FIRST_NOTICE, HAS_MASKED, MASKS_TO_COMPARE, ROUND, STEP_TOKENS,
    TICKETS, phase,
};
use bytemuck::Pod;
use gin_device::Atomic;
use gin_device::collective::{CollectiveCall, polls_briefly, rarely_reached};
use gin_device::prelude::*;

/// The bytes at the start of a block's shared memory that hold its *header*: 32 bits of each word of the
/// rank's state as the block found it, but with the launch's own round, and then the [`note`]s.
pub const HEADER_BYTES: usize = 64;

/// The words of the header through which a block's threads tell each other something. They start as zero.
pub(crate) mod note {
    use crate::state::COPIED;

    /// The launch is out of step, the rank is evicted as a round starts, or the members may have to meet before it moves rows.
    pub const IS_UNUSUAL: usize = COPIED;
    /// The count of a stage's finished blocks, just after this block added to it.
    pub const FINISHED: usize = COPIED + 1;
    /// The block has masked a member.
    pub const NEWLY_MASKED: usize = COPIED + 2;
    /// The result of a wait or a search that the keeper has made for the block.
    pub const RESULT: usize = COPIED + 3;
    /// What the control warp of a quick launch has found.
    pub const FOUND: usize = COPIED + 4;
    pub const END: usize = COPIED + 5;
    /// This one is never read, and does not start as zero.
    pub const UNUSED: usize = END;
}

/// In the count of a stage's finished blocks, one that has left its share to the others.
pub(crate) const HAS_LEFT: u32 = 1 << 16;

/// Whose memory a kernel's blocks store to.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Access {
    Local,
    /// The launch must call [`KernelPlan::stop_writing`].
    Peers,
}

/// The parts of a launch that its blocks share. Few launches have all of them.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Stage {
    /// A dispatch finds the slots.
    Choosing = 0,
    /// The rank sends its own tokens, or its experts' outputs.
    First = 1,
    /// It works on the tokens in its inboxes.
    Forwarding = 2,
    /// A dispatch completes the rows that have come, and a combine sums the outputs.
    Last = 3,
}

/// The number of stages.
pub const STAGES: usize = 4;

/// What a thread of the control warp has asked the rank's state for. A GPU waits for it only where it is used.
#[derive(Clone, Copy)]
pub(crate) struct Entry {
    added: u32,
    found: u32,
}

impl KernelPlan {
    /// Whether the calling thread is in the block's last warp, which looks after the rank's state.
    #[inline(always)]
    pub(crate) fn is_in_control_warp(&self) -> bool {
        self.thread_from_end() < 32
    }

    /// Whether it is the thread of that warp which updates the state.
    #[inline(always)]
    pub(crate) fn is_keeper(&self) -> bool {
        self.thread_from_end() == 0
    }

    /// Checks the sizes of the header and the state. After this, the compiler drops the checks of each use.
    #[inline(always)]
    pub(crate) fn check_sizes(&self) -> Result<(), Fatal> {
        self.header()?;
        self.halves_of_state().map(drop)
    }

    /// The block takes its ticket and fills its header. If the rank is in the wrong phase, this
    /// reports an error and returns false, and the block must then do nothing.
    #[inline(always)]
    pub(crate) fn enter(&self, access: Access) -> Result<bool, Fatal> {
        self.check_sizes()?;
        if self.is_in_control_warp() {
            let entry = self.take_ticket(access)?;
            self.fill_header(entry)?;
            self.check_ticket(entry)?;
        }
        self.gin.block().sync()?;
        self.is_in_step()
    }

    /// The control warp's first step of `enter`. One instruction takes the ticket and reads the other words.
    #[inline(always)]
    pub(crate) fn take_ticket(&self, access: Access) -> Result<Entry, Fatal> {
        let word = self.thread_from_end();
        let ticket = STARTED + if access == Access::Peers { WRITER } else { 0 };
        let mut entry = Entry { added: if word == TICKETS { ticket } else { 0 }, found: 0 };
        if word < COPIED {
            let half = self
                .halves_of_state()?
                .atomic(2 * word + usize::from(word == CALLS), Scope::System)?;
            entry.found = half.fetch_add(entry.added, Ordering::Relaxed);
        }
        Ok(entry)
    }

    /// The control warp's second step of `enter`. It returns what `is_usual` will say after a barrier.
    #[inline(always)]
    pub(crate) fn fill_header(&self, Entry { found, .. }: Entry) -> Result<bool, Fatal> {
        let word = self.thread_from_end();
        // Usually the rank is in the first of the phases that the launch may start from.
        let usual_ticket = (self.program.after | 1 << 31).trailing_zeros() * PHASE;
        // An eviction may come between two blocks' tickets. Only a dispatch's blocks can go different ways then.
        let evicted = if self.starts_round() { EVICTED } else { 0 };
        let ticket_differs = found & (!(PHASE - 1) | evicted) != usual_ticket;
        let has_changed = ((word == HAS_MASKED) | (word == MASKS_TO_COMPARE)) & (found != 0);
        let is_unusual =
            self.gin.warp().ballot(has_changed | (word == TICKETS) & ticket_differs) != 0;
        // These are bits, since comparisons would become a table of jumps.
        let raised =
            u32::from(self.starts_round()) << ROUND | u32::from(is_unusual) << note::IS_UNUSUAL;
        if word < note::END {
            self.header()?.store(word, found.wrapping_add(raised >> word & 1))?;
        }
        Ok(!is_unusual)
    }

    /// The control warp's last step of `enter`, which nothing in the launch waits for.
    #[inline(always)]
    pub(crate) fn check_ticket(&self, Entry { added, found }: Entry) -> Result<(), Fatal> {
        // A graph's combine may be replayed after a dispatch of another size, and would leave rows untaken.
        let reads_tokens = (self.thread_from_end() == STEP_TOKENS) & !self.starts_round();
        if reads_tokens & (found != self.program.step_tokens) {
            rarely_reached();
            panic!(
                "the MoE plan is out of step: a call was replayed after a dispatch of another size; make a new plan"
            );
        }
        if !self.is_keeper() {
            return Ok(());
        }
        let tickets = self.tickets()?;
        if !self.may_start(found) {
            rarely_reached();
            tickets.fetch_or(CLOSED, Ordering::Relaxed);
            tickets.fetch_add(added.wrapping_neg(), Ordering::Relaxed);
            let text = "the MoE plan is out of step: a call has failed, or graphs were replayed out of order; make a new plan";
            self.gin.report(code::OUT_OF_STEP, text, []);
        } else if started(found) == self.gin.block().count() - 1 {
            tickets.fetch_add(CLOSED, Ordering::Relaxed);
        }
        Ok(())
    }

    /// Whether the launch may run at all.
    #[inline(always)]
    pub(crate) fn is_in_step(&self) -> Result<bool, Fatal> {
        Ok(self.may_start(self.ticket()?))
    }

    /// A closed plan looks like one in a phase that does not exist.
    #[inline(always)]
    fn may_start(&self, ticket: u32) -> bool {
        self.program.after >> (ticket / PHASE) & 1 != 0
    }

    /// Whether the launch is in step, and the members have nothing to settle before it moves rows.
    #[inline(always)]
    pub(crate) fn is_usual(&self) -> Result<bool, Fatal> {
        Ok(self.note(note::IS_UNUSUAL)? == 0)
    }

    /// Counts the block as finished with a `stage`, after a barrier that follows its stores. It returns true in
    /// the last block to finish, which then sees what all the others wrote.
    #[inline(always)]
    pub(crate) fn finish_stage(&self, stage: Stage) -> Result<bool, Fatal> {
        if self.gin.block().count() == 1 {
            return Ok(true);
        }
        // Partners: the other blocks' additions.
        self.count_block(stage, 1, Ordering::AcqRel)?;
        self.was_last()
    }

    /// The keeper adds `amount` to the count of the blocks that have finished a `stage`, and gets the sum.
    #[inline(always)]
    pub(crate) fn count_block(
        &self,
        stage: Stage,
        amount: u32,
        order: Ordering,
    ) -> Result<Option<u32>, Fatal> {
        if !self.is_keeper() {
            return Ok(None);
        }
        let count = self.finished(stage)?.fetch_add(amount, order) + amount;
        self.header()?.store(note::FINISHED, count)?;
        Ok(Some(count))
    }

    /// Whether the block's `count_block` was the last of its stage. It starts with a barrier.
    #[inline(always)]
    pub(crate) fn was_last(&self) -> Result<bool, Fatal> {
        let block = self.gin.block();
        block.sync()?;
        Ok((self.note(note::FINISHED)? % HAS_LEFT) as usize == block.count())
    }

    /// Tells a member that is evicting this rank that the launch's stores to peers are complete. One thread of the
    /// last block to finish them calls this. If it has just sent a message, it needs no further fence.
    #[inline(always)]
    pub(crate) fn stop_writing(&self, has_sent: bool) -> Result<(), Fatal> {
        // Partner: `KernelPlan::evict_masked`.
        let order = if has_sent { Ordering::Relaxed } else { Ordering::Release };
        self.tickets()?.fetch_and(!WRITERS, order);
        Ok(())
    }

    /// The last block to finish leaves the state as the next launch expects it.
    #[inline(always)]
    pub(crate) fn advance(&self) -> Result<(), Fatal> {
        if !self.is_keeper() {
            return Ok(());
        }
        let counted = self.gin.block().count() as u32 * STARTED + CLOSED;
        let phases = self.program.next.wrapping_sub(self.phase()?);
        self.tickets()?
            .fetch_add(phases.wrapping_mul(PHASE).wrapping_sub(counted), Ordering::Relaxed);
        for stage in [Stage::Choosing, Stage::First, Stage::Forwarding, Stage::Last] {
            self.finished(stage)?.store(0, Ordering::Relaxed);
        }
        if self.program.starts_call() {
            let calls = self.call()?.number.wrapping_add(1);
            self.halves_of_state()?
                .atomic(2 * CALLS + 1, Scope::Device)?
                .store(calls, Ordering::Relaxed);
            self.low_half(ROUND)?.store(self.round()?, Ordering::Relaxed);
            self.low_half(MASKS_TO_COMPARE)?.store(0, Ordering::Relaxed);
            self.low_half(STEP_TOKENS)?.store(self.program.step_tokens, Ordering::Relaxed);
        }
        Ok(())
    }

    /// The block's shared memory after its header.
    #[inline(always)]
    pub(crate) fn scratch<T: Pod>(&self) -> Result<Buffer<T>, Fatal> {
        Ok(self.gin.block().shared::<T>().slice(HEADER_BYTES / size_of::<T>()..)?)
    }

    /// Whether the block was the first to start.
    #[inline(always)]
    pub(crate) fn was_first(&self) -> Result<bool, Fatal> {
        Ok(started(self.ticket()?) == 0)
    }

    /// Whether it was the last.
    #[inline(always)]
    pub(crate) fn started_last(&self) -> Result<bool, Fatal> {
        Ok(started(self.ticket()?) == self.gin.block().count() - 1)
    }

    /// Whether all the launch's blocks have started by now, or do so as soon as a GPU with room would start them.
    #[inline(always)]
    pub(crate) fn have_all_started(&self) -> Result<bool, Fatal> {
        let tickets = self.tickets()?;
        let poll = || started(tickets.load(Ordering::Relaxed));
        let is_done = |blocks| blocks == self.gin.block().count();
        Ok(polls_briefly(self.gin, poll, is_done).is_some() || is_done(poll()))
    }

    /// The phase that the launch started from.
    #[inline(always)]
    pub(crate) fn phase(&self) -> Result<u32, Fatal> {
        Ok(self.ticket()? / PHASE)
    }

    /// Whether a direct member had masked this rank when the block started. It must then store nothing
    /// to any member.
    #[inline(always)]
    pub(crate) fn is_evicted(&self) -> Result<bool, Fatal> {
        Ok(self.shape.is_known_usual == 0 && self.ticket()? & EVICTED != 0)
    }

    /// Brings `is_evicted` up to date, after a wait that may have outlasted an eviction's.
    #[inline(always)]
    pub(crate) fn check_eviction_again(&self) -> Result<(), Fatal> {
        let block = self.gin.block();
        block.sync()?;
        if self.is_keeper() {
            let evicted = self.tickets()?.load(Ordering::Relaxed) & EVICTED;
            self.header()?.store(TICKETS, self.ticket()? | evicted)?;
        }
        Ok(block.sync()?)
    }

    /// Whether this is the first launch of a dispatch.
    #[inline(always)]
    pub(crate) fn starts_round(&self) -> bool {
        self.program.starts_call() & (self.program.after & 1 << phase::IDLE != 0)
    }

    /// The number of the latest round, for a kernel that takes no ticket.
    #[inline(always)]
    pub(crate) fn rounds_begun(&self) -> Result<u32, Fatal> {
        Ok(self.low_half(ROUND)?.load(Ordering::Relaxed))
    }

    /// The number of the round that the launch belongs to, from one on.
    #[inline(always)]
    pub(crate) fn round(&self) -> Result<u32, Fatal> {
        self.note(ROUND)
    }

    #[inline(always)]
    pub(crate) fn call(&self) -> Result<CollectiveCall, Fatal> {
        let number = self.note(CALLS)?.wrapping_sub(u32::from(!self.program.starts_call()));
        Ok(CollectiveCall { label: self.program.label, number, record: self.stall_record })
    }

    /// The hash of the masked ranks if this launch has to compare it with the members', or else zero.
    #[inline(always)]
    pub(crate) fn masks_to_compare(&self) -> Result<u32, Fatal> {
        Ok(if self.program.starts_call() { self.note(MASKS_TO_COMPARE)? } else { 0 })
    }

    /// Whether any member was masked when the block started.
    #[inline(always)]
    pub(crate) fn had_masked(&self) -> Result<bool, Fatal> {
        Ok(self.note(HAS_MASKED)? != 0)
    }

    /// Whether any member is masked now. The block has passed a barrier since its last wait.
    #[inline(always)]
    pub(crate) fn has_masked(&self) -> Result<bool, Fatal> {
        Ok(self.note(HAS_MASKED)? | self.note(note::NEWLY_MASKED)? != 0)
    }

    /// Records that the calling thread has masked a member. Any number of threads may call this.
    #[inline(always)]
    pub(crate) fn note_masked(&self) -> Result<(), Fatal> {
        self.low_half(HAS_MASKED)?.store(1, Ordering::Relaxed);
        self.header()?.atomic(note::NEWLY_MASKED, Scope::Block)?.store(1, Ordering::Relaxed);
        Ok(())
    }

    /// The block learns whether another block of its launch has masked a member.
    #[inline(always)]
    pub(crate) fn check_masks_again(&self) -> Result<(), Fatal> {
        let block = self.gin.block();
        if self.shape.masks_failures == 0 {
            return Ok(());
        }
        block.sync()?;
        if self.is_keeper() {
            let has_masked = self.low_half(HAS_MASKED)?.load(Ordering::Relaxed);
            self.header()?.store(note::NEWLY_MASKED, has_masked)?;
        }
        Ok(block.sync()?)
    }

    /// A word of the header.
    #[inline(always)]
    pub(crate) fn note(&self, word: usize) -> Result<u32, Fatal> {
        Ok(self.header()?.load(word)?)
    }

    #[inline(always)]
    pub(crate) fn header(&self) -> Result<Buffer<u32>, Fatal> {
        Ok(self.gin.block().shared::<u32>().slice(..HEADER_BYTES / 4)?)
    }

    #[inline(always)]
    pub(crate) fn finished(&self, stage: Stage) -> Result<Atomic<u32>, Fatal> {
        Ok(self.halves_of_state()?.atomic(2 * FINISHED + stage as usize, Scope::Device)?)
    }

    #[inline(always)]
    pub(crate) fn state_word(&self, word: usize) -> Result<Atomic<u64>, Fatal> {
        Ok((*self.state).slice(..FIRST_NOTICE)?.atomic(word, Scope::Device)?)
    }

    #[inline(always)]
    fn low_half(&self, word: usize) -> Result<Atomic<u32>, Fatal> {
        Ok(self.halves_of_state()?.atomic(2 * word, Scope::Device)?)
    }

    /// The word of tickets just before this block added to it.
    #[inline(always)]
    fn ticket(&self) -> Result<u32, Fatal> {
        self.note(TICKETS)
    }

    /// A member that has masked this rank uses this word too.
    #[inline(always)]
    fn tickets(&self) -> Result<Atomic<u32>, Fatal> {
        Ok(self.halves_of_state()?.atomic(2 * TICKETS, Scope::System)?)
    }

    /// A GPU waits at once for an atomic of 64 bits, but not for one of 32.
    #[inline(always)]
    fn halves_of_state(&self) -> Result<Buffer<u32>, Fatal> {
        Ok((*self.state).slice(..FIRST_NOTICE)?.cast()?)
    }
}

/// The number of blocks that have started, according to a value of the word of tickets.
#[inline(always)]
fn started(tickets: u32) -> usize {
    (tickets % WRITER / STARTED) as usize
}
