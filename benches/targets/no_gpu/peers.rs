//! What a put costs the engine, with few peers and with many.

use super::ring::{Ring, SLOTS};
use crate::sample::{Bench, Sample, Samples, Stop};
use crate::support::Discard;
use gin_proxy::Engine;
use gin_rt::report::percentile;
use std::time::{Duration, Instant};

/// A run's figure is that of its median lap, so that a lap which lost its core does not count.
const LAPS: usize = 200;

struct Case {
    ring: Ring,
    engine: Engine<Discard>,
    /// For each slot of a lap.
    peers: Vec<u32>,
    amounts: &'static [u32],
    sample: Sample,
}

pub fn measure(bench: &Bench) -> Samples {
    let mut cases = Vec::new();
    for (name, amounts, is_shuffled) in [
        ("put", &[0][..], false),
        ("put_signal", &[1], false),
        ("put_shuffled", &[0], true),
        // No descriptor is like the one before it, so each gets the full check.
        ("put_unlike", &[0, 1], false),
    ] {
        for world in [2, 1024] {
            let mut peers = Vec::from_iter((0..SLOTS as u32).map(|slot| slot % world));
            if is_shuffled {
                fastrand::Rng::with_seed(1).shuffle(&mut peers);
            }
            let (ring, engine) = Ring::with_engine(world as usize)?;
            let sample = Sample::new(&format!("gin.engine.{name}.{world}"), "ns", []);
            cases.push(Case { ring, engine, peers, amounts, sample });
        }
    }
    for _ in 0..bench.repeats {
        for case in &mut cases {
            let mut laps = (0..LAPS).map(|_| case.lap()).collect::<Result<Vec<_>, _>>()?;
            case.sample.runs.push(percentile(&mut laps, 50));
        }
    }
    Ok(cases.into_iter().map(|case| case.sample).collect())
}

impl Case {
    /// Fills the ring, and returns the nanoseconds for each put until all are complete.
    fn lap(&mut self) -> Result<f64, Stop> {
        self.ring.post(&self.peers, self.amounts)?;
        let started = Instant::now();
        while self.engine.progress(Duration::ZERO) {}
        let elapsed = started.elapsed();
        self.ring.verify(self.engine.dispatcher().transport().seen)?;
        Ok(elapsed.as_nanos() as f64 / SLOTS as f64)
    }
}
