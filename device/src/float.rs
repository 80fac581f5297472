//! 16- and 8-bit floats. They convert by instruction where the GPU has one, and otherwise in
//! software, with the same result.

use crate::arch;
use bytemuck::{Pod, Zeroable};
use core::cmp::Ordering;
use core::fmt;
use core::ops::{Add, Div, Mul, Neg, Sub};

/// The encoding of a small float, apart from its sign.
struct Format {
    exponent_bits: u32,
    mantissa_bits: u32,
    largest: u32,
    /// What a value beyond `largest` becomes.
    overflow: u32,
}

impl Format {
    const fn bias(&self) -> u32 {
        (1 << (self.exponent_bits - 1)) - 1
    }

    const fn sign_bit(&self) -> u32 {
        1 << (self.exponent_bits + self.mantissa_bits)
    }

    /// Rounds an `f32` to nearest, ties to even.
    #[inline(always)]
    fn narrow(&self, bits: u32) -> u16 {
        let magnitude = bits & 0x7fff_ffff;
        if magnitude > f32::INFINITY.to_bits() {
            return (self.sign_bit() - 1) as u16;
        }
        let rebias = 127 - self.bias();
        let exponent = (magnitude >> 23).max(1);
        // A result that is subnormal loses one more bit for each step below the least exponent.
        let below = (rebias + 1).saturating_sub(exponent);
        let wide = magnitude - ((exponent - 1).min(rebias) << 23);
        let dropped = (23 - self.mantissa_bits + below).min(31);
        let rounded = (wide + (1 << (dropped - 1)) - 1 + ((wide >> dropped) & 1)) >> dropped;
        let result = if rounded > self.largest { self.overflow } else { rounded };
        (result | ((bits >> 31) * self.sign_bit())) as u16
    }

    /// For finite values of formats with fewer exponent bits than `f32`.
    #[inline(always)]
    fn widen_finite(&self, bits: u32) -> f32 {
        let shifted = (bits & (self.sign_bit() - 1)) << (23 - self.mantissa_bits);
        let magnitude = f32::from_bits(shifted) * f32::from_bits((254 - self.bias()) << 23);
        if bits & self.sign_bit() == 0 { magnitude } else { -magnitude }
    }
}

const HALF: Format =
    Format { exponent_bits: 5, mantissa_bits: 10, largest: 0x7bff, overflow: 0x7c00 };
const BRAIN: Format =
    Format { exponent_bits: 8, mantissa_bits: 7, largest: 0x7f7f, overflow: 0x7f80 };
const E4M3: Format = Format { exponent_bits: 4, mantissa_bits: 3, largest: 0x7e, overflow: 0x7e };
const E5M2: Format = Format { exponent_bits: 5, mantissa_bits: 2, largest: 0x7b, overflow: 0x7b };

#[inline(always)]
fn widen_half(bits: u16) -> f32 {
    match (arch::widen_f16(bits), u32::from(bits) & 0x7fff) {
        (Some(wide), _) => f32::from_bits(wide),
        (None, ..0x7c00) => HALF.widen_finite(bits.into()),
        (None, 0x7c00) => f32::from_bits(f32::INFINITY.to_bits() | u32::from(bits >> 15) << 31),
        (None, _) => f32::NAN,
    }
}

