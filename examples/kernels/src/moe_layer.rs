//! What a MoE layer computes, around its dispatch and combine. The matrix products are simple, not fast.

use gin_device::prelude::*;

/// Picks each token's two best experts, and gives them the softmax of their scores as weights.
/// `router` has a row of `hidden` for each expert.
#[kernel]
pub fn gate(
    gin: Gin,
    tokens: Buffer<Bf16>,
    router: Buffer<Bf16>,
    hidden: usize,
    ids: Buffer<i32>,
    weights: Buffer<f32>,
) -> Result<(), Fatal> {
    for token in gin.thread().grid_stride(tokens.len() / hidden) {
        // Each is a score and its expert.
        let mut best = (f32::MIN, -1);
        let mut second = best;
        for expert in 0..router.len() / hidden {
            let score = dot(tokens.chunk(token, hidden)?, router.chunk(expert, hidden)?)?;
            if score > best.0 {
                second = best;
                best = (score, expert as i32);
            } else if score > second.0 {
                second = (score, expert as i32);
            }
        }
        // The softmax of two scores is the sigmoid of their difference.
        let weight = sigmoid(best.0 - second.0);
        ids.store_vector(2 * token, [best.1, second.1])?;
        weights.store_vector(2 * token, [weight, 1.0 - weight])?;
    }
    Ok(())
}

/// Multiplies each local expert's rows of `from` by its matrix, and applies SiLU unless `silu` is zero.
/// A matrix has a row of `inputs` for each of the `outputs`.
#[kernel]
pub fn grouped_linear(
    gin: Gin,
    to: Buffer<Bf16>,
    from: Buffer<Bf16>,
    matrices: Buffer<Bf16>,
    [inputs, outputs]: [usize; 2],
    silu: u32,
    offsets: Buffer<u32>,
    counts: Buffer<u32>,
) -> Result<(), Fatal> {
    // The host never learns how many rows an expert has, so it never has to wait for the dispatch.
    for expert in 0..counts.len() {
        let first = offsets.load(expert)? as usize;
        let count = counts.load(expert)? as usize;
        let matrix = matrices.chunk(expert, outputs * inputs)?;
        for index in gin.thread().grid_stride(count * outputs) {
            let row = first + index / outputs;
            let column = index % outputs;
            let sum = dot(from.chunk(row, inputs)?, matrix.chunk(column, inputs)?)?;
            let value = if silu != 0 { sum * sigmoid(sum) } else { sum };
            to.store(row * outputs + column, Bf16::from_f32(value))?;
        }
    }
    Ok(())
}

fn dot(a: Buffer<Bf16>, b: Buffer<Bf16>) -> Result<f32, Fatal> {
    let mut sum = 0.0;
    for index in 0..a.len() {
        sum += a.load(index)?.to_f32() * b.load(index)?.to_f32();
    }
    Ok(sum)
}

fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + math::exp(-x))
}
