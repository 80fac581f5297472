//! The form of an FP8 row's scales, and where they lie.

use crate::chunk;
use crate::divisor::Divisor;
use crate::indices::{Share, every, row_start};
use bytemuck::{Pod, Zeroable};
use gin_device::collective::rarely_reached;
use gin_device::prelude::*;

/// The channels that share a scale.
pub const SCALE_GROUP: usize = 128;

/// The rows that a warp transposes at a time, whose words fill a 32-byte sector of each column.
const TILE_ROWS: usize = 8;
/// The columns that its lanes take in one load.
const TILE_COLUMNS: usize = 32 / TILE_ROWS;
/// The loads that a lane has under way at once.
const LOADS: usize = 16;

/// The values of [`ScaleLayout::format`].
pub mod format {
    /// Each word is a scale.
    pub const F32: u32 = 0;
    /// Each word is a scale that is a power of two.
    pub const POWER_OF_TWO: u32 = 1;
    /// Each word has the exponents of four such scales, with the first in its lowest byte.
    pub const UE8M0: u32 = 2;
}

/// The layout of the received rows' scales. They are a series of column-major matrices of 32-bit words.
/// Where each matrix has one row, that is the same as row-major.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct ScaleLayout {
    pub(crate) format: u32,
    /// A word belongs to 2 to the power of this many of a warp's lanes, which have 16 channels each.
    pub(crate) lane_shift: u32,
    /// The words of a row. There are none in BF16.
    pub(crate) words: u32,
    /// The distance from a row's first word to just past its last.
    pub(crate) span: u32,
    /// The rows of a matrix, which is also the distance between a row's words.
    pub(crate) matrix_rows: Divisor,
}

impl ScaleLayout {
    /// For rows with that many scaled `channels`. The host keeps the number of all words below 2^31.
    pub fn new(format: u32, channels: usize, matrix_rows: usize) -> Self {
        let channels_per_word = SCALE_GROUP * if format == format::UE8M0 { 4 } else { 1 };
        let words = channels.div_ceil(channels_per_word);
        Self {
            format,
            lane_shift: (channels_per_word / 16).ilog2(),
            words: words as u32,
            span: words.checked_sub(1).map_or(0, |last| last * matrix_rows + 1) as u32,
            matrix_rows: Divisor::new(matrix_rows),
        }
    }

    #[inline(always)]
    pub fn words(&self) -> usize {
        self.words as usize
    }

    /// The distance between a row's words.
    #[inline(always)]
    pub fn stride(&self) -> usize {
        self.matrix_rows.get()
    }

    /// The part of `scales` from the first word of `row` to its last.
    #[inline(always)]
    #[track_caller]
    pub(crate) fn span_of(&self, scales: Buffer<f32>, row: u32) -> Result<Buffer<f32>, Fatal> {
        let mut start = row_start(row, self.words());
        if self.stride() != 1 {
            rarely_reached();
            let row_in_matrix = self.matrix_rows.divide(row as usize).1;
            start = row_start(row - row_in_matrix as u32, self.words()) + row_in_matrix;
        }
        Ok(scales.slice(start..start + self.span as usize)?)
    }
}

/// The calling warp copies the `words` of its `share` of the rows from `by_row` to `by_column`, whose columns are
/// `stride` apart. In prefill, senders do not write the columns themselves, since those outgrow a GPU's cache and its
/// memory is slow to take parts of a sector.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
pub(crate) fn transpose(
    warp: Warp,
    share: Share,
    [rows, words, stride]: [usize; 3],
    by_row: Buffer<f32>,
    by_column: Buffer<f32>,
) -> Result<(), Fatal> {
    let lane = warp.member();
    for row in every(share.index * TILE_ROWS + lane % TILE_ROWS, share.count * TILE_ROWS, rows) {
        let from = by_row.chunk(row, words)?;
        let to = by_column.slice(row..)?;
        for first in every(lane / TILE_ROWS, LOADS * TILE_COLUMNS, words) {
            let mut loaded = [0.0; LOADS];
            for (turn, word) in loaded.iter_mut().enumerate() {
                *word = chunk::load(from, first + turn * TILE_COLUMNS)?;
            }
            for (turn, word) in loaded.into_iter().enumerate() {
                chunk::store(to, row_start((first + turn * TILE_COLUMNS) as u32, stride), word)?;
            }
        }
    }
    Ok(())
}
