//! Kernels that the MoE benchmark runs beside dispatch and combine: stand-in experts, and a plain
//! copy.

use gin_device::prelude::*;

/// What a stand-in expert multiplies its tokens by.
#[inline(always)]
pub fn gain(expert: usize) -> f32 {
    (1 + expert % 5) as f32
}

/// Runs the stand-in experts from number `first` on. Rows have `pitch` elements, which are FP8 if
/// there are `scales`.
#[kernel]
pub fn apply_gains(
    gin: Gin,
    first: usize,
    pitch: usize,
    counts: Buffer<u32>,
    offsets: Buffer<u32>,
    rows: Buffer<u8>,
    scales: Buffer<f32>,
    outputs: Buffer<Bf16>,
) -> Result<(), Fatal> {
    let block = gin.block();
    for expert in 0..counts.len() {
        let start = offsets.load(expert)? as usize;
        let count = counts.load(expert)? as usize;
        for row in (start + block.index()..start + count).step_by(block.count().max(1)) {
            for at in block.stride(pitch / 4).map(|piece| 4 * piece) {
                let (values, scale) = if scales.is_empty() {
                    (rows.cast()?.load_vector::<4>(row * pitch + at)?.map(Bf16::to_f32), 1.0)
                } else {
                    let scale = scales.load(row * pitch.div_ceil(128) + at / 128)?;
                    (rows.cast()?.load_vector(row * pitch + at)?.map(F8E4M3::to_f32), scale)
                };
                let output = |value| Bf16::from_f32(value * scale * gain(first + expert));
                outputs.store_vector(row * pitch + at, values.map(output))?;
            }
        }
    }
    Ok(())
}

/// Each block copies `each` bytes. This is the floor of any kernel that moves memory.
#[kernel(max_threads = 1024)]
pub fn copy_bytes(gin: Gin, to: Buffer<u8>, from: Buffer<u8>, each: usize) -> Result<(), Fault> {
    let block = gin.block();
    block.copy(to.chunk(block.index(), each)?, from.chunk(block.index(), each)?)
}
