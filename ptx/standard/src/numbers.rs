//! The types that can be reduced, and their arithmetic, which is the same on every backend.

use bytemuck::Pod;
use gin_device::prelude::*;

/// The values of [`Reduction::data_type`](crate::Reduction::data_type). Those after `I64` are rare.
#[allow(missing_docs)]
pub mod data_type {
    pub const F32: u32 = 1;
    pub const F64: u32 = 2;
    pub const F16: u32 = 3;
    pub const BF16: u32 = 4;
    pub const I32: u32 = 5;
    pub const I64: u32 = 6;
    pub const U8: u32 = 7;
    pub const I8: u32 = 8;
    pub const U16: u32 = 9;
    pub const I16: u32 = 10;
    pub const U32: u32 = 11;
    pub const U64: u32 = 12;
    pub const F8E4M3: u32 = 13;
    pub const F8E5M2: u32 = 14;
}

/// The values of [`Reduction::operator`](crate::Reduction::operator). Those after `SCALED_SUM` are rare.
#[allow(missing_docs)]
pub mod operator {
    pub const SUM: u32 = 0;
    pub const MIN: u32 = 1;
    pub const MAX: u32 = 2;
    pub const SCALED_SUM: u32 = 3;
    pub const PRODUCT: u32 = 4;
    pub const AND: u32 = 5;
    pub const OR: u32 = 6;
    pub const XOR: u32 = 7;
}

/// A type that can be reduced.
pub trait Number: Pod {
    /// The type in which its numbers are combined. It has at least 32 bits.
    type Wide: Wide;
    fn widen(self) -> Self::Wide;
    fn narrow(wide: Self::Wide) -> Self;
}

macro_rules! numbers {
    ($($type:ty: $wide:ty, $narrow:expr;)+) => {$(
        impl Number for $type {
            type Wide = $wide;

            #[inline(always)]
            fn widen(self) -> $wide {
                self.into()
            }

            #[inline(always)]
            fn narrow(wide: $wide) -> Self {
                $narrow(wide)
            }
        }
    )+};
}

numbers! {
    f32: f32, |wide| wide;
    f64: f64, |wide| wide;
    i32: i32, |wide| wide;
    i64: i64, |wide| wide;
    u32: u32, |wide| wide;
    u64: u64, |wide| wide;
    F16: f32, F16::from_f32;
    Bf16: f32, Bf16::from_f32;
    F8E4M3: f32, F8E4M3::from_f32;
    F8E5M2: f32, F8E5M2::from_f32;
    u8: u32, |wide| wide as u8;
    i8: i32, |wide| wide as i8;
    u16: u32, |wide| wide as u16;
    i16: i32, |wide| wide as i16;
}

/// A type in which numbers are combined.
pub trait Wide: Pod + PartialOrd {
    const IS_FLOAT: bool;
    fn add(self, other: Self) -> Self;
    fn multiply(self, other: Self) -> Self;
    /// The bitwise `operator`, which the host refuses for floats.
    fn bitwise(self, other: Self, operator: u32) -> Self;
    /// Applies [`Reduction::scale`](crate::Reduction::scale).
    fn scaled(self, scale: u64) -> Self;

    #[inline(always)]
    fn combine(self, other: Self, operator: u32) -> Self {
        match operator {
            operator::SUM | operator::SCALED_SUM => self.add(other),
            operator::MIN => minimum(self, other),
            operator::MAX => maximum(self, other),
            operator::PRODUCT => self.multiply(other),
            _ => self.bitwise(other, operator),
        }
    }
}

macro_rules! floats {
    ($($type:ty),+) => {$(
        impl Wide for $type {
            const IS_FLOAT: bool = true;

            #[inline(always)]
            fn add(self, other: Self) -> Self {
                self + other
            }

            #[inline(always)]
            fn multiply(self, other: Self) -> Self {
                self * other
            }

            #[inline(always)]
            fn bitwise(self, _: Self, _: u32) -> Self {
                self
            }

            #[inline(always)]
            fn scaled(self, scale: u64) -> Self {
                self * Self::from_bits(scale as _)
            }
        }
    )+};
}

macro_rules! integers {
    ($($type:ty),+) => {$(
        impl Wide for $type {
            const IS_FLOAT: bool = false;

            #[inline(always)]
            fn add(self, other: Self) -> Self {
                self.wrapping_add(other)
            }

            #[inline(always)]
            fn multiply(self, other: Self) -> Self {
                self.wrapping_mul(other)
            }

            #[inline(always)]
            fn bitwise(self, other: Self, operator: u32) -> Self {
                match operator {
                    operator::AND => self & other,
                    operator::OR => self | other,
                    _ => self ^ other,
                }
            }

            #[inline(always)]
            fn scaled(self, scale: u64) -> Self {
                self / (scale as Self).max(1)
            }
        }
    )+};
}

floats!(f32, f64);
integers!(i32, i64, u32, u64);

/// The lesser number. The first NaN wins, and so does the first of equal numbers.
#[inline(always)]
pub fn minimum<T: Copy + PartialOrd>(a: T, b: T) -> T {
    if (a <= b) | is_nan(a) { a } else { b }
}

/// The greater number, by the same rules.
#[inline(always)]
pub fn maximum<T: Copy + PartialOrd>(a: T, b: T) -> T {
    if (a >= b) | is_nan(a) { a } else { b }
}

#[inline(always)]
fn is_nan<T: PartialOrd>(value: T) -> bool {
    value.partial_cmp(&value).is_none()
}
