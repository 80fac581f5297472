//! The algorithm for latency: one round of packets for each hop.
//!
//! A short call's time goes to the instructions on one thread's path, and hardly at all to moving data. So a
//! thread serves one member, and finds that member's memory while the block waits for its ticket.

use crate::call::{Call, Hop};
use crate::packet_channel::{Link, Message, PacketChannel, PacketMemory, Share};
use crate::reduce::Reduction;
use crate::tickets::{TICKET_BYTES, TicketRequest};
use crate::vectors::{VECTOR_BYTES, Vector};
use bytemuck::Zeroable;
use gin_device::collective::{PacketPair, keep_rolled};
use gin_device::prelude::*;

/// A reduction loads the vectors of this many members at once.
const MEMBERS_IN_FLIGHT: usize = 4;

macro_rules! entry {
    ($(#[$doc:meta])* $name:ident, is_direct: $is_direct:literal, max_threads: $max_threads:tt) => {
        $(#[$doc])*
        ///
        /// The call's share fits in a mailbox. A block has the threads that the call's groups ask for, and
        /// shared memory for its ticket and for one share of each member.
        #[kernel(max_threads = $max_threads)]
        pub fn $name(
            gin: Gin,
            team: Team,
            packets: Window<PacketPair>,
            tickets: Buffer<u64>,
            stall_record: Buffer<u64>,
            call: Call,
            to: Buffer<u8>,
            from: Buffer<u8>,
        ) -> Result<(), Fatal> {
            let gin = if $is_direct { gin.direct_only() } else { gin };
            let memory = PacketMemory { packets, slot: call.packet_slot, stall_record };
            exchange::<$is_direct>(gin, team, memory, tickets, &call, to, from)
        }
    };
}

entry!(
    /// A call of one hop by packets, on any paths.
    by_packets, is_direct: false, max_threads: 384
);
entry!(
    /// A call by packets, for a team that maps all its mailboxes.
    by_direct_packets, is_direct: true, max_threads: 512
);

#[cfg_attr(target_arch = "nvptx64", inline(always))]
fn exchange<const IS_DIRECT: bool>(
    gin: Gin,
    team: Team,
    memory: PacketMemory,
    tickets: Buffer<u64>,
    call: &Call,
    to: Buffer<u8>,
    from: Buffer<u8>,
) -> Result<(), Fatal> {
    let block = gin.block();
    let request = TicketRequest::new(gin, tickets)?;
    let first =
        PacketHop { hop: call.first, reduction: call.reduction, message: Message::Data, to, from };
    let link = Link::new(gin, team, memory.packets, call.groups.first_member(block))?;
    let route = first.route(team, link)?;
    let Some(ticket) = request.take(gin, false)? else { return Ok(()) };

    let channel = PacketChannel::new(gin, team, call.groups, memory, call.label, ticket);
    let share = Share::new(channel.index, call.share as u32);
    first.run::<IS_DIRECT>(&channel, share, route)?;
    if IS_DIRECT && call.hops == 2 {
        block.sync()?;
        let reduction = Reduction::default();
        let second =
            PacketHop { hop: call.second, reduction, message: Message::MoreData, to, from: to };
        second.run::<IS_DIRECT>(&channel, share, second.route(team, link)?)?;
    }
    ticket.finish(gin, None);
    Ok(())
}

/// One hop of a call, and the buffers that it works on.
struct PacketHop {
    hop: Hop,
    reduction: Reduction,
    message: Message,
    to: Buffer<u8>,
    from: Buffer<u8>,
}

/// What this rank sends to one member in a hop, and where that member's piece goes.
#[derive(Clone, Copy)]
struct Route {
    link: Link,
    sent: Buffer<u8>,
    received: Buffer<u8>,
}

impl PacketHop {
    #[inline(always)]
    fn route(&self, team: Team, link: Link) -> Result<Route, Fatal> {
        let sent = self.hop.sent.short_piece(link.member, team.size(), self.from)?;
        let received = self.hop.received.short_piece(link.member, team.size(), self.to)?;
        Ok(Route { link, sent, received })
    }

    /// The whole block calls this, and passes a barrier after its last wait. `first` is the route of the
    /// calling thread's first member.
    ///
    /// A copy in place needs no barrier: the thread that stores a vector is the one that has sent it.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn run<const IS_DIRECT: bool>(
        &self,
        channel: &PacketChannel,
        share: Share,
        first: Route,
    ) -> Result<(), Fatal> {
        let PacketChannel { gin, team, .. } = *channel;
        let block = gin.block();
        let reduces = self.reduction.is_some();
        let prepare = {
            #[inline(always)]
            |link| self.route(team, link)
        };
        // A member that gets no data must still hear from this one.
        let vectors_of = |piece: Buffer<u8>| share.vectors(piece.len()).max(1);
        let deliver = {
            #[inline(always)]
            |route: &Route, index, vector: Vector| match reduces {
                true => {
                    Ok(block.shared().store(staged(share, route.link.member, index), vector)?)
                }
                false => vector.store(route.received, share.offset(index)),
            }
        };

        channel.for_each_member(
            first,
            prepare,
            #[inline(always)]
            |route| {
                let Route { link, sent, received } = route;
                let is_in_place = link.is_own & !reduces & (sent.as_ptr() == received.as_ptr());
                let vectors = if is_in_place { 0 } else { vectors_of(sent) };
                channel.for_each_vector(
                    vectors,
                    #[inline(always)]
                    |index| {
                        let vector = Vector::load(sent, share.offset(index))?;
                        match link.is_own {
                            true => deliver(&route, index, vector),
                            false => channel.send(&link, self.message, [index, vectors], vector),
                        }
                    },
                )
            },
        )?;
        if !IS_DIRECT {
            block.sync()?;
            channel.for_each_member(
                first,
                prepare,
                #[inline(always)]
                |route| channel.post(&route.link, vectors_of(route.sent)),
            )?;
        }
        channel.receive_from_each(
            self.message,
            (first.link, (vectors_of(first.received), first)),
            #[inline(always)]
            |link| {
                let route = prepare(link)?;
                Ok((vectors_of(route.received), route))
            },
            deliver,
        )?;
        block.sync()?;
        if reduces {
            self.reduce_staged(block, team, share, first.received)?;
        }
        Ok(())
    }

    /// Combines the members' shares in shared memory.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn reduce_staged(
        &self,
        block: Block,
        team: Team,
        share: Share,
        to: Buffer<u8>,
    ) -> Result<(), Fatal> {
        let mut index = block.member() as u32;
        while index < share.vectors(to.len()) {
            keep_rolled();
            let [result] = self.reduction.fold(
                team.size() as u32,
                #[inline(always)]
                |first| {
                    let mut vectors = [[Vector::zeroed()]; MEMBERS_IN_FLIGHT];
                    for (ahead, vector) in vectors.iter_mut().enumerate() {
                        // Loading the last member's again is quicker than a branch.
                        let member = (first + ahead as u32).min(team.size() as u32 - 1);
                        *vector = [block.shared().load(staged(share, member as usize, index))?];
                    }
                    Ok(vectors)
                },
            )?;
            result.store(to, share.offset(index))?;
            index += block.size() as u32;
        }
        Ok(())
    }
}

/// Where vector `index` of `member`'s share waits in shared memory to be reduced.
#[inline(always)]
fn staged(share: Share, member: usize, index: u32) -> usize {
    let before = (TICKET_BYTES as u32 + member as u32 * share.len) / VECTOR_BYTES as u32;
    (before + index) as usize
}
