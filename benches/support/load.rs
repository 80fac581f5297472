//! Filling a ring with puts and draining it through the engine, both on one thread.

use super::ring::{Ring, SLOTS};
use super::sink::{self, OpenSink, Sink};
use gin_rt::Result;
use std::time::{Duration, Instant};

/// The job sizes at which the engine is measured.
pub const WORLD_SIZES: [u32; 2] = [2, 1024];

/// A kind of traffic, all of 8-byte puts.
#[derive(Clone, Copy)]
pub struct Pattern {
    pub name: &'static str,
    /// What consecutive puts add to a signal, as in [`Ring::post`].
    amounts: &'static [u32],
    /// Whether the peers come in random order instead of in turn.
    is_shuffled: bool,
    sink: OpenSink,
}

const PUT: Pattern =
    Pattern { name: "put", amounts: &[0], is_shuffled: false, sink: sink::discard };

pub const PATTERNS: [Pattern; 7] = [
    PUT,
    Pattern { name: "put_signal", amounts: &[1], ..PUT },
    Pattern { name: "put_shuffled", is_shuffled: true, ..PUT },
    // No descriptor is a repeat of the one before it, so each gets the engine's full check.
    Pattern { name: "put_unlike", amounts: &[0, 1], ..PUT },
    // Runs so short that setting one up hardly pays.
    Pattern { name: "put_short_runs", amounts: &[0, 0, 0, 0, 0, 0, 0, 1], ..PUT },
    Pattern { name: "shm_put", sink: sink::shm, ..PUT },
    Pattern { name: "shm_put_signal", amounts: &[1], sink: sink::shm, ..PUT },
];

/// A ring, its engine, and a batch of puts to pass through them again and again.
pub struct Load {
    ring: Ring,
    sink: Box<dyn Sink>,
    /// The peer of each put in a batch.
    peers: Vec<u32>,
    amounts: &'static [u32],
}

impl Load {
    /// A batch has `puts` puts, which must fit in the ring.
    pub fn new(pattern: Pattern, world: u32, puts: u64) -> Result<Self> {
        assert!(puts <= SLOTS);
        let mut peers: Vec<_> = (0..puts as u32).map(|put| put % world).collect();
        if pattern.is_shuffled {
            fastrand::Rng::with_seed(1).shuffle(&mut peers);
        }
        let (ring, sink) = (pattern.sink)(world as usize)?;
        Ok(Self { ring, sink, peers, amounts: pattern.amounts })
    }

    /// Posts one batch.
    pub fn post(&mut self) -> Result<()> {
        self.ring.post(&self.peers, self.amounts)
    }

    /// Steps the engine until it has nothing left to do, and returns how long that took. It then checks that
    /// every put reached the transport and is complete.
    pub fn drain(&mut self) -> Result<Duration> {
        let started = Instant::now();
        self.sink.drain();
        let elapsed = started.elapsed();
        self.sink.verify(&self.ring)?;
        Ok(elapsed)
    }
}
