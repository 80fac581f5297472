//! The algorithm for calls on windows: one pass straight between the members' own memory.
//!
//! Each channel meets the same channel of the other members twice. After the first meeting, every
//! member's source is ready and its destination is free. After the second, no member still uses this
//! rank's.

use crate::call::{Call, Hop};
use crate::copies::{Copies, CopyShape};
use crate::meetings::{MeetingMemory, Moment};
use crate::packet_channel::PacketMemory;
use crate::reduce_buffers::{MEMBERS_IN_FLIGHT, Operands, reduce_buffers};
use crate::spans::Span;
use crate::tickets::TicketRequest;
use crate::vectors::Vector;
use crate::workers::Workers;
use gin_device::collective::PacketPair;
use gin_device::prelude::*;

/// A reduction finds this many batches of members during its first meeting.
const READY_BATCHES: usize = 2;

macro_rules! entry {
    ($(#[$doc:meta])* $name:ident, $pass:ident, max_threads: $max_threads:tt) => {
        $(#[$doc])*
        ///
        /// Every member maps every member's copy of `packets`, `to` and `from`.
        #[kernel(max_threads = $max_threads)]
        pub fn $name(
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
            let meetings = memory.meetings(team, call.label, ticket);
            let share = Span::of_channel(ticket.channel(), call.share);
            meetings.meet(gin, team, 0, Moment::KernelStart)?;
            WindowPass { gin, team, call: &call, share, to, from }.$pass()?;
            gin.block().sync()?;
            meetings.meet(gin, team, 1, Moment::KernelEnd)?;
            gin.block().sync()?;
            ticket.finish(gin, None);
            Ok(())
        }
    };
}

entry!(
    /// A call of one hop with no reduction, in which each member stores to the others' windows.
    copy_between_windows, copy, max_threads: 288
);
entry!(
    /// A reduction of whole vectors, in which each member combines its own piece of the others' windows.
    /// With a single source, it is a broadcast.
    reduce_between_windows, reduce, max_threads: 384
);

/// One block's part of a call between windows.
struct WindowPass<'a> {
    gin: Gin,
    team: Team,
    call: &'a Call,
    /// This channel's bytes of each piece.
    share: Span,
    to: Window<u8>,
    from: Window<u8>,
}

/// Each pass finds its memory during the first meeting, and has the barrier that ends that meeting.
impl WindowPass<'_> {
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn copy(&self) -> Result<(), Fatal> {
        let Self { gin, team, share, to, from, .. } = *self;
        let Hop { sent, received, .. } = self.call.first;
        let size = team.size();
        let shape = CopyShape { len: share.len, busy_members: size as u32, includes_own: true };
        let copies = Copies::prepare(
            gin,
            team,
            Workers::beside_meetings(gin.block()),
            shape,
            #[inline(always)]
            |member, part: Span| {
                let part = share.part(part.start, part.len);
                let to = to.slice(received.locate(team.rank(), size, part).within(to.len()))?;
                let view = team.view_or_empty(member, to).slice(..to.len())?;
                Ok([view, sent.locate(member, size, part).of(*from)])
            },
        )?;
        gin.block().sync()?;
        copies.run(gin)
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn reduce(&self) -> Result<(), Fatal> {
        let Self { gin, team, share, to, from, .. } = *self;
        let Call { first: Hop { sent, received, reduction }, sources, destinations, .. } =
            *self.call;
        let size = team.size();
        let workers = Workers::beside_meetings(gin.block());
        let mut piece = [to.slice(..0)?, from.slice(..0)?];
        if workers.place < workers.count {
            let own_piece = sent.locate(team.rank(), size, share);
            if own_piece.len != 0 {
                let result = received.locate(team.rank(), size, share);
                piece =
                    [to.slice(result.within(to.len()))?, from.slice(own_piece.within(from.len()))?];
            }
        }
        let to = piece[0].cast::<Vector>()?;
        let from = piece[1].cast::<Vector>()?;
        let len = from.len() as u32;
        let source = |place| Ok(team.view_or_empty(sources.at(place, size), from));
        let destination = |place| Ok(team.view_or_empty(destinations.at(place, size), to));
        let sources = Operands::new(gin.block(), sources.count, len, source)?;
        let destinations = Operands::new(gin.block(), destinations.count, len, destination)?;
        gin.block().sync()?;
        reduce_buffers::<MEMBERS_IN_FLIGHT, READY_BATCHES>(
            reduction,
            workers,
            sources,
            destinations,
        )
    }
}
