//! The algorithm for bandwidth. In each round, a block copies one slot of data to each member and
//! tells it so.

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
use crate::workers::find_now;
use gin_device::collective::{PacketPair, opaque};
use gin_device::prelude::*;

/// Runs a call of any length, on any paths.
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
    let me = team.rank();
    let share = Span::of_channel(channel.index, call.share);
    // A reduction stores its results in the next hop's slots too. On a CPU, one long copy afterwards is quicker.
    let is_on_cpu = !cfg!(target_arch = "nvptx64") && channel.workers.count == 1;
    let forwards = call.hops == 2 && call.first.reduction.is_some() && !is_on_cpu;
    let mut done = 0;
    while done < share.len {
        let span = share.part(done, call.slot);
        for index in 0..call.hops {
            let (hop, from) = if index == 0 { (call.first, from) } else { (call.second, to) };
            let round = Round { team, hop, span, to, from };
            if index == 0 || !forwards {
                // This rank's own piece needs no slot, and in a call of two hops it is in place.
                round.fill_slots(&channel, call.hops == 1 && !hop.reduction.is_some())?;
            }
            let own = [round.received(me, round.whole()), round.sent(me, round.whole())];
            // The first warp has nothing else to do now, but would delay the others after its meeting.
            find_now(own[0]);
            find_now(own[1]);
            channel
                .start_exchange(0, |_, member| Ok((round.sent(member, round.whole()).len(), 0)))?;
            if hop.reduction.is_some() {
                reduce_slots::<VECTORS, N, READY>(&channel, hop.reduction, own, forwards)?;
            } else {
                round.empty_slots(&channel)?;
                if index + 1 < call.hops {
                    channel.gin.block().sync()?; // The next hop sends what this one received.
                }
            }
        }
        done += call.slot;
    }
    channel.close();
    Ok(())
}

/// One round of a hop, which moves `span` of every piece.
#[derive(Clone, Copy)]
struct Round {
    team: Team,
    hop: Hop,
    span: Span,
    to: Buffer<u8>,
    from: Buffer<u8>,
}

impl Round {
    /// All of the span, as a part of itself.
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

    #[inline(always)]
    fn shape(&self, pieces: Pieces, includes_own: bool) -> CopyShape {
        let members = self.team.size() as u32 - u32::from(!includes_own);
        CopyShape { len: self.span.len, busy_members: pieces.count.min(members), includes_own }
    }

    /// If it `includes_own` piece, that goes straight to its destination.
    #[inline(always)]
    fn fill_slots(&self, channel: &SlotChannel, includes_own: bool) -> Result<(), Fatal> {
        let copies = Copies::prepare(
            channel.gin,
            self.team,
            channel.workers,
            self.shape(self.hop.sent, includes_own),
            #[inline(always)]
            |member, part: Span| {
                let to = match member == self.team.rank() {
                    true => self.received(member, part),
                    false => part.of(channel.outgoing(member)?.cast()?),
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
            self.shape(self.hop.received, false),
            #[inline(always)]
            |member, part: Span| {
                Ok([self.received(member, part), part.of(channel.incoming(member)?.cast()?)])
            },
        )?;
        channel.finish_exchange()?;
        copies.run(channel.gin)
    }
}

/// Finishes the exchange, and combines what it has brought with this rank's `own` piece into `to`. If it
/// `forwards` the results, they go to the next round's slots too.
#[inline(always)]
fn reduce_slots<const VECTORS: usize, const N: usize, const READY: usize>(
    channel: &SlotChannel,
    reduction: Reduction,
    [to, own]: [Buffer<u8>; 2],
    forwards: bool,
) -> Result<(), Fatal> {
    let SlotChannel { gin, team, workers, .. } = *channel;
    let block = gin.block();
    let me = team.rank();
    let size = team.size();
    // The reduction works on whole, aligned vectors. Other data takes a detour through this rank's
    // own slot, which is otherwise unused.
    let is_ragged =
        !(to.as_ptr().addr() | own.as_ptr().addr() | to.len()).is_multiple_of(VECTOR_BYTES);
    let spare = channel.incoming(me)?.cast::<u8>()?;
    let own_source = if is_ragged { spare } else { own }.cast()?;
    let own_destination = if is_ragged { spare } else { to }.cast()?;
    let source = |member| {
        let slot = channel.incoming(member as usize)?;
        Ok(if member as usize == me { own_source } else { slot })
    };
    let members = Members { first: me as u32, count: if forwards { size as u32 } else { 1 } };
    let destination = |place| {
        let slot = channel.outgoing(members.at(place, size))?;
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
    reduce_buffers::<VECTORS, N, READY>(reduction, workers, 0..len, sources, destinations)?;
    if is_ragged {
        block.copy(to, spare.slice(..to.len())?)?;
    }
    Ok(())
}
