//! The trait through which the rest of the host uses a connected network, real or simulated.

use super::control::Control;
use gin_base::error::{Error, ErrorKind, Result, aborted};
use gin_device::abi::WindowId;
use gin_proxy::failover::Failovers;
use gin_proxy::{Allocation, Drain, Engine, Health, Traffic, Transport};
use std::sync::Arc;
use std::time::Duration;

/// What [`Network::add_window`] calls before any rank can use the window. It gets each rank's copy
/// if that is mapped into this process, and returns whether all direct peers' copies are. An error fails
/// the window on all ranks.
pub type Prepare<'a> = dyn FnMut(Vec<Option<Arc<Allocation>>>) -> Result<bool> + 'a;

/// This rank's copy of a window that every rank can now use.
pub struct AddedWindow {
    /// The copy's memory.
    pub allocation: Arc<Allocation>,
    /// How it was registered, for people.
    pub registration: String,
    /// Whether [`Prepare`] returned true on every rank.
    pub is_mapped_by_direct_peers: bool,
}

/// A communicator's connected transport and the engines that drive it. The trait hides which
/// transport that is, and whether proxy threads or the simulator run the engines.
pub trait Network: Send + Sync {
    /// The allgather among the ranks' hosts.
    fn control(&self) -> &dyn Control;

    /// How often traffic has moved between NICs, and where it is now.
    fn failovers(&self) -> Failovers;

    /// Whether the data of some window, past or present, moves through the GPU's inbox.
    fn uses_inbox(&self) -> bool {
        false
    }

    /// Collective: registers `allocation` as this rank's copy of the window `id`. `lens` has the bytes
    /// of each rank's copy.
    fn add_window(
        &self,
        id: WindowId,
        lens: &Arc<[u64]>,
        allocation: Result<Arc<Allocation>>,
        prepare: &mut Prepare,
    ) -> Result<AddedWindow>;

    /// Takes the window away from this rank's engines, and deregisters it.
    fn remove_window(&self, id: WindowId) -> Result<()>;

    /// Waits up to `limit` for the operations in the rings to complete. If any was discarded, the
    /// error is the cause of that.
    fn drain(&self, limit: Duration) -> Result<()>;

    /// Waits for the operations in the rings to complete or be discarded, either of which is success.
    fn settle(&self) -> Result<()>;

    /// The counters of traffic by peer, or `None` if a proxy thread does not answer within `limit`.
    fn traffic(&self, limit: Duration) -> Option<Vec<Traffic>>;

    /// Makes the engines forget discarded work. Each entry of `restarts` is a context, and the ticket
    /// at which its ring starts again.
    fn recover(&self, restarts: Vec<(usize, u64)>) -> Result<()>;

    /// Sends the last acknowledgements and closes the transports, as dropping it does. Later calls fail.
    fn close(&self) {}
}

/// One poll of a wait for an engine's rings to drain. Returns the wait's result once it is over.
/// `expired` is `None` while there is time left, and then the limit that has passed.
pub fn drain_verdict<T: Transport>(
    engine: &mut Engine<T>,
    drain: &mut Drain,
    health: &Health,
    expired: Option<Duration>,
) -> Option<Result<()>> {
    if engine.drained(drain) {
        return Some(Ok(()));
    }
    if health.aborted() {
        return Some(Err(aborted()));
    }
    let limit = expired?;
    let peers = engine.dispatcher().busy_peers();
    let message =
        format!("operations with ranks {peers:?} were not complete {limit:?} after the kernel");
    Some(Err(Error::new(ErrorKind::Timeout, message)))
}
