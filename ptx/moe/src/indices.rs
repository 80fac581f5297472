//! Index arithmetic in the forms that compile to the fewest instructions and registers.

use gin_device::collective::{keep_rolled, opaque};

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
