//! Tickets, which number a plan's calls and give each block of a launch its channel.
//!
//! A block's channel is its place in the order in which the blocks start, and not its index in the
//! grid. So every member works through the channels in the same order, and the lowest unfinished
//! channel is running, or free to start, on all of them. A call therefore finishes however few of
//! its blocks fit on the GPU at once.
//!
//! All of this is one 64-bit counter, since each further access would add a trip to the L2 cache to
//! a short call. Its fields are:
//!
//! | Bits | Hold |
//! |---|---|
//! | 0-11 | The channels handed out in this call |
//! | 12-14 | The parity of the first round of a call through slots |
//! | 16-31 | The blocks that have started and not finished |
//! | 32-63 | The calls that have begun, which the host's call log reads too |

use crate::error;
use gin_device::Atomic;
use gin_device::collective::opaque;
use gin_device::prelude::*;

/// One in the field of channels.
const CHANNEL: u64 = 1;
/// Says which of the two `FIRST_ROUNDS` bits holds the parity of this call's first round. A call
/// through slots writes the other bit for the next call. It leaves its own alone, since its late
/// blocks have yet to read that.
const TURN: u64 = 1 << 12;
const FIRST_ROUNDS: [u64; 2] = [1 << 13, 1 << 14];
/// One in the field of unfinished blocks.
const UNFINISHED: u64 = 1 << 16;
/// One in the field of calls.
const CALL: u64 = 1 << 32;

/// A block's shared memory starts with this much for the ticket.
pub const TICKET_BYTES: usize = 16;

/// A block's place in its launch, and the launch's place among the plan's calls.
#[derive(Clone, Copy)]
pub struct Ticket {
    /// The value of the plan's counter before the block added to it.
    before: u64,
    counter: Atomic<u64>,
}

/// A ticket that the block's first thread has asked for. The block can prepare its work meanwhile.
pub struct TicketRequest {
    counter: Atomic<u64>,
    /// The ticket, in the first thread.
    before: u64,
}

impl TicketRequest {
    /// The whole block calls this.
    #[inline(always)]
    pub fn new(gin: Gin, counter: Buffer<u64>) -> Result<Self, Fatal> {
        let counter = counter.atomic(0, Scope::Device)?;
        // Knowing this, the compiler leaves out the atomics' code for shared memory.
        if !counter.is_global() {
            return Err(Fault::custom(error::BROKEN_PLAN).into());
        }
        let thread = gin.block().member();
        // If it saw a constant, ptxas would add code to combine a warp's additions, which waits for the result.
        let amount = CHANNEL + UNFINISHED + opaque(thread as u64);
        let before = if thread == 0 { counter.start_fetch_add(amount) } else { 0 };
        Ok(Self { counter, before })
    }

    /// The whole block calls this to get its ticket, and passes a barrier. If an earlier call has failed
    /// and left the members out of step, it reports an error and returns nothing, so that no call
    /// mistakes old data for its own.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub fn take(self, gin: Gin, uses_slots: bool) -> Result<Option<Ticket>, Fatal> {
        self.publish(gin)?;
        gin.block().sync()?;
        Ok(self.accept(gin, self.published(gin)?, uses_slots))
    }

    /// As `take` for a call that uses no slots, but only the first warp calls it, and there is no barrier.
    #[inline(always)]
    pub fn take_in_first_warp(&self, gin: Gin) -> Result<Option<Ticket>, Fatal> {
        self.publish(gin)?;
        let before = gin.warp().shuffle(self.before, 0);
        Ok(self.accept(gin, Ticket { before, counter: self.counter }, false))
    }

    /// What `take_in_first_warp` has returned, for any thread that has passed a barrier since.
    #[inline(always)]
    pub fn taken(&self, gin: Gin) -> Result<Option<Ticket>, Fatal> {
        let ticket = self.published(gin)?;
        Ok((!ticket.is_broken(gin)).then_some(ticket))
    }

    /// A word that nothing else uses needs one barrier, where `broadcast` needs three.
    #[inline(always)]
    fn publish(&self, gin: Gin) -> Result<(), Fatal> {
        if gin.block().member() == 0 {
            gin.block().shared().store(0, self.before)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn published(&self, gin: Gin) -> Result<Ticket, Fatal> {
        Ok(Ticket { before: gin.block().shared().load(0)?, counter: self.counter })
    }

    /// The block with the last ticket prepares the counter for the next call.
    #[inline(always)]
    fn accept(&self, gin: Gin, ticket: Ticket, uses_slots: bool) -> Option<Ticket> {
        let blocks = gin.block().count() as u32;
        let is_broken = ticket.is_broken(gin);
        if (gin.block().member() == 0) & (ticket.channel() as u32 == blocks - 1) {
            let returned =
                u64::from(blocks) * if is_broken { CHANNEL + UNFINISHED } else { CHANNEL };
            let turn = if uses_slots { flip(ticket.before, TURN) } else { 0 };
            self.counter.add_without_waiting((CALL - returned).wrapping_add(turn));
        }
        if is_broken {
            let text =
                "an earlier call of this plan has failed or is still running; make a new plan";
            gin.report(error::BROKEN_PLAN, text, []);
            return None;
        }
        Some(ticket)
    }
}

/// The handle through which `channel` sends. The channels take the contexts in turn.
#[inline(always)]
pub fn on_context_of(gin: Gin, channel: u32) -> Result<Gin, Fatal> {
    Ok(gin.context(channel.checked_rem(gin.contexts() as u32).unwrap_or(0) as usize)?)
}

/// What to add to `word` to invert `bit`.
#[inline(always)]
fn flip(word: u64, bit: u64) -> u64 {
    if word & bit == 0 { bit } else { bit.wrapping_neg() }
}

impl Ticket {
    /// More unfinished blocks than this call has started mean that an earlier block has failed. This call's
    /// blocks then take themselves out of the count, and that one stays in it.
    #[inline(always)]
    fn is_broken(self, gin: Gin) -> bool {
        let channel = self.channel() as u32;
        (self.before as u32 / UNFINISHED as u32 > channel) | (channel >= gin.block().count() as u32)
    }

    /// The block's channel, which is below the number of blocks.
    #[inline(always)]
    pub fn channel(self) -> usize {
        (self.before % TURN) as usize
    }

    /// How many calls the plan made before this one.
    #[inline(always)]
    pub fn call(self) -> u32 {
        (self.before / CALL) as u32
    }

    /// The bits that hold the first round of this call through slots, and of the next.
    #[inline(always)]
    fn round_bits(self) -> [u64; 2] {
        let [even, odd] = FIRST_ROUNDS;
        if self.before & TURN == 0 { [even, odd] } else { [odd, even] }
    }

    /// The parity of the first round of a call through slots. All its channels run the same number
    /// of rounds.
    #[inline(always)]
    pub fn first_round(self) -> u32 {
        u32::from(self.before & self.round_bits()[0] != 0)
    }

    /// Marks the block as finished. It must have passed a barrier since its last wait, which shows
    /// that none of its threads failed. A call through slots gives the number of the round that
    /// would come next.
    #[inline(always)]
    pub fn finish(self, gin: Gin, next_round: Option<u32>) {
        if gin.block().member() == 0 {
            let bit = self.round_bits()[1];
            let is_stale =
                next_round.is_some_and(|round| (round % 2 == 1) != (self.before & bit != 0));
            let change = if is_stale && self.channel() == 0 { flip(self.before, bit) } else { 0 };
            self.counter.add_without_waiting(change.wrapping_sub(UNFINISHED));
        }
    }
}
