//! The transports that a ring's puts can end in, each with a check that they all arrived.

use super::discard::Discard;
use super::ring::{CONTEXTS, Ring, SLOTS, SOURCE_OFFSET, WINDOW_BYTES};
use gin_proxy::shm::{Shm, ShmTransport};
use gin_proxy::{Allocation, Engine, Fabric, Usage};
use gin_rt::{Error, ErrorKind, Result};
use std::sync::Arc;

/// A ring's engine, with the transport behind it.
pub trait Sink {
    /// Steps the engine until it has nothing left to do.
    fn drain(&mut self);
    /// Fails unless everything that was posted to `ring` has arrived.
    fn verify(&mut self, ring: &Ring) -> Result<()>;
}

/// Makes a ring and its sink, for a job of the given size.
pub type OpenSink = fn(usize) -> Result<(Ring, Box<dyn Sink>)>;

/// Opens a sink whose transport only sums what it is given.
pub fn discard(world: usize) -> Result<(Ring, Box<dyn Sink>)> {
    let (ring, engine) = Ring::with_engine(world)?;
    Ok((ring, Box::new(engine)))
}

impl Sink for Engine<Discard> {
    fn drain(&mut self) {
        while self.progress(Default::default()) {}
    }

    fn verify(&mut self, ring: &Ring) -> Result<()> {
        ring.verify(self.dispatcher().transport().seen)
    }
}

/// The real shm transport, in a job whose ranks all share one copy of the window and of the signal table.
struct ShmSink {
    engine: Engine<ShmTransport>,
    window: Arc<Allocation>,
    signals: Arc<Allocation>,
    /// How many puts have been checked. The next puts carry this plus one, so that stale data shows.
    verified: u64,
}

/// Opens a sink that copies each put, and adds each signal.
pub fn shm(world: usize) -> Result<(Ring, Box<dyn Sink>)> {
    let fabric = Shm { rank: 0, world, queue_depth: 256, gpu: None, inbox: None };
    let share = |bytes, usage| -> Result<_> {
        let memory = Arc::new(Allocation::host(bytes)?);
        let offer = fabric.offer(&memory, usage)?;
        Ok((memory, fabric.attach(&offer.held, &vec![offer.key.clone(); world])?))
    };
    let (signals, signal_region) = share(8 * world as u64, Usage::Signals)?;
    let (window, window_region) = share(WINDOW_BYTES, Usage::Data)?;
    window.write_host(SOURCE_OFFSET, &1u64.to_ne_bytes());
    let (transport, _) = fabric.open(&Vec::from_iter(0..CONTEXTS))?;
    let (ring, engine) = Ring::with_transport(world, transport, signal_region, window_region)?;
    Ok((ring, Box::new(ShmSink { engine, window, signals, verified: 0 })))
}

fn read_word(memory: &Allocation, offset: u64) -> u64 {
    let mut bytes = [0; 8];
    memory.read_host(offset, &mut bytes);
    u64::from_ne_bytes(bytes)
}

impl Sink for ShmSink {
    fn drain(&mut self) {
        while self.engine.progress(Default::default()) {}
    }

    fn verify(&mut self, ring: &Ring) -> Result<()> {
        ring.verify_complete()?;
        let has_arrived = |put| read_word(&self.window, 8 * (put % SLOTS)) == self.verified + 1;
        let is_right = (self.verified..ring.posted.puts).all(has_arrived)
            && read_word(&self.signals, 0) == ring.signalled;
        if !is_right {
            return Err(Error::new(ErrorKind::Transfer, "a put or a signal did not arrive"));
        }
        self.verified = ring.posted.puts;
        self.window.write_host(SOURCE_OFFSET, &(self.verified + 1).to_ne_bytes());
        Ok(())
    }
}
