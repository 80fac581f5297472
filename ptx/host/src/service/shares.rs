//! Dividing a burst of entries among the service kernel's blocks.
//!
//! Each claim on the inbox reads the ring across PCIe under a lock, so blocks that claim their own parts
//! of one long copy start about 2 µs apart. Instead, one block claims them all. It cuts them into
//! *shares*, keeps the first, and offers the others in device memory, where any block can take one.
//!
//! A block looks for a share before it does anything else, and so the kernel never ends with one left.

use super::BLOCKS;
use gin_device::abi::{INBOX_SLOTS, InboxCursor};
use gin_device::arch::{self, Scope};

const ALL_LANES: u32 = u32::MAX;

/// The value of `InboxCursor::offer`, which describes the latest batch that was cut into shares.
///
/// From bit 0: the number of the next share 16, the entries in a share 8, the entries in all 8, and the
/// low half of the first ticket 32. A block takes a share by adding one.
#[derive(Clone, Copy)]
struct Offer(u64);

impl Offer {
    /// An offer whose share 0 has been taken.
    #[inline(always)]
    fn new(first_ticket: u64, entries: u32, share_len: u32) -> Self {
        Self(1 | u64::from(share_len) << 16 | u64::from(entries) << 24 | first_ticket << 32)
    }

    /// Where the next share starts in the batch, and its length, which is zero if none is left.
    #[inline(always)]
    fn next_share(self) -> (u32, u32) {
        let share_len = (self.0 >> 16) as u32 & 0xff;
        let entries = (self.0 >> 24) as u32 & 0xff;
        let start = (self.0 as u32 & 0xffff) * share_len;
        (start, entries.saturating_sub(start).min(share_len))
    }

    /// The batch's first ticket, given any ticket within 2^31 of it.
    #[inline(always)]
    fn first_ticket(self, nearby: u64) -> u64 {
        let distance = ((self.0 >> 32) as u32).wrapping_sub(nearby as u32) as i32;
        nearby.wrapping_add_signed(distance.into())
    }
}

#[inline(always)]
fn has_share(cursor: &InboxCursor) -> bool {
    let (_, len) = Offer(cursor.offer.load(Scope::Device)).next_share();
    len != 0
}

/// Offers all but the first share of the `entries` from `first_ticket` on, and returns that share's
/// length. It returns nothing if the last offer has not been used up.
///
/// A whole warp calls it while it holds the inbox's lock. Lane `n` passes the `words` of entry `n`.
#[inline(always)]
pub fn offer(
    cursor: &InboxCursor,
    first_ticket: u64,
    entries: u32,
    words: [u64; 2],
) -> Option<u32> {
    // This follows the acquire fence in `InboxServer::read`. Partner: the last release fence below.
    if arch::ballot(ALL_LANES, has_share(cursor)) != 0 {
        return None;
    }
    let lane = arch::lane();
    if lane < entries {
        // The slot's earlier entry is done, or the proxy would not have posted this one.
        cursor.offered[((first_ticket + u64::from(lane)) % INBOX_SLOTS) as usize].store(words);
    }
    arch::warp_sync(ALL_LANES);
    let share_len = entries.div_ceil(BLOCKS);
    if lane == 0 {
        arch::fence_release(Scope::Device); // Partner: the acquire fence in `take`.
        cursor.offer.store(Offer::new(first_ticket, entries, share_len).0, Scope::Device);
        arch::fence_release(Scope::Device); // Partner: the acquire fence of the lock's next holder.
    }
    Some(share_len)
}

/// A share that a warp has taken. Its first lanes have a ticket and an entry each.
pub type Share = Option<(u64, [u64; 2])>;

/// Takes a share, if there is one. A whole warp calls it, and `head` is a recent head of the inbox.
#[inline(always)]
pub fn take(cursor: &InboxCursor, head: u64) -> Option<Share> {
    let lane = arch::lane();
    let mut offer = 0;
    if lane == 0 && has_share(cursor) {
        offer = cursor.offer.fetch_add(1, Scope::Device);
    }
    let offer = Offer(arch::shuffle_value(ALL_LANES, offer, 0));
    let (start, len) = offer.next_share();
    if len == 0 {
        return None;
    }
    // Partner: the first release fence in `offer`, which passes on what the proxy has released.
    arch::fence_acquire(Scope::System);
    arch::warp_sync(ALL_LANES);
    let ticket = offer.first_ticket(head) + u64::from(start + lane);
    Some((lane < len).then(|| (ticket, cursor.offered[(ticket % INBOX_SLOTS) as usize].load())))
}
