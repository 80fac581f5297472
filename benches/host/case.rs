//! What a microbenchmark provides.

use gin_rt::Result;
use std::time::Duration;

/// One microbenchmark.
pub struct Case {
    pub name: String,
    /// The puts or allgathers in one iteration, from which criterion reports a rate.
    pub operations: u64,
    /// Sets up, runs that many iterations and checks their data. Returns the time of the measured part alone.
    pub time: Box<dyn Fn(u64) -> Result<Duration>>,
}

impl Case {
    /// Times `iterations`, and panics if anything fails or any data is wrong.
    pub fn run(&self, iterations: u64) -> Duration {
        (self.time)(iterations).unwrap_or_else(|error| panic!("{}: {error}", self.name))
    }
}
