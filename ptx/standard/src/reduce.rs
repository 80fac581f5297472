//! Reductions, which always combine the members' numbers in the members' order.
//!
//! Data moves as untyped 16-byte vectors, and only the arithmetic looks at the data type and the
//! operator.

use crate::vectors::Vector;
use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use core::convert::identity;
use core::ops::Add;
use gin_device::prelude::*;

/// The values of [`Reduction::data_type`].
#[allow(missing_docs)]
pub mod data_type {
    pub const F32: u32 = 1;
    pub const F64: u32 = 2;
    pub const F16: u32 = 3;
    pub const BF16: u32 = 4;
    pub const I32: u32 = 5;
    pub const I64: u32 = 6;
}

/// The values of [`Reduction::operator`].
#[allow(missing_docs)]
pub mod operator {
    pub const SUM: u32 = 0;
    pub const MIN: u32 = 1;
    pub const MAX: u32 = 2;
}

/// A vector's numbers while they are being combined. 16-bit floats become `f32`, and then fill both
/// halves.
type Accumulator = [Vector; 2];

/// A data type and an operator. The default is no reduction.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Reduction {
    /// The elements' type.
    pub data_type: u32,
    /// What combines two of them.
    pub operator: u32,
}

/// A type that can be reduced.
pub(crate) trait Number: Pod {
    /// The type in which its numbers are combined.
    type Wide: Pod + PartialOrd;
    fn widen(self) -> Self::Wide;
    fn narrow(wide: Self::Wide) -> Self;
    fn add(a: Self::Wide, b: Self::Wide) -> Self::Wide;
}

macro_rules! numbers {
    ($($type:ty: $wide:ty, $widen:path, $narrow:path, $add:path;)+) => {$(
        impl Number for $type {
            type Wide = $wide;

            #[inline(always)]
            fn widen(self) -> $wide {
                $widen(self)
            }

            #[inline(always)]
            fn narrow(wide: $wide) -> Self {
                $narrow(wide)
            }

            #[inline(always)]
            fn add(a: $wide, b: $wide) -> $wide {
                $add(a, b)
            }
        }
    )+};
}

numbers! {
    f32: f32, identity, identity, Add::add;
    f64: f64, identity, identity, Add::add;
    F16: f32, F16::to_f32, F16::from_f32, Add::add;
    Bf16: f32, Bf16::to_f32, Bf16::from_f32, Add::add;
    i32: i32, identity, identity, i32::wrapping_add;
    i64: i64, identity, identity, i64::wrapping_add;
}

/// Work whose code depends on the type of the numbers.
pub(crate) trait TypedWork {
    type Output;
    fn run<T: Number>(self, operator: u32) -> Self::Output;
}

impl Reduction {
    /// Whether there is anything to combine.
    #[inline(always)]
    pub fn is_some(self) -> bool {
        self.data_type != 0
    }

    /// Runs `work` for this reduction's type and operator.
    #[inline(always)]
    pub(crate) fn run<Work: TypedWork>(self, work: Work) -> Work::Output {
        match self.data_type {
            data_type::F64 => work.run::<f64>(self.operator),
            data_type::F16 => work.run::<F16>(self.operator),
            data_type::BF16 => work.run::<Bf16>(self.operator),
            data_type::I32 => work.run::<i32>(self.operator),
            data_type::I64 => work.run::<i64>(self.operator),
            _ => work.run::<f32>(self.operator),
        }
    }

    /// Combines `N` vectors of each of `members`. `load` gives those of `AHEAD` members at once, from the
    /// member that it is given on, so that their latencies overlap.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(crate) fn fold<const N: usize, const AHEAD: usize>(
        self,
        members: u32,
        load: impl Fn(u32) -> Result<[[Vector; N]; AHEAD], Fatal>,
    ) -> Result<[Vector; N], Fatal> {
        let mut totals = [Accumulator::zeroed(); N];
        let mut done = 0;
        loop {
            let vectors = load(done)?;
            let left = members - done;
            totals = self.run(Batch { totals, vectors, is_first: done == 0, left });
            if left <= AHEAD as u32 {
                break;
            }
            done += AHEAD as u32;
        }
        let mut results = [Vector::zeroed(); N];
        for index in 0..N {
            results[index] = totals[index][0];
        }
        Ok(results)
    }
}

