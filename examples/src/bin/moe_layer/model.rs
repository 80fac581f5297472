//! The layer's weights and inputs, and the same layer on the host in `f64`.

use gin_rt::device::Bf16;

pub const TOKENS: usize = 32;
pub const EXPERTS: usize = 8;
/// A multiple of 16, so that the rows of a dispatch have no padding.
pub const HIDDEN: usize = 64;
pub const INNER: usize = 96;

/// Values of a few bits, so that scores are exact and the host picks the same experts as the kernel.
fn random(seed: usize, len: usize, scale: f32) -> Vec<Bf16> {
    let mut random = fastrand::Rng::with_seed(seed as u64);
    (0..len).map(|_| Bf16::from_f32(f32::from(random.i8(-8..=8)) * scale)).collect()
}

pub fn router() -> Vec<Bf16> {
    random(0, EXPERTS * HIDDEN, 1.0 / 32.0)
}

pub fn up(expert: usize) -> Vec<Bf16> {
    random(3 * expert + 1, INNER * HIDDEN, 1.0 / 32.0)
}

pub fn down(expert: usize) -> Vec<Bf16> {
    random(3 * expert + 2, HIDDEN * INNER, 1.0 / 32.0)
}

pub fn tokens(rank: usize) -> Vec<Bf16> {
    random(3 * rank + 3, TOKENS * HIDDEN, 1.0 / 8.0)
}

fn wide(value: &Bf16) -> f64 {
    value.to_f32().into()
}

fn product(matrix: &[Bf16], vector: &[f64]) -> Vec<f64> {
    let dot = |row: &[Bf16]| row.iter().zip(vector).map(|(a, b)| wide(a) * b).sum();
    matrix.chunks(vector.len()).map(dot).collect()
}

/// What the layer makes of one token.
pub fn layer(token: &[Bf16]) -> Vec<f64> {
    let token = Vec::from_iter(token.iter().map(wide));
    let mut ranking = Vec::from_iter(product(&router(), &token).into_iter().enumerate());
    ranking.sort_by(|a, b| b.1.total_cmp(&a.1));
    let total: f64 = ranking[..2].iter().map(|(_, score)| score.exp()).sum();

    let mut result = vec![0.0; HIDDEN];
    for &(expert, score) in &ranking[..2] {
        let mut inner = product(&up(expert), &token);
        for x in inner.iter_mut() {
            *x /= 1.0 + (-*x).exp();
        }
        for (sum, output) in result.iter_mut().zip(product(&down(expert), &inner)) {
            *sum += score.exp() / total * output;
        }
    }
    result
}

/// The largest difference, over the largest expected value. A NaN counts as the largest.
pub fn relative_error(found: Vec<Bf16>, expected: Vec<f64>) -> f64 {
    let errors = found.iter().zip(&expected).map(|(found, expected)| wide(found) - expected);
    let largest = |values: Vec<f64>| values.into_iter().map(f64::abs).max_by(f64::total_cmp);
    largest(errors.collect()).unwrap_or(0.0) / largest(expected).unwrap_or(1.0)
}
