//! [`Remote`], a view of a peer's copy of a window.

use super::range::{check_part, within};
use crate::abi::{WindowCopy, WindowId};
use crate::arch;
use crate::call::{Call, CallSite};
use crate::fault::{Fault, FaultKind};
use bytemuck::Pod;
use core::marker::PhantomData;
use core::ops::RangeBounds;

/// A reference to a whole window: its id, and the table that describes every rank's copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct WindowRef {
    pub copies: *const WindowCopy,
    /// The shortest copy's length. A range within it is checked with no look at the table.
    pub least_bytes: u64,
    pub id: WindowId,
    /// The `mapped_ranks` ranks from this one on are direct peers whose copies are mapped. Others may be too,
    /// which only the table tells.
    pub first_mapped: u16,
    pub mapped_ranks: u8,
    /// Non-zero if additions to its elements go through the proxy, even to a direct peer.
    pub proxy_adds: u8,
}

impl WindowRef {
    /// The window of operations that touch none. It has no table.
    pub const NONE: Self = Self {
        copies: core::ptr::null(),
        least_bytes: u64::MAX,
        id: WindowId(0),
        first_mapped: 0,
        mapped_ranks: 0,
        proxy_adds: 0,
    };

    /// Whether it is known, with no look at the table, that `rank` is in range and that kernels reach the first
    /// `bytes` of its copy.
    #[inline(always)]
    pub fn surely_maps(self, rank: usize, bytes: u64) -> bool {
        let place = rank.wrapping_sub(self.first_mapped.into());
        (place < self.mapped_ranks.into()) & (bytes <= self.least_bytes)
    }

    /// The length of `rank`'s copy. The rank must be in range.
    #[inline(always)]
    pub fn bytes(self, rank: usize) -> u64 {
        // SAFETY: the table has every rank, and never changes.
        unsafe { arch::load_constant(&raw const (*self.copies.add(rank)).bytes) }
    }

    /// Where kernels reach `rank`'s copy, or zero. The rank must be in range.
    #[inline(always)]
    pub fn address(self, rank: usize) -> u64 {
        // SAFETY: the table has every rank, and never changes.
        unsafe { arch::load_constant(&raw const (*self.copies.add(rank)).address) }
    }

    /// Whether `rank`'s copy has at least `bytes`. The rank must be in range.
    #[inline(always)]
    pub fn holds(self, rank: usize, bytes: u64) -> bool {
        bytes <= self.least_bytes || bytes <= self.bytes(rank)
    }

    /// Fails unless `rank`'s copy has `len` bytes at `offset`. The rank must be in range.
    #[inline(always)]
    pub fn check(self, site: CallSite, rank: usize, offset: u64, len: u64) -> Result<(), Fault> {
        let end = offset + len; // Views are far shorter than 2^63 bytes.
        if self.holds(rank, end) {
            return Ok(());
        }
        Err(site.fault(FaultKind::OutOfBounds, [offset, end, self.bytes(rank)]).with_peer(rank))
    }
}

/// Elements of a peer's copy of a window: a put's destination or a get's source.
///
/// A [`Window`](super::Window) converts into one. Where copies differ in length,
/// [`Gin::remote`](crate::Gin::remote) gives all of a peer's. Each operation checks the range against
/// the peer that it addresses.
#[derive(Debug)]
pub struct Remote<T> {
    pub(crate) window: WindowRef,
    /// In bytes.
    pub(crate) offset: u64,
    len: usize,
    element: PhantomData<T>,
}

impl<T> Clone for Remote<T> {
    #[inline(always)]
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Remote<T> {}

impl<T: Pod> Remote<T> {
    #[inline(always)]
    pub(crate) fn new(window: WindowRef, offset: u64, len: usize) -> Self {
        Self { window, offset, len, element: PhantomData }
    }

    /// The number of elements.
    #[inline(always)]
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// `len` elements from `start`, unchecked. The caller must fail the operation if they lie
    /// outside.
    #[inline(always)]
    pub(crate) fn narrow(self, (start, len): (usize, usize)) -> Self {
        let skipped = start.wrapping_mul(size_of::<T>()) as u64;
        Self { offset: self.offset.wrapping_add(skipped), len, ..self }
    }

    #[inline(always)]
    pub(crate) fn check_part(self, site: CallSite, start: usize, len: usize) -> Result<(), Fault> {
        check_part(site, start, len, self.len)
    }

    /// The elements in `range`.
    #[inline(always)]
    #[track_caller]
    pub fn slice(self, range: impl RangeBounds<usize>) -> Result<Self, Fault> {
        Ok(self.narrow(within(range, self.len)?))
    }

    /// Piece number `index` when the elements are cut into pieces of `len`.
    #[inline(always)]
    #[track_caller]
    pub fn chunk(self, index: usize, len: usize) -> Result<Self, Fault> {
        let start = index.saturating_mul(len);
        self.check_part(Call::Slice.here(), start, len)?;
        Ok(self.narrow((start, len)))
    }

    /// The same bytes as elements of `U`. The offset and the length must suit `U`.
    #[inline(always)]
    #[track_caller]
    pub fn cast<U: Pod>(self) -> Result<Remote<U>, Fault> {
        const { assert!(size_of::<U>() > 0) };
        let bytes = self.len * size_of::<T>();
        if !self.offset.is_multiple_of(align_of::<U>() as u64)
            || !bytes.is_multiple_of(size_of::<U>())
        {
            let values = [bytes as u64, self.offset, size_of::<U>() as u64];
            return Err(Call::Slice.here().fault(FaultKind::BadCast, values));
        }
        Ok(Remote::new(self.window, self.offset, bytes / size_of::<U>()))
    }
}
