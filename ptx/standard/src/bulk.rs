//! The algorithm for bandwidth. In each step, a block receives one slot of data from each member, and sends
//! one to each. [`Pipeline`](crate::Pipeline) says which.

use crate::call::{Call, Hop, Members, Pieces};
use crate::copies::{Copies, CopyShape};
use crate::meetings::MeetingMemory;
use crate::packet_channel::PacketMemory;
use crate::reduce::Reduction;
use crate::reduce_buffers::{MEMBERS_IN_FLIGHT, Operands, VECTORS_IN_FLIGHT, reduce_buffers};
use crate::slot_channel::{Notice, SlotChannel};
use crate::spans::Span;
use crate::tickets::TicketRequest;
use crate::vectors::VECTOR_BYTES;
use gin_device::collective::{PacketPair, keep_rolled, opaque};
use gin_device::prelude::*;

/// Runs a call of any length and with any reduction, on any paths.
#[kernel(max_threads = 256)]
pub fn in_bulk(
    gin: Gin,
    team: Team,
    signals: Signal,
    scratch: Window<u8>,
    tickets: Buffer<u64>,
    stall_record: Buffer<u64>,
    call: Call,
    to: Buffer<u8>,
    from: Buffer<u8>,
) -> Result<(), Fatal> {
    let Some(ticket) = TicketRequest::new(gin, tickets)?.take(gin, true)? else { return Ok(()) };
    let notice = Notice::by_signal(signals, stall_record, call.label, ticket);
    let channel = SlotChannel::open(gin, team, scratch, call.slot, notice, ticket)?;
    call_by_slots::<4, 1, 0>(channel, &call, to, from)
}

/// Runs a call of any length, for a team that maps all its mailboxes.
#[kernel(max_threads = 384)]
pub fn in_direct_bulk(
    gin: Gin,
    team: Team,
    packets: Window<PacketPair>,
    scratch: Window<u8>,
    tickets: Buffer<u64>,
    stall_record: Buffer<u64>,
    call: Call,
    to: Buffer<u8>,
    from: Buffer<u8>,
) -> Result<(), Fatal> {
    let gin = gin.direct_only();
    let request = TicketRequest::new(gin, tickets)?;
    let memory = PacketMemory { packets, slot: call.packet_slot, stall_record };
    let memory = MeetingMemory::new(gin, team, memory)?;
    let Some(ticket) = request.take(gin, true)? else { return Ok(()) };
    let notice = Notice::Meeting(memory.meetings(team, call.label, ticket));
    let channel = SlotChannel::open(gin, team, scratch, call.slot, notice, ticket)?;
    call_by_slots::<VECTORS_IN_FLIGHT, MEMBERS_IN_FLIGHT, 1>(channel, &call, to, from)
}

/// Moves the channel's share of the call through the mailboxes, one slot at a time. The constants are those
/// of [`reduce_buffers`].
#[cfg_attr(target_arch = "nvptx64", inline(always))]
fn call_by_slots<const VECTORS: usize, const N: usize, const READY: usize>(
    mut channel: SlotChannel,
    call: &Call,
    to: Buffer<u8>,
    from: Buffer<u8>,
) -> Result<(), Fatal> {
    let team = channel.team;
    let pipeline = call.pipeline;
    let hops = call.hops as u32;
    let publishes = channel.is_direct() & (pipeline.publishes != 0);
    let transfer = |hop: u32, span: Span| {
        let is_last = hop + 1 == hops;
        Transfer {
            team,
            hop: if hop == 0 { call.first } else { call.second },
            span,
            to,
            from: if hop == 0 { from } else { to },
            is_published: publishes & is_last,
            // A reduction reads this rank's own piece where it is, and a second hop finds it in place.
            copies_own: (hops == 1) & !call.reduction.is_some(),
        }
    };
    // A reduction stores its results in the next hop's slots too. On a CPU, one long copy afterwards is quicker.
    let is_on_cpu = !cfg!(target_arch = "nvptx64") && channel.workers.count == 1;
    let forwards = (hops == 2) & call.reduction.is_some() & !is_on_cpu;
    let mut step = 0;
    loop {
        // Receiving comes first, because slots may be filled again only after its `finish_exchange`.
        for hops_made in (0..hops + 1).rev() {
            keep_rolled();
            channel.find_afresh();
            let Some(chunk) = call.chunk(channel.index, step, hops_made) else { continue };
            if hops_made != 0 {
                let arriving = transfer(hops_made - 1, chunk);
                if (hops_made == 1) & call.reduction.is_some() {
                    reduce_slots::<VECTORS, N, READY>(
                        &channel,
                        call.reduction,
                        &arriving,
                        forwards,
                    )?;
                } else {
                    arriving.empty_slots(&channel)?;
                }
                if (hops_made == hops) | forwards {
                    continue;
                }
                channel.gin.block().sync()?; // The next hop sends what this one received.
            }
            transfer(hops_made, chunk).fill_slots(&channel)?;
        }
        if step == pipeline.last_step {
            channel.close();
            return Ok(());
        }
        channel.start_exchange(0, |channel, member| {
            // Only an exchange by signals needs these lengths. Its steps fill the slots of one hop each.
            let hop = step & (u32::from(pipeline.period) - 1);
            let leaving = transfer(hop, call.chunk(channel.index, step, hop).unwrap_or_default());
            Ok((leaving.sent(member, leaving.whole()).len(), 0))
        })?;
        step += 1;
    }
}

