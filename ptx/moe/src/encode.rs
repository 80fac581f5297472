//! Converts a token to the form in which experts get it, BF16 or FP8, one warp's piece at a time.

use crate::chunk::{self, Chunk};
use crate::indices::row_start;
use crate::plan::Shape;
use crate::scales::{ScaleLayout, format};
use gin_device::collective::rarely_reached;
use gin_device::prelude::*;

const LARGEST_FP8: f32 = 448.0;
/// 2^-100, so that a group of zeros has a scale, and no quotient overflows.
const LEAST_PEAK: u32 = 27 << 23;

/// The lanes whose channels share a scale.
const LANES_PER_SCALE: usize = 8;
const ONE: u32 = 1f32.to_bits();
const MANTISSA: u32 = (1 << 23) - 1;

/// Consecutive tokens in the form in which they are staged and cross the network: each token's row, and then its
/// scales, padded to a whole chunk.
#[derive(Clone, Copy)]
pub struct Records(pub Buffer<Chunk>);

impl Records {
    #[inline(always)]
    pub fn row(self, shape: &Shape, token: usize) -> Result<Buffer<Chunk>, Fatal> {
        let start = Self::start(shape, token) as usize;
        Ok(self.0.slice(start..start + shape.row_chunks as usize)?)
    }

    #[inline(always)]
    pub fn scales(self, shape: &Shape, token: usize) -> Result<Buffer<f32>, Fatal> {
        let start = 4 * (Self::start(shape, token) as usize + shape.row_chunks as usize);
        Ok(self.0.cast()?.slice(start..start + shape.scales.words())?)
    }

    /// A batch has fewer than 2^32 chunks.
    #[inline(always)]
    fn start(shape: &Shape, token: usize) -> u32 {
        token as u32 * (shape.record as u32 / size_of::<Chunk>() as u32)
    }
}

/// One lane's 16 channels of a piece. As BF16 they are two chunks. As FP8 they are the first chunk and
/// the word that has their scale.
#[derive(Clone, Copy, Default)]
pub struct Part<const FP8: bool> {
    chunks: [Chunk; 2],
    scale: f32,
}

impl<const FP8: bool> Part<FP8> {
    /// The place of a part's first chunk in a converted row. Neighbouring lanes have neighbouring
    /// chunks, so a second one is 32 further on.
    #[inline(always)]
    fn place(warp: Warp, piece: usize) -> usize {
        (piece as u32 * if FP8 { 32 } else { 64 } + warp.member() as u32) as usize
    }

    /// The place of a part's word of scales among those of its row.
    #[inline(always)]
    fn scale_place(warp: Warp, layout: &ScaleLayout, piece: usize) -> u32 {
        Self::place(warp, piece) as u32 >> layout.lane_shift
    }

    /// Reads the calling lane's part of one of the caller's BF16 tokens. It has yet to be converted.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub fn read(warp: Warp, token: Buffer<u8>, piece: usize) -> Result<Self, Fatal> {
        let place = Self::place(warp, piece);
        let places = if FP8 {
            [2 * place, 2 * place + 1].map(|it| it as u32 as usize)
        } else {
            [place, place + 32]
        };
        Ok(Self { chunks: chunk::load_from_row(token, places)?, scale: 0.0 })
    }

    /// Converts what `read` gave. The whole warp calls this.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub fn convert(self, warp: Warp, layout: &ScaleLayout) -> Self {
        if !FP8 {
            return self;
        }
        let (chunk, scale) = quantise(warp, layout.format, self.chunks[0], self.chunks[1]);
        Self { chunks: [chunk, Chunk::default()], scale }
    }

    /// Reads the calling lane's part of one of the caller's FP8 tokens, whose words of `scales` are `stride` apart.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub fn read_fp8(
        warp: Warp,
        token: Buffer<u8>,
        scales: Buffer<f32>,
        stride: usize,
        layout: &ScaleLayout,
        piece: usize,
    ) -> Result<Self, Fatal> {
        let beyond_any_row = u32::MAX as usize;
        let chunks = chunk::load_from_row(token, [Self::place(warp, piece), beyond_any_row])?;
        let word = Self::scale_place(warp, layout, piece);
        let scale = if word < layout.words { scales.load(row_start(word, stride))? } else { 0.0 };
        Ok(Self { chunks, scale })
    }

    /// Stores the part in the record of a `token`.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub fn store(
        &self,
        warp: Warp,
        shape: &Shape,
        records: Records,
        token: usize,
        piece: usize,
    ) -> Result<(), Fatal> {
        let place = Self::place(warp, piece) as u32;
        let start = Records::start(shape, token);
        if place < shape.row_chunks {
            records.0.store((start + place) as usize, self.chunks[0])?;
        }
        if !FP8 && place + 32 < shape.row_chunks {
            records.0.store((start + place + 32) as usize, self.chunks[1])?;
        }
        // Of the lanes that share a word, the first stores it.
        let word = Self::scale_place(warp, &shape.scales, piece);
        if FP8 & (word << shape.scales.lane_shift == place) & (word < shape.scales.words) {
            let index = 4 * (start + shape.row_chunks) + word;
            records.0.cast()?.store(index as usize, self.scale)?;
        }
        Ok(())
    }
}

/// Sixteen values as FP8, and the word with the scale that they share with the seven lanes beside them.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
fn quantise(warp: Warp, scale_format: u32, low: Chunk, high: Chunk) -> (Chunk, f32) {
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
    let (factor, scale) = if scale_format == format::F32 {
        let peak = f32::from_bits(peak);
        (LARGEST_FP8 / peak, peak / LARGEST_FP8)
    } else {
        rarely_reached();
        power_of_two_scale(warp, scale_format, peak)
    };
    let words =
        [pack(low, 0, factor), pack(low, 4, factor), pack(high, 0, factor), pack(high, 4, factor)];
    (Chunk(words), scale)
}

/// The reciprocal of the least power of two that scales the bits `peak` to at most 448, and the word that
/// has that scale.
#[inline(always)]
fn power_of_two_scale(warp: Warp, scale_format: u32, peak: u32) -> (f32, f32) {
    // Subtracting bits subtracts the exponents, and borrows one if the peak's mantissa is the smaller.
    let scale = (peak - (LARGEST_FP8.to_bits() - ONE) + MANTISSA) & !MANTISSA;
    let mut word = scale;
    if scale_format == format::UE8M0 {
        word = scale >> 23 << (warp.member() / LANES_PER_SCALE * 8);
        for distance in [8, 16] {
            word |= warp.shuffle(word, warp.member() ^ distance);
        }
    }
    (f32::from_bits(2 * ONE - scale), f32::from_bits(word))
}

#[inline(always)]
fn pack(values: [f32; chunk::VALUES], first: usize, factor: f32) -> u32 {
    let low = F8E4M3::pair_from_f32(values[first] * factor, values[first + 1] * factor);
    let high = F8E4M3::pair_from_f32(values[first + 2] * factor, values[first + 3] * factor);
    u32::from(low) | u32::from(high) << 16
}
