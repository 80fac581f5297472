//! Converts a token to the form in which experts get it, BF16 or FP8, one warp's piece at a time.

use crate::chunk::{self, Chunk};
use gin_device::prelude::*;

const LARGEST_FP8: f32 = 448.0;
/// 2^-100, so that a group of zeros has a scale, and no quotient overflows.
const LEAST_PEAK: u32 = 27 << 23;

/// The lanes whose channels share a scale.
pub const LANES_PER_SCALE: usize = 8;

/// One lane's 16 channels of a piece. As BF16 they are two chunks. As FP8 they are the first chunk and
/// a scale.
#[derive(Clone, Copy, Default)]
pub struct Part<const FP8: bool> {
    chunks: [Chunk; 2],
    pub scale: f32,
}

impl<const FP8: bool> Part<FP8> {
    /// The place of a part's first chunk in a converted row. Neighbouring lanes have neighbouring
    /// chunks, so a second one is 32 further on.
    #[inline(always)]
    fn place(warp: Warp, piece: usize) -> usize {
        piece * if FP8 { 32 } else { 64 } + warp.member()
    }

    /// The place of a part's scale among those of its row.
    #[inline(always)]
    pub fn scale_place(warp: Warp, piece: usize) -> usize {
        Self::place(warp, piece) / LANES_PER_SCALE
    }

    /// Reads the calling lane's part of one of the caller's tokens. It has yet to be converted.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub fn read(warp: Warp, token: Buffer<Bf16>, piece: usize) -> Result<Self, Fatal> {
        let place = Self::place(warp, piece);
        let places = if FP8 { [2 * place, 2 * place + 1] } else { [place, place + 32] };
        Ok(Self { chunks: chunk::load_from_row(token, places)?, scale: 0.0 })
    }

    /// Converts what `read` gave. The whole warp calls this.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub fn convert(self, warp: Warp) -> Self {
        if !FP8 {
            return self;
        }
        let (chunk, scale) = quantise(warp, self.chunks[0], self.chunks[1]);
        Self { chunks: [chunk, Chunk::default()], scale }
    }

    /// Loads the calling lane's part of a row that has been converted already.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub fn load(
        warp: Warp,
        row: Buffer<Chunk>,
        scales: Buffer<f32>,
        piece: usize,
    ) -> Result<Self, Fatal> {
        let place = Self::place(warp, piece);
        let scale_place = Self::scale_place(warp, piece);
        let first = chunk::load(row, place)?;
        let second = if FP8 { Chunk::default() } else { chunk::load(row, place + 32)? };
        let scale = if FP8 && scale_place < scales.len() { scales.load(scale_place)? } else { 0.0 };
        Ok(Self { chunks: [first, second], scale })
    }

    /// Stores the part's chunks in `row`, as far as that goes.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub fn store(&self, warp: Warp, row: Buffer<Chunk>, piece: usize) -> Result<(), Fatal> {
        let place = Self::place(warp, piece);
        chunk::store(row, place, self.chunks[0])?;
        if !FP8 {
            chunk::store(row, place + 32, self.chunks[1])?;
        }
        Ok(())
    }
}

/// Sixteen values as FP8, and the scale that they share with the seven lanes beside them.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
fn quantise(warp: Warp, low: Chunk, high: Chunk) -> (Chunk, f32) {
    let low = low.widen();
    let high = high.widen();
    // Magnitudes order as their bits do, and a NaN then spoils its whole group on every backend.
    let mut peak = LEAST_PEAK;
    for at in 0..chunk::VALUES {
        peak = peak.max(low[at].abs().to_bits()).max(high[at].abs().to_bits());
    }
    for distance in [1, 2, 4] {
        peak = peak.max(warp.shuffle(peak, warp.member() ^ distance));
    }
    let peak = f32::from_bits(peak);
    let factor = LARGEST_FP8 / peak;
    let words =
        [pack(low, 0, factor), pack(low, 4, factor), pack(high, 0, factor), pack(high, 4, factor)];
    (Chunk(words), peak / LARGEST_FP8)
}

#[inline(always)]
fn pack(values: [f32; chunk::VALUES], first: usize, factor: f32) -> u32 {
    let byte = |at: usize| F8E4M3::from_f32(values[first + at] * factor).to_bits();
    u32::from_le_bytes([byte(0), byte(1), byte(2), byte(3)])
}
