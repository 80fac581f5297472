//! A channel that works in rounds: a block fills a slot for each member, tells it so, and waits to be
//! told the same.

use crate::mailboxes::Mailboxes;
use crate::meetings::{Meetings, Moment};
use crate::spans::LINE_BYTES;
use crate::tickets::{Ticket, on_context_of};
use crate::vectors::{VECTOR_BYTES, Vector};
use crate::workers::Workers;
use gin_device::collective::{CallLabel, CollectiveCall, Needs, opaque};
use gin_device::prelude::*;

/// A mailbox starts with a header, and its slot follows a line later.
pub const HEADER_BYTES: usize = LINE_BYTES;
const HEADER_VECTORS: usize = HEADER_BYTES / VECTOR_BYTES;
/// A count that no signal ever reaches.
const NEVER: u64 = 1 << 62;

/// The words of a header: the call's signature, the sender's vote, and a value for this receiver
/// alone.
const SIGNATURE: usize = 0;
const VOTE: usize = 1;
const EXTRA: usize = 2;

/// How a block tells the other members that it has filled their slots.
#[derive(Clone, Copy)]
pub enum Notice {
    /// With a header and the channel's signal, on any paths.
    Signal(Signal, CollectiveCall),
    /// With a meeting, which carries no votes and no extra values.
    Meeting(Meetings),
}

impl Notice {
    /// `signals` is the first of the plan's, of which each channel has one.
    #[inline(always)]
    pub fn by_signal(
        signals: Signal,
        stall_record: Buffer<u64>,
        label: CallLabel,
        ticket: Ticket,
    ) -> Self {
        let call = CollectiveCall { label, number: ticket.call(), record: stall_record };
        Self::Signal(signals.at(ticket.channel()), call)
    }
}

/// One block's connection to the same channel on the other members.
#[derive(Clone, Copy)]
pub struct SlotChannel {
    pub gin: Gin,
    pub team: Team,
    /// The channel's number.
    pub index: usize,
    /// The threads that fill and empty the slots.
    pub workers: Workers,
    scratch: Window<Vector>,
    mailboxes: Mailboxes,
    notice: Notice,
    ticket: Ticket,
    /// The round that is being prepared.
    round: u32,
}

impl SlotChannel {
    /// The channel of a `ticket` that was taken for a call through slots.
    #[inline(always)]
    pub fn open(
        mut gin: Gin,
        team: Team,
        scratch: Window<u8>,
        slot: usize,
        notice: Notice,
        ticket: Ticket,
    ) -> Result<Self, Fatal> {
        let index = ticket.channel();
        let mut workers = Workers::beside_meetings(gin.block());
        if let Notice::Signal(..) = notice {
            workers = Workers::all(gin.block());
            gin = on_context_of(gin, index as u32)?;
        }
        let scratch = scratch.cast()?;
        let mailboxes = Mailboxes::new(index, team, (HEADER_BYTES + slot) / VECTOR_BYTES);
        let round = ticket.first_round();
        Ok(Self { gin, team, index, workers, scratch, mailboxes, notice, ticket, round })
    }

    /// Ends the channel, and leaves the next round's parity for the next call. The block has passed a
    /// barrier since its last wait, as it does in an exchange.
    #[inline(always)]
    pub fn close(self) {
        self.ticket.finish(self.gin, Some(self.round));
    }

    /// Hides the channel's layout from the compiler. It would otherwise compute every mailbox's address ahead of a
    /// loop that calls this, and run out of registers.
    #[inline(always)]
    pub fn find_afresh(&mut self) {
        self.mailboxes.len = opaque(self.mailboxes.len as u64) as u32 as usize;
        self.index = opaque(self.index as u64) as u32 as usize;
        self.workers.place = opaque(self.workers.place.into()) as u32;
    }

    /// Whether the team maps all its mailboxes, and this kernel relies on that.
    #[inline(always)]
    pub fn is_direct(&self) -> bool {
        matches!(self.notice, Notice::Meeting(_))
    }

    #[inline(always)]
    fn mailbox(&self, start: usize) -> Result<Window<Vector>, Fatal> {
        Ok(self.scratch.slice(start..start + self.mailboxes.len)?)
    }

    #[inline(always)]
    fn inbox(&self, round: u32, sender: usize) -> Result<Window<Vector>, Fatal> {
        self.mailbox(self.mailboxes.inbox(round, sender))
    }

    #[inline(always)]
    fn outbox(&self, receiver: usize) -> Result<Window<Vector>, Fatal> {
        self.mailbox(self.mailboxes.outbox(self.round, receiver))
    }

    /// Where to write what the next exchange takes to another `member`: its own inbox if this rank can store to
    /// that, and otherwise an outbox.
    #[inline(always)]
    pub fn outgoing(&self, member: usize) -> Result<Buffer<Vector>, Fatal> {
        let slot = self.inbox(self.round, self.team.rank())?.slice(HEADER_VECTORS..)?;
        let view = self.team.view_or_empty(member, slot);
        match self.notice {
            Notice::Signal(..) if view.is_empty() => {
                Ok(*self.outbox(member)?.slice(HEADER_VECTORS..)?)
            }
            _ => Ok(view),
        }
    }

