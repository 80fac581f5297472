//! Reductions, which always combine the members' numbers in the members' order.
//!
//! Data moves as untyped 16-byte vectors, and only the arithmetic looks at the data type and the
//! operator.

use crate::numbers::{Number, Wide, data_type, maximum, minimum, operator};
use crate::vectors::{VECTOR_BYTES, Vector};
use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use gin_device::prelude::*;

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
    /// In a scaled sum, the bits of the `f32` or `f64` that multiplies the total. For integers, its divisor.
    pub scale: u64,
}

/// Work whose code depends on the type of the numbers.
pub(crate) trait TypedWork {
    type Output;
    fn run<T: Number>(self, reduction: Reduction) -> Self::Output;
}

impl Reduction {
    /// Whether there is anything to combine.
    #[inline(always)]
    pub fn is_some(self) -> bool {
        self.data_type != 0
    }

    /// Whether it has no unrolled code, which would make every kernel much longer. Only
    /// [`in_bulk()`](crate::in_bulk) runs such a reduction.
    #[inline(always)]
    pub fn is_rare(self) -> bool {
        let is_float = self.data_type <= data_type::BF16;
        let last_operator = if is_float { operator::SCALED_SUM } else { operator::MAX };
        (self.data_type > data_type::I64) | (self.operator > last_operator)
    }

    /// Runs `work` for the type of a reduction that is not rare.
    #[inline(always)]
    fn run_common<Work: TypedWork>(self, work: Work) -> Work::Output {
        match self.data_type {
            data_type::F64 => work.run::<f64>(self),
            data_type::F16 => work.run::<F16>(self),
            data_type::BF16 => work.run::<Bf16>(self),
            data_type::I32 => work.run::<i32>(self),
            data_type::I64 => work.run::<i64>(self),
            _ => work.run::<f32>(self),
        }
    }

    /// Runs `work` for this reduction's type.
    #[inline(always)]
    pub(crate) fn run<Work: TypedWork>(self, work: Work) -> Work::Output {
        match self.data_type {
            data_type::U8 => work.run::<u8>(self),
            data_type::I8 => work.run::<i8>(self),
            data_type::U16 => work.run::<u16>(self),
            data_type::I16 => work.run::<i16>(self),
            data_type::U32 => work.run::<u32>(self),
            data_type::U64 => work.run::<u64>(self),
            data_type::F8E4M3 => work.run::<F8E4M3>(self),
            data_type::F8E5M2 => work.run::<F8E5M2>(self),
            _ => self.run_common(work),
        }
    }

    /// Combines `N` vectors of each of `members`, by a reduction that is not rare. `load` gives those of `AHEAD`
    /// members at once, from the member that it is given on, so that their latencies overlap.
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
            totals = self.run_common(Batch { totals, vectors, is_first: done == 0, left });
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
    fn run<T: Number>(self, reduction: Reduction) -> Self::Output {
        let mut totals = match reduction.operator {
            operator::MIN => self.combine::<T>(minimum),
            operator::MAX => self.combine::<T>(maximum),
            _ => self.combine::<T>(Wide::add),
        };
        let is_last = self.left <= AHEAD as u32;
        if T::Wide::IS_FLOAT && is_last & (reduction.operator == operator::SCALED_SUM) {
            unrolled::<N>(
                #[inline(always)]
                |index| {
                    let total: &mut [T::Wide] = cast_slice_mut(&mut totals[index]);
                    for number in &mut total[..VECTOR_BYTES / size_of::<T>()] {
                        *number = number.scaled(reduction.scale);
                    }
                },
            );
        }
        if size_of::<T>() < size_of::<T::Wide>() && is_last {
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
