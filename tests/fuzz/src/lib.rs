//! Seeded mutation fuzzing inside ordinary tests. Linking this crate installs a counting allocator.

mod mutate;

pub use mutate::framed;

use fastrand::Rng;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

const DEFAULT_ROUNDS: u64 = 20_000;

/// A fuzz target: a piece of code that is fed bad input, and the limits that it must keep.
pub struct Target {
    /// Its name in the report.
    pub name: &'static str,
    /// How slow a round is. The target runs `FUZZ_ROUNDS / cost` rounds, so that all targets take a
    /// similar time.
    pub cost: u64,
    /// The most heap that the code in one [`Case::measure`] may hold at once.
    pub max_bytes: u64,
    /// The percentage of rounds whose input must get past the code's first check. With fewer, the
    /// fuzzing would be too shallow.
    pub least_percent: u64,
}

/// The state of one round, whose seed is its number.
pub struct Case {
    /// The source of the round's random choices.
    pub random: Rng,
    /// The most heap that any `measure` of this round has seen.
    peak_bytes: Option<u64>,
    /// The last valid message, for splicing.
    donor: Vec<u8>,
}

/// Runs `code`. Returns its result, and the most heap that it held at once on this thread.
pub fn peak_of<T>(code: impl FnOnce() -> T) -> (T, u64) {
    let mut result = None;
    let peak = allocation_counter::measure(|| result = Some(code())).bytes_max;
    (result.expect("the code has run"), peak)
}

impl Case {
    fn new(seed: u64) -> Self {
        Self { random: Rng::with_seed(seed), peak_bytes: None, donor: Vec::new() }
    }

    /// Runs the code under test, and counts what it allocates on this thread.
    pub fn measure<T>(&mut self, code: impl FnOnce() -> T) -> T {
        let (result, peak) = peak_of(code);
        self.peak_bytes = self.peak_bytes.max(Some(peak));
        result
    }

    /// A new case, seeded from this one, for another thread to use.
    pub fn fork(&mut self) -> Self {
        Self::new(self.random.u64(..))
    }

    /// Returns true with a probability of one in `times`.
    pub fn one_in(&mut self, times: u32) -> bool {
        self.random.u32(..times) == 0
    }

    /// A random one of `choices`.
    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())].clone()
    }
}

impl Target {
    /// Runs all the rounds. `round` returns whether its input got past the first check.
    pub fn run(&self, mut round: impl FnMut(&mut Case) -> bool) {
        let Self { name, max_bytes, least_percent, .. } = *self;
        let requested = std::env::var("FUZZ_ROUNDS")
            .map_or(DEFAULT_ROUNDS, |text| text.parse().expect("FUZZ_ROUNDS takes a number"));
        // With fewer than 100 rounds, the percentage would be down to chance.
        let rounds = (requested / self.cost).max(100);
        let mut accepted = 0;
        let mut peak = 0;
        for seed in 0..rounds {
            let mut case = Case::new(seed);
            let passed = catch_unwind(AssertUnwindSafe(|| round(&mut case)));
            accepted += u64::from(passed.unwrap_or_else(|panic| {
                eprintln!("{name}: round {seed} failed");
                resume_unwind(panic)
            }));
            let bytes = case.peak_bytes.expect("every round measures something");
            assert!(bytes <= max_bytes, "{name}: round {seed} held {bytes} of {max_bytes} bytes");
            peak = peak.max(bytes);
        }
        let percent = accepted * 100 / rounds;
        println!("{name}: {rounds} rounds, {percent}% past the first check, at most {peak} bytes");
        assert!(percent >= least_percent, "{name}: too few inputs got past the first check");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TARGET: Target = Target { name: "t", cost: u64::MAX, max_bytes: 999, least_percent: 1 };

    #[test]
    #[should_panic(expected = "held 1000 of 999 bytes")]
    fn memory_counts_even_if_it_is_freed_again() {
        TARGET.run(|case| case.measure(|| std::hint::black_box(vec![0u8; 1000]).is_empty()));
    }

    #[test]
    #[should_panic(expected = "too few inputs")]
    fn a_target_that_refuses_everything_fails() {
        TARGET.run(|case| case.measure(|| false));
    }
}
