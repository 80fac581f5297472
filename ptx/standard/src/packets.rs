//! The algorithm for latency: one round of packets. Each carries its own flag, so it needs no fence
//! and no signal.

use crate::call::{Call, Hop, Pieces};
use crate::mailboxes::{Mailboxes, check_mapped};
use crate::reduce::{Reduction, VECTOR_BYTES, Vector};
use crate::spans::{Span, warp_parts};
use crate::tickets::{self, Ticket};
use gin_device::collective::{CollectiveCall, Needs};
use gin_device::prelude::*;

const WORD_BYTES: usize = size_of::<u32>();
const VECTOR_WORDS: usize = VECTOR_BYTES / WORD_BYTES;

macro_rules! entry {
    ($(#[$doc:meta])* $name:ident, is_direct: $is_direct:literal, max_threads: $max_threads:tt) => {
        $(#[$doc])*
        #[kernel(max_threads = $max_threads)]
        pub fn $name(
            gin: Gin,
            team: Team,
            scratch: Window<Packet>,
            tickets: Buffer<u64>,
            stall_record: Buffer<u64>,
            call: Call,
            to: Buffer<u8>,
            from: Buffer<u8>,
        ) -> Result<(), Fatal> {
            let gin = if $is_direct { gin.direct_only() } else { gin };
            if $is_direct {
                check_mapped(gin, team, scratch)?;
            }
            exchange(gin, team, scratch, [tickets, stall_record], &call, to, from)
        }
    };
}

entry!(
    /// A call by packets, on any paths.
    by_packets, is_direct: false, max_threads: 384
);
entry!(
    /// A call by packets, for a rank that maps every member's `scratch`.
    by_direct_packets, is_direct: true, max_threads: 512
);

/// Runs a call of one hop, whose pieces are whole words and whose share fits in a slot. A block
/// needs shared memory for one share for each member, and for its ticket.
///
/// Even and odd calls use different mailboxes. In every call, of any algorithm, a member hears from
/// all the others, which shows that they have finished the call before.
#[inline(always)]
fn exchange(
    gin: Gin,
    team: Team,
    scratch: Window<Packet>,
    [tickets, stall_record]: [Buffer<u64>; 2],
    call: &Call,
    to: Buffer<u8>,
    from: Buffer<u8>,
) -> Result<(), Fatal> {
    let block = gin.block();
    let Some(ticket) = tickets::take(gin, tickets, false)? else { return Ok(()) };
    let channel = PacketChannel { gin, team, scratch, call, to, from, ticket, stall_record };
    let words = call.share / WORD_BYTES;

    for (member, part) in warp_parts(gin, team, call.send_split) {
        if member == team.rank() {
            channel.copy_own_piece(part)?
        } else {
            channel.send(member, part)?
        }
    }
    block.sync()?; // In place, what arrives replaces what was sent.

    for (member, part) in warp_parts(gin, team, call.receive_split) {
        if member != team.rank() {
            channel.receive(member, part)?;
        }
    }
    block.sync()?;
    let Hop { received, reduction, .. } = call.first;
    if reduction.is_some() {
        let own = channel.piece(to, received, team.rank())?;
        reduce_staged(block, team, reduction, own, words / VECTOR_WORDS)?;
    }
    ticket.finish(gin, tickets, None)
}

/// One block's part of a call by packets. In its methods, `part` is the calling warp's words of a
/// member's share.
struct PacketChannel<'a> {
    gin: Gin,
    team: Team,
    scratch: Window<Packet>,
    call: &'a Call,
    to: Buffer<u8>,
    from: Buffer<u8>,
    ticket: Ticket,
    stall_record: Buffer<u64>,
}

impl PacketChannel<'_> {
    /// The call. Its flag keeps members that made different calls from taking each other's data.
    #[inline(always)]
    fn collective(&self) -> CollectiveCall {
        CollectiveCall {
            label: self.call.label,
            number: self.ticket.call(),
            record: self.stall_record,
        }
    }

    #[inline(always)]
    fn mailboxes(&self) -> Result<Mailboxes<Packet>, Fatal> {
        Mailboxes::new(self.ticket.channel(), self.team, self.scratch, self.call.slot / WORD_BYTES)
    }

    #[inline(always)]
    fn inbox(&self, sender: usize) -> Result<Window<Packet>, Fatal> {
        self.mailboxes()?.inbox(self.ticket.call(), sender)
    }

    #[inline(always)]
    fn share(&self) -> Span {
        Span::of_channel(self.ticket.channel(), self.call.share)
    }

    /// This channel's share of `member`'s piece of `buffer`.
    #[inline(always)]
    fn piece(
        &self,
        buffer: Buffer<u8>,
        pieces: Pieces,
        member: usize,
    ) -> Result<Buffer<u32>, Fatal> {
        Ok(pieces.locate(member, self.team.size(), self.share()).of(buffer).cast()?)
    }

    /// Where `member`'s words go. That is shared memory if they are to be reduced, or if the member
    /// sends no data but a word that shows that it has made the call.
    #[inline(always)]
    fn destination(&self, member: usize) -> Result<Buffer<u32>, Fatal> {
        let data = self.piece(self.to, self.call.first.received, member)?;
        if !self.call.first.reduction.is_some() && !data.is_empty() {
            return Ok(data);
        }
        let staging =
            self.gin.block().shared::<u32>().chunk(member, self.call.share / WORD_BYTES)?;
        Ok(staging.slice(..data.len().max(1))?)
    }

    /// Moves this rank's own piece, unless it is in place already.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn copy_own_piece(&self, part: Span) -> Result<(), Fatal> {
        let me = self.team.rank();
        let to = self.destination(me)?;
        let from = self.piece(self.from, self.call.first.sent, me)?;
        let part = part.within(if to.as_ptr() == from.as_ptr() { 0 } else { from.len() });
        for index in self.gin.warp().stride(part.len()).map(|index| part.start + index) {
            to.store(index, from.load(index)?)?;
        }
        Ok(())
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn send(&self, member: usize, part: Span) -> Result<(), Fatal> {
        let mut data = self.piece(self.from, self.call.first.sent, member)?;
        if data.is_empty() {
            // A member that gets no data must still hear from this one, and any word will do.
            data = self.share().part(0, WORD_BYTES).of(self.from).cast()?;
        }
        let part = part.within(data.len());
        if part.is_empty() {
            return Ok(());
        }
        let inbox = self.inbox(self.team.rank())?.slice(part.clone())?;
        let outbox = self.mailboxes()?.outbox(self.ticket.call(), member)?.slice(part.clone())?;
        let peer = self.team.world_rank(member)?;
        let flag = self.collective().flag();
        let gin = match self.call.is_direct {
            0 => self.gin.context(self.ticket.channel() % self.gin.contexts())?,
            _ => self.gin,
        };
        Ok(gin.put_packets(gin.warp(), peer, inbox, data.slice(part)?, outbox, flag)?)
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn receive(&self, member: usize, part: Span) -> Result<(), Fatal> {
        let data = self.destination(member)?;
        let inbox = self.inbox(member)?;
        let peer = self.team.world_rank(member)?;
        let collective = self.collective();
        let part = part.within(data.len());
        for index in self.gin.warp().stride(part.len()).map(|index| part.start + index) {
            // One thread for each member shows the host if it stalls.
            let shows_stall = index == 0 && self.ticket.channel() == 0;
            let word = collective.wait(
                self.gin,
                (peer, Needs::ThisCall),
                shows_stall,
                #[inline(always)]
                |gin| gin.wait_packet(peer, inbox, index, collective.flag()),
            )?;
            data.store(index, word)?;
            // Flags wrap, and the calls until then may all be too short to overwrite this packet.
            inbox.store(index, Packet::default())?;
        }
        Ok(())
    }
}

/// Combines the members' pieces in shared memory, which are `stride` vectors apart.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
fn reduce_staged(
    block: Block,
    team: Team,
    reduction: Reduction,
    to: Buffer<u32>,
    stride: usize,
) -> Result<(), Fatal> {
    for index in block.stride(to.len().div_ceil(VECTOR_WORDS)) {
        let load = |member| Ok([[block.shared::<Vector>().load(member * stride + index)?]]);
        let result: [u32; VECTOR_WORDS] = bytemuck::cast(reduction.fold(team.size(), load)?);
        for (at, word) in (index * VECTOR_WORDS..).zip(result) {
            if at < to.len() {
                to.store(at, word)?;
            }
        }
    }
    Ok(())
}
