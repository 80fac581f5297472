//! The layout of the two scratch windows, in which each channel has mailboxes for each member.

use crate::spans::LINE_BYTES;
use crate::vectors::VECTOR_BYTES;
use gin_device::collective::PacketPair;
use gin_device::prelude::*;

/// For each member, a channel has an inbox and an outbox for even rounds, and the same for odd
/// ones.
pub const MAILBOXES_PER_MEMBER: usize = 4;

/// The places in a mailbox of packets, counted in pairs. The first pair is for meetings.
pub(crate) const MEETING_PAIR: usize = 0;
/// The next two are for the counts of an all-to-all-v.
pub(crate) const COUNT_PAIRS: usize = 1;
/// The data starts a line later.
pub(crate) const DATA_PAIRS: usize = LINE_BYTES / size_of::<PacketPair>();

/// The length of a mailbox of packets that has room for `slot` bytes.
#[inline(always)]
pub fn pairs_per_mailbox(slot: u32) -> usize {
    (DATA_PAIRS as u32 + 2 * (slot / VECTOR_BYTES as u32)) as usize
}

/// Where one channel's mailboxes start in their window.
#[derive(Clone, Copy)]
pub struct Mailboxes {
    /// How many mailboxes the channels before it have.
    first: u32,
    members: u32,
    /// The elements in each.
    pub len: usize,
}

impl Mailboxes {
    #[inline(always)]
    pub fn new(channel: usize, team: Team, len: usize) -> Self {
        let members = team.size() as u32;
        Self { first: channel as u32 * MAILBOXES_PER_MEMBER as u32 * members, members, len }
    }

    /// The place, on any member, where `sender`'s data of `round` arrives.
    #[inline(always)]
    pub fn inbox(self, round: u32, sender: usize) -> usize {
        self.start(round % 2, sender)
    }

    /// The source of the put to a `receiver` that only the proxy reaches.
    #[inline(always)]
    pub fn outbox(self, round: u32, receiver: usize) -> usize {
        self.start(2 + round % 2, receiver)
    }

    /// A second inbox, for a team that maps all its mailboxes and so needs no outboxes.
    #[inline(always)]
    pub fn spare_inbox(self, round: u32, sender: usize) -> usize {
        self.outbox(round, sender)
    }

    #[inline(always)]
    fn start(self, set: u32, member: usize) -> usize {
        (self.first + set * self.members + member as u32) as usize * self.len
    }
}
