//! The memory that a call reads or writes: a buffer or a window, from its start or from some offset on.

use crate::element::ElementType;
use gin_base::fail;
use gin_host::{Buffer, ByteRange, Result, UntypedBuffer, UntypedWindow, Window};
use std::fmt::Display;
use std::marker::PhantomData;
use std::ops::Range;

/// A [`Buffer`] or a [`Window`], or the [end](Self::at) of one. Long calls on the direct path copy less if they are
/// given only windows, and every member must then give the same ones. `&*window` passes one as a buffer.
pub trait Operand<T>: sealed::Operand<T> {
    /// The elements from `index` on. See [`UntypedOperand::at`].
    fn at(&self, index: usize) -> OperandAt<'_, T> {
        OperandAt(self.to_untyped().at(index.saturating_mul(size_of::<T>())), PhantomData)
    }
}

impl<T> Operand<T> for Buffer<T> {}
impl<T> Operand<T> for Window<T> {}
impl<T> Operand<T> for OperandAt<'_, T> {}

/// The elements of a buffer or a window from some index on, as [`Operand::at`] gives them.
#[derive(Clone, Copy, Debug)]
pub struct OperandAt<'a, T>(UntypedOperand<'a>, PhantomData<T>);

/// An [`Operand`] whose element type is given with each call. It comes `from` an [`UntypedBuffer`] or an
/// [`UntypedWindow`], which has been made with elements of that type's size, or with bytes.
#[derive(Clone, Copy, Debug)]
pub struct UntypedOperand<'a> {
    buffer: &'a UntypedBuffer,
    /// The same memory, if the other members' kernels may read or write it by themselves.
    window: Option<&'a UntypedWindow>,
    offset: Option<usize>,
}

impl<'a> UntypedOperand<'a> {
    /// The memory from `byte_offset` on. Members may give different offsets, except into windows that the call uses
    /// directly.
    ///
    /// A call with such an operand is in place where NCCL's is: a single piece must lie at the member's own place
    /// among the other operand's pieces. Any other overlap is refused.
    #[must_use]
    pub fn at(self, byte_offset: usize) -> Self {
        Self { offset: Some(self.offset().saturating_add(byte_offset)), ..self }
    }

    pub(super) fn offset(self) -> usize {
        self.offset.unwrap_or(0)
    }

    pub(super) fn has_offset(self) -> bool {
        self.offset.is_some()
    }

    pub(super) fn window(self) -> Option<&'a UntypedWindow> {
        self.window
    }

    pub(super) fn address(self) -> usize {
        self.buffer.as_ptr().addr().wrapping_add(self.offset())
    }

    /// The number of whole elements. `name` is what an error calls the operand.
    pub(super) fn len(self, element: ElementType, name: impl Display) -> Result<usize> {
        element.len_of(self.buffer, &name)?;
        let Some(bytes) = self.buffer.byte_len().checked_sub(self.offset()) else {
            let (offset, bytes) = (self.offset(), self.buffer.byte_len());
            fail!(InvalidInput, "{name} starts at byte {offset} of only {bytes}");
        };
        Ok(bytes / element.size().max(1))
    }

    /// The addresses of the first `len` elements, if there are that many.
    pub(super) fn first_elements(
        self,
        element: ElementType,
        len: u128,
        name: impl Display,
    ) -> Result<Range<usize>> {
        let available = self.len(element, &name)?;
        if len > available as u128 {
            fail!(InvalidInput, "{name} needs {len} elements, but has {available}");
        }
        Ok(self.address()..self.address() + len as usize * element.size())
    }

    /// A kernel's argument for the first `len` bytes.
    pub(super) fn first_bytes(self, len: usize) -> ByteRange<&'a UntypedBuffer> {
        ByteRange(self.buffer, self.offset()..self.offset() + len)
    }

    /// A kernel's argument for all of the operand.
    pub(super) fn bytes(self) -> ByteRange<&'a UntypedBuffer> {
        ByteRange(self.buffer, self.offset()..self.buffer.byte_len())
    }
}

impl<'a> From<&'a UntypedBuffer> for UntypedOperand<'a> {
    fn from(buffer: &'a UntypedBuffer) -> Self {
        Self { buffer, window: None, offset: None }
    }
}

impl<'a> From<&'a UntypedWindow> for UntypedOperand<'a> {
    fn from(window: &'a UntypedWindow) -> Self {
        Self { buffer: window, window: Some(window), offset: None }
    }
}

/// The part of the public trait that other crates can neither call nor implement.
mod sealed {
    use super::{OperandAt, UntypedOperand};
    use gin_host::{Buffer, Window};

    pub trait Operand<T> {
        fn to_untyped(&self) -> UntypedOperand<'_>;
    }

    impl<T> Operand<T> for Buffer<T> {
        fn to_untyped(&self) -> UntypedOperand<'_> {
            self.untyped().into()
        }
    }

    impl<T> Operand<T> for Window<T> {
        fn to_untyped(&self) -> UntypedOperand<'_> {
            self.untyped().into()
        }
    }

    impl<T> Operand<T> for OperandAt<'_, T> {
        fn to_untyped(&self) -> UntypedOperand<'_> {
            self.0
        }
    }
}
