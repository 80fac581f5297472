//! Copies between a [`Buffer`] and a Rust slice. They exist only on the CPU, where the compiler vectorises a
//! loop over a slice, but not one over a buffer.

use super::Buffer;
use crate::arch;
use crate::call::Call;
use crate::fault::Fault;
use bytemuck::Pod;

#[doc(hidden)]
impl<T: Pod> Buffer<T> {
    /// Fills `to` with the elements from `index` on.
    #[inline]
    #[track_caller]
    pub fn load_slice(self, index: usize, to: &mut [T]) -> Result<(), Fault> {
        let at = self.access(Call::Access.here(), index, to.len(), false)?;
        // SAFETY: inside the buffer and the slice, and any bytes make a `Pod`.
        unsafe { arch::copy_bytes(to.as_mut_ptr().cast(), at.cast(), size_of_val(to)) };
        Ok(())
    }

    /// Writes `from` to the elements from `index` on.
    #[inline]
    #[track_caller]
    pub fn store_slice(self, index: usize, from: &[T]) -> Result<(), Fault> {
        let at = self.access(Call::Access.here(), index, from.len(), true)?;
        // SAFETY: inside the buffer and the slice.
        unsafe { arch::copy_bytes(at.cast(), from.as_ptr().cast(), size_of_val(from)) };
        Ok(())
    }
}
