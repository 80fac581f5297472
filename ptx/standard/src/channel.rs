//! Rounds in which a block fills a slot for each member, signals it, and waits for its signal.

use crate::error;
use crate::mailboxes::Mailboxes;
use crate::rounds;
use gin_device::prelude::*;

/// A mailbox starts with a header, and its slot follows a line later.
pub const HEADER_BYTES: usize = crate::spans::LINE_BYTES;
/// The vote with which a member ends the call for all.
pub const STOP: u64 = u64::MAX - 1;
/// What counts as the vote of a member that is making another call.
const DIFFERENT: u64 = u64::MAX;

/// A header's words.
const SIGNATURE: usize = 0;
const VOTE: usize = 1;
const NOTE: usize = 2;

pub struct Channel {
    pub gin: Gin,
    pub team: Team,
    mailboxes: Mailboxes<u8>,
    signal: Signal,
    signature: u64,
    rounds: Buffer<u32>,
    /// The one being prepared.
    round: u32,
    /// Members that made different calls may also have launched different numbers of blocks.
    is_in_step: bool,
}

impl Channel {
    /// Each block has a signal from `signals` on, and the number of its next round in `rounds`. There
    /// is no channel if an earlier call has failed.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub fn open(
        gin: Gin,
        team: Team,
        (signals, scratch, rounds): (Signal, Window<u8>, Buffer<u32>),
        slot: usize,
        signature: u64,
    ) -> Result<Option<Self>, Fatal> {
        let Some(round) = rounds::take(gin, rounds)? else { return Ok(None) };
        let index = gin.block().index();
        Ok(Some(Self {
            gin: gin.context(index % gin.contexts())?,
            team,
            mailboxes: Mailboxes::new(gin, team, scratch, HEADER_BYTES + slot)?,
            signal: signals.at(index),
            signature,
            rounds,
            round,
            is_in_step: true,
        }))
    }

    /// Leaves the round's number for the next launch.
    #[inline(always)]
    pub fn close(self) -> Result<(), Fatal> {
        if self.is_in_step { rounds::put_back(self.gin, self.rounds, self.round) } else { Ok(()) }
    }

    /// The member's own inbox if this rank can store to it, and otherwise the outbox.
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

    /// The note that came with it.
    #[inline(always)]
    pub fn note_from(&self, member: usize) -> Result<u64, Fatal> {
        Ok(self.mailboxes.inbox(self.round.wrapping_sub(1), member)?.cast::<u64>()?.load(NOTE)?)
    }

    /// The block ends a round. For each member, `sent` gives the bytes in its slot, and a note.
    ///
    /// Returns the greatest `vote` of all members, or nothing if one has voted to stop or is making
    /// another call. All get the same answer.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub fn exchange(
        &mut self,
        vote: u64,
        sent: impl Fn(usize) -> Result<(usize, u64), Fatal>,
    ) -> Result<Option<u64>, Fatal> {
        let (block, mut greatest) = (self.gin.block(), vote);
        block.sync()?;
        for member in block.stride(self.team.size()) {
            let (len, note) = sent(member)?;
            self.send(member, len, [self.signature, vote, note, 0])?;
        }
        for member in block.stride(self.team.size()) {
            if member != self.team.rank() {
                greatest = greatest.max(self.await_vote(member)?);
            }
        }
        self.round = self.round.wrapping_add(1);
        greatest = block.max(greatest)?;
        self.is_in_step = greatest != DIFFERENT;
        Ok((greatest < STOP).then_some(greatest))
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn send(&self, member: usize, len: usize, header: [u64; 4]) -> Result<(), Fatal> {
        let (gin, mailbox) = (self.gin, self.mailbox_for(member)?);
        mailbox.cast::<u64>()?.store_vector(0, header)?;
        if member == self.team.rank() {
            return Ok(());
        }
        let inbox = self.mailboxes.inbox(self.round, self.team.rank())?;
        let outbox = self.mailboxes.outbox(self.round, member)?;
        // What was stored through a view is there already, and needs only the signal.
        let len = if mailbox.as_ptr() == outbox.as_ptr() { HEADER_BYTES + len } else { 0 };
        let peer = self.team.world_rank(member)?;
        let (to, from) = (inbox.slice(..len)?, outbox.slice(..len)?);
        Ok(gin.put_signal(gin.thread(), peer, to, from, self.signal)?)
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn await_vote(&self, member: usize) -> Result<u64, Fatal> {
        let (gin, peer) = (self.gin, self.team.world_rank(member)?);
        gin.wait_next_from(gin.thread(), peer, self.signal)?;
        let header =
            self.mailboxes.inbox(self.round, member)?.cast::<u64>()?.load_vector::<2>(0)?;
        if header[SIGNATURE] == self.signature {
            return Ok(header[VOTE]);
        }
        let text =
            "ranks {} and {} differ in a collective's kind, count, type, operator, root or windows";
        gin.report(error::DIFFERENT_CALLS, text, [gin.rank(), peer]);
        Ok(DIFFERENT)
    }
}
