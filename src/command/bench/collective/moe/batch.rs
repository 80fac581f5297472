//! One rank's tokens, and the check of the sums that they come back as.

use super::settings::Settings;
use crate::device::Bf16;
use gin_kernels::experts::gain;

/// One rank's input to a layer.
pub struct Batch {
    /// `hidden` channels for each token.
    pub tokens: Vec<Bf16>,
    /// `topk` experts for each token.
    pub ids: Vec<i32>,
    /// The weight of each of those experts.
    pub weights: Vec<f32>,
}

impl Batch {
    /// Each token goes to different experts, chosen at random by their popularity.
    pub fn new(settings: &Settings, seed: u64) -> Self {
        let Settings { tokens, hidden, topk, experts, .. } = *settings;
        let mut random = fastrand::Rng::with_seed(seed);
        let popularity: Vec<_> = (0..experts).map(|expert| settings.popularity(expert)).collect();
        let mut ids = Vec::new();
        for _ in 0..tokens {
            ids.extend(choose_experts(&popularity, topk, &mut random));
        }
        let mut channels = Vec::new();
        for _ in 0..tokens {
            for channel in 0..hidden {
                // Small integers, with a 7 in each group of 128, are exact in FP8.
                let value = if channel.is_multiple_of(128) { 7 } else { random.i8(-7..=7) };
                channels.push(Bf16::from_f32(value.into()));
            }
        }
        let weights = (0..tokens * topk).map(|_| 0.5 + random.f32()).collect();
        Self { tokens: channels, ids, weights }
    }

    /// The elements of `sums` that are further off than three roundings to BF16 can explain.
    pub fn count_wrong(&self, settings: &Settings, sums: &[Bf16]) -> u64 {
        let Settings { tokens, hidden, topk, .. } = *settings;
        let mut wrong = 0;
        for token in 0..tokens {
            // Each expert multiplies by its gain, so the layer multiplies a token by one factor.
            let choices = token * topk..(token + 1) * topk;
            let factor: f32 =
                choices.map(|choice| gain(self.ids[choice] as usize) * self.weights[choice]).sum();
            let channels = token * hidden..(token + 1) * hidden;
            for (value, sum) in self.tokens[channels.clone()].iter().zip(&sums[channels]) {
                let expected = value.to_f32() * factor;
                let is_close = (sum.to_f32() - expected).abs() <= expected.abs() / 80.0;
                wrong += u64::from(!is_close);
            }
        }
        wrong
    }
}

/// Draws `topk` experts without replacement. Each gets an exponentially distributed time, whose rate is its
/// popularity, and the earliest win.
fn choose_experts(popularity: &[f64], topk: usize, random: &mut fastrand::Rng) -> Vec<i32> {
    let mut race = Vec::new();
    for (expert, rate) in popularity.iter().enumerate() {
        race.push((-(1.0 - random.f64()).ln() / rate, expert as i32));
    }
    if topk < race.len() {
        race.select_nth_unstable_by(topk, |a, b| a.0.total_cmp(&b.0));
    }
    let mut chosen: Vec<_> = race[..topk].iter().map(|&(_, expert)| expert).collect();
    random.shuffle(&mut chosen);
    chosen
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::command::bench::flags::{MoeMode, MoeVariant};

    const ONE_TOKEN: Settings = Settings {
        tokens: 1,
        hidden: 1,
        topk: 2,
        experts: 9,
        skew: 0.0,
        mode: MoeMode::Decode,
        variant: MoeVariant::Plain,
        is_fp8: true,
        sms: None,
    };

    #[test]
    fn experts_are_chosen_as_often_as_their_skew_says() {
        for (skew, expected) in [(0.0, [3667, 3667, 3667]), (1.0, [6000, 3000, 2000])] {
            let settings = Settings { tokens: 11_000, topk: 1, experts: 3, skew, ..ONE_TOKEN };
            let ids = Batch::new(&settings, 0).ids;
            for (expert, expected) in expected.into_iter().enumerate() {
                let chosen = ids.iter().filter(|&&id| id == expert as i32).count();
                assert!(chosen.abs_diff(expected) < 200, "{chosen} for {expert} at skew {skew}");
            }
        }
    }

    #[test]
    fn a_sum_that_lacks_a_term_is_wrong() {
        let settings = ONE_TOKEN;
        let batch = Batch::new(&settings, 0);
        let term = |choice: usize| 7.0 * gain(batch.ids[choice] as usize) * batch.weights[choice];
        let wrong = |sum| batch.count_wrong(&settings, &[Bf16::from_f32(sum)]);
        assert_eq!([term(0) + term(1), term(0), f32::NAN].map(wrong), [0, 1, 1]);
    }
}
