//! Access to buffers of any alignment and length, sixteen bytes at a time.

use crate::spans::Span;
use bytemuck::{Pod, Zeroable, cast};
use gin_device::collective::{keep_rolled, opaque, rarely_reached};
use gin_device::prelude::*;

/// Reductions and packets work on vectors of this many bytes.
pub const VECTOR_BYTES: usize = size_of::<Vector>();

/// Sixteen bytes of numbers of any type.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(16))]
pub struct Vector([u64; 2]);

impl Vector {
    /// The same vector, given a `zero` that the compilers cannot see to be one. They would otherwise cut every
    /// vector into 16-bit pieces as it is loaded, whatever its type, and so wait for each load by itself.
    #[inline(always)]
    pub(crate) fn hidden(self, zero: u32) -> Self {
        let zeros = u64::from(zero) << 32 | u64::from(zero);
        Self([opaque(self.0[0] ^ zeros), opaque(self.0[1] ^ zeros)])
    }

    /// The bytes of `buffer` from `start` on, with zeros for those past its end.
    #[inline(always)]
    pub(crate) fn load(buffer: Buffer<u8>, start: u32) -> Result<Self, Fatal> {
        if let Some(whole) = whole_vector(buffer, start) {
            return Ok(whole.load(0)?);
        }
        let bytes = ragged_vector(buffer, start);
        Ok(cast(match bytes.cast::<u32>() {
            Ok(words) => load_units(words)?,
            Err(_) => load_units(bytes)?,
        }))
    }

    /// Stores those bytes that fit in `buffer` from `start` on.
    #[inline(always)]
    pub(crate) fn store(self, buffer: Buffer<u8>, start: u32) -> Result<(), Fatal> {
        if let Some(whole) = whole_vector(buffer, start) {
            return Ok(whole.store(0, self)?);
        }
        let bytes = ragged_vector(buffer, start);
        match bytes.cast::<u32>() {
            Ok(words) => store_units(words, cast(self), |bits| bits as u32),
            Err(_) => store_units(bytes, cast(self), |bits| bits as u8),
        }
    }
}

/// The vector at `start`, if it is aligned and not cut short.
#[inline(always)]
fn whole_vector(buffer: Buffer<u8>, start: u32) -> Option<Buffer<Vector>> {
    buffer.slice(start as usize..start as usize + VECTOR_BYTES).ok()?.cast().ok()
}

/// What `buffer` has of the vector at `start`.
#[inline(always)]
fn ragged_vector(buffer: Buffer<u8>, start: u32) -> Buffer<u8> {
    rarely_reached();
    // `opaque` keeps this arithmetic out of the usual path.
    Span { start: opaque(start.into()) as usize, len: VECTOR_BYTES }.of(buffer)
}

#[inline(always)]
fn load_units<T: Pod + Into<u128>>(units: Buffer<T>) -> Result<u128, Fatal> {
    let mut bits = 0;
    for index in (0..units.len()).rev() {
        keep_rolled();
        bits = bits << (8 * size_of::<T>()) | units.load(index)?.into();
    }
    Ok(bits)
}

#[inline(always)]
fn store_units<T: Pod>(
    units: Buffer<T>,
    mut bits: u128,
    lowest_unit: impl Fn(u128) -> T,
) -> Result<(), Fatal> {
    for index in 0..units.len() {
        keep_rolled();
        units.store(index, lowest_unit(bits))?;
        bits >>= 8 * size_of::<T>();
    }
    Ok(())
}
