//! Converts a token to the form in which experts get it, BF16 or FP8, one warp's piece at a time.

use crate::chunk::{self, Chunk};
use crate::plan::{Shape, rarely_reached, row_start};
use crate::scales::{ScaleLayout, format};
use gin_device::prelude::*;

const LARGEST_FP8: f32 = 448.0;
/// 2^-100, so that a group of zeros has a scale, and no quotient overflows.
const LEAST_PEAK: u32 = 27 << 23;

/// The lanes whose channels share a scale.
const LANES_PER_SCALE: usize = 8;
const ONE: u32 = 1f32.to_bits();
const MANTISSA: u32 = (1 << 23) - 1;

/// A token in the form in which it is staged and crosses the network.
#[derive(Clone, Copy)]
pub struct Record {
    pub row: Buffer<Chunk>,
    /// The words of its scales, padded to a whole chunk.
    pub scales: Buffer<f32>,
}

impl Record {
    /// Record number `index` of `records`.
    #[inline(always)]
    pub fn of(shape: &Shape, records: Buffer<Chunk>, index: usize) -> Result<Self, Fatal> {
        let len = shape.record as u32 as usize / size_of::<Chunk>();
        let start = row_start(index as u32, len);
        let record = records.slice(start..start + len)?;
        let row_chunks = shape.row_chunks as usize;
        Ok(Self { row: record.slice(..row_chunks)?, scales: record.slice(row_chunks..)?.cast()? })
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
        let places = if FP8 { [2 * place, 2 * place + 1] } else { [place, place + 32] };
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

    /// Stores the part in a token's `record`.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub fn store(
        &self,
        warp: Warp,
        record: Record,
        layout: &ScaleLayout,
        piece: usize,
    ) -> Result<(), Fatal> {
        let place = Self::place(warp, piece);
        chunk::store(record.row, place, self.chunks[0])?;
        if !FP8 {
            chunk::store(record.row, place + 32, self.chunks[1])?;
        } else if warp.member() & (layout.lanes() - 1) == 0 {
            chunk::store(
                record.scales,
                Self::scale_place(warp, layout, piece) as usize,
                self.scale,
            )?;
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
