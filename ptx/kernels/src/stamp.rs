//! Stamps, by which the benchmarks check that each round's data belongs to that round.
//!
//! A message is a fixed pattern, which the host checks in full. The round's number is written over
//! its first eight bytes and its last byte, and the kernel checks those in every round.

use gin_device::Atomic;
use gin_device::prelude::*;

/// Byte `index` of pattern `seed`. Patterns with neighbouring seeds differ in every byte.
pub fn pattern(seed: usize, index: usize) -> u8 {
    (((index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8)
        .wrapping_add((seed as u8).wrapping_mul(37))
}

/// Marks `message` as that of `round`.
#[inline(always)]
pub fn write(message: Buffer<u8>, round: u64) -> Result<(), Fault> {
    if message.len() >= 8 {
        message.store_vector(0, round.to_le_bytes())?;
    }
    if !matches!(message.len(), 0 | 8) {
        message.store(message.len() - 1, round as u8)?;
    }
    Ok(())
}

/// Adds to `wrong` the number of bytes in which `message` is not marked as that of `round`.
#[inline(always)]
pub fn check(message: Buffer<u8>, round: u64, wrong: Atomic<u64>) -> Result<(), Fault> {
    let head = if message.len() >= 8 { u64::from_le_bytes(message.load_vector(0)?) } else { round };
    let last = if matches!(message.len(), 0 | 8) {
        round as u8
    } else {
        message.load(message.len() - 1)?
    };
    if (head != round) | (last != round as u8) {
        let in_head = (head ^ round).to_le_bytes().into_iter().filter(|&byte| byte != 0).count();
        let bytes = in_head as u64 + u64::from(last != round as u8);
        wrong.fetch_add(bytes, Ordering::Relaxed);
    }
    Ok(())
}

/// Fails unless `message` is aligned for its stamp. After this, a timed loop has no branches for one that is not.
#[inline(always)]
pub fn require_aligned(message: Buffer<u8>) -> Result<(), Fault> {
    message.slice(..0)?.cast::<u64>().map(drop)
}