#[inline(always)]
fn widen_brain(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

#[inline(always)]
fn widen_e4m3(bits: u8) -> f32 {
    let pair: Option<u32> = arch::e4m3_to_f16(u16::from(bits));
    match pair {
        Some(pair) => widen_half(pair as u16),
        None if bits & 0x7f == 0x7f => f32::NAN,
        None => E4M3.widen_finite(bits.into()),
    }
}

#[inline(always)]
fn widen_e5m2(bits: u8) -> f32 {
    widen_half(u16::from(bits) << 8)
}

macro_rules! small_float {
    ($(#[$doc:meta])* $name:ident($bits:ty): $format:ident, $instruction:ident, $widen:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default)]
        #[repr(transparent)]
        pub struct $name($bits);

        // SAFETY: a transparent integer.
        unsafe impl Zeroable for $name {}
        // SAFETY: a transparent integer.
        unsafe impl Pod for $name {}

        impl $name {
            /// The largest finite value.
            pub const MAX: Self = Self($format.largest as $bits);

            /// The nearest value, and the even one of two.
            #[inline(always)]
            pub fn from_f32(value: f32) -> Self {
                let bits = value.to_bits();
                Self(arch::$instruction(bits).unwrap_or_else(|| $format.narrow(bits)) as $bits)
            }

            /// The same value, exactly.
            #[inline(always)]
            pub fn to_f32(self) -> f32 {
                $widen(self.0)
            }

            /// The value with this encoding.
            #[inline(always)]
            pub const fn from_bits(bits: $bits) -> Self {
                Self(bits)
            }

            /// This value's encoding.
            #[inline(always)]
            pub const fn to_bits(self) -> $bits {
                self.0
            }
        }

        impl From<$name> for f32 {
            #[inline(always)]
            fn from(value: $name) -> f32 {
                value.to_f32()
            }
        }

        impl PartialEq for $name {
            #[inline(always)]
            fn eq(&self, other: &Self) -> bool {
                self.to_f32() == other.to_f32()
            }
        }

        impl PartialOrd for $name {
            #[inline(always)]
            fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
                self.to_f32().partial_cmp(&other.to_f32())
            }
        }

        impl Neg for $name {
            type Output = Self;

            #[inline(always)]
            fn neg(self) -> Self {
                Self(self.0 ^ $format.sign_bit() as $bits)
            }
        }

        small_float!(@through_f32 $name: Add add, Sub sub, Mul mul, Div div);
        small_float!(@format $name: Debug, Display);
    };
    (@through_f32 $name:ident: $($trait:ident $method:ident),+) => {$(
        impl $trait for $name {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self::from_f32(self.to_f32().$method(other.to_f32()))
            }
        }
    )+};
    (@format $name:ident: $($trait:ident),+) => {$(
        impl fmt::$trait for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::$trait::fmt(&self.to_f32(), f)
            }
        }
    )+};
}

small_float! {
    /// An IEEE half-precision float. Arithmetic goes through `f32`.
    F16(u16): HALF, narrow_f16, widen_half
}
small_float! {
    /// A bfloat16: the range of `f32` with 8 bits of precision. Arithmetic goes through `f32`.
    Bf16(u16): BRAIN, narrow_bf16, widen_brain
}
small_float! {
    /// An 8-bit float with 4 exponent bits and no infinities. Conversion saturates at ±448.
    F8E4M3(u8): E4M3, narrow_e4m3, widen_e4m3
}
small_float! {
    /// An 8-bit float with 5 exponent bits. Conversion saturates at ±57,344.
    F8E5M2(u8): E5M2, narrow_e5m2, widen_e5m2
}

impl Bf16 {
    /// The bits of two converted values, which a GPU converts in one instruction.
    #[doc(hidden)]
    #[inline(always)]
    pub fn pair_from_f32(low: f32, high: f32) -> u32 {
        let bits = |value| u32::from(Self::from_f32(value).0);
        arch::narrow_bf16_pair([low.to_bits(), high.to_bits()])
            .unwrap_or_else(|| bits(low) | bits(high) << 16)
    }
}

impl F8E4M3 {
    /// The bits of two converted values, which a GPU converts in one instruction.
    #[doc(hidden)]
    #[inline(always)]
    pub fn pair_from_f32(low: f32, high: f32) -> u16 {
        let bits = |value| u16::from(Self::from_f32(value).0);
        arch::narrow_e4m3_pair([low.to_bits(), high.to_bits()])
            .unwrap_or_else(|| bits(low) | bits(high) << 8)
    }
}
