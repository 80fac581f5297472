//! A fault-injecting transport, with which a test decides what happens to each request.

use gin_proxy::{
    Allocation, Completion, Fabric, LaneId, Limits, Memory, Offer, RequestId, Route, SetupError,
    Status, Transport, Usage, Work,
};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

/// What happens to a request.
pub enum Fate {
    /// It is carried out.
    Pass,
    /// It completes, but nothing arrives.
    Vanish,
    /// It fails with this `ibv_wc_status`.
    Fail(u32),
}

/// Decides a request's fate. Its arguments are whether the request is the set-up allgather's, its lane,
/// and its work.
pub type Judge = Arc<dyn Fn(bool, LaneId, Work) -> Fate + Send + Sync>;

/// A fabric that wraps another, and asks a [`Judge`] about each request.
pub struct Tampered<F> {
    inner: F,
    judge: Judge,
    /// The transports opened so far. The first is the set-up allgather's.
    opened: AtomicUsize,
}

impl<F> Tampered<F> {
    /// Wraps `inner`.
    pub fn new(inner: F, judge: Judge) -> Self {
        Self { inner, judge, opened: AtomicUsize::new(0) }
    }
}

/// The transport of a [`Tampered`] fabric.
pub struct TamperedTransport<T> {
    inner: T,
    judge: Judge,
    is_set_up: bool,
    /// The injected failures that the next poll will report.
    failures: Vec<Completion>,
}

impl<T: Transport> Transport for TamperedTransport<T> {
    type Region = T::Region;

    fn limits(&self) -> Limits {
        self.inner.limits()
    }

    fn set_region(&mut self, slot: u32, region: Option<T::Region>) -> Option<T::Region> {
        self.inner.set_region(slot, region)
    }

    fn push(&mut self, lane: LaneId, id: RequestId, work: Work) {
        match (self.judge)(self.is_set_up, lane, work) {
            Fate::Pass => self.inner.push(lane, id, work),
            // A harmless request in its place keeps the completions in order.
            Fate::Vanish => self.inner.push(lane, id, Work::FlushRead { from: Default::default() }),
            Fate::Fail(status) => {
                self.inner.abandon(lane);
                self.failures.push(Completion::failure(id, Status::Verbs(status), 0));
            }
        }
    }

    fn submit(&mut self) {
        self.inner.submit();
    }

    fn poll(&mut self, completions: &mut Vec<Completion>) {
        self.inner.poll(completions);
        completions.append(&mut self.failures);
    }

    fn abandon(&mut self, lane: LaneId) {
        self.inner.abandon(lane);
    }

    fn device(&self, lane: LaneId) -> u8 {
        self.inner.device(lane)
    }

    fn route(&self, device: u8, lane: LaneId) -> Route {
        self.inner.route(device, lane)
    }
}

// SAFETY: it maps nothing.
unsafe impl<F: Fabric> Fabric for Tampered<F> {
    type Transport = TamperedTransport<F::Transport>;
    type Held = F::Held;

    fn signals_by_cpu(&self) -> bool {
        self.inner.signals_by_cpu()
    }

    fn nic(&self, context: usize) -> Option<String> {
        self.inner.nic(context)
    }

    fn signal_memory(&self) -> Memory {
        self.inner.signal_memory()
    }

    fn open(&self, contexts: &[usize]) -> Result<(Self::Transport, Vec<Vec<u8>>), SetupError> {
        let (inner, addresses) = self.inner.open(contexts)?;
        let is_set_up = self.opened.fetch_add(1, Ordering::Relaxed) == 0;
        Ok((
            TamperedTransport { inner, judge: self.judge.clone(), is_set_up, failures: Vec::new() },
            addresses,
        ))
    }

    fn connect(
        &self,
        transport: &mut Self::Transport,
        addresses: &[Vec<u8>],
    ) -> Result<(), SetupError> {
        self.inner.connect(&mut transport.inner, addresses)
    }

    fn offer(
        &self,
        allocation: &Arc<Allocation>,
        usage: Usage,
    ) -> Result<Offer<F::Held>, SetupError> {
        self.inner.offer(allocation, usage)
    }

    fn attach(
        &self,
        held: &F::Held,
        keys: &[Vec<u8>],
    ) -> Result<<F::Transport as Transport>::Region, SetupError> {
        self.inner.attach(held, keys)
    }
}