/// One hop of one chunk. The chunk is the same `span` of every member's piece.
#[derive(Clone, Copy)]
struct Transfer {
    team: Team,
    hop: Hop,
    span: Span,
    to: Buffer<u8>,
    from: Buffer<u8>,
    is_published: bool,
    /// Whether this rank's own piece is copied, straight from the source to the destination.
    copies_own: bool,
}

impl Transfer {
    /// The whole chunk, as a `part` for the methods below, whose offsets count from the chunk's start.
    #[inline(always)]
    fn whole(&self) -> Span {
        Span { start: 0, len: self.span.len }
    }

    #[inline(always)]
    fn locate(&self, pieces: Pieces, member: usize, part: Span) -> Span {
        pieces.locate(member, self.team.size(), self.span.part(part.start, part.len))
    }

    #[inline(always)]
    fn sent(&self, member: usize, part: Span) -> Buffer<u8> {
        self.locate(self.hop.sent, member, part).of(self.from)
    }

    #[inline(always)]
    fn received(&self, member: usize, part: Span) -> Buffer<u8> {
        self.locate(self.hop.received, member, part).of(self.to)
    }

    /// The copies for the members that have one of `pieces`. If just one member has, all warps share its copy.
    #[inline(always)]
    fn shape(&self, pieces: Pieces, includes_own: bool) -> CopyShape {
        let is_left_out = (pieces.first_member == self.team.rank() as u32) & !includes_own;
        let members = match pieces.count {
            0 | 1 => Members {
                first: pieces.first_member,
                count: pieces.count & u32::from(!is_left_out),
            },
            _ => Members::after_own(self.team, includes_own),
        };
        CopyShape { len: self.span.len, members }
    }

    #[inline(always)]
    fn fill_slots(&self, channel: &SlotChannel) -> Result<(), Fatal> {
        let me = self.team.rank();
        let mut shape = self.shape(self.hop.sent, self.copies_own);
        if self.is_published {
            shape.members = Members { first: me as u32, count: 1 };
        }
        let copies = Copies::prepare(
            channel.gin,
            self.team,
            channel.workers,
            shape,
            #[inline(always)]
            |member, part: Span| {
                let to = match (self.is_published, member == me) {
                    (true, _) => part.of(channel.own_slot()?.cast()?),
                    (false, true) => self.received(member, part),
                    (false, false) => part.of(channel.outgoing(member)?.cast()?),
                };
                Ok([to, self.sent(member, part)])
            },
        )?;
        copies.run(channel.gin)
    }

    /// Finishes the exchange, and copies what it has brought to the destination.
    #[inline(always)]
    fn empty_slots(&self, channel: &SlotChannel) -> Result<(), Fatal> {
        let copies = Copies::prepare(
            channel.gin,
            self.team,
            channel.workers,
            self.shape(self.hop.received, self.copies_own & self.is_published),
            #[inline(always)]
            |member, part: Span| {
                let from = match (member == self.team.rank(), self.is_published) {
                    (true, _) => self.sent(member, part),
                    (false, true) => part.of(channel.published(member)?.cast()?),
                    (false, false) => part.of(channel.incoming(member)?.cast()?),
                };
                Ok([self.received(member, part), from])
            },
        )?;
        channel.finish_exchange()?;
        copies.run(channel.gin)
    }
}

/// Finishes the exchange, and combines what it has brought with this rank's own piece. If it `forwards` the results,
/// they go to the next hop's slots too, which on the direct path means that they are published.
#[inline(always)]
fn reduce_slots<const VECTORS: usize, const N: usize, const READY: usize>(
    channel: &SlotChannel,
    reduction: Reduction,
    transfer: &Transfer,
    forwards: bool,
) -> Result<(), Fatal> {
    let SlotChannel { gin, team, workers, .. } = *channel;
    let block = gin.block();
    let me = team.rank();
    let size = team.size();
    let to = transfer.received(me, transfer.whole());
    let own = transfer.sent(me, transfer.whole());
    // The reduction works on whole, aligned vectors. Other data takes a detour through this rank's own slot.
    let is_ragged =
        !(to.as_ptr().addr() | own.as_ptr().addr() | to.len()).is_multiple_of(VECTOR_BYTES);
    let spare = channel.own_slot()?.cast::<u8>()?;
    let own_source = if is_ragged { spare } else { own }.cast()?;
    let own_destination = if is_ragged { spare } else { to }.cast()?;
    let source = |member| {
        let slot = channel.incoming(member as usize)?;
        Ok(if member as usize == me { own_source } else { slot })
    };
    let is_published = channel.is_direct();
    let slots = if is_published { 1 } else { size as u32 - 1 };
    let members = Members { first: me as u32, count: 1 + if forwards { slots } else { 0 } };
    let destination = |place| {
        let slot =
            if is_published { spare.cast()? } else { channel.outgoing(members.at(place, size))? };
        Ok(if place == 0 { own_destination } else { slot })
    };
    let len =
        if workers.place < workers.count { to.len().div_ceil(VECTOR_BYTES) as u32 } else { 0 };
    let sources = Operands::new(block, size as u32, len, source)?;
    let destinations = Operands::new(block, members.count, len, destination)?;
    channel.finish_exchange()?;

    // `opaque` keeps the compiler from making a copy of the reduction for each case.
    if opaque(is_ragged.into()) != 0 {
        block.copy(spare.slice(..own.len())?, own)?;
    }
    reduce_buffers::<VECTORS, N, 2, READY>(reduction, workers, 0..len, sources, destinations)?;
    if is_ragged {
        // Finding the slot again is cheaper than the registers that would hold it.
        let mut channel = *channel;
        channel.find_afresh();
        block.copy(to, channel.own_slot()?.cast()?.slice(..to.len())?)?;
    }
    Ok(())
}
