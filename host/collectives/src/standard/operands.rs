//! What the calls take: memory, numbers and operators.

use gin_device::{Bf16, F16, Pod};
use gin_host::{Buffer, Window};
use gin_standard_kernels::{Reduction, data_type, operator};

/// How a reduction combines two numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReduceOp {
    /// Their sum. Integers wrap.
    Sum,
    /// The lesser, or a NaN if either is one.
    Min,
    /// The greater, or a NaN if either is one.
    Max,
}

impl ReduceOp {
    pub(super) fn of<T: Number>(self) -> Reduction {
        let operator = match self {
            Self::Sum => operator::SUM,
            Self::Min => operator::MIN,
            Self::Max => operator::MAX,
        };
        Reduction { data_type: T::CODE, operator }
    }
}

/// A type that can be reduced: `f32`, `f64`, [`F16`], [`Bf16`], `i32` or `i64`.
pub trait Number: Pod + sealed::Number {}

macro_rules! numbers {
    ($($type:ty: $code:ident),+) => {$(
        impl Number for $type {}
        impl sealed::Number for $type {
            const CODE: u32 = data_type::$code;
        }
    )+};
}

numbers!(f32: F32, f64: F64, F16: F16, Bf16: BF16, i32: I32, i64: I64);

/// A [`Buffer`] or a [`Window`]. Long calls on the direct path copy less if they are given only
/// windows, and every member must then give the same ones. `&*window` passes one as a buffer.
pub trait Operand<T>: sealed::Operand<T> {}

impl<T> Operand<T> for Buffer<T> {}
impl<T> Operand<T> for Window<T> {}

pub(super) mod sealed {
    use super::{Buffer, Window};

    pub trait Number {
        const CODE: u32;
    }

    pub trait Operand<T> {
        fn views(&self) -> (&Buffer<T>, Option<&Window<T>>);
    }

    impl<T> Operand<T> for Buffer<T> {
        fn views(&self) -> (&Buffer<T>, Option<&Window<T>>) {
            (self, None)
        }
    }

    impl<T> Operand<T> for Window<T> {
        fn views(&self) -> (&Buffer<T>, Option<&Window<T>>) {
            (self, Some(self))
        }
    }
}
