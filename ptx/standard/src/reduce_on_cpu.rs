//! The reduction of a block of one thread on the CPU, which gives the same bits as a GPU's block.
//!
//! A compiler does not vectorise accesses that may race. So each source passes, a tile at a time, through
//! an array on the stack. That stays in the L1 cache, and the loops over it become vector instructions.

use crate::reduce::{Reduction, data_type, maximum, minimum, operator};
use bytemuck::Pod;
use gin_device::arch::with_wide_vectors;
use gin_device::prelude::*;

/// The elements in a tile.
const TILE: usize = 512;

/// Some elements on the stack. Unaligned, each vector would straddle two cache lines.
#[repr(align(64))]
struct Tile<T>([T; TILE]);

/// A number of buffers, and the function that gives each.
type Buffers<'a> = (usize, &'a dyn Fn(usize) -> Result<Buffer<u8>, Fatal>);

/// What one reduction reads and writes. A source may be a destination.
#[derive(Clone, Copy)]
pub struct Operands<'a> {
    /// How much of each is used.
    pub bytes: usize,
    pub sources: Buffers<'a>,
    pub destinations: Buffers<'a>,
}

impl Operands<'_> {
    /// Combines the sources in order, and stores the result in each destination.
    pub fn reduce(self, reduction: Reduction) -> Result<(), Fatal> {
        fn same<T>(value: T) -> T {
            value
        }
        let op = reduction.operator;
        match reduction.data_type {
            data_type::F16 => self.reduce_as(op, F16::to_f32, F16::from_f32, |a, b| a + b),
            data_type::BF16 => self.reduce_as(op, Bf16::to_f32, Bf16::from_f32, |a, b| a + b),
            data_type::F64 => self.reduce_as(op, same::<f64>, same, |a, b| a + b),
            data_type::I32 => self.reduce_as(op, same, same, i32::wrapping_add),
            data_type::I64 => self.reduce_as(op, same, same, i64::wrapping_add),
            _ => self.reduce_as(op, same::<f32>, same, |a, b| a + b),
        }
    }

    /// Elements of type `T` are combined as `Wide`.
    fn reduce_as<T: Pod, Wide: Pod + PartialOrd>(
        self,
        op: u32,
        widen: impl Fn(T) -> Wide,
        narrow: impl Fn(Wide) -> T,
        add: impl Fn(Wide, Wide) -> Wide,
    ) -> Result<(), Fatal> {
        let (sources, source) = self.sources;
        let (destinations, destination) = self.destinations;
        let len = self.bytes / size_of::<T>();
        let Tile(tile) = &mut Tile([T::zeroed(); TILE]);
        let Tile(totals) = &mut Tile([Wide::zeroed(); TILE]);
        with_wide_vectors(
            #[inline(always)]
            || {
                for start in (0..len).step_by(TILE) {
                    let tile = &mut tile[..TILE.min(len - start)];
                    for member in 0..sources {
                        source(member)?.slice(..self.bytes)?.cast()?.load_slice(start, tile)?;
                        match (member, op) {
                            (0, _) => update(totals, tile, |_, next| widen(next)),
                            (_, operator::MIN) => update(totals, tile, |a, b| minimum(a, widen(b))),
                            (_, operator::MAX) => update(totals, tile, |a, b| maximum(a, widen(b))),
                            _ => update(totals, tile, |a, b| add(a, widen(b))),
                        }
                    }
                    update(tile, totals, |_, total| narrow(total));
                    for index in 0..destinations {
                        destination(index)?
                            .slice(..self.bytes)?
                            .cast()?
                            .store_slice(start, tile)?;
                    }
                }
                Ok(())
            },
        )
    }
}

/// Replaces each of `values` with `combine` of it and its counterpart in `others`.
#[inline(always)]
fn update<A: Copy, B: Copy>(values: &mut [A], others: &[B], combine: impl Fn(A, B) -> A) {
    for (value, &other) in values.iter_mut().zip(others) {
        *value = combine(*value, other);
    }
}
