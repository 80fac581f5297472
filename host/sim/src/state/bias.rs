//! The seeded choices that make a run hostile.

use fastrand::Rng;
use std::ops::Range;

/// Long enough for the other ranks to run whole rounds ahead.
const MAX_STALL_NS: u64 = 200_000;

/// Who is held up, again and again, in one run.
#[derive(Clone, Copy)]
enum Starved {
    Nobody,
    Process(usize),
    /// About one warp in four, which this number picks.
    Warps(u64),
    /// Any thread, now and then.
    Anyone,
}

pub struct SchedulingBias {
    pub random: Rng,
    starved: Starved,
    /// The usual time on the wire.
    flight_ns: u64,
    /// After this, delays are short, so that they add up to no timeout.
    relents_at: u64,
}

impl SchedulingBias {
    pub fn new(seed: u64, processes: usize, timeout_ns: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let starved = match random.u32(..8) {
            0 => Starved::Nobody,
            1..4 => Starved::Process(random.usize(..processes)),
            4..6 => Starved::Warps(random.u64(..)),
            _ => Starved::Anyone,
        };
        let flight_ns = [500, 5000, 20_000][random.usize(..3)];
        Self { random, starved, flight_ns, relents_at: timeout_ns / 20 }
    }

    /// The time before the next turn of a process's host or proxy, or of the threads of its `warp`.
    pub fn turn(&mut self, now: u64, process: usize, warp: Option<u64>) -> u64 {
        let one_in = match (self.starved, warp) {
            _ if now > self.relents_at => u32::MAX,
            (Starved::Process(slow), _) if slow == process => 4,
            (Starved::Warps(salt), Some(warp)) if Rng::with_seed(salt ^ warp).u32(..4) == 0 => 4,
            (Starved::Anyone, _) => 64,
            _ => u32::MAX,
        };
        let longest = if self.random.u32(..one_in) == 0 { MAX_STALL_NS } else { 100 };
        self.random.u64(..longest)
    }

    /// The time that something takes to cross the network. Some of it straggles.
    pub fn flight(&mut self, now: u64) -> u64 {
        let longest = match self.random.u32(..4) {
            _ if now > self.relents_at => 500,
            0 => 10 * self.flight_ns,
            _ => self.flight_ns,
        };
        self.random.u64(1..=longest)
    }

    /// Cuts `len` bytes into up to four pieces, at multiples of `unit`.
    pub fn pieces(&mut self, len: u64, unit: u64) -> Vec<Range<u64>> {
        let count = self.random.usize(..4);
        let mut cuts = Vec::from_iter((0..count).map(|_| self.random.u64(..=len / unit) * unit));
        cuts.extend([0, len]);
        cuts.sort_unstable();
        cuts.dedup();
        cuts.windows(2).map(|ends| ends[0]..ends[1]).collect()
    }
}
