//! [`Buffer`], a bounds-checked view of local memory.

use super::range::{check_part, within};
use super::{Atomic, AtomicValue};
use crate::arch::{self, Scope, widest_unit};
use crate::call::{Call, CallSite};
use crate::fault::{Fault, FaultKind};
use crate::observe::{self, KernelEvent};
use bytemuck::Pod;
use core::ops::RangeBounds;

/// Elements in this rank's memory, or in a block's shared memory.
///
/// A buffer is a view, like a slice, and is cheap to copy. Racing accesses give unspecified values.
#[derive(Debug)]
#[repr(C)]
pub struct Buffer<T> {
    start: *mut T,
    len: usize,
}

impl<T> Clone for Buffer<T> {
    #[inline(always)]
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Buffer<T> {}

impl<T: Pod> Buffer<T> {
    /// The widest access that the elements' alignment allows.
    const UNIT: usize = widest_unit(align_of::<T>());

    /// A view of raw memory.
    ///
    /// # Safety
    /// `start` is aligned, and `len` elements from it may be read and written until the launch
    /// ends. No Rust reference to them exists meanwhile.
    #[inline(always)]
    pub unsafe fn from_raw_parts(start: *mut T, len: usize) -> Self {
        Self { start, len }
    }

    /// The first element's address, for what the safe methods cannot do.
    #[inline(always)]
    pub fn as_ptr(self) -> *mut T {
        self.start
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

    /// `len` elements from `start`, which the caller knows to lie inside.
    #[inline(always)]
    pub(crate) fn narrow(self, start: usize, len: usize) -> Self {
        Self { start: self.start.wrapping_add(start), len }
    }

    /// `len` elements from `start`, or a fault of the call at `site` if they do not lie inside.
    #[inline(always)]
    pub(crate) fn part(self, site: CallSite, start: usize, len: usize) -> Result<Self, Fault> {
        check_part(site, start, len, self.len)?;
        Ok(self.narrow(start, len))
    }

    /// The address of `len` elements that the caller is about to read, or to write.
    #[inline(always)]
    pub(crate) fn access(
        self,
        site: CallSite,
        start: usize,
        len: usize,
        writes: bool,
    ) -> Result<*mut T, Fault> {
        let first = self.part(site, start, len)?.start;
        let address = first as u64;
        let len = (len * size_of::<T>()) as u64;
        observe::note(|| KernelEvent::Access { address, len, writes, at: site.line() });
        Ok(first)
    }

    /// Reads one element.
    #[inline(always)]
    #[track_caller]
    pub fn load(self, index: usize) -> Result<T, Fault> {
        let at = self.access(Call::Access.here(), index, 1, false)?;
        // SAFETY: inside the buffer, whose elements are aligned.
        Ok(unsafe { arch::load(at, Self::UNIT) })
    }

    /// Has a GPU start to fetch element `index` into its L2 cache, if there is such an element.
    #[doc(hidden)]
    #[inline(always)]
    pub fn prefetch(self, index: usize) {
        if index < self.len {
            // SAFETY: inside the buffer.
            #[cfg(target_arch = "nvptx64")]
            unsafe {
                arch::prefetch(self.start.add(index) as u64)
            };
        }
    }

    /// Writes one element.
    #[inline(always)]
    #[track_caller]
    pub fn store(self, index: usize, value: T) -> Result<(), Fault> {
        let at = self.access(Call::Access.here(), index, 1, true)?;
        // SAFETY: inside the buffer, whose elements are aligned.
        unsafe { arch::store(at, value, Self::UNIT) };
        Ok(())
    }

    /// Reads the `N` elements from `index` on, in accesses of up to 16 bytes if the address is
    /// aligned for them.
    #[inline(always)]
    #[track_caller]
    pub fn load_vector<const N: usize>(self, index: usize) -> Result<[T; N], Fault> {
        let at = self.access(Call::Access.here(), index, N, false)?.cast::<[T; N]>();
        let wide = widest_unit(size_of::<[T; N]>());
        // SAFETY: inside the buffer, and aligned to the unit in either branch.
        Ok(unsafe {
            if at.addr().is_multiple_of(wide) {
                arch::load(at, wide)
            } else {
                arch::load(at, Self::UNIT)
            }
        })
    }

    /// Writes the `N` elements from `index` on, in accesses of up to 16 bytes if the address is
    /// aligned for them.
    #[inline(always)]
    #[track_caller]
    pub fn store_vector<const N: usize>(self, index: usize, values: [T; N]) -> Result<(), Fault> {
        let at = self.access(Call::Access.here(), index, N, true)?.cast::<[T; N]>();
        let wide = widest_unit(size_of::<[T; N]>());
        // SAFETY: inside the buffer, and aligned to the unit in either branch.
        unsafe {
            if at.addr().is_multiple_of(wide) {
                arch::store(at, values, wide);
            } else {
                arch::store(at, values, Self::UNIT);
            }
        }
        Ok(())
    }

    /// Atomic access to one element, coherent with the threads in `scope`.
    #[inline(always)]
    #[track_caller]
    pub fn atomic(self, index: usize, scope: Scope) -> Result<Atomic<T>, Fault>
    where
        T: AtomicValue,
    {
        let at = self.part(Call::Access.here(), index, 1)?.start;
        // SAFETY: inside the buffer, whose elements are aligned.
        Ok(unsafe { Atomic::new(at, scope) })
    }

    /// The elements in `range`.
    #[inline(always)]
    #[track_caller]
    pub fn slice(self, range: impl RangeBounds<usize>) -> Result<Self, Fault> {
        let (start, len) = within(range, self.len)?;
        Ok(self.narrow(start, len))
    }

    /// Piece number `index` when the elements are cut into pieces of `len`.
    #[inline(always)]
    #[track_caller]
    pub fn chunk(self, index: usize, len: usize) -> Result<Self, Fault> {
        self.part(Call::Slice.here(), index.saturating_mul(len), len)
    }

    /// The same bytes as elements of `U`. The address and the length must suit `U`.
    #[inline(always)]
    #[track_caller]
    pub fn cast<U: Pod>(self) -> Result<Buffer<U>, Fault> {
        const { assert!(size_of::<U>() > 0) };
        let start = self.start.cast::<U>();
        let bytes = self.len * size_of::<T>();
        if !start.is_aligned() || !bytes.is_multiple_of(size_of::<U>()) {
            let values = [bytes as u64, start.addr() as u64, size_of::<U>() as u64];
            return Err(Call::Slice.here().fault(FaultKind::BadCast, values));
        }
        Ok(Buffer { start, len: bytes / size_of::<U>() })
    }
}
