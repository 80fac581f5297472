//! The reduction of a block of one thread on the CPU, which gives the same bits as a GPU's block.
//!
//! A compiler does not vectorise accesses that may race. So each source passes, a tile at a time, through
//! an array on the stack. That stays in the L1 cache, and the loops over it become vector instructions.

use crate::numbers::{Number, Wide, operator};
use crate::reduce::{Reduction, TypedWork, update};
use crate::vectors::{VECTOR_BYTES, Vector};
use bytemuck::Zeroable;
use core::ops::Range;
use gin_device::arch::with_wide_vectors;
use gin_device::prelude::*;

/// The elements in a tile.
const TILE: usize = 512;

/// Some elements on the stack. Unaligned, each vector would straddle two cache lines.
#[repr(align(64))]
struct Tile<T>([T; TILE]);

/// A number of buffers, and the function that gives each.
type Buffers<'a> = (u32, &'a dyn Fn(u32) -> Result<Buffer<Vector>, Fatal>);

/// What one reduction reads and writes. A source may be a destination.
pub struct TiledReduction<'a> {
    /// The vectors that are used of each.
    pub range: Range<usize>,
    pub sources: Buffers<'a>,
    pub destinations: Buffers<'a>,
}

impl TypedWork for TiledReduction<'_> {
    type Output = Result<(), Fatal>;

    /// Combines the sources in order, and stores the result in each destination.
    fn run<T: Number>(self, reduction: Reduction) -> Self::Output {
        let (sources, source) = self.sources;
        let (destinations, destination) = self.destinations;
        let len = self.range.len() * VECTOR_BYTES / size_of::<T>();
        let Tile(tile) = &mut Tile([T::zeroed(); TILE]);
        let Tile(totals) = &mut Tile([T::Wide::zeroed(); TILE]);
        with_wide_vectors(
            #[inline(always)]
            || {
                for start in (0..len).step_by(TILE) {
                    let tile = &mut tile[..TILE.min(len - start)];
                    for member in 0..sources {
                        source(member)?
                            .slice(self.range.clone())?
                            .cast()?
                            .load_slice(start, tile)?;
                        if member == 0 {
                            update(totals, tile, |_, next| T::widen(next));
                        } else {
                            combine(totals, tile, reduction.operator);
                        }
                    }
                    if reduction.operator == operator::SCALED_SUM {
                        update(tile, totals, |_, total| T::narrow(total.scaled(reduction.scale)));
                    } else {
                        update(tile, totals, |_, total| T::narrow(total));
                    }
                    for index in 0..destinations {
                        destination(index)?
                            .slice(self.range.clone())?
                            .cast()?
                            .store_slice(start, tile)?;
                    }
                }
                Ok(())
            },
        )
    }
}

/// Has a loop for each operator, so that each is vectorised.
#[inline(always)]
fn combine<T: Number>(totals: &mut [T::Wide], tile: &[T], chosen: u32) {
    macro_rules! loops {
        ($($operator:ident)+) => {
            match chosen {
                $(operator::$operator => {
                    update(totals, tile, |total, next| total.combine(next.widen(), operator::$operator))
                })+
                _ => update(totals, tile, |total, next| total.add(next.widen())),
            }
        };
    }
    loops!(MIN MAX PRODUCT AND OR XOR);
}
