//! The element types, as bytes. The small floats are the `half` crate's or are written out here, and are not
//! gin-rt's own.

use bytemuck::pod_read_unaligned;
use fastrand::Rng;
use gin_rt::collectives::ReduceOp;
use half::{bf16, f16};
use std::ops::{Add, Mul};

pub const OPS: [ReduceOp; 3] = [ReduceOp::Sum, ReduceOp::Min, ReduceOp::Max];

/// The element type of a test's call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Type {
    F32,
    F64,
    F16,
    Bf16,
    I32,
    I64,
    U8,
    I8,
    U16,
    I16,
    U32,
    U64,
    Bool,
    F8E4M3,
    F8E5M2,
    /// Three bytes, which are only copied, and are never aligned for long.
    Triple,
}

impl Type {
    pub const NUMBERS: [Self; 6] =
        [Self::F32, Self::F64, Self::F16, Self::Bf16, Self::I32, Self::I64];
    pub const RARE_NUMBERS: [Self; 9] = [
        Self::U8,
        Self::I8,
        Self::U16,
        Self::I16,
        Self::U32,
        Self::U64,
        Self::Bool,
        Self::F8E4M3,
        Self::F8E5M2,
    ];

    pub fn bytes(self) -> usize {
        match self {
            Self::U8 | Self::I8 | Self::Bool | Self::F8E4M3 | Self::F8E5M2 => 1,
            Self::F16 | Self::Bf16 | Self::U16 | Self::I16 => 2,
            Self::Triple => 3,
            Self::F32 | Self::I32 | Self::U32 => 4,
            Self::F64 | Self::I64 | Self::U64 => 8,
        }
    }

    fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F64 | Self::F16 | Self::Bf16 | Self::F8E4M3 | Self::F8E5M2)
    }

    /// The operators that have a meaning for it.
    pub fn operators(self) -> Vec<ReduceOp> {
        use ReduceOp::*;
        let others: &[_] = match self {
            Self::Bool => &[BitAnd, BitOr, BitXor],
            _ if self.is_float() => &[Avg, PreMulSum(-0.3)],
            _ => &[Avg, BitAnd, BitOr, BitXor],
        };
        [&OPS, &[Prod][..], others].concat()
    }

    /// Floats differ enough in size for the order of a sum to show, and integers overflow.
    pub fn random(self, rng: &mut Rng, count: usize) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(count * self.bytes());
        for _ in 0..count {
            let float = (rng.f64() - 0.5) * f64::from(1 << rng.u32(..12));
            match self {
                Self::F64 => bytes.extend(float.to_le_bytes()),
                Self::Bool => bytes.push(rng.u8(..2)),
                _ if self.is_float() => self.push_float(float as f32, &mut bytes),
                _ => bytes.extend(&rng.u64(..).to_le_bytes()[..self.bytes()]),
            }
        }
        bytes
    }

    /// Combines the members' elements, first member first.
    pub fn reduce(self, op: ReduceOp, members: &[&[u8]]) -> Vec<u8> {
        let factor = match op {
            ReduceOp::Avg => 1.0 / members.len() as f64,
            ReduceOp::PreMulSum(factor) => factor,
            _ => 1.0,
        };
        let mut results = Vec::with_capacity(members[0].len());
        for start in (0..members[0].len()).step_by(self.bytes()) {
            let numbers = members.iter().map(|bytes| &bytes[start..][..self.bytes()]);
            if self == Self::F64 {
                results.extend(
                    (fold_floats::<f64>(op, numbers.map(pod_read_unaligned)) * factor)
                        .to_le_bytes(),
                );
            } else if self.is_float() {
                let total = fold_floats(op, numbers.map(|bytes| self.read_float(bytes)));
                self.push_float(total * factor as f32, &mut results);
            } else {
                results.extend(&self.fold_integers(op, numbers).to_le_bytes()[..self.bytes()]);
            }
        }
        results
    }

    fn read_float(self, bytes: &[u8]) -> f32 {
        match self {
            Self::F32 => pod_read_unaligned(bytes),
            Self::F16 => f16::from_bits(pod_read_unaligned(bytes)).to_f32(),
            Self::Bf16 => bf16::from_bits(pod_read_unaligned(bytes)).to_f32(),
            _ => {
                let (mantissa_bits, bias) = if self == Self::F8E4M3 { (3, 7) } else { (2, 15) };
                let exponent = i32::from(bytes[0] & 127) >> mantissa_bits;
                let mantissa =
                    i32::from(bytes[0]) % (1 << mantissa_bits) + (exponent.min(1) << mantissa_bits);
                let size = mantissa as f32 * 2f32.powi(exponent.max(1) - bias - mantissa_bits);
                if bytes[0] < 128 { size } else { -size }
            }
        }
    }

    fn push_float(self, value: f32, bytes: &mut Vec<u8>) {
        match self {
            Self::F32 => bytes.extend(value.to_le_bytes()),
            Self::F16 => bytes.extend(f16::from_f32(value).to_le_bytes()),
            Self::Bf16 => bytes.extend(bf16::from_f32(value).to_le_bytes()),
            _ => {
                // The nearest finite value, and the even one of two.
                let largest = if self == Self::F8E4M3 { 0x7e } else { 0x7b };
                let is_rounded_up = |&code: &u8| {
                    let middle = (self.read_float(&[code]) + self.read_float(&[code + 1])) / 2.0;
                    value.abs() > middle || value.abs() == middle && code % 2 == 1
                };
                let codes: [u8; 128] = std::array::from_fn(|code| code as u8);
                bytes.push(
                    codes[..largest].partition_point(is_rounded_up) as u8
                        | u8::from(value.is_sign_negative()) << 7,
                );
            }
        }
    }

    fn fold_integers<'a>(
        self,
        op: ReduceOp,
        numbers: impl ExactSizeIterator<Item = &'a [u8]>,
    ) -> i128 {
        let is_signed = matches!(self, Self::I8 | Self::I16 | Self::I32 | Self::I64);
        let wrap = |value: i128, bytes: usize| {
            let unused = 128 - 8 * bytes;
            if is_signed { value << unused >> unused } else { value.rem_euclid(1 << (8 * bytes)) }
        };
        let read = |bytes: &[u8]| {
            wrap(bytes.iter().rfold(0, |value, &byte| value << 8 | i128::from(byte)), bytes.len())
        };
        let combine = |a: i128, b: i128| match op {
            ReduceOp::Sum if self == Self::Bool => a | b,
            ReduceOp::Min => a.min(b),
            ReduceOp::Max => a.max(b),
            ReduceOp::Prod => a.wrapping_mul(b),
            ReduceOp::BitAnd => a & b,
            ReduceOp::BitOr => a | b,
            ReduceOp::BitXor => a ^ b,
            _ => a + b,
        };
        let divisor = if op == ReduceOp::Avg { numbers.len() } else { 1 };
        wrap(numbers.map(read).reduce(combine).unwrap(), self.bytes().max(4)) / divisor as i128
    }
}

fn fold_floats<T: Copy + PartialOrd + Add<Output = T> + Mul<Output = T>>(
    op: ReduceOp,
    numbers: impl Iterator<Item = T>,
) -> T {
    let combine = |a: T, b: T| match op {
        ReduceOp::Min if b < a => b,
        ReduceOp::Max if b > a => b,
        ReduceOp::Min | ReduceOp::Max => a,
        ReduceOp::Prod => a * b,
        _ => a + b,
    };
    numbers.reduce(combine).unwrap()
}
