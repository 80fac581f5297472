//! What the host tells a kernel about one call. All lengths and offsets are in bytes.

use crate::reduce::Reduction;
use crate::spans::Span;
use bytemuck::{Pod, Zeroable};
use gin_device::collective::CallLabel;

/// Which bytes of a buffer go with each member. The default gives none to any.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Pieces {
    /// Where the first piece starts.
    pub start: usize,
    /// From one piece to the next. With zero, all are the same bytes.
    pub stride: usize,
    /// Of each piece.
    pub len: usize,
    /// Pieces are cut off here.
    pub end: usize,
    /// Whose the first piece is. The others follow, going round the team.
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

/// Every member sends a piece to every member.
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

/// A collective whose lengths the host knows.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Call {
    /// From the source to the destination.
    pub first: Hop,
    /// Within the destination, to gather what the first hop left scattered.
    pub second: Hop,
    /// One or two.
    pub hops: usize,
    /// Of every piece, lane `l` moves this many bytes from `l` times as many on.
    pub share: usize,
    /// The most that a block sends to a member in a round.
    pub slot: usize,
    /// The same on members that make the same call.
    pub label: CallLabel,
    /// Non-zero if all members reach each other without a proxy.
    pub is_direct: u32,
    /// Non-zero to work between the caller's windows, if all members can see them.
    pub tries_windows: u32,
}
