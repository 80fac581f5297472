//! What a benchmark must provide.

use super::flags::Flags;
use super::report::Report;
use crate::{Communicator, Result};
use std::fmt::Debug;

/// A benchmark's entry in the catalog.
pub struct Benchmark {
    /// Its name, and then any other spellings of it.
    pub names: &'static [&'static str],
    /// Its line in the help.
    pub about: &'static str,
    /// The flags that it takes beyond those of every benchmark, without their dashes.
    pub flags: &'static [&'static str],
    /// The default number of timed rounds.
    pub iters: usize,
    /// What its count of wrong data counts: "bytes" or "elements".
    pub checked_unit: &'static str,
    /// Checks the flags and fills in their defaults, before any rank starts.
    pub prepare: fn(&Request) -> Result<Box<dyn Suite>>,
}

impl Benchmark {
    pub fn name(&self) -> &'static str {
        self.names[0]
    }
}

/// What the user asked for.
pub struct Request<'a> {
    pub flags: &'a Flags,
    pub ranks: usize,
    pub is_simulated: bool,
}

impl Request<'_> {
    /// The sizes in `--sizes`, if it was given.
    pub fn sizes(&self) -> Option<&[usize]> {
        self.flags.sizes.as_ref().map(|sizes| sizes.0.as_slice())
    }
}

/// How many times each measurement is repeated.
#[derive(Clone, Copy, Debug)]
pub struct Rounds {
    /// The rounds that come first, and whose times are discarded.
    pub warmup: usize,
    /// The timed rounds.
    pub iters: usize,
}

impl Rounds {
    pub fn total(self) -> usize {
        self.warmup + self.iters
    }
}

/// A benchmark with its settings, ready to run. The ranks compare its `Debug` text before they start.
pub trait Suite: Debug + Sync {
    /// Collective. Makes the data, times the work, checks the results, and adds rows to `report`.
    fn run(&self, comm: &Communicator, rounds: Rounds, report: &mut Report) -> Result<()>;
}
