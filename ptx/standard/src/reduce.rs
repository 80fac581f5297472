//! Reductions, which always combine the members' numbers in the members' order.
//!
//! Data moves as untyped 16-byte vectors, and only the arithmetic looks at the data type and the
//! operator.

use bytemuck::{Pod, Zeroable, cast};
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

/// Reductions work on aligned vectors of this many bytes.
pub const VECTOR_BYTES: usize = size_of::<Vector>();
/// The vectors that a thread loads from a source before it waits for the first.
const BATCH: usize = 4;

/// Sixteen bytes of numbers of any type.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(16))]
pub struct Vector([u64; 2]);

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

impl Reduction {
    /// Whether there is anything to combine.
    #[inline(always)]
    pub fn is_some(self) -> bool {
        self.data_type != 0
    }

    /// The block combines `len` vectors of each of `sources`, and stores the results in each of
    /// `destinations`. A source may be a destination. The block is not synchronised.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(crate) fn apply(
        self,
        block: Block,
        len: usize,
        (sources, source): (usize, impl Fn(usize) -> Result<Buffer<u8>, Fatal>),
        (destinations, destination): (usize, impl Fn(usize) -> Result<Buffer<u8>, Fatal>),
    ) -> Result<(), Fatal> {
        #[cfg(not(target_arch = "nvptx64"))]
        if block.size() == 1 {
            let operands = crate::reduce_on_cpu::Operands {
                bytes: len * VECTOR_BYTES,
                sources: (sources, &source),
                destinations: (destinations, &destination),
            };
            return operands.reduce(self);
        }
        let mut first = block.member();
        while first < len {
            let place = |turn: usize| Some(first + turn * block.size()).filter(|&at| at < len);
            let results = self.fold::<BATCH>(
                sources,
                #[inline(always)]
                |member| {
                    let from = source(member)?.cast::<Vector>()?.slice(..len)?;
                    let load = |turn| place(turn).map_or(Ok(Vector([0; 2])), |at| from.load(at));
                    Ok([load(0)?, load(1)?, load(2)?, load(3)?])
                },
            )?;
            for index in 0..destinations {
                let to = destination(index)?.cast::<Vector>()?.slice(..len)?;
                let store = |turn| place(turn).map_or(Ok(()), |at| to.store(at, results[turn]));
                store(0)?;
                store(1)?;
                store(2)?;
                store(3)?;
            }
            first += BATCH * block.size();
        }
        Ok(())
    }

    /// Combines the `N` vectors that `load` gives for each of `members`.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(crate) fn fold<const N: usize>(
        self,
        members: usize,
        load: impl Fn(usize) -> Result<[Vector; N], Fatal>,
    ) -> Result<[Vector; N], Fatal> {
        let mut totals = [Accumulator::zeroed(); N];
        for member in 0..members {
            let next = self.widen(load(member)?);
            totals = if member == 0 { next } else { self.combine(totals, next) };
        }
        Ok(self.narrow(totals))
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn widen<const N: usize>(self, vectors: [Vector; N]) -> [Accumulator; N] {
        match self.data_type {
            data_type::F16 => {
                map_array(vectors, |it| cast(map_array(cast::<_, [_; 8]>(it), F16::to_f32)))
            }
            data_type::BF16 => {
                map_array(vectors, |it| cast(map_array(cast::<_, [_; 8]>(it), Bf16::to_f32)))
            }
            _ => map_array(vectors, |it| [it, Vector([0; 2])]),
        }
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn narrow<const N: usize>(self, totals: [Accumulator; N]) -> [Vector; N] {
        match self.data_type {
            data_type::F16 => {
                map_array(totals, |it| cast(map_array(cast::<_, [_; 8]>(it), F16::from_f32)))
            }
            data_type::BF16 => {
                map_array(totals, |it| cast(map_array(cast::<_, [_; 8]>(it), Bf16::from_f32)))
            }
            _ => map_array(totals, |it| it[0]),
        }
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn combine<const N: usize>(self, a: [Accumulator; N], b: [Accumulator; N]) -> [Accumulator; N] {
        match self.data_type {
            data_type::F64 => self.combine_as::<f64, 4, 2, N>(a, b, |a, b| a + b),
            data_type::I32 => self.combine_as::<i32, 8, 4, N>(a, b, i32::wrapping_add),
            data_type::I64 => self.combine_as::<i64, 4, 2, N>(a, b, i64::wrapping_add),
            _ => self.combine_as::<f32, 8, 8, N>(a, b, |a, b| a + b),
        }
    }

    /// An accumulator has room for `LANES` values of `T`, of which the first `USED` count.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn combine_as<T: Pod + PartialOrd, const LANES: usize, const USED: usize, const N: usize>(
        self,
        a: [Accumulator; N],
        b: [Accumulator; N],
        add: impl Fn(T, T) -> T,
    ) -> [Accumulator; N] {
        match self.operator {
            operator::MIN => lanewise::<T, LANES, USED, N>(a, b, minimum),
            operator::MAX => lanewise::<T, LANES, USED, N>(a, b, maximum),
            _ => lanewise::<T, LANES, USED, N>(a, b, add),
        }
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

#[inline(always)]
fn lanewise<T: Pod, const LANES: usize, const USED: usize, const N: usize>(
    a: [Accumulator; N],
    b: [Accumulator; N],
    op: impl Fn(T, T) -> T,
) -> [Accumulator; N] {
    let mut results = a;
    for index in 0..N {
        let [mut a, b]: [[T; LANES]; 2] = [cast(a[index]), cast(b[index])];
        for lane in 0..USED {
            a[lane] = op(a[lane], b[lane]);
        }
        results[index] = cast(a);
    }
    results
}

/// As `map`, which is not always inlined and would then keep the arrays in memory.
#[inline(always)]
fn map_array<A: Copy, B: Pod, const N: usize>(values: [A; N], convert: impl Fn(A) -> B) -> [B; N] {
    let mut results = [B::zeroed(); N];
    for index in 0..N {
        results[index] = convert(values[index]);
    }
    results
}
