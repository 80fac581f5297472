//! The reduction of rare types and operators. A thread takes one number at a time, so the code is short, and slow.

use crate::numbers::{Number, Wide, operator};
use crate::reduce::{Reduction, TypedWork};
use crate::vectors::Vector;
use crate::workers::Workers;
use bytemuck::{Pod, cast_slice, cast_slice_mut};
use core::ops::Range;
use gin_device::collective::keep_rolled;
use gin_device::prelude::*;

/// As [`reduce_buffers`](crate::reduce_buffers::reduce_buffers). Each pair is a number of buffers, and the
/// function that gives each.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
pub fn reduce_rare(
    reduction: Reduction,
    workers: Workers,
    vectors: Range<u32>,
    (sources, source): (u32, impl Fn(u32) -> Result<Buffer<Vector>, Fatal>),
    (destinations, destination): (u32, impl Fn(u32) -> Result<Buffer<Vector>, Fatal>),
) -> Result<(), Fatal> {
    let mut index = 2 * vectors.start as usize + workers.place as usize;
    while index < 2 * vectors.end as usize {
        keep_rolled();
        let mut results = 0;
        let mut shift = 0;
        while shift < u64::BITS {
            keep_rolled();
            let mut total = 0;
            let mut bits = 0;
            for member in 0..sources {
                keep_rolled();
                let next = source(member)?.cast::<u64>()?.load(index)? >> shift;
                let is_last = member + 1 == sources;
                (total, bits) = reduction.run(Step { total, next, is_first: member == 0, is_last });
            }
            results |= total << shift;
            shift += bits;
        }
        for place in 0..destinations {
            keep_rolled();
            destination(place)?.cast::<u64>()?.store(index, results)?;
        }
        index += workers.count as usize;
    }
    Ok(())
}

/// Combines one member's number with the total so far. Each is in the low bits of its word.
struct Step {
    total: u64,
    next: u64,
    is_first: bool,
    is_last: bool,
}

impl TypedWork for Step {
    /// The new total, which after the last member is the result, and the bits in a number.
    type Output = (u64, u32);

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn run<T: Number>(self, reduction: Reduction) -> Self::Output {
        let bits = 8 * size_of::<T>() as u32;
        let mut total = from_word::<T>(self.next).widen();
        if !self.is_first {
            total = from_word::<T::Wide>(self.total).combine(total, reduction.operator);
        }
        if !self.is_last {
            return (to_word(total), bits);
        }
        if reduction.operator == operator::SCALED_SUM {
            total = total.scaled(reduction.scale);
        }
        (to_word(T::narrow(total)), bits)
    }
}

#[inline(always)]
fn from_word<T: Pod>(word: u64) -> T {
    cast_slice(&[word])[0]
}

#[inline(always)]
fn to_word<T: Pod>(number: T) -> u64 {
    let mut word = [0];
    cast_slice_mut(&mut word)[0] = number;
    word[0]
}
