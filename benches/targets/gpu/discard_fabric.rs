//! A fabric that carries set-up traffic over shm, and discards the kernels' operations.

use crate::support::discard::{Checksum, Discard};
use gin_proxy::shm::{Shm, ShmTransport};
use gin_proxy::{
    Allocation, Batch, Completion, Fabric, LaneId, Limits, Memory, Offer, RequestId, Route,
    SetupError, Transport, Usage, Work,
};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

type Region = <ShmTransport as Transport>::Region;
/// The sum of the checksums of all ranks' transports.
pub type Totals = Arc<Mutex<Checksum>>;

/// The shm fabric, but with proxy threads whose transports discard everything.
pub struct DiscardFabric {
    shm: Shm,
    /// Whether a transport has been opened. The first one is for the set-up allgather.
    opened: AtomicBool,
    totals: Totals,
}

impl DiscardFabric {
    /// Each transport adds what it saw to `totals` when it is dropped.
    pub fn new(shm: Shm, totals: Totals) -> Self {
        Self { shm, opened: AtomicBool::new(false), totals }
    }
}

/// A transport of a [`DiscardFabric`]: a real one for the set-up allgather, or a discarding one for a
/// proxy thread.
pub enum DiscardTransport {
    SetUp(Box<ShmTransport>),
    Kernels(Discard, Totals),
}

impl Drop for DiscardTransport {
    fn drop(&mut self) {
        if let Self::Kernels(discard, totals) = self {
            totals.lock().unwrap().add(discard.seen.puts, discard.seen.offsets);
        }
    }
}

/// Calls a method on whichever transport is inside.
macro_rules! delegate {
    ($self:ident.$method:ident($($argument:expr),*)) => {
        match $self {
            Self::SetUp(shm) => shm.$method($($argument),*),
            Self::Kernels(discard, _) => discard.$method($($argument),*),
        }
    };
}

impl Transport for DiscardTransport {
    type Region = Region;

    fn limits(&self) -> Limits {
        delegate!(self.limits())
    }

    fn set_region(&mut self, slot: u32, region: Option<Region>) -> Option<Region> {
        let Self::SetUp(shm) = self else { return None };
        shm.set_region(slot, region)
    }

    #[inline(always)]
    fn push(&mut self, lane: LaneId, id: RequestId, work: Work) {
        delegate!(self.push(lane, id, work))
    }

    #[inline(always)]
    fn push_batch(&mut self, lane: LaneId, batch: &Batch) {
        delegate!(self.push_batch(lane, batch))
    }

    fn submit(&mut self) {
        delegate!(self.submit())
    }

    fn poll(&mut self, completions: &mut Vec<Completion>) {
        delegate!(self.poll(completions))
    }

    fn abandon(&mut self, lane: LaneId) {
        delegate!(self.abandon(lane))
    }

    #[inline(always)]
    fn device(&self, lane: LaneId) -> u8 {
        delegate!(self.device(lane))
    }

    fn route(&self, device: u8, lane: LaneId) -> Route {
        delegate!(self.route(device, lane))
    }
}

// SAFETY: it maps nothing.
unsafe impl Fabric for DiscardFabric {
    type Transport = DiscardTransport;
    type Held = <Shm as Fabric>::Held;

    fn signals_by_cpu(&self) -> bool {
        true
    }

    fn nic(&self, _: usize) -> Option<String> {
        None
    }

    fn signal_memory(&self) -> Memory {
        Memory::Host
    }

    fn open(&self, contexts: &[usize]) -> Result<(DiscardTransport, Vec<Vec<u8>>), SetupError> {
        let (shm, addresses) = self.shm.open(contexts)?;
        let transport = if self.opened.swap(true, Ordering::Relaxed) {
            let discard = Discard::new(contexts.len(), self.shm.world);
            DiscardTransport::Kernels(discard, self.totals.clone())
        } else {
            DiscardTransport::SetUp(shm.into())
        };
        Ok((transport, addresses))
    }

    fn connect(&self, _: &mut DiscardTransport, _: &[Vec<u8>]) -> Result<(), SetupError> {
        Ok(())
    }

    fn offer(
        &self,
        allocation: &Arc<Allocation>,
        usage: Usage,
    ) -> Result<Offer<Self::Held>, SetupError> {
        self.shm.offer(allocation, usage)
    }

    fn attach(&self, held: &Self::Held, keys: &[Vec<u8>]) -> Result<Region, SetupError> {
        self.shm.attach(held, keys)
    }
}
