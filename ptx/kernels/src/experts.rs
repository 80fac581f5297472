//! Kernels that the MoE benchmark runs beside dispatch and combine: stand-in experts, and a plain
//! copy.

use bytemuck::{Pod, Zeroable};
use gin_device::prelude::*;

/// What a stand-in expert multiplies its tokens by.
#[inline(always)]
pub fn gain(expert: usize) -> f32 {
    (1 + expert % 5) as f32
}

/// The form of the rows that the experts get.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct RowFormat {
    /// The elements of a row.
    pub pitch: usize,
    /// The number of a row's ids, if it has any.
    pub topk: usize,
    /// The words of a row's scales. The elements are BF16 if there are none, and otherwise FP8.
    pub scale_words: usize,
    /// As the plan's `scale_stride`.
    pub scale_stride: usize,
    /// Non-zero if a word has four UE8M0 scales.
    pub is_packed: usize,
}

impl RowFormat {
    /// The scale of `channel`, in a row whose first word of `scales` is number `first`.
    #[inline(always)]
    fn scale(&self, scales: Buffer<u32>, first: usize, channel: usize) -> Result<f32, Fatal> {
        let group = channel / 128;
        if self.is_packed == 0 {
            return Ok(f32::from_bits(scales.load(first + group * self.scale_stride)?));
        }
        let word = scales.load(first + group / 4 * self.scale_stride)?;
        Ok(f32::from_bits((word >> (group % 4 * 8) & 0xff) << 23))
    }
}

/// Runs the stand-in experts, which multiply by their `gains`. If the rows have `ids` and `weights`, each
/// gets the weighted sum of its experts' outputs.
#[kernel(max_threads = 512)]
pub fn apply_gains(
    gin: Gin,
    format: RowFormat,
    gains: Buffer<f32>,
    counts: Buffer<u32>,
    offsets: Buffer<u32>,
    rows: Buffer<u8>,
    scales: Buffer<u32>,
    ids: Buffer<i32>,
    weights: Buffer<f32>,
    outputs: Buffer<Bf16>,
) -> Result<(), Fatal> {
    let block = gin.block();
    let RowFormat { pitch, topk, scale_words, scale_stride, .. } = format;
    for segment in 0..counts.len() {
        let start = offsets.load(segment)? as usize;
        let count = counts.load(segment)? as usize;
        for row in (start + block.index()..start + count).step_by(block.count().max(1)) {
            let gain = match ids.is_empty() {
                true => gains.load(segment)?,
                false => weighted_gain(gains, ids.chunk(row, topk)?, weights.chunk(row, topk)?)?,
            };
            let row_in_matrix = row % scale_stride.max(1);
            let first_scale = (row - row_in_matrix) * scale_words + row_in_matrix;
            for at in block.stride(pitch / 4).map(|piece| 4 * piece) {
                let (values, scale) = if scale_words == 0 {
                    (rows.cast()?.load_vector::<4>(row * pitch + at)?.map(Bf16::to_f32), 1.0)
                } else {
                    let scale = format.scale(scales, first_scale, at)?;
                    (rows.cast()?.load_vector(row * pitch + at)?.map(F8E4M3::to_f32), scale)
                };
                let output = |value| Bf16::from_f32(value * scale * gain);
                outputs.store_vector(row * pitch + at, values.map(output))?;
            }
        }
    }
    Ok(())
}

/// The sum of the weighted `gains` of one row's local `ids`.
#[inline(always)]
fn weighted_gain(gains: Buffer<f32>, ids: Buffer<i32>, weights: Buffer<f32>) -> Result<f32, Fatal> {
    let mut gain = 0.0;
    for choice in 0..ids.len() {
        if let Ok(expert) = usize::try_from(ids.load(choice)?) {
            gain += weights.load(choice)? * gains.load(expert)?;
        }
    }
    Ok(gain)
}

/// Each block copies `each` bytes. This is the floor of any kernel that moves memory.
#[kernel(max_threads = 1024)]
pub fn copy_bytes(gin: Gin, to: Buffer<u8>, from: Buffer<u8>, each: usize) -> Result<(), Fault> {
    let block = gin.block();
    block.copy(to.chunk(block.index(), each)?, from.chunk(block.index(), each)?)
}
