//! The arguments of the standard collectives: memory, types of number, and operators.

use gin_base::fail;
use gin_device::{Bf16, F16, Pod};
use gin_host::{Buffer, DataType, Result, UntypedBuffer, UntypedWindow, Window};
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
    /// The kernels' form of this operator on numbers of that type, if they have one.
    pub(super) fn on(self, numbers: DataType) -> Result<Reduction> {
        let operator = match self {
            Self::Sum => operator::SUM,
            Self::Min => operator::MIN,
            Self::Max => operator::MAX,
        };
        let data_type = match numbers {
            DataType::F32 => data_type::F32,
            DataType::F64 => data_type::F64,
            DataType::F16 => data_type::F16,
            DataType::Bf16 => data_type::BF16,
            DataType::I32 => data_type::I32,
            DataType::I64 => data_type::I64,
            _ => fail!(
                InvalidInput,
                "{numbers} cannot be reduced; the types are f32, f64, F16, Bf16, i32 and i64"
            ),
        };
        Ok(Reduction { data_type, operator })
    }
}

/// A type that can be reduced: `f32`, `f64`, [`F16`], [`Bf16`], `i32` or `i64`.
pub trait Number: Pod + sealed::Number {}

macro_rules! numbers {
    ($($type:ty: $variant:ident),+) => {$(
        impl Number for $type {}
        impl sealed::Number for $type {
            const DATA_TYPE: DataType = DataType::$variant;
        }
    )+};
}

numbers!(f32: F32, f64: F64, F16: F16, Bf16: Bf16, i32: I32, i64: I64);

/// A [`Buffer`] or a [`Window`]. Long calls on the direct path copy less if they are given only
/// windows, and every member must then give the same ones. `&*window` passes one as a buffer.
pub trait Operand<T>: sealed::Operand<T> {}

impl<T> Operand<T> for Buffer<T> {}
impl<T> Operand<T> for Window<T> {}

/// An [`Operand`] whose element type is given with each call. Its memory has been made with elements of
/// that type's size, or with bytes.
#[derive(Clone, Copy, Debug)]
pub enum UntypedOperand<'a> {
    /// Memory that only this rank's kernel touches.
    Buffer(&'a UntypedBuffer),
    /// Memory that the other members' kernels may read or write by themselves.
    Window(&'a UntypedWindow),
}

impl<'a> UntypedOperand<'a> {
    pub(super) fn buffer(self) -> &'a UntypedBuffer {
        match self {
            Self::Buffer(buffer) => buffer,
            Self::Window(window) => window,
        }
    }

    pub(super) fn window(self) -> Option<&'a UntypedWindow> {
        match self {
            Self::Buffer(_) => None,
            Self::Window(window) => Some(window),
        }
    }
}

impl<'a> From<&'a UntypedBuffer> for UntypedOperand<'a> {
    fn from(buffer: &'a UntypedBuffer) -> Self {
        Self::Buffer(buffer)
    }
}

impl<'a> From<&'a UntypedWindow> for UntypedOperand<'a> {
    fn from(window: &'a UntypedWindow) -> Self {
        Self::Window(window)
    }
}

/// The parts of the public traits that other crates can neither call nor implement.
pub(super) mod sealed {
    use gin_host::{Buffer, DataType, Window};

    pub trait Number {
        const DATA_TYPE: DataType;
    }

    pub trait Operand<T> {
        fn to_untyped(&self) -> super::UntypedOperand<'_>;
    }

    impl<T> Operand<T> for Buffer<T> {
        fn to_untyped(&self) -> super::UntypedOperand<'_> {
            self.untyped().into()
        }
    }

    impl<T> Operand<T> for Window<T> {
        fn to_untyped(&self) -> super::UntypedOperand<'_> {
            self.untyped().into()
        }
    }
}