    /// This rank's slot in its own inbox, for this round. It holds published data, or serves as scratch memory.
    #[inline(always)]
    pub fn own_slot(&self) -> Result<Buffer<Vector>, Fatal> {
        Ok(*self.inbox(self.round, self.team.rank())?.slice(HEADER_VECTORS..)?)
    }

    #[inline(always)]
    fn arrived(&self, member: usize) -> Result<Window<Vector>, Fatal> {
        Ok(self.inbox(self.round.wrapping_sub(1), member)?.slice(HEADER_VECTORS..)?)
    }

    /// What this round receives from `member`.
    #[inline(always)]
    pub fn incoming(&self, member: usize) -> Result<Buffer<Vector>, Fatal> {
        Ok(*self.arrived(member)?)
    }

    /// What this round reads from the own slot of a `member` that has published its data.
    #[inline(always)]
    pub fn published(&self, member: usize) -> Result<Buffer<Vector>, Fatal> {
        Ok(self.team.view_or_empty(member, self.arrived(member)?))
    }

    /// The extra value in the header that the last exchange brought from `member`.
    #[inline(always)]
    pub fn extra_from(&self, member: usize) -> Result<u64, Fatal> {
        Ok(self.inbox(self.round.wrapping_sub(1), member)?.cast::<u64>()?.load(EXTRA)?)
    }

    /// The whole block calls this to end a round: it sends each member its slot, and waits for each
    /// member's. For each member, `sent` gives the bytes in its slot and the header's extra value.
    ///
    /// Returns the greatest `vote` of all members. The block may then find its slots, but must call
    /// [`finish_exchange`](Self::finish_exchange) before it touches them.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub fn start_exchange(
        &mut self,
        vote: u64,
        sent: impl Fn(&Self, usize) -> Result<(usize, u64), Fatal>,
    ) -> Result<u64, Fatal> {
        let block = self.gin.block();
        let mut greatest = vote;
        block.sync()?;
        let (signal, call) = match self.notice {
            Notice::Signal(signal, call) => (signal, call),
            Notice::Meeting(meetings) => {
                meetings.meet(self.gin, self.team, self.round, Moment::Midway)?;
                self.round = self.round.wrapping_add(1);
                return Ok(vote);
            }
        };
        for member in block.stride(self.team.size()) {
            let (len, extra) = sent(self, member)?;
            self.send(signal, member, len, [call.signature(), vote, extra, 0])?;
        }
        for member in block.stride(self.team.size()) {
            if member != self.team.rank() {
                greatest = greatest.max(self.await_vote(signal, &call, member)?);
            }
        }
        self.gin.help_waiting_threads();
        self.round = self.round.wrapping_add(1);
        Ok(block.max(greatest)?)
    }

    /// The whole block calls this after `start_exchange`.
    #[inline(always)]
    pub fn finish_exchange(&self) -> Result<(), Fatal> {
        if self.is_direct() {
            self.gin.block().sync()?;
        }
        Ok(())
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn send(
        &self,
        signal: Signal,
        member: usize,
        len: usize,
        header: [u64; 4],
    ) -> Result<(), Fatal> {
        let gin = self.gin;
        let inbox = self.inbox(self.round, self.team.rank())?.cast::<u8>()?;
        if member == self.team.rank() {
            return Ok(inbox.cast::<u64>()?.store_vector(0, header)?);
        }
        let outbox = self.outbox(member)?.cast::<u8>()?;
        let view = self.team.view_or_empty(member, inbox);
        // What was stored through a view is there already, and needs only the signal.
        let (mailbox, len) =
            if view.is_empty() { (*outbox, HEADER_BYTES + len) } else { (view, 0) };
        mailbox.cast::<u64>()?.store_vector(0, header)?;
        let peer = self.team.world_rank(member)?;
        let to = inbox.slice(..len)?;
        let from = outbox.slice(..len)?;
        Ok(gin.put_signal(gin.thread(), peer, to, from, signal)?)
    }

    /// Waits for `member`'s slot of this round, and returns the vote in its header.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn await_vote(
        &self,
        signal: Signal,
        call: &CollectiveCall,
        member: usize,
    ) -> Result<u64, Fatal> {
        let gin = self.gin;
        let peer = self.team.world_rank(member)?;
        let mut count = 1;
        loop {
            call.wait_after_trying(
                gin,
                (peer, Needs::ThisCall),
                self.index == 0,
                #[inline(always)]
                |gin| gin.wait_more_from(gin.thread(), peer, signal, count),
            )?;
            // Finding the inbox only now is cheaper than the registers that would hold it during the wait.
            let member = opaque(member as u64) as usize;
            let header = self.inbox(self.round, member)?.cast::<u64>()?.load_vector::<2>(0)?;
            if header[SIGNATURE] == call.signature() {
                return Ok(header[VOTE]);
            }
            // The member is making another call. Stall, so that the hosts compare the two and say so.
            count = NEVER;
        }
    }
}
