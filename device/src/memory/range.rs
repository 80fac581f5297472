//! Bounds checks for the parts of a buffer or a window.

use crate::call::{Call, CallSite};
use crate::fault::{Fault, FaultKind};
use core::ops::{Bound, RangeBounds};

/// Whether `len` elements from `start` lie within `whole`.
#[inline(always)]
pub fn fits(start: usize, len: usize, whole: usize) -> bool {
    // The first test is the special case of one element, which compiles to a single comparison.
    start < whole && len == 1 || start <= whole && len <= whole - start
}

/// Fails unless `len` elements from `start` lie within `whole`.
#[inline(always)]
pub fn check_part(site: CallSite, start: usize, len: usize, whole: usize) -> Result<(), Fault> {
    if fits(start, len, whole) {
        return Ok(());
    }
    let range = [start as u64, start.saturating_add(len) as u64, whole as u64];
    Err(site.fault(FaultKind::OutOfBounds, range))
}

/// The start and length of `range`, if it lies within `whole`.
#[inline(always)]
#[track_caller]
pub fn within(range: impl RangeBounds<usize>, whole: usize) -> Result<(usize, usize), Fault> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&start) => start.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&end) => end.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => whole,
    };
    if start > end || end > whole {
        let range = [start as u64, end as u64, whole as u64];
        return Err(Call::Slice.here().fault(FaultKind::OutOfBounds, range));
    }
    Ok((start, end - start))
}

/// Fails unless a destination and a source have the same number of elements.
#[inline(always)]
pub fn same_length(site: CallSite, to: usize, from: usize) -> Result<(), Fault> {
    if to == from {
        Ok(())
    } else {
        Err(site.fault(FaultKind::LengthMismatch, [to as u64, from as u64, 0]))
    }
}
