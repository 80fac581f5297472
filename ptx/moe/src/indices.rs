//! Index arithmetic in the forms that compile to the fewest instructions and registers.

use gin_device::collective::{keep_rolled, opaque};
use gin_device::prelude::*;

/// A zero whose value the compiler does not know.
#[inline(always)]
pub(crate) fn hidden_zero() -> usize {
    opaque(0) as usize
}

/// The number of the first element of row `row`, where rows have `len`. Both are below 2^32, which
/// makes this one instruction.
#[inline(always)]
pub(crate) fn row_start(row: u32, len: usize) -> usize {
    row as usize * len as u32 as usize
}

/// The numbers from `next` to `end`, `step` apart, all of which are below 2^31.
///
/// Most of these loops run once or twice. So they are not unrolled, and the compiler cannot see how their
/// numbers rise, or it would prepare a running sum for each address.
#[inline(always)]
pub(crate) fn every(next: usize, step: usize, end: usize) -> impl Iterator<Item = usize> {
    let mut next = next as u32;
    core::iter::from_fn(move || {
        keep_rolled();
        let index = opaque(next.into()) as u32;
        next = index + step as u32;
        (index < end as u32).then_some(index as usize)
    })
}

/// One of `count` equal parts of some work.
#[derive(Clone, Copy)]
pub(crate) struct Share {
    pub index: usize,
    pub count: usize,
}

impl Share {
    /// The `block`'s own share of its launch's work.
    #[inline(always)]
    pub fn of(block: Block) -> Self {
        Self { index: block.index(), count: block.count() }
    }

    /// The place of the calling warp among those of all shares.
    #[inline(always)]
    pub fn of_warp(self, gin: Gin) -> Self {
        let warps = gin.block().size() / 32;
        Self {
            index: gin.warp().index_in_block() * self.count + self.index,
            count: warps * self.count,
        }
    }
}
