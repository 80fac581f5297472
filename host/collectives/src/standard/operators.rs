//! The operators of a reduction, and the types of number that they combine.

use gin_base::fail;
use gin_device::{Bf16, F8E4M3, F8E5M2, F16, Pod};
use gin_host::{DataType, Result};
use gin_standard_kernels::{Reduction, data_type, operator};

/// How a reduction combines the members' numbers.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum ReduceOp {
    /// Their sum. Integers wrap.
    Sum,
    /// The least, or a NaN if any is one.
    Min,
    /// The greatest, or a NaN if any is one.
    Max,
    /// Their sum over the number of members. For integers, it is rounded towards zero.
    Avg,
    /// Their product. Integers wrap.
    Prod,
    /// The sum of floats times this finite factor, which is the same on every member.
    PreMulSum(f64),
    /// The bits that all of these integers have.
    BitAnd,
    /// The bits that any has.
    BitOr,
    /// The bits that an odd number have.
    BitXor,
}

/// Only a NaN factor differs from itself, and every call refuses that.
impl Eq for ReduceOp {}

impl ReduceOp {
    /// The kernels' form of this operator on the numbers of `members`, if it has a meaning for their type.
    pub(super) fn on(self, numbers: DataType, members: usize) -> Result<Reduction> {
        let (data_type, is_float) = match numbers {
            DataType::F32 => (data_type::F32, true),
            DataType::F64 => (data_type::F64, true),
            DataType::F16 => (data_type::F16, true),
            DataType::Bf16 => (data_type::BF16, true),
            DataType::F8E4M3 => (data_type::F8E4M3, true),
            DataType::F8E5M2 => (data_type::F8E5M2, true),
            DataType::U8 | DataType::Bool => (data_type::U8, false),
            DataType::I8 => (data_type::I8, false),
            DataType::U16 => (data_type::U16, false),
            DataType::I16 => (data_type::I16, false),
            DataType::U32 => (data_type::U32, false),
            DataType::I32 => (data_type::I32, false),
            DataType::U64 => (data_type::U64, false),
            DataType::I64 => (data_type::I64, false),
            _ => fail!(InvalidInput, "{numbers} cannot be reduced"),
        };
        let is_bool = numbers == DataType::Bool;
        let factor = |factor: f64| match numbers {
            DataType::F64 => factor.to_bits(),
            _ => (factor as f32).to_bits().into(),
        };
        let (operator, scale) = match self {
            Self::Sum if is_bool => (operator::MAX, 0),
            Self::Sum => (operator::SUM, 0),
            Self::Min => (operator::MIN, 0),
            Self::Max => (operator::MAX, 0),
            Self::Prod => (operator::PRODUCT, 0),
            Self::Avg if is_float => (operator::SCALED_SUM, factor(1.0 / members as f64)),
            Self::Avg if !is_bool => (operator::SCALED_SUM, members as u64),
            Self::PreMulSum(value) if !value.is_finite() => {
                fail!(InvalidInput, "the factor of {self:?} is not finite")
            }
            Self::PreMulSum(value) if numbers != DataType::F64 && (value as f32).is_infinite() => {
                fail!(InvalidInput, "the factor of {self:?} is not a finite f32")
            }
            Self::PreMulSum(value) if is_float => (operator::SCALED_SUM, factor(value)),
            Self::BitAnd if !is_float => (operator::AND, 0),
            Self::BitOr if !is_float => (operator::OR, 0),
            Self::BitXor if !is_float => (operator::XOR, 0),
            _ => fail!(InvalidInput, "{numbers} cannot be reduced by {self:?}"),
        };
        Ok(Reduction { data_type, operator, scale })
    }
}

/// A type that can be reduced: an integer of up to 64 bits, `f32`, `f64`, [`F16`], [`Bf16`], [`F8E4M3`] or
/// [`F8E5M2`].
pub trait Number: Pod + sealed::Number {}

macro_rules! numbers {
    ($($type:ty: $variant:ident),+) => {$(
        impl Number for $type {}
        impl sealed::Number for $type {
            const DATA_TYPE: DataType = DataType::$variant;
        }
    )+};
}

numbers!(f32: F32, f64: F64, F16: F16, Bf16: Bf16, F8E4M3: F8E4M3, F8E5M2: F8E5M2);
numbers!(u8: U8, i8: I8, u16: U16, i16: I16, u32: U32, i32: I32, u64: U64, i64: I64);

/// The part of the public trait that other crates can neither use nor implement.
mod sealed {
    pub trait Number {
        const DATA_TYPE: gin_host::DataType;
    }
}
