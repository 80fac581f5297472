//! What the host tells a kernel about one call. All lengths and offsets are in bytes.

use crate::reduce::Reduction;
use crate::spans::{Span, Split};
use bytemuck::{Pod, Zeroable};
use gin_device::collective::CallLabel;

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
    /// Where `span` of `member`'s piece is, in a team of `size`.
    #[inline(always)]
    pub(crate) fn locate(self, member: usize, size: usize, span: Span) -> Span {
        let member = member as u32;
        let first = self.first_member;
        let place = if member < first { member + size as u32 - first } else { member - first };
        let start = self.start + place as usize * self.stride;
        let len = if place < self.count { self.len.min(self.end.saturating_sub(start)) } else { 0 };
        Span { start, len }.part(span.start, span.len)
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
    /// How the pieces that arrive are combined, if at all.
    pub reduction: Reduction,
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
    /// The number of hops: one or two.
    pub hops: usize,
    /// The bytes of each piece that one channel moves. Channel `c` starts at `c * share`.
    pub share: usize,
    /// The most that a block sends to a member in a round.
    pub slot: usize,
    /// With packets, how a member's share of words is cut up among a block's warps to be sent.
    pub send_split: Split,
    /// With packets, how it is cut up to be received.
    pub receive_split: Split,
    /// The call's hash, for the check that all members make the same call.
    pub label: CallLabel,
    /// Non-zero if all members reach each other without a proxy.
    pub is_direct: u32,
    /// Zero.
    pub padding: u32,
}

impl Call {
    /// Sets the splits of a call by packets, for a team of `size` and blocks of `threads`. The host
    /// does this, since its divisions would delay each block's first packet.
    pub fn split_packets(&mut self, size: usize, threads: usize) {
        /// With a packet for each thread, a warp has all its loads in flight at once.
        const GRAIN: usize = 32;
        let words = self.share / size_of::<u32>();
        // Finding a member's mailboxes takes longer than moving a grain, so a warp keeps to one
        // member if it can.
        let warps_per_member = threads / 32 / size.max(1);
        self.receive_split = Split::new(words, GRAIN, warps_per_member);
        // For the proxy, one long put is better than many short ones.
        self.send_split =
            Split::new(words, GRAIN, if self.is_direct != 0 { warps_per_member } else { 1 });
    }
}
