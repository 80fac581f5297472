//! The address of a row, which the threads of a block pass to each other through shared memory.
//!
//! Finding a row on another member takes some 50 instructions with its checks. One thread does that
//! for each choice, and all the block's warps then use the result.

use bytemuck::{Pod, Zeroable};
use gin_device::prelude::*;

/// Where a row starts. The default is no row.
#[derive(Clone, Copy, Default, PartialEq, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct RowAddress(u64);

impl RowAddress {
    /// Row number `row` of `rows`, each of which has `len` elements.
    #[inline(always)]
    #[track_caller]
    pub fn of<T: Pod>(rows: Buffer<T>, row: u32, len: usize) -> Result<Self, Fatal> {
        let start = crate::plan::row_start(row, len);
        Ok(Self(rows.slice(start..start + len)?.as_ptr() as u64))
    }

    #[inline(always)]
    pub fn is_some(self) -> bool {
        self.0 != 0
    }

    /// The row, which is empty if there is none.
    ///
    /// # Safety
    /// The address is the default, or `of` made it during this launch with the same `T` and `len`.
    #[inline(always)]
    #[allow(unsafe_code)]
    pub unsafe fn row<T: Pod>(self, len: usize) -> Buffer<T> {
        // SAFETY: `of` has checked the range, and null is aligned.
        unsafe { Buffer::from_raw_parts(self.0 as *mut T, if self.is_some() { len } else { 0 }) }
    }
}
