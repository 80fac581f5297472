//! The kernel that copies what a dispatch has delivered to the caller's own buffers.

use crate::chunk::{self, Chunk};
use crate::ids::NO_EXPERT;
use crate::indices::{every, row_start};
use crate::plan::{NONE, code};
use crate::scales::ScaleLayout;
use bytemuck::{Pod, Zeroable};
use gin_device::prelude::*;

/// The sizes of a copy.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct CopyShape {
    /// The rows of the caller's buffers.
    pub rows: usize,
    /// The bytes of one of the caller's rows.
    pub row_bytes: usize,
    /// The bytes of one of the plan's rows.
    pub pitch_bytes: usize,
    /// The weights of a row, and by rank also its ids.
    pub labels: usize,
    /// In the caller's scales, the distance between two rows.
    pub scale_row_stride: usize,
    /// In the caller's scales, the distance between a row's words.
    pub scale_word_stride: usize,
    /// Non-zero if the tokens and scales of unused rows become zeros.
    pub zeroes_unused: usize,
    /// The layout of the plan's scales.
    pub scales: ScaleLayout,
}

/// The arrays that have an entry for each row. Those that are not copied are empty.
#[derive(Clone, Copy)]
struct Rows<Id> {
    tokens: Buffer<u8>,
    scales: Buffer<f32>,
    ids: Buffer<Id>,
    weights: Buffer<f32>,
    origins: Buffer<[u32; 2]>,
}

/// Each warp takes a row at a time. The used rows are those that `counts` and `offsets` include.
#[kernel(max_threads = 512)]
pub fn moe_copy_rows(
    gin: Gin,
    shape: CopyShape,
    counts: Buffer<u32>,
    offsets: Buffer<u32>,
    expert_counts: Buffer<u32>,
    tokens: Buffer<u8>,
    scales: Buffer<f32>,
    ids: Buffer<i32>,
    weights: Buffer<f32>,
    origins: Buffer<[u32; 2]>,
    to_tokens: Buffer<u8>,
    to_scales: Buffer<f32>,
    to_ids: Buffer<i64>,
    to_weights: Buffer<f32>,
    to_origins: Buffer<[u32; 2]>,
    to_ends: Buffer<u32>,
    to_expert_counts: Buffer<u32>,
) -> Result<(), Fatal> {
    let thread = gin.thread();
    for segment in thread.grid_stride(counts.len()) {
        let count = counts.load(segment)?;
        let end = offsets.load(segment)? + count;
        chunk::store(to_ends, segment, end)?;
        if count != 0 && end as usize > shape.rows {
            let text = "the received rows reach row {}, but their copy has room for {}";
            gin.report(code::OVERFLOW, text, [end as usize, shape.rows]);
        }
    }
    for expert in thread.grid_stride(expert_counts.len()) {
        chunk::store(to_expert_counts, expert, expert_counts.load(expert)?)?;
    }

    let from = Rows { tokens, scales, ids, weights, origins };
    let to = Rows {
        tokens: to_tokens,
        scales: to_scales,
        ids: to_ids,
        weights: to_weights,
        origins: to_origins,
    };
    let warp = gin.warp();
    for row in every(warp.index(), warp.count(), shape.rows) {
        let mut is_in_segment = false;
        for segment in every(warp.member(), 32, counts.len()) {
            let place = (row as u32).wrapping_sub(offsets.load(segment)?);
            is_in_segment |= place < counts.load(segment)?;
        }
        let is_used = warp.ballot(is_in_segment) != 0;
        copy_labels(warp, &shape, &from, &to, row, is_used)?;
        if is_used || shape.zeroes_unused != 0 {
            copy_scales(warp, &shape, &from, &to, row, is_used)?;
            copy_token(warp, &shape, &from, &to, row, is_used)?;
        }
    }
    Ok(())
}

/// An unused row gets no ids, no weights and no origin.
#[inline(always)]
fn copy_labels(
    warp: Warp,
    shape: &CopyShape,
    from: &Rows<i32>,
    to: &Rows<i64>,
    row: usize,
    is_used: bool,
) -> Result<(), Fatal> {
    let first = row_start(row as u32, shape.labels);
    for label in every(warp.member(), 32, shape.labels) {
        let at = first + label;
        let id = if is_used { chunk::load(from.ids, at)? } else { NO_EXPERT };
        let weight = if is_used { chunk::load(from.weights, at)? } else { 0.0 };
        chunk::store(to.ids, at, id.into())?;
        chunk::store(to.weights, at, weight)?;
    }
    if warp.member() == 0 {
        chunk::store(to.origins, row, if is_used { from.origins.load(row)? } else { [NONE; 2] })?;
    }
    Ok(())
}

#[inline(always)]
fn copy_scales(
    warp: Warp,
    shape: &CopyShape,
    from: &Rows<i32>,
    to: &Rows<i64>,
    row: usize,
    is_used: bool,
) -> Result<(), Fatal> {
    let layout = &shape.scales;
    let mut words = from.scales.slice(..0)?;
    if is_used {
        words = layout.span_of(from.scales, row as u32)?;
    }
    let first = row_start(row as u32, shape.scale_row_stride);
    for word in every(warp.member(), 32, layout.words()) {
        let value = chunk::load(words, row_start(word as u32, layout.stride()))?;
        chunk::store(to.scales, first + row_start(word as u32, shape.scale_word_stride), value)?;
    }
    Ok(())
}

#[inline(always)]
fn copy_token(
    warp: Warp,
    shape: &CopyShape,
    from: &Rows<i32>,
    to: &Rows<i64>,
    row: usize,
    is_used: bool,
) -> Result<(), Fatal> {
    let to = to.tokens.chunk(row, shape.row_bytes)?;
    let from = if is_used { from.tokens.chunk(row, shape.pitch_bytes)? } else { to.slice(..0)? };
    if !shape.row_bytes.is_multiple_of(size_of::<Chunk>()) {
        for at in every(warp.member(), 32, to.len()) {
            to.store(at, chunk::load(from, at)?)?;
        }
    } else if is_used {
        chunk::copy_row::<7>(warp, to.cast()?, from.cast()?)?;
    } else {
        let to = to.cast()?;
        for at in every(warp.member(), 32, to.len()) {
            to.store(at, Chunk::default())?;
        }
    }
    Ok(())
}
