//! A channel that works in rounds: a block fills a slot for each member, signals it, and waits for
//! its signal.

use crate::mailboxes::Mailboxes;
use crate::tickets::{self, Ticket};
use gin_device::collective::{CallLabel, CollectiveCall, Needs, opaque};
use gin_device::prelude::*;

/// A mailbox starts with a header, and its slot follows a line later.
pub const HEADER_BYTES: usize = crate::spans::LINE_BYTES;
/// Each header has a *vote*, and every member learns the greatest. This vote ends the call on all
/// members.
pub const STOP: u64 = u64::MAX;
/// A count that no signal ever reaches.
const NEVER: u64 = 1 << 62;

/// The words of a header: the call's signature, the sender's vote, and a value for this receiver
/// alone.
const SIGNATURE: usize = 0;
const VOTE: usize = 1;
const EXTRA: usize = 2;

/// The plan's memory and signals, which last from one call to the next.
pub struct PlanState {
    /// The first of the signals, of which each channel has one.
    pub signals: Signal,
    pub scratch: Window<u8>,
    pub tickets: Buffer<u64>,
    pub stall_record: Buffer<u64>,
}

/// One block's connection to the same channel on the other members.
pub struct SlotChannel {
    pub gin: Gin,
    pub team: Team,
    /// The channel's number.
    pub index: usize,
    call: CollectiveCall,
    mailboxes: Mailboxes<u8>,
    signal: Signal,
    tickets: Buffer<u64>,
    ticket: Ticket,
    /// The round that is being prepared.
    round: u32,
}

impl SlotChannel {
    /// Takes the block's ticket. There is no channel if an earlier call has failed.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub fn open(
        gin: Gin,
        team: Team,
        state: PlanState,
        slot: usize,
        label: CallLabel,
    ) -> Result<Option<Self>, Fatal> {
        let PlanState { signals, scratch, tickets, stall_record } = state;
        let Some(ticket) = tickets::take(gin, tickets, true)? else { return Ok(None) };
        let index = ticket.channel();
        Ok(Some(Self {
            gin: gin
                .context((index as u32).checked_rem(gin.contexts() as u32).unwrap_or(0) as usize)?,
            team,
            index,
            call: CollectiveCall { label, number: ticket.call(), record: stall_record },
            mailboxes: Mailboxes::new(index, team, scratch, HEADER_BYTES + slot)?,
            signal: signals.at(index),
            tickets,
            ticket,
            round: ticket.first_round(),
        }))
    }

    /// Ends the channel after at least one exchange, and leaves the next round's parity for the
    /// next call.
    #[inline(always)]
    pub fn close(self) -> Result<(), Fatal> {
        self.ticket.finish(self.gin, self.tickets, Some(self.round))
    }

    /// The mailbox to fill for `member`: its own inbox if this rank can store to that, and
    /// otherwise an outbox.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn mailbox_for(&self, member: usize) -> Result<Buffer<u8>, Fatal> {
        let inbox = self.mailboxes.inbox(self.round, self.team.rank())?;
        if member == self.team.rank() {
            return Ok(*inbox);
        }
        match self.gin.peer_view(self.team.world_rank(member)?, inbox)? {
            Some(view) => Ok(view),
            None => Ok(*self.mailboxes.outbox(self.round, member)?),
        }
    }

    /// Where to write what the next exchange takes to `member`.
    #[inline(always)]
    pub fn outgoing(&self, member: usize) -> Result<Buffer<u8>, Fatal> {
        Ok(self.mailbox_for(member)?.slice(HEADER_BYTES..)?)
    }

    /// What the last exchange brought from `member`.
    #[inline(always)]
    pub fn incoming(&self, member: usize) -> Result<Buffer<u8>, Fatal> {
        Ok(*self.mailboxes.inbox(self.round.wrapping_sub(1), member)?.slice(HEADER_BYTES..)?)
    }

    /// The extra value in the header that the last exchange brought from `member`.
    #[inline(always)]
    pub fn extra_from(&self, member: usize) -> Result<u64, Fatal> {
        Ok(self.mailboxes.inbox(self.round.wrapping_sub(1), member)?.cast::<u64>()?.load(EXTRA)?)
    }

    /// The whole block calls this to end a round: it sends each member its slot, and waits for each
    /// member's. For each member, `sent` gives the bytes in its slot and the header's extra value.
    ///
    /// Returns the greatest `vote` of all members, or nothing if one has voted to stop. All members
    /// get the same answer.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub fn exchange(
        &mut self,
        vote: u64,
        sent: impl Fn(usize) -> Result<(usize, u64), Fatal>,
    ) -> Result<Option<u64>, Fatal> {
        let block = self.gin.block();
        let mut greatest = vote;
        block.sync()?;
        for member in block.stride(self.team.size()) {
            let (len, extra) = sent(member)?;
            self.send(member, len, [self.call.signature(), vote, extra, 0])?;
        }
        for member in block.stride(self.team.size()) {
            if member != self.team.rank() {
                greatest = greatest.max(self.await_vote(member)?);
            }
        }
        self.gin.help_waiting_threads();
        self.round = self.round.wrapping_add(1);
        greatest = block.max(greatest)?;
        Ok((greatest < STOP).then_some(greatest))
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn send(&self, member: usize, len: usize, header: [u64; 4]) -> Result<(), Fatal> {
        let gin = self.gin;
        let mailbox = self.mailbox_for(member)?;
        mailbox.cast::<u64>()?.store_vector(0, header)?;
        if member == self.team.rank() {
            return Ok(());
        }
        let inbox = self.mailboxes.inbox(self.round, self.team.rank())?;
        let outbox = self.mailboxes.outbox(self.round, member)?;
        // What was stored through a view is there already, and needs only the signal.
        let len = if mailbox.as_ptr() == outbox.as_ptr() { HEADER_BYTES + len } else { 0 };
        let peer = self.team.world_rank(member)?;
        let to = inbox.slice(..len)?;
        let from = outbox.slice(..len)?;
        Ok(gin.put_signal(gin.thread(), peer, to, from, self.signal)?)
    }

    /// Waits for `member`'s slot of this round, and returns the vote in its header.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn await_vote(&self, member: usize) -> Result<u64, Fatal> {
        let gin = self.gin;
        let peer = self.team.world_rank(member)?;
        let mut count = 1;
        loop {
            self.call.wait_after_trying(
                gin,
                (peer, Needs::ThisCall),
                self.index == 0,
                #[inline(always)]
                |gin| gin.wait_more_from(gin.thread(), peer, self.signal, count),
            )?;
            // Finding the inbox only now is cheaper than the registers that would hold it during the wait.
            let member = opaque(member as u64) as usize;
            let header =
                self.mailboxes.inbox(self.round, member)?.cast::<u64>()?.load_vector::<2>(0)?;
            if header[SIGNATURE] == self.call.signature() {
                return Ok(header[VOTE]);
            }
            // The member is making another call. Stall, so that the hosts compare the two and say so.
            count = NEVER;
        }
    }
}
