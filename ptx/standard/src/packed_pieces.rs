//! The source and the destination of an all-to-all-v, and the checks of their counts.

use crate::error;
use crate::spans::Span;
use crate::tickets::TICKET_BYTES;
use crate::vectors::{VECTOR_BYTES, Vector};
use bytemuck::cast;
use gin_device::collective::{keep_rolled, rarely_reached};
use gin_device::prelude::*;

/// The vote of a member whose counts are bad. It ends the call on all members.
pub const STOP: u64 = u64::MAX;
/// No buffer holds this many elements, and a sum of smaller counts cannot wrap.
const HUGE_COUNT: u64 = 1 << 44;

/// The shared memory that a block needs in a team of `size`: its ticket, each member's [`Offer`], and the places
/// of its two pieces.
pub fn shared_bytes(size: usize) -> usize {
    TICKET_BYTES + 3 * size * VECTOR_BYTES
}

/// What a member tells another before it sends any long piece.
#[derive(Clone, Copy)]
pub struct Offer {
    /// The elements that it has for that member.
    pub count: u64,
    /// The most that it has for any member, or [`STOP`].
    pub vote: u64,
}

impl Offer {
    #[inline(always)]
    pub fn to_vector(self) -> Vector {
        cast([self.count, self.vote])
    }

    #[inline(always)]
    pub fn from_vector(vector: Vector) -> Self {
        let [count, vote] = cast(vector);
        Self { count, vote }
    }
}

/// One of the three tables in shared memory, each of which has a vector for each member.
#[inline(always)]
pub fn table(block: Block, team: Team, index: usize) -> Result<Buffer<Vector>, Fatal> {
    let start = TICKET_BYTES / VECTOR_BYTES + index * team.size();
    Ok(block.shared().slice(start..start + team.size())?)
}

/// What a thread learns from going through all members' counts. It is in elements.
#[derive(Clone, Copy, Default)]
pub struct Sums {
    /// Where the piece of the member that it asked about starts.
    pub start: u64,
    /// That piece's length.
    pub count: u64,
    /// The sum of all counts. If one is huge, it is only that one.
    pub total: u64,
    /// The greatest vote.
    pub longest: u64,
}

impl Sums {
    /// Each thread adds the counts up for itself, which is quicker than a barrier.
    #[inline(always)]
    pub fn new(
        team: Team,
        member: usize,
        offer_of: impl Fn(usize) -> Result<Offer, Fatal>,
    ) -> Result<Self, Fatal> {
        let mut sums = Self::default();
        for next in 0..team.size() as u32 {
            keep_rolled();
            let offer = offer_of(next as usize)?;
            if next == member as u32 {
                (sums.start, sums.count) = (sums.total, offer.count);
            }
            sums.total = sums.total.wrapping_add(offer.count);
            sums.longest = sums.longest.max(offer.vote);
        }
        if sums.longest >= HUGE_COUNT {
            sums.total = sums.longest;
        }
        Ok(sums)
    }
}

/// A buffer that holds a piece for each member, one after another.
#[derive(Clone, Copy)]
pub struct PackedPieces {
    /// It is empty once the counts are known not to fit, so that nothing is sent or stored.
    bytes: Buffer<u8>,
    element_bytes: usize,
}

impl PackedPieces {
    #[inline(always)]
    pub fn new(bytes: Buffer<u8>, element_bytes: usize) -> Self {
        Self { bytes, element_bytes }
    }

    /// Whether the source holds `total` elements. If not, this reports an error.
    #[inline(always)]
    pub fn check_source(&mut self, gin: Gin, total: u64) -> Result<bool, Fatal> {
        let text =
            "the counts of an all-to-all-v add up to {} or more, but its source has {} elements";
        self.check(gin, total, error::BAD_COUNTS, text)
    }

    /// Reports an error unless the destination has room for `total` elements.
    #[inline(always)]
    pub fn check_destination(&mut self, gin: Gin, total: u64) -> Result<bool, Fatal> {
        let text = "an all-to-all-v sends {} elements to this rank, but its destination has {}";
        self.check(gin, total, error::NO_ROOM, text)
    }

    #[inline(always)]
    fn check(
        &mut self,
        gin: Gin,
        total: u64,
        code: u32,
        text: &'static str,
    ) -> Result<bool, Fatal> {
        if (total as usize).saturating_mul(self.element_bytes) <= self.bytes.len() {
            return Ok(true);
        }
        rarely_reached();
        if gin.block().member() == 0 {
            let room = self.bytes.len().checked_div(self.element_bytes).unwrap_or(0);
            gin.report(code, text, [total.min(i64::MAX as u64) as usize, room]);
        }
        self.discard()?;
        Ok(false)
    }

    /// Makes every piece empty.
    #[inline(always)]
    pub fn discard(&mut self) -> Result<(), Fatal> {
        self.bytes = self.bytes.slice(..0)?;
        Ok(())
    }

    /// The `count` elements from `start` on.
    #[inline(always)]
    pub fn piece(&self, start: u64, count: u64) -> Buffer<u8> {
        // If these wrap, there are no bytes.
        let start = (start as usize).wrapping_mul(self.element_bytes);
        Span { start, len: (count as usize).wrapping_mul(self.element_bytes) }.of(self.bytes)
    }
}
