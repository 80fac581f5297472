//! The two ends of a ring: posting descriptors, and the engine that consumes them.
//!
//! Both run on one thread, and the transport discards its work. Posting runs the device code that a kernel
//! would, compiled for the CPU, so it shows a change in that code's work but not a GPU's speed.

use crate::case::Case;
use crate::support::load::{Load, PATTERNS, Pattern, WORLD_SIZES};
use crate::support::ring::SLOTS;
use gin_rt::Result;
use std::time::{Duration, Instant};

/// The end of the ring whose time counts.
#[derive(Clone, Copy)]
enum Timed {
    Posting,
    Engine,
}

pub fn ring_cases() -> Vec<Case> {
    vec![case("post".into(), Timed::Posting, PATTERNS[0], 2, SLOTS)]
}

pub fn engine_cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for world in WORLD_SIZES {
        for pattern in PATTERNS {
            let name = format!("{}/{world}_ranks", pattern.name);
            cases.push(case(name, Timed::Engine, pattern, world, SLOTS));
        }
        // A put that finds the engine idle, as in a ping-pong, shares a step's fixed costs with no other.
        cases.push(case(format!("lone_put/{world}_ranks"), Timed::Engine, PATTERNS[0], world, 1));
    }
    cases
}

/// An iteration posts a batch of `puts`, and then lets the engine drain it.
fn case(name: String, timed: Timed, pattern: Pattern, world: u32, puts: u64) -> Case {
    let time = move |iterations| -> Result<Duration> {
        let mut load = Load::new(pattern, world, puts)?;
        // The first batch touches fresh pages and sizes the engine's queues.
        load.post()?;
        load.drain()?;

        let mut total = Duration::ZERO;
        for _ in 0..iterations {
            let started = Instant::now();
            load.post()?;
            let posting = started.elapsed();
            let draining = load.drain()?;
            total += match timed {
                Timed::Posting => posting,
                Timed::Engine => draining,
            };
        }
        Ok(total)
    };
    Case { name, operations: puts, time: Box::new(time) }
}
