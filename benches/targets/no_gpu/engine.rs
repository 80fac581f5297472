//! What a put costs the engine, with few peers and with many.

use crate::part::{PartResult, Settings};
use crate::sample::Sample;
use crate::support::load::{Load, PATTERNS, WORLD_SIZES};
use crate::support::ring::SLOTS;
use gin_rt::report::percentile;

/// A lap fills the ring and drains it. A run's figure is that of its median lap, so that a lap in which the
/// thread was descheduled does not count.
const LAPS: usize = 200;

pub fn measure(settings: &Settings) -> PartResult {
    let mut loads = Vec::new();
    let mut samples = Vec::new();
    for pattern in PATTERNS {
        for world in WORLD_SIZES {
            loads.push(Load::new(pattern, world, SLOTS)?);
            samples.push(Sample::new(&format!("gin.engine.{}.{world}", pattern.name), "ns", []));
        }
    }
    for _ in 0..settings.repeats {
        for (load, sample) in loads.iter_mut().zip(&mut samples) {
            let mut nanoseconds_per_put = Vec::new();
            for _ in 0..LAPS {
                load.post()?;
                nanoseconds_per_put.push(load.drain()?.as_nanos() as f64 / SLOTS as f64);
            }
            sample.runs.push(percentile(&mut nanoseconds_per_put, 50));
        }
    }
    Ok(samples)
}
