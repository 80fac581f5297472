//! The algorithm for calls on windows: one pass straight between the members' own memory.
//!
//! Each channel meets the same channel of the other members twice. After the first meeting, every
//! member's source is ready and its destination is free. After the second, no member still uses this
//! rank's. These kernels are small on purpose: a short call spends most of its time fetching
//! instructions and waiting for one dependent load after another.

use crate::call::{Call, Hop};
use crate::error;
use crate::mailboxes::{Mailboxes, check_mapped};
use crate::reduce::VECTOR_BYTES;
use crate::reduce_buffers::reduce_buffers;
use crate::spans::{Span, copy_each};
use crate::tickets::{self, Ticket};
use bytemuck::Pod;
use gin_device::collective::{CollectiveCall, Needs, opaque};
use gin_device::prelude::*;

/// A thread of a reduction has this many vectors of each of this many members in flight. Before sm_90,
/// more would spill.
const VECTORS_IN_FLIGHT: usize = 2;
const MEMBERS_IN_FLIGHT: usize = if cfg!(gin_sm90) { 4 } else { 1 };

/// The numbers of the meetings.
const BEFORE_PASS: usize = 0;
const AFTER_PASS: usize = 1;

/// A GPU makes a kernel's accesses visible as it ends, and starts the next with empty L1 caches. So there
/// the first meeting need not release, and the second need not acquire.
const HAS_KERNEL_FENCES: bool = cfg!(target_arch = "nvptx64");

macro_rules! entry {
    ($(#[$doc:meta])* $name:ident, $pass:ident) => {
        $(#[$doc])*
        ///
        /// Every member maps every member's copy of `packets`, `to` and `from`.
        #[kernel(max_threads = 512)]
        pub fn $name(
            gin: Gin,
            team: Team,
            packets: Window<Packet>,
            tickets: Buffer<u64>,
            stall_record: Buffer<u64>,
            call: Call,
            to: Window<u8>,
            from: Window<u8>,
        ) -> Result<(), Fatal> {
            let gin = gin.direct_only();
            check_mapped(gin, team, packets)?;
            let Some(ticket) = tickets::take(gin, tickets, false)? else { return Ok(()) };
            let channel = WindowChannel { gin, team, packets, stall_record, call: &call, ticket };
            // A loop that cannot be unrolled gives the kernel one copy of a meeting's code.
            for meeting in 0..opaque(2) as usize {
                channel.meet(meeting)?;
                if meeting == BEFORE_PASS {
                    channel.$pass(to, from)?;
                    gin.block().sync()?;
                }
            }
            ticket.finish(gin, tickets, None)
        }
    };
}

entry!(
    /// A call of one hop with no reduction, in which each member stores to the others' windows.
    copy_between_windows, copy
);
entry!(
    /// A reduction of whole vectors, in which each member combines its own piece of all the windows.
    reduce_between_windows, reduce
);

/// One block's part of a call between windows.
struct WindowChannel<'a> {
    gin: Gin,
    team: Team,
    /// The mailboxes of calls by packets. A meeting uses one packet of each inbox.
    packets: Window<Packet>,
    stall_record: Buffer<u64>,
    call: &'a Call,
    ticket: Ticket,
}

impl WindowChannel<'_> {
    /// `member`'s copy of `elements`.
    #[inline(always)]
    fn view<T: Pod>(&self, member: usize, elements: Window<T>) -> Result<Buffer<T>, Fatal> {
        let view = self.gin.peer_view(self.team.world_rank(member)?, elements)?;
        Ok(view.ok_or_else(|| Fault::custom(error::UNMAPPED_WINDOW))?)
    }

    /// The whole block calls this, after a barrier. It sends each member a packet, and waits for each
    /// member's. The packet's flag keeps members that made different calls from meeting.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn meet(&self, meeting: usize) -> Result<(), Fatal> {
        let Self { gin, team, call, ticket, .. } = *self;
        let block = gin.block();
        let collective =
            CollectiveCall { label: call.label, number: ticket.call(), record: self.stall_record };
        let len = call.slot / size_of::<u32>();
        let mailboxes = Mailboxes::new(ticket.channel(), team, self.packets, len)?;
        let others = || block.stride(team.size()).filter(|&member| member != team.rank());
        for member in others() {
            let inbox = self.view(member, mailboxes.inbox(ticket.call(), team.rank())?)?;
            let packet: u64 = bytemuck::cast(Packet::new(0, collective.flag()));
            let word = inbox.cast()?.atomic(meeting, Scope::System)?;
            if HAS_KERNEL_FENCES && meeting == BEFORE_PASS {
                word.store(packet, Ordering::Relaxed);
            } else {
                word.store(packet, Ordering::Release); // Partner: that member's swap below.
            }
        }
        for member in others() {
            let peer = team.world_rank(member)?;
            let inbox = mailboxes.inbox(ticket.call(), member)?;
            collective.wait(
                gin,
                (peer, Needs::ThisCall),
                meeting == BEFORE_PASS && ticket.channel() == 0,
                #[inline(always)]
                |gin| gin.wait_packet(peer, inbox, meeting, collective.flag()),
            )?;
        }
        // Lanes leave their waits one by one, and would each take a trip to the L2 cache below.
        gin.warp().sync()?;
        // Flags wrap, so each packet is cleared.
        for member in others() {
            let inbox = mailboxes.inbox(ticket.call(), member)?;
            let word = inbox.cast::<u64>()?.atomic(meeting, Scope::System)?;
            if HAS_KERNEL_FENCES && meeting == AFTER_PASS {
                word.store(0, Ordering::Relaxed);
            } else {
                word.swap(0, Ordering::Acquire); // Partner: that member's releasing store above.
            }
        }
        Ok(block.sync()?)
    }

    /// This channel's bytes of each piece.
    #[inline(always)]
    fn share(&self) -> Span {
        Span::of_channel(self.ticket.channel(), self.call.share)
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn copy(&self, to: Window<u8>, from: Window<u8>) -> Result<(), Fatal> {
        let Hop { sent, received, .. } = self.call.first;
        let size = self.team.size();
        let share = self.share();
        let to = to.slice(received.locate(self.team.rank(), size, share).within(to.len()))?;
        copy_each(self.gin, self.team, share.len, |member| {
            Ok([self.view(member, to)?, sent.locate(member, size, share).of(*from)])
        })
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn reduce(&self, to: Window<u8>, from: Window<u8>) -> Result<(), Fatal> {
        let Hop { sent, received, reduction } = self.call.first;
        let me = self.team.rank();
        let size = self.team.size();
        let own_piece = sent.locate(me, size, self.share());
        let from = from.slice(own_piece.within(from.len()))?;
        let to = to.slice(received.locate(me, size, self.share()).within(to.len()))?;
        // An allreduce stores its results on every member, which saves its second hop.
        let destinations = if self.call.hops == 2 { size } else { 1 };
        let destination =
            |turn| self.view(if me + turn < size { me + turn } else { me + turn - size }, to);
        reduce_buffers::<VECTORS_IN_FLIGHT, MEMBERS_IN_FLIGHT>(
            reduction,
            self.gin.block(),
            own_piece.len / VECTOR_BYTES,
            (size, |member| self.view(member, from)),
            (destinations, destination),
        )
    }
}
