//! The algorithm for calls on windows: one pass straight between the members' own memory.
//!
//! Each channel meets the same channel of the other members twice. After the first meeting, every
//! member's source is ready and its destination is free. After the second, no member still uses this
//! rank's. Every member maps every member's copy of `packets`, `to` and `from`.

use crate::call::{Call, Hop, Members};
use crate::copies::{Copies, CopyShape};
use crate::meetings::{MeetingMemory, Moment};
use crate::packet_channel::PacketMemory;
use crate::reduce_buffers::{MEMBERS_IN_FLIGHT, Operands, VECTORS_IN_FLIGHT, reduce_buffers};
use crate::spans::Span;
use crate::tickets::{Ticket, TicketRequest};
use crate::vectors::{VECTOR_BYTES, Vector};
use crate::workers::{WARP, Workers};
use gin_device::collective::PacketPair;
use gin_device::prelude::*;

/// A reduction finds this many batches of members during its first meeting.
const READY_BATCHES: usize = 2;

/// A call of one hop with no reduction, in which each member stores to the others' windows.
#[kernel(max_threads = 288)]
pub fn copy_between_windows(
    gin: Gin,
    team: Team,
    packets: Window<PacketPair>,
    tickets: Buffer<u64>,
    stall_record: Buffer<u64>,
    call: Call,
    to: Window<u8>,
    from: Window<u8>,
) -> Result<(), Fatal> {
    let gin = gin.direct_only();
    let request = TicketRequest::new(gin, tickets)?;
    let memory = PacketMemory { packets, slot: call.packet_slot, stall_record };
    let memory = MeetingMemory::new(gin, team, memory)?;
    let Some(ticket) = request.take(gin, false)? else { return Ok(()) };
    memory.meetings(team, call.label, ticket).meet(gin, team, 0, Moment::KernelStart)?;

    let Hop { sent, received } = call.first;
    let size = team.size();
    let share = Span::of_channel(ticket.channel(), call.share);
    let copies = Copies::prepare(
        gin,
        team,
        Workers::beside_meetings(gin.block()),
        CopyShape { len: share.len, members: Members::after_own(team, true) },
        #[inline(always)]
        |member, part: Span| {
            let part = share.part(part.start, part.len);
            let to = to.slice(received.locate(team.rank(), size, part).within(to.len()))?;
            Ok([team.view_or_empty(member, to), sent.locate(member, size, part).of(*from)])
        },
    )?;
    gin.block().sync()?;
    copies.run(gin)?;
    // The copies would have skipped a window that is too short. That is a fault only now that the members are known
    // to be in the same call.
    for member in gin.block().stride(size) {
        let piece = to.slice(received.piece(team.rank(), size).within(to.len()))?;
        team.view_or_empty(member, piece).slice(..piece.len())?;
    }
    meet_and_finish(gin, team, memory, &call, ticket)
}

/// A reduction of whole vectors, in which each member combines its own piece of the others' windows. With a
/// single source, it is a broadcast.
#[kernel(max_threads = 384)]
pub fn reduce_between_windows(
    gin: Gin,
    team: Team,
    packets: Window<PacketPair>,
    tickets: Buffer<u64>,
    stall_record: Buffer<u64>,
    call: Call,
    to: Window<u8>,
    from: Window<u8>,
) -> Result<(), Fatal> {
    let gin = gin.direct_only();
    let block = gin.block();
    let request = TicketRequest::new(gin, tickets)?;
    let memory = PacketMemory { packets, slot: call.packet_slot, stall_record };
    let memory = MeetingMemory::new(gin, team, memory)?;

    // The workers find all of this rank's piece on every member. That needs no ticket, so they do it while the
    // first warp takes one and holds the first meeting.
    let workers = Workers::beside_meetings(block);
    let size = team.size();
    let [to, from] = own_pieces(team, workers, call.first, [to, from])?;
    let len = from.len() as u32;
    let source = |place| Ok(team.view_or_empty(call.sources.at(place, size), from));
    let destination = |place| Ok(team.view_or_empty(call.destinations.at(place, size), to));
    let sources = Operands::new(block, call.sources.count, len, source)?;
    let destinations = Operands::new(block, call.destinations.count, len, destination)?;
    if block.member() < WARP as usize
        && let Some(ticket) = request.take_in_first_warp(gin)?
    {
        memory.meetings(team, call.label, ticket).meet(gin, team, 0, Moment::KernelStart)?;
    }
    block.sync()?;

    let Some(ticket) = request.taken(gin)? else { return Ok(()) };
    let share = (call.share / VECTOR_BYTES) as u32;
    let start = ticket.channel() as u32 * share;
    reduce_buffers::<VECTORS_IN_FLIGHT, MEMBERS_IN_FLIGHT, MEMBERS_IN_FLIGHT, READY_BATCHES>(
        call.reduction,
        workers,
        start..len.min(start + share),
        sources,
        destinations,
    )?;
    meet_and_finish(gin, team, memory, &call, ticket)
}

/// This rank's piece of the destination and of the source. They are empty for a thread that is no worker.
#[inline(always)]
fn own_pieces(
    team: Team,
    workers: Workers,
    Hop { sent, received }: Hop,
    [to, from]: [Window<u8>; 2],
) -> Result<[Window<Vector>; 2], Fatal> {
    let mut pieces = [to.slice(..0)?, from.slice(..0)?];
    if workers.place < workers.count {
        let source = sent.piece(team.rank(), team.size());
        if source.len != 0 {
            let result = received.piece(team.rank(), team.size()).start;
            pieces = [
                to.slice(result..result + source.len)?,
                from.slice(source.start..source.start + source.len)?,
            ];
        }
    }
    Ok([pieces[0].cast()?, pieces[1].cast()?])
}

/// The whole block calls this after its pass.
#[inline(always)]
fn meet_and_finish(
    gin: Gin,
    team: Team,
    memory: MeetingMemory,
    call: &Call,
    ticket: Ticket,
) -> Result<(), Fatal> {
    gin.block().sync()?;
    memory.meetings(team, call.label, ticket).meet(gin, team, 1, Moment::KernelEnd)?;
    gin.block().sync()?;
    ticket.finish(gin, None);
    Ok(())
}
