//! Outputs that are pushed with no fence, since each 8 bytes show by themselves that they have come.
//!
//! Between combines, every word of `unfenced_returns` is [`EMPTY`]. The pusher never stores that as the first of
//! 8 bytes, and the owner polls those words and empties them again. `EMPTY` is two NaNs, so the pusher can replace it
//! with two others. Unlike packets, this adds no bytes.
//!
//! Every row that is pushed must be taken. That no longer holds once a member is masked, and from then on no
//! launch is usual enough to push in this way.

use crate::chunk::{self, Chunk};
use crate::indices::every;
use gin_device::prelude::*;

pub const EMPTY: u32 = u32::MAX;
/// The loads that a pushing lane has under way at once.
pub(crate) const LOADS: usize = 7;

/// Whether any part of a `chunk` has yet to come.
#[inline(always)]
pub(crate) fn is_missing(chunk: Chunk) -> bool {
    chunk.0[0].max(chunk.0[2]) == EMPTY
}

/// The calling warp pushes some chunks of a row.
#[inline(always)]
pub(crate) fn push(warp: Warp, to: Buffer<Chunk>, from: Buffer<Chunk>) -> Result<(), Fatal> {
    let len = to.len() as u32 as usize;
    let from = from.slice(..len)?;
    for first in every(warp.member(), 32 * LOADS, len) {
        let mut loaded = [Chunk::default(); LOADS];
        for (turn, chunk) in loaded.iter_mut().enumerate() {
            *chunk = chunk::load(from, first + 32 * turn)?;
        }
        for (turn, Chunk([a, b, c, d])) in loaded.into_iter().enumerate() {
            if first + 32 * turn < len {
                let chunk = Chunk([a.min(EMPTY - 1), b, c.min(EMPTY - 1), d]);
                to.store_atomic_pair(first + 32 * turn, chunk)?;
            }
        }
    }
    Ok(())
}

/// The calling thread waits for chunk `at` of a `row` from `rank`, whose kernel is known to be running.
#[inline(always)]
pub(crate) fn wait(gin: Gin, rank: u32, row: Buffer<Chunk>, at: usize) -> Result<(), Fatal> {
    let chunk = row.slice(at..at + 1)?;
    let has_come = || chunk.load_atomic_pair(0).is_ok_and(|chunk| !is_missing(chunk));
    Ok(gin.wait_for_stores(rank as usize, has_come)?)
}

/// Makes chunk `at` of a `row` ready for a later combine.
#[inline(always)]
pub(crate) fn clear(row: Buffer<Chunk>, at: usize) -> Result<(), Fatal> {
    Ok(row.store_atomic_pair(at, Chunk([EMPTY; 4]))?)
}
