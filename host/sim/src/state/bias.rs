//! The seeded choices that make a run hostile: who is slow, and how long the wire takes.

use fastrand::Rng;
use std::ops::Range;

/// The longest delay before a turn of a task that is not being stalled.
const MAX_JITTER_NS: u64 = 100;
/// The longest stall. It is enough for the other ranks to run whole rounds ahead.
const MAX_STALL_NS: u64 = 200_000;

/// Who is stalled, again and again, in one run.
#[derive(Clone, Copy)]
enum Starved {
    Nobody,
    Process(usize),
    /// About one warp in four. The number seeds the choice of which.
    Warps(u64),
    /// Any task, now and then.
    Anyone,
}

/// The source of a run's random delays. Each seed favours some, so that extreme schedules are common.
pub struct SchedulingBias {
    pub random: Rng,
    starved: Starved,
    /// The longest time on the wire, but for stragglers.
    usual_flight_ns: u64,
    /// After this time all delays are short, so that they never add up to a timeout.
    hostile_until: u64,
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
        let usual_flight_ns = [500, 5000, 20_000][random.usize(..3)];
        Self { random, starved, usual_flight_ns, hostile_until: timeout_ns / 20 }
    }

    /// True about once in `times` calls.
    pub fn one_in(&mut self, times: u32) -> bool {
        self.random.u32(..times) == 0
    }

    /// The delay before the next turn of a process's host or proxy, or with `warp` of that warp's threads.
    pub fn turn_delay(&mut self, now: u64, process: usize, warp: Option<u64>) -> u64 {
        let turns_per_stall = match (self.starved, warp) {
            _ if now > self.hostile_until => u32::MAX,
            (Starved::Process(slow), _) if slow == process => 4,
            (Starved::Warps(salt), Some(warp)) if Rng::with_seed(salt ^ warp).u32(..4) == 0 => 4,
            (Starved::Anyone, _) => 64,
            _ => u32::MAX,
        };
        let longest = if self.one_in(turns_per_stall) { MAX_STALL_NS } else { MAX_JITTER_NS };
        self.random.u64(..longest)
    }

    /// The time that a message sent at `now` takes to cross the wire. One in four straggles.
    pub fn flight_time(&mut self, now: u64) -> u64 {
        let straggles = self.one_in(4);
        let longest = if now > self.hostile_until {
            500
        } else if straggles {
            10 * self.usual_flight_ns
        } else {
            self.usual_flight_ns
        };
        self.random.u64(1..=longest)
    }

    /// Cuts `len` bytes into up to four pieces, at multiples of `unit`.
    pub fn pieces(&mut self, len: u64, unit: u64) -> Vec<Range<u64>> {
        let mut cuts = vec![0, len];
        for _ in 0..self.random.usize(..4) {
            cuts.push(self.random.u64(..=len / unit) * unit);
        }
        cuts.sort_unstable();
        cuts.dedup();
        cuts.windows(2).map(|ends| ends[0]..ends[1]).collect()
    }
}
