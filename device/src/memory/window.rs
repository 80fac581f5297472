//! [`Window`], a view of memory that peers can reach.

use super::{Buffer, Remote, WindowRef};
use crate::abi::{WindowCopy, WindowId};
use crate::fault::Fault;
use bytemuck::Pod;
use core::ops::{Deref, Range, RangeBounds};

/// Elements of a window: memory that every rank registered together, and that peers can reach.
///
/// As a put's destination or a get's source, it names the same elements of the peer's copy.
/// Everywhere else it is this rank's copy, with all the methods of a [`Buffer`]. To name elements
/// that only a peer's longer copy has, use [`Gin::remote`](crate::Gin::remote).
#[derive(Debug)]
#[repr(C)]
pub struct Window<T> {
    local: Buffer<T>,
    /// The address of the whole window's first byte.
    base: usize,
    window: WindowRef,
}

impl<T> Clone for Window<T> {
    #[inline(always)]
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Window<T> {}

impl<T> Deref for Window<T> {
    type Target = Buffer<T>;

    #[inline(always)]
    fn deref(&self) -> &Buffer<T> {
        &self.local
    }
}

impl<T: Pod> Window<T> {
    /// The whole of a registered window.
    ///
    /// # Safety
    /// `copies` describes each rank's copy until the launch ends, and none is shorter than `least_bytes`.
    #[doc(hidden)]
    #[inline(always)]
    pub unsafe fn new(
        local: Buffer<T>,
        id: WindowId,
        copies: *const WindowCopy,
        least_bytes: u64,
    ) -> Self {
        Self {
            local,
            base: local.as_ptr().addr(),
            window: WindowRef { copies, least_bytes, id, ..WindowRef::NONE },
        }
    }

    /// The same window, but a kernel leaves additions to its elements to the proxy. That is for host
    /// memory, where a GPU's atomics are not atomic with respect to a CPU's or another GPU's.
    #[doc(hidden)]
    #[inline(always)]
    pub fn with_proxy_adds(self) -> Self {
        Self { window: WindowRef { proxy_adds: 1, ..self.window }, ..self }
    }

    /// The same window, with faster puts and gets to the first 255 of `ranks`.
    ///
    /// # Safety
    /// They are direct peers, and the table of copies has their addresses.
    #[doc(hidden)]
    #[inline(always)]
    pub unsafe fn with_mapped(self, ranks: Range<usize>) -> Self {
        let Ok(first_mapped) = ranks.start.try_into() else { return self };
        let mapped_ranks = ranks.len().try_into().unwrap_or(u8::MAX);
        Self { window: WindowRef { first_mapped, mapped_ranks, ..self.window }, ..self }
    }

    /// The same memory under another id, which the proxy checks on every use.
    #[doc(hidden)]
    #[inline(always)]
    pub fn with_id(self, id: WindowId) -> Self {
        Self { window: WindowRef { id, ..self.window }, ..self }
    }

    #[doc(hidden)]
    #[inline(always)]
    pub fn id(self) -> WindowId {
        self.window.id
    }

    /// The offset of the first element within the whole window.
    #[inline(always)]
    pub(crate) fn byte_offset(self) -> u64 {
        (self.local.as_ptr().addr() - self.base) as u64
    }

    /// The part of the same window that `local` covers.
    #[inline(always)]
    pub(crate) fn view<U>(self, local: Buffer<U>) -> Window<U> {
        Window { local, base: self.base, window: self.window }
    }

    /// The elements in `range`.
    #[inline(always)]
    #[track_caller]
    pub fn slice(self, range: impl RangeBounds<usize>) -> Result<Self, Fault> {
        Ok(self.view(self.local.slice(range)?))
    }

    /// Piece number `index` when the elements are cut into pieces of `len`.
    #[inline(always)]
    #[track_caller]
    pub fn chunk(self, index: usize, len: usize) -> Result<Self, Fault> {
        Ok(self.view(self.local.chunk(index, len)?))
    }

    /// The same bytes as elements of `U`. The address and the length must suit `U`.
    #[inline(always)]
    #[track_caller]
    pub fn cast<U: Pod>(self) -> Result<Window<U>, Fault> {
        Ok(self.view(self.local.cast()?))
    }
}

impl<T: Pod> From<Window<T>> for Remote<T> {
    #[inline(always)]
    fn from(window: Window<T>) -> Self {
        Self::new(window.window, window.byte_offset(), window.len())
    }
}