/// The vectors of up to `AHEAD` members, and the totals of the members before them. A GPU's branches are
/// slow, so a thread chooses the type and the operator once for all of these.
struct Batch<const N: usize, const AHEAD: usize> {
    totals: [Accumulator; N],
    vectors: [[Vector; N]; AHEAD],
    is_first: bool,
    /// The members in this batch and after it.
    left: u32,
}

impl<const N: usize, const AHEAD: usize> TypedWork for Batch<N, AHEAD> {
    /// The new totals. After the last batch, the first half of each holds its result.
    type Output = [Accumulator; N];

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn run<T: Number>(self, operator: u32) -> Self::Output {
        let mut totals = match operator {
            operator::MIN => self.combine::<T>(minimum),
            operator::MAX => self.combine::<T>(maximum),
            _ => self.combine::<T>(T::add),
        };
        if size_of::<T>() < size_of::<T::Wide>() && self.left <= AHEAD as u32 {
            for total in &mut totals {
                let mut result = [Vector::zeroed()];
                update(cast_slice_mut(&mut result), cast_slice(total), |_, it| T::narrow(it));
                total[0] = result[0].hidden(0);
            }
        }
        totals
    }
}

impl<const N: usize, const AHEAD: usize> Batch<N, AHEAD> {
    #[inline(always)]
    fn hide<T: Number>(&self, vector: Vector) -> Vector {
        vector.hidden(if size_of::<T>() == 2 { self.left >> 31 } else { 0 })
    }

    #[inline(always)]
    fn combine<T: Number>(&self, op: impl Fn(T::Wide, T::Wide) -> T::Wide) -> [Accumulator; N] {
        let mut totals = self.totals;
        const { assert!(AHEAD <= 4) };
        // The compiler would not unroll a loop over these, and would then keep the vectors in memory.
        self.combine_member::<T, 0>(&mut totals, &op);
        self.combine_member::<T, 1>(&mut totals, &op);
        self.combine_member::<T, 2>(&mut totals, &op);
        self.combine_member::<T, 3>(&mut totals, &op);
        totals
    }

    #[inline(always)]
    fn combine_member<T: Number, const MEMBER: usize>(
        &self,
        totals: &mut [Accumulator; N],
        op: &impl Fn(T::Wide, T::Wide) -> T::Wide,
    ) {
        if MEMBER >= AHEAD || MEMBER > 0 && MEMBER as u32 >= self.left {
            return;
        }
        for (total, &vector) in totals.iter_mut().zip(&self.vectors[MEMBER]) {
            update(
                cast_slice_mut(total),
                cast_slice(&[self.hide::<T>(vector)]),
                |total, next: T| {
                    if MEMBER == 0 && self.is_first {
                        next.widen()
                    } else {
                        op(total, next.widen())
                    }
                },
            );
        }
    }
}

/// Replaces each of `values` with `combine` of it and its counterpart in `others`.
#[inline(always)]
pub(crate) fn update<A: Copy, B: Copy>(
    values: &mut [A],
    others: &[B],
    combine: impl Fn(A, B) -> A,
) {
    for (value, &other) in values.iter_mut().zip(others) {
        *value = combine(*value, other);
    }
}

/// The lesser number. The first NaN wins, and so does the first of equal numbers.
#[inline(always)]
pub(crate) fn minimum<T: Copy + PartialOrd>(a: T, b: T) -> T {
    if (a <= b) | is_nan(a) { a } else { b }
}

/// The greater number, by the same rules.
#[inline(always)]
pub(crate) fn maximum<T: Copy + PartialOrd>(a: T, b: T) -> T {
    if (a >= b) | is_nan(a) { a } else { b }
}

#[inline(always)]
fn is_nan<T: PartialOrd>(value: T) -> bool {
    value.partial_cmp(&value).is_none()
}
