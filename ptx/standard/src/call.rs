//! What the host tells a kernel about one call. All lengths and offsets are in bytes.

use crate::member_groups::MemberGroups;
use crate::reduce::Reduction;
use crate::spans::Span;
use bytemuck::{Pod, Zeroable};
use gin_device::collective::CallLabel;
use gin_device::prelude::*;

/// The division of a buffer into one piece for each member. By default no member has a piece.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Pieces {
    /// Where the first piece starts.
    pub start: usize,
    /// The distance from one piece to the next. If it is zero, all members have the same bytes.
    pub stride: usize,
    /// The length of each piece.
    pub len: usize,
    /// Pieces are cut off here.
    pub end: usize,
    /// The member that has the first piece. The next members have the next pieces, wrapping round
    /// the team.
    pub first_member: u32,
    /// How many members have a piece.
    pub count: u32,
}

impl Pieces {
    /// The number of `member`'s piece, in a team of `size`.
    #[inline(always)]
    fn place(self, member: usize, size: usize) -> u32 {
        let member = member as u32;
        let first = self.first_member;
        if member < first { member + size as u32 - first } else { member - first }
    }

    /// Where `member`'s piece is.
    #[inline(always)]
    pub(crate) fn piece(self, member: usize, size: usize) -> Span {
        let place = self.place(member, size);
        let start = self.start + place as usize * self.stride;
        let len = if place < self.count { self.len.min(self.end.saturating_sub(start)) } else { 0 };
        Span { start, len }
    }

    /// Where `span` of that piece is.
    #[inline(always)]
    pub(crate) fn locate(self, member: usize, size: usize, span: Span) -> Span {
        self.piece(member, size).part(span.start, span.len)
    }

    /// `member`'s piece of `buffer` in a call by packets. Those are short, and 32-bit arithmetic takes a GPU
    /// a third of the instructions.
    #[inline(always)]
    pub(crate) fn short_piece(
        self,
        member: usize,
        size: usize,
        buffer: Buffer<u8>,
    ) -> Result<Buffer<u8>, Fatal> {
        let place = self.place(member, size);
        let start = (self.start as u32 + place * self.stride as u32).min(self.end as u32);
        let len = (self.len as u32).min(self.end as u32 - start);
        let [start, len] = if place < self.count { [start, len] } else { [0, 0] };
        Ok(buffer.slice(start as usize..start as usize + len as usize)?)
    }
}

/// One phase of a collective, in which every member sends a piece to every member.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Hop {
    /// What this rank sends to each member.
    pub sent: Pieces,
    /// Where each member's piece goes. Reduced pieces all go to the same place.
    pub received: Pieces,
}

/// When the slots of a call in bulk are filled and emptied.
///
/// A channel cuts its share into *chunks* of one slot, and works in *steps*, with an exchange between each two. Hop
/// `h` of chunk `c` is sent in step `c * period + h`, and received in the next.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Pipeline {
    /// The step that receives the last hop of the last chunk.
    pub last_step: u32,
    /// Two if both hops need the same slots, and otherwise one.
    pub period: u16,
    /// If it is not zero, the last hop is *published*: a member leaves its piece in one slot of its own, and the
    /// others read it there. That needs a team that maps all its mailboxes, and one piece for all receivers. Such
    /// a team publishes every second hop.
    pub publishes: u16,
}

/// Consecutive members, wrapping round the team.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Members {
    /// The first of them, which is in the team.
    pub first: u32,
    /// How many there are.
    pub count: u32,
}

impl Members {
    /// All the others, and then this rank if it `includes_own`. Each rank starts with the member after itself, so
    /// that they do not all write to the same one.
    #[inline(always)]
    pub(crate) fn after_own(team: Team, includes_own: bool) -> Self {
        let next = team.rank() as u32 + 1;
        let size = team.size() as u32;
        Self { first: if next < size { next } else { 0 }, count: size - u32::from(!includes_own) }
    }

    /// The one at `place`, in a team of `size`.
    #[inline(always)]
    pub(crate) fn at(self, place: u32, size: usize) -> usize {
        let member = self.first + place;
        (if member < size as u32 { member } else { member - size as u32 }) as usize
    }
}

/// The parameters of a call whose counts the host knows.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Call {
    /// The first hop, from the source to the destination.
    pub first: Hop,
    /// The second hop, if there is one. It gathers, within the destination, what the first left
    /// scattered.
    pub second: Hop,
    /// How the pieces that arrive in the first hop are combined, if at all.
    pub reduction: Reduction,
    /// The number of hops: one or two.
    pub hops: usize,
    /// The bytes of each piece that one channel moves. Channel `c` starts at `c * share`.
    pub share: usize,
    /// The most that a block sends to a member in a round in bulk.
    pub slot: usize,
    /// In bulk, the order of the work.
    pub pipeline: Pipeline,
    /// The most that a block sends to a member by packets.
    pub packet_slot: u32,
    /// With packets, how a block's threads are divided among the members.
    pub groups: MemberGroups,
    /// In a reduction between windows, the members whose copies of this rank's piece it combines.
    pub sources: Members,
    /// And those on which it stores the result.
    pub destinations: Members,
    /// The call's hash, for the check that all members make the same call.
    pub label: CallLabel,
}

impl Call {
    /// The chunk of `channel`'s share, if any, that in `step` of the pipeline has made `hops_made` hops.
    #[inline(always)]
    pub(crate) fn chunk(&self, channel: usize, step: u32, hops_made: u32) -> Option<Span> {
        let first_step = step.checked_sub(hops_made)?;
        let shift = u32::from(self.pipeline.period) - 1;
        let share = Span::of_channel(channel, self.share);
        let chunk = share.part((first_step >> shift) as usize * self.slot, self.slot);
        ((first_step & shift == 0) & (chunk.len != 0)).then_some(chunk)
    }
}
