//! One rank's tokens, and the sums that they must come back as.

use super::Settings;
use gin_kernels::experts::gain;
use gin_rt::device::Bf16;

pub struct Batch {
    pub tokens: Vec<Bf16>,
    pub ids: Vec<i32>,
    pub weights: Vec<f32>,
}

impl Batch {
    /// Each token goes to different experts, chosen evenly at random.
    pub fn new(&Settings { tokens, hidden, topk, experts, .. }: &Settings, seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let ids = (0..tokens).flat_map(|_| {
            let mut chosen = random.choose_multiple(0..experts as i32, topk);
            random.shuffle(&mut chosen);
            chosen
        });
        let ids = ids.collect();
        // Small integers, with a 7 in each group of 128, are exact in FP8.
        let value =
            |index: usize| if (index % hidden).is_multiple_of(128) { 7 } else { random.i8(-7..=7) };
        let values =
            (0..tokens * hidden).map(value).map(|value| Bf16::from_f32(value.into())).collect();
        Self {
            tokens: values,
            ids,
            weights: (0..tokens * topk).map(|_| 0.5 + random.f32()).collect(),
        }
    }

    /// The elements of `sums` that rounding to BF16, at most three times, cannot explain.
    pub fn wrong(&self, &Settings { hidden, topk, .. }: &Settings, sums: &[Bf16]) -> u64 {
        let rows = self.tokens.chunks(hidden).zip(sums.chunks(hidden));
        let wrong = rows.zip(self.ids.chunks(topk).zip(self.weights.chunks(topk))).map(
            |((token, sum), (ids, weights))| {
                let factor: f32 =
                    ids.iter().zip(weights).map(|(&id, weight)| gain(id as usize) * weight).sum();
                let is_close =
                    |expected: f32, got: f32| (got - expected).abs() <= expected.abs() / 80.0;
                token
                    .iter()
                    .zip(sum)
                    .filter(|(value, got)| !is_close(value.to_f32() * factor, got.to_f32()))
                    .count()
            },
        );
        wrong.sum::<usize>() as u64
    }
}

#[test]
fn a_sum_that_lacks_a_term_is_wrong() {
    let mode = super::Mode::Decode;
    let settings =
        Settings { tokens: 1, hidden: 1, topk: 2, experts: 9, mode, is_fp8: true, sms: None };
    let batch = Batch::new(&settings, 0);
    let [first, second] = [0, 1].map(|at| 7.0 * gain(batch.ids[at] as usize) * batch.weights[at]);
    let wrong = |sum| batch.wrong(&settings, &[Bf16::from_f32(sum)]);
    assert_eq!([first + second, first, f32::NAN].map(wrong), [0, 1, 1]);
}
