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

    /// Combines `N` vectors of each of `members`. `load` gives those of `AHEAD` members at once, from the
    /// member that it is given on, so that their latencies overlap.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(crate) fn fold<const N: usize, const AHEAD: usize>(
        self,
        members: usize,
        load: impl Fn(usize) -> Result<[[Vector; N]; AHEAD], Fatal>,
    ) -> Result<[Vector; N], Fatal> {
        let mut totals = [Accumulator::zeroed(); N];
        let mut loaded = [[Vector::zeroed(); N]; AHEAD];
        for member in 0..members {
            if member % AHEAD == 0 {
                loaded = load(member)?;
            }
            let next = self.widen(loaded[0]);
            totals = if member == 0 { next } else { self.combine(totals, next) };
            // Shifting, and not indexing, keeps the array in registers and the arithmetic in one copy.
            for ahead in 1..AHEAD {
                loaded[ahead - 1] = loaded[ahead];
            }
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
