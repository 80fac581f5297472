//! The element types, as bytes. The small floats are the `half` crate's, not gin-rt's own.

use bytemuck::{Pod, cast_slice, pod_read_unaligned};
use fastrand::Rng;
use gin_rt::collectives::ReduceOp;
use half::{bf16, f16};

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
    /// Three bytes, which are only copied, and are never aligned for long.
    Triple,
}

impl Type {
    pub const NUMBERS: [Self; 6] =
        [Self::F32, Self::F64, Self::F16, Self::Bf16, Self::I32, Self::I64];

    pub fn bytes(self) -> usize {
        match self {
            Self::F16 | Self::Bf16 => 2,
            Self::Triple => 3,
            Self::F32 | Self::I32 => 4,
            Self::F64 | Self::I64 => 8,
        }
    }

    /// Floats differ enough in size for the order of a sum to show, and integers overflow.
    pub fn random(self, rng: &mut Rng, count: usize) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(count * self.bytes());
        for _ in 0..count {
            let float = (rng.f64() - 0.5) * f64::from(1 << rng.u32(..12));
            match self {
                Self::F32 => bytes.extend((float as f32).to_le_bytes()),
                Self::F64 => bytes.extend(float.to_le_bytes()),
                Self::F16 => bytes.extend(f16::from_f64(float).to_le_bytes()),
                Self::Bf16 => bytes.extend(bf16::from_f64(float).to_le_bytes()),
                _ => bytes.extend(&rng.u64(..).to_le_bytes()[..self.bytes()]),
            }
        }
        bytes
    }

    /// Combines the members' elements, first member first.
    pub fn reduce(self, op: ReduceOp, members: &[&[u8]]) -> Vec<u8> {
        let add = |a: f32, b| a + b;
        let half = (|it| f16::from_bits(it).to_f32(), |it| f16::from_f32(it).to_bits());
        let brain = (|it| bf16::from_bits(it).to_f32(), |it| bf16::from_f32(it).to_bits());
        match self {
            Self::F32 => fold(op, members, (same, same), add),
            Self::F64 => fold(op, members, (same, same), |a: f64, b| a + b),
            Self::F16 => fold(op, members, half, add),
            Self::Bf16 => fold(op, members, brain, add),
            Self::I32 => fold(op, members, (same, same), i32::wrapping_add),
            Self::I64 => fold(op, members, (same, same), i64::wrapping_add),
            Self::Triple => unreachable!("triples are not reduced"),
        }
    }
}

fn same<T>(value: T) -> T {
    value
}

fn fold<T: Pod, W: Copy + PartialOrd>(
    op: ReduceOp,
    members: &[&[u8]],
    (widen, narrow): (impl Fn(T) -> W, impl Fn(W) -> T),
    add: impl Fn(W, W) -> W,
) -> Vec<u8> {
    let combine = |a: W, b: W| match op {
        ReduceOp::Sum => add(a, b),
        ReduceOp::Min if b < a => b,
        ReduceOp::Max if b > a => b,
        _ => a,
    };
    let element = |start: usize| {
        let read = |bytes: &&[u8]| widen(pod_read_unaligned(&bytes[start..][..size_of::<T>()]));
        narrow(members.iter().map(read).reduce(combine).unwrap())
    };
    let results: Vec<_> = (0..members[0].len()).step_by(size_of::<T>()).map(element).collect();
    cast_slice(&results).to_vec()
}
