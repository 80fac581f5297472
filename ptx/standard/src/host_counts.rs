//! An all-to-all-v whose counts the host knows, both those that it sends and those that it expects.
//!
//! Each member adds a *digest* to the counts that it offers: a hash of each count that it sends, less a hash of each that it
//! expects. If all counts agree, the digests add up to zero. So every member learns of a mismatch, with no further round.

use gin_device::collective::{MISMATCH, keep_rolled};
use gin_device::prelude::*;

/// The members whose counts one launch stores.
pub const COUNTS_PER_LAUNCH: usize = 32;
/// An offer has its count below this bit, and the digest from it on.
pub const DIGEST_SHIFT: u32 = 44;

/// One thread stores the counts of the members from `first` on, where the call's kernel will read them. As
/// parameters, they are part of a captured graph.
#[kernel(max_threads = 1)]
pub fn store_counts(
    _gin: Gin,
    to_counts: Buffer<u64>,
    from_counts: Buffer<u64>,
    first: usize,
    counts: [[u64; 2]; COUNTS_PER_LAUNCH],
) -> Result<(), Fatal> {
    for (member, [received, sent]) in (first..).zip(counts) {
        if member < to_counts.len().min(from_counts.len()) {
            to_counts.store(member, received)?;
            from_counts.store(member, sent)?;
        }
    }
    Ok(())
}

/// Whether all members' counts agree. If not, this reports a mismatch. `offered` gives a member's count with its digest.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
pub fn counts_agree(
    gin: Gin,
    team: Team,
    expected: Buffer<u64>,
    offered: impl Fn(usize) -> Result<u64, Fatal>,
) -> Result<bool, Fatal> {
    let mut digests = 0u64;
    let mut wrong = None;
    for member in 0..team.size() {
        keep_rolled();
        let offer = offered(member)?;
        let count = offer % (1 << DIGEST_SHIFT);
        digests = digests.wrapping_add(offer - count);
        if count != expected.load(member)? {
            wrong = Some((member, count));
        }
    }
    let agree = wrong.is_none() && digests == 0;
    if !agree && gin.block().member() == 0 {
        let (text, values) = match wrong {
            Some((member, count)) => (
                "in `all_to_all_uneven`, rank {} sends {} elements to this rank, which expects {}",
                [team.world_rank(member)?, count as usize, expected.load(member)? as usize],
            ),
            None => {
                ("in `all_to_all_uneven`, a member expects another count than it is sent", [0; 3])
            }
        };
        gin.report(MISMATCH, text, values);
    }
    Ok(agree)
}
