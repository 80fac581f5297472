//! What a MoE layer computes, one token at a time, with none of the product's arithmetic.

use half::bf16;

/// One member's arguments in one step.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    pub tokens: Vec<Vec<f32>>,
    pub ids: Vec<Vec<i32>>,
    pub weights: Vec<Vec<f32>>,
}

pub fn round(value: f32) -> f32 {
    bf16::from_f32(value).to_f32()
}

pub fn e4m3(bits: u8) -> f32 {
    let exponent = i32::from(bits >> 3 & 15);
    let mantissa = f32::from(bits & 7);
    let magnitude = match exponent {
        0 => mantissa / 512.0,
        _ => (8.0 + mantissa) * 2f32.powi(exponent - 10),
    };
    if bits < 128 { magnitude } else { -magnitude }
}

/// The nearest finite E4M3 value, and the even one of two.
pub fn nearest_e4m3(value: f32) -> f32 {
    let step = 2f32.powi((value.abs().to_bits() >> 23).max(121) as i32 - 130);
    ((value / step).round_ties_even() * step).clamp(-448.0, 448.0)
}

/// A token as its experts see it.
pub fn as_received(token: &[f32], is_fp8: bool) -> Vec<f32> {
    let group = |values: &[f32]| {
        let peak = values.iter().fold(2f32.powi(-100), |peak, value| peak.max(value.abs()));
        Vec::from_iter(
            values.iter().map(|value| nearest_e4m3(value * (448.0 / peak)) * (peak / 448.0)),
        )
    };
    if is_fp8 { token.chunks(128).flat_map(group).collect() } else { token.to_vec() }
}

/// Each expert's member. The first members get one more.
pub fn homes(experts: usize, members: usize) -> Vec<usize> {
    let mut homes: Vec<_> = (0..experts).map(|expert| expert % members).collect();
    homes.sort_unstable();
    homes
}

/// The weighted sum of `terms`, each with the node at which it is summed first, if there is one.
pub fn sum(hidden: usize, terms: &[(Option<usize>, f32, Vec<f32>)]) -> Vec<f32> {
    let channel = |at: usize| {
        let add = |sum, (_, weight, row): &(_, f32, Vec<f32>)| weight.mul_add(row[at], sum);
        let mut sum = 0.0;
        for (choice, term) in terms.iter().enumerate() {
            if term.0.is_none() {
                sum = add(sum, term);
            } else if terms[..choice].iter().all(|earlier| earlier.0 != term.0) {
                sum += round(terms.iter().filter(|other| other.0 == term.0).fold(0.0, add));
            }
        }
        round(sum)
    };
    (0..hidden).map(channel).collect()
}
