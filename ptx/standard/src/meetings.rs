//! Meetings: barriers among one channel of all members, for a team that maps all its mailboxes.
//!
//! A meeting is one packet to each member. That takes far fewer instructions than a signal, and its flag
//! keeps members that made different calls from meeting. A block's first warp holds its meetings, with a lane
//! for each member.

use crate::mailboxes::{MEETING_PAIR, Mailboxes};
use crate::packet_channel::PacketMemory;
use crate::tickets::Ticket;
use crate::workers::{WARP, find_now};
use gin_device::collective::{
    CallLabel, CollectiveCall, Needs, keep_rolled, opaque, polls_briefly,
};
use gin_device::prelude::*;

/// A GPU makes a kernel's accesses visible as it ends, and starts the next with empty L1 caches.
const HAS_KERNEL_FENCES: bool = cfg!(target_arch = "nvptx64");

/// When a meeting takes place, which decides the fences that it needs.
#[derive(Clone, Copy, PartialEq)]
pub enum Moment {
    /// The block has not yet touched memory that a peer uses.
    KernelStart,
    Midway,
    /// It will touch none afterwards.
    KernelEnd,
}

impl Moment {
    /// `ordering`, unless this is the moment at which a GPU fences by itself.
    #[inline(always)]
    fn fence_unless(self, exempt: Self, ordering: Ordering) -> Ordering {
        if HAS_KERNEL_FENCES && self == exempt { Ordering::Relaxed } else { ordering }
    }
}

/// The memory of a block's meetings, which the block finds while it waits for its ticket.
#[derive(Clone, Copy)]
pub struct MeetingMemory {
    memory: PacketMemory,
    packets: Window<Packet>,
    /// The copy of `packets` on the member that has the calling thread's number.
    first_view: Buffer<Packet>,
}

impl MeetingMemory {
    #[inline(always)]
    pub fn new(gin: Gin, team: Team, memory: PacketMemory) -> Result<Self, Fatal> {
        let packets = memory.packets.cast()?;
        let first_view = team.view_or_empty(gin.block().member(), packets);
        find_now(first_view);
        Ok(Self { memory, packets, first_view })
    }

    #[inline(always)]
    pub fn meetings(self, team: Team, label: CallLabel, ticket: Ticket) -> Meetings {
        Meetings {
            packets: self.packets,
            first_view: self.first_view,
            mailboxes: self.memory.mailboxes(team, ticket),
            call: self.memory.call(label, ticket),
            is_first_channel: ticket.channel() == 0,
        }
    }
}

/// One block's meetings in one call.
#[derive(Clone, Copy)]
pub struct Meetings {
    packets: Window<Packet>,
    first_view: Buffer<Packet>,
    mailboxes: Mailboxes,
    call: CollectiveCall,
    is_first_channel: bool,
}

impl Meetings {
    /// The whole block calls this between two barriers, and all but its first warp return at once. After the
    /// second barrier, it sees all that the members' blocks did before their first. The `round`s of a call's
    /// meetings are consecutive.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub fn meet(&self, gin: Gin, team: Team, round: u32, moment: Moment) -> Result<(), Fatal> {
        let lane = gin.block().member() as u32;
        if lane >= WARP {
            return Ok(());
        }
        let lanes = WARP.min(gin.block().size() as u32);
        let size = team.size() as u32;
        // A member can be one meeting ahead, so consecutive ones use different packets.
        let turn = round % 2;
        let mut member = lane;
        let mut view = self.first_view;
        while member < size {
            keep_rolled();
            if member != team.rank() as u32 {
                let word = view.cast()?.atomic(self.place(team.rank(), turn), Scope::System)?;
                // Partner: that member's acquiring load in `await_member`.
                word.store(
                    self.packet(),
                    moment.fence_unless(Moment::KernelStart, Ordering::Release),
                );
            }
            member += lanes;
            if member < size {
                view = team.view_or_empty(member as usize, self.packets);
            }
        }
        let mut first = 0;
        while first < size {
            keep_rolled();
            // A lane that has no member gets this rank, which it does not wait for.
            let member = if first + lane < size { (first + lane) as usize } else { team.rank() };
            self.await_member(gin, team, member, turn, moment)?;
            first += lanes;
        }
        Ok(())
    }

    /// The whole warp calls this. If only some lanes polled, a GPU would run them apart from the others for the
    /// rest of the kernel.
    #[inline(always)]
    fn await_member(
        &self,
        gin: Gin,
        team: Team,
        member: usize,
        turn: u32,
        moment: Moment,
    ) -> Result<(), Fatal> {
        let waits = member != team.rank();
        let word = self.packets.cast::<u64>()?.atomic(self.place(member, turn), Scope::System)?;
        // Partner: that member's releasing store in `meet`.
        let acquire = || word.load(moment.fence_unless(Moment::KernelEnd, Ordering::Acquire));
        let missing = || gin.warp().ballot(waits & (acquire() != self.packet()));
        if polls_briefly(gin, missing, |lanes| lanes == 0).is_none() && waits {
            // `opaque` keeps the wait's set-up out of the usual path.
            let member = opaque(member as u64) as usize;
            let peer = team.world_rank(member)?;
            let place = self.place(member, turn);
            self.call.wait(
                gin,
                (peer, Needs::ThisCall),
                self.is_first_channel && moment != Moment::KernelEnd,
                #[inline(always)]
                |gin| gin.wait_packet(peer, self.packets, place, self.call.flag()),
            )?;
            acquire();
        }
        if waits {
            word.store(0, Ordering::Relaxed); // Flags wrap, so each packet is cleared.
        }
        Ok(())
    }

    #[inline(always)]
    fn packet(&self) -> u64 {
        bytemuck::cast(Packet::new(0, self.call.flag()))
    }

    /// Where `sender`'s packet arrives.
    #[inline(always)]
    fn place(&self, sender: usize, turn: u32) -> usize {
        let pair = self.mailboxes.inbox(self.call.number, sender) + MEETING_PAIR;
        2 * pair + turn as usize
    }
}
