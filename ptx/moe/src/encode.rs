//! Converts a token to the form in which experts get it, BF16 or FP8, one warp's piece at a time.

use crate::chunk::{self, Chunk};
use gin_device::prelude::*;

const LARGEST_FP8: f32 = 448.0;
/// 2^-100, so that a group of zeros has a scale, and no quotient overflows.
const LEAST_PEAK: u32 = 27 << 23;

/// A row in its final form. With BF16 it has no scales.
#[derive(Clone, Copy)]
pub struct Row {
    pub chunks: Buffer<Chunk>,
    pub scales: Buffer<f32>,
}

/// One lane's part of a piece: four chunks if it is `WIDE` and otherwise two, which only FP8 may be.
/// With FP8, some lanes also have a scale.
#[derive(Clone, Copy)]
pub struct Part<const FP8: bool, const WIDE: bool> {
    chunks: [Chunk; 4],
    scale: f32,
}

impl<const FP8: bool, const WIDE: bool> Part<FP8, WIDE> {
    const CHUNKS: usize = if WIDE { 4 } else { 2 };
    /// The channels of a piece.
    pub const PIECE: usize = 32 * Self::CHUNKS * if FP8 { 16 } else { 8 };

    /// The places of a part's chunks in a row. Neighbouring lanes have neighbouring chunks.
    #[inline(always)]
    fn places(warp: Warp, piece: usize) -> [usize; 4] {
        let first = piece * 32 * Self::CHUNKS + warp.member();
        [first, first + 32, first + 64, first + 96]
    }

    /// Where this lane's scale goes, if it has one. Eight lanes share each group of 128 channels.
    /// The first of them keeps the scale of their first chunks, the second that of their second
    /// chunks, and so on.
    #[inline(always)]
    fn scale_place(warp: Warp, piece: usize, row: Row) -> Option<usize> {
        let group = warp.member() / 8;
        let chunk = warp.member() % 8;
        let at = (piece * Self::CHUNKS + chunk) * 4 + group;
        (FP8 && chunk < Self::CHUNKS && at < row.scales.len()).then_some(at)
    }

    /// Reads and converts the calling lane's part of `piece`. The whole warp calls this.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub fn encode(warp: Warp, token: Buffer<Bf16>, piece: usize) -> Result<Self, Fatal> {
        let places = Self::places(warp, piece);
        if !FP8 {
            return Ok(Self { chunks: chunk::load_from_row(token, places)?, scale: 0.0 });
        }
        let [a, b, c, d] = places.map(|place| 2 * place);
        let low = chunk::load_from_row(token, [a, a + 1, b, b + 1])?;
        let high = if WIDE { chunk::load_from_row(token, [c, c + 1, d, d + 1])? } else { low };
        let a = quantise(warp, low[0], low[1]);
        let b = quantise(warp, low[2], low[3]);
        let (c, d) = match WIDE {
            true => (quantise(warp, high[0], high[1]), quantise(warp, high[2], high[3])),
            false => Default::default(),
        };
        let scale = match warp.member() % 8 {
            0 => a.1,
            1 => b.1,
            2 => c.1,
            _ => d.1,
        };
        Ok(Self { chunks: [a.0, b.0, c.0, d.0], scale })
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub fn load(warp: Warp, row: Row, piece: usize) -> Result<Self, Fatal> {
        let [a, b, c, d] = Self::places(warp, piece);
        let from = row.chunks;
        let mut chunks =
            [chunk::load(from, a)?, chunk::load(from, b)?, Chunk::default(), Chunk::default()];
        if WIDE {
            [chunks[2], chunks[3]] = [chunk::load(from, c)?, chunk::load(from, d)?];
        }
        let scale = match Self::scale_place(warp, piece, row) {
            Some(at) => row.scales.load(at)?,
            None => 0.0,
        };
        Ok(Self { chunks, scale })
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub fn store(&self, warp: Warp, row: Row, piece: usize) -> Result<(), Fatal> {
        let [a, b, c, d] = Self::places(warp, piece);
        chunk::store(row.chunks, a, self.chunks[0])?;
        chunk::store(row.chunks, b, self.chunks[1])?;
        if WIDE {
            chunk::store(row.chunks, c, self.chunks[2])?;
            chunk::store(row.chunks, d, self.chunks[3])?;
        }
        if let Some(at) = Self::scale_place(warp, piece, row) {
            row.scales.store(at, self.scale)?;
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
