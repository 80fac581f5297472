//! Loads and stores of rows in 16-byte chunks.

use bytemuck::{Pod, Zeroable};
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
        let bits = |at: usize| u32::from(Bf16::from_f32(values[at]).to_bits());
        Self([0, 2, 4, 6].map(
            #[inline(always)]
            |at| bits(at) | bits(at + 1) << 16,
        ))
    }
}

/// Chunk `index`, or zeros if that is beyond the end.
#[inline(always)]
#[track_caller]
pub fn load(chunks: Buffer<Chunk>, index: usize) -> Result<Chunk, Fatal> {
    Ok(if index < chunks.len() { chunks.load(index)? } else { Chunk::default() })
}

/// Stores chunk `index`, unless that is beyond the end.
#[inline(always)]
#[track_caller]
pub fn store(chunks: Buffer<Chunk>, index: usize, chunk: Chunk) -> Result<(), Fatal> {
    if index < chunks.len() {
        chunks.store(index, chunk)?;
    }
    Ok(())
}

/// Four chunks of one of the caller's rows, which may have any length.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
pub fn load_from_row(row: Buffer<Bf16>, [a, b, c, d]: [usize; 4]) -> Result<[Chunk; 4], Fatal> {
    if row.len().is_multiple_of(VALUES) {
        let chunks = row.cast()?;
        return Ok([load(chunks, a)?, load(chunks, b)?, load(chunks, c)?, load(chunks, d)?]);
    }
    Ok([load_ragged(row, a)?, load_ragged(row, b)?, load_ragged(row, c)?, load_ragged(row, d)?])
}

#[cfg_attr(target_arch = "nvptx64", inline(always))]
fn load_ragged(row: Buffer<Bf16>, index: usize) -> Result<Chunk, Fatal> {
    let mut bits = 0u128;
    let mut at = row.len().min((index + 1) * VALUES);
    while at > index * VALUES {
        at -= 1;
        bits = bits << 16 | u128::from(row.load(at)?.to_bits());
    }
    Ok(bytemuck::cast(bits))
}

/// Stores a chunk in one of the caller's rows, as far as the row goes.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
pub fn store_in_row(row: Buffer<Bf16>, index: usize, chunk: Chunk) -> Result<(), Fatal> {
    if row.len().is_multiple_of(VALUES) {
        return store(row.cast()?, index, chunk);
    }
    let mut bits: u128 = bytemuck::cast(chunk);
    for at in index * VALUES..row.len().min((index + 1) * VALUES) {
        row.store(at, Bf16::from_bits(bits as u16))?;
        bits >>= 16;
    }
    Ok(())
}
