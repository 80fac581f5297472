//! The layer's weights and inputs, and the same layer on the host in `f64`.

use gin_rt::device::Bf16;

/// The tokens of each rank.
pub const TOKENS: usize = 32;
pub const EXPERTS: usize = 8;
/// A token's channels. It is a multiple of 16, so that the rows of a dispatch have no padding.
pub const HIDDEN: usize = 64;
/// The channels between an expert's two products.
pub const INNER: usize = 96;

/// Random values with few significant bits. The scores are then exact, so the host picks the same
/// experts as the kernel.
fn random(seed: usize, len: usize, scale: f32) -> Vec<Bf16> {
    let mut random = fastrand::Rng::with_seed(seed as u64);
    (0..len).map(|_| Bf16::from_f32(f32::from(random.i8(-8..=8)) * scale)).collect()
}

/// The gating matrix, with a row for each expert.
pub fn router() -> Vec<Bf16> {
    random(0, EXPERTS * HIDDEN, 1.0 / 32.0)
}

/// An expert's first matrix, from `HIDDEN` to `INNER` channels.
pub fn up(expert: usize) -> Vec<Bf16> {
    random(3 * expert + 1, INNER * HIDDEN, 1.0 / 32.0)
}

/// An expert's second matrix, from `INNER` channels back to `HIDDEN`.
pub fn down(expert: usize) -> Vec<Bf16> {
    random(3 * expert + 2, HIDDEN * INNER, 1.0 / 32.0)
}

/// A rank's input.
pub fn tokens(rank: usize) -> Vec<Bf16> {
    random(3 * rank + 3, TOKENS * HIDDEN, 1.0 / 8.0)
}

fn to_f64(value: &Bf16) -> f64 {
    value.to_f32().into()
}

fn product(matrix: &[Bf16], vector: &[f64]) -> Vec<f64> {
    let dot = |row: &[Bf16]| row.iter().zip(vector).map(|(a, b)| to_f64(a) * b).sum();
    matrix.chunks(vector.len()).map(dot).collect()
}

/// The reference: the layer's output for one token.
pub fn layer(token: &[Bf16]) -> Vec<f64> {
    let token: Vec<_> = token.iter().map(to_f64).collect();
    // Each expert with its score, best first.
    let mut ranking: Vec<_> = product(&router(), &token).into_iter().enumerate().collect();
    ranking.sort_by(|a, b| b.1.total_cmp(&a.1));
    let total: f64 = ranking[..2].iter().map(|(_, score)| score.exp()).sum();

    let mut result = vec![0.0; HIDDEN];
    for &(expert, score) in &ranking[..2] {
        let mut inner = product(&up(expert), &token);
        // SiLU.
        for x in &mut inner {
            *x /= 1.0 + (-*x).exp();
        }
        for (sum, output) in result.iter_mut().zip(product(&down(expert), &inner)) {
            *sum += score.exp() / total * output;
        }
    }
    result
}

/// The largest difference, over the largest expected value. A NaN counts as the largest.
pub fn relative_error(found: &[Bf16], expected: &[f64]) -> f64 {
    let errors =
        found.iter().zip(expected).map(|(found, expected)| (to_f64(found) - expected).abs());
    let largest_error = errors.max_by(f64::total_cmp).unwrap_or(0.0);
    let largest_value = expected.iter().map(|value| value.abs()).fold(0.0, f64::max);
    largest_error / largest_value
}
