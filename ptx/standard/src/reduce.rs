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
            unrolled::<N>(
                #[inline(always)]
                |index| {
                    let mut result = [Vector::zeroed()];
                    let total = cast_slice(&totals[index]);
                    update(cast_slice_mut(&mut result), total, |_, wide| T::narrow(wide));
                    totals[index][0] = result[0].hidden(0);
                },
            );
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
        unrolled::<AHEAD>(
            #[inline(always)]
            |member| {
                if member == 0 || (member as u32) < self.left {
                    unrolled::<N>(
                        #[inline(always)]
                        |index| {
                            let vector = [self.hide::<T>(self.vectors[member][index])];
                            let is_first = member == 0 && self.is_first;
                            let total = cast_slice_mut(&mut totals[index]);
                            update(total, cast_slice(&vector), |total, next: T| {
                                if is_first { next.widen() } else { op(total, next.widen()) }
                            });
                        },
                    );
                }
            },
        );
        totals
    }
}

/// Runs `body` for each index below `N`. The compiler would not unroll so long a loop, and would then keep the
/// arrays that it indexes in memory.
#[inline(always)]
fn unrolled<const N: usize>(mut body: impl FnMut(usize)) {
    const { assert!(N <= 4) };
    macro_rules! for_each {
        ($($index:literal)+) => {$(if $index < N { body($index) })+};
    }
    for_each!(0 1 2 3);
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
