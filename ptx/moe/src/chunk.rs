//! Loads and stores of rows in 16-byte chunks.

use crate::indices::every;
use bytemuck::{Pod, Zeroable};
use gin_device::collective::{keep_rolled, rarely_reached};
use gin_device::prelude::*;

/// The BF16 values in a chunk.
pub const VALUES: usize = 8;

/// Sixteen aligned bytes of a row.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C, align(16))]
pub struct Chunk(pub [u32; 4]);

impl Chunk {
    #[inline(always)]
    pub fn widen(self) -> [f32; VALUES] {
        let [a, b, c, d] = self.0;
        const HIGH: u32 = 0xffff_0000;
        [a << 16, a & HIGH, b << 16, b & HIGH, c << 16, c & HIGH, d << 16, d & HIGH]
            .map(f32::from_bits)
    }

    #[inline(always)]
    pub fn narrow(values: [f32; VALUES]) -> Self {
        let [a, b, c, d, e, f, g, h] = values;
        let pair = Bf16::pair_from_f32;
        Self([pair(a, b), pair(c, d), pair(e, f), pair(g, h)])
    }
}

/// Element `index`, or zeros if that is beyond the end.
#[inline(always)]
#[track_caller]
pub fn load<T: Pod>(elements: Buffer<T>, index: usize) -> Result<T, Fatal> {
    Ok(if index < elements.len() { elements.load(index)? } else { T::zeroed() })
}

/// Stores element `index`, unless that is beyond the end.
#[inline(always)]
#[track_caller]
pub fn store<T: Pod>(elements: Buffer<T>, index: usize, value: T) -> Result<(), Fatal> {
    if index < elements.len() {
        elements.store(index, value)?;
    }
    Ok(())
}

/// The calling warp copies a row, as far as `to` goes. Each lane has `LOADS` loads under way at once, which is at
/// most 14. Seven are the cheapest, since each takes one of a GPU thread's seven predicate registers.
#[inline(always)]
pub fn copy_row<const LOADS: usize>(
    warp: Warp,
    to: Buffer<Chunk>,
    from: Buffer<Chunk>,
) -> Result<(), Fatal> {
    let len = to.len() as u32 as usize;
    let from = from.slice(..len)?;
    let to = to.slice(..len)?;
    for first in every(warp.member(), 32 * LOADS, len) {
        // A load does not overtake a store, so the loads come first.
        macro_rules! copy {
            ($($turn:literal)+) => {{
                let loaded = [$(if $turn < LOADS { load(from, first + 32 * $turn)? } else { Chunk::default() }),+];
                $(if $turn < LOADS { store(to, first + 32 * $turn, loaded[$turn])?; })+
            }};
        }
        copy!(0 1 2 3 4 5 6 7 8 9 10 11 12 13);
    }
    Ok(())
}

/// Two chunks of one of the caller's rows, which may have any length.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
pub fn load_from_row(row: Buffer<u8>, [a, b]: [usize; 2]) -> Result<[Chunk; 2], Fatal> {
    if row.len().is_multiple_of(size_of::<Chunk>()) {
        let chunks = row.cast()?;
        return Ok([load(chunks, a)?, load(chunks, b)?]);
    }
    rarely_reached();
    Ok([load_ragged(row, a)?, load_ragged(row, b)?])
}

#[cfg_attr(target_arch = "nvptx64", inline(always))]
fn load_ragged(row: Buffer<u8>, index: usize) -> Result<Chunk, Fatal> {
    let start = index * size_of::<Chunk>();
    let mut bits = 0u128;
    let mut at = row.len().min(start + size_of::<Chunk>());
    while at > start {
        keep_rolled();
        at -= 1;
        bits = bits << 8 | u128::from(row.load(at)?);
    }
    Ok(bytemuck::cast(bits))
}

/// Stores a chunk in one of the caller's rows, as far as the row goes.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
pub fn store_in_row(row: Buffer<Bf16>, index: usize, chunk: Chunk) -> Result<(), Fatal> {
    if row.len().is_multiple_of(VALUES) {
        return store(row.cast()?, index, chunk);
    }
    rarely_reached();
    let mut bits: u128 = bytemuck::cast(chunk);
    for at in every(index * VALUES, 1, row.len().min((index + 1) * VALUES)) {
        row.store(at, Bf16::from_bits(bits as u16))?;
        bits >>= 16;
    }
    Ok(())
}
