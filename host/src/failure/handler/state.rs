//! The failure handler's state, and what it does with the gossip that it receives.

use super::membership::{Membership, Sides};
use crate::failure::calls::CallLog;
use crate::failure::gossip::{Gossip, GossipChannel};
use gin_base::Error;
use gin_proxy::{Cause, Failure, FailureKind, Health};
use std::collections::BTreeSet;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

/// Returns the faults of running kernels that it has not returned before.
pub type FaultSource = Box<dyn Fn() -> Vec<Error> + Send + Sync>;

/// Decides, for one rank of a communicator, which ranks have failed and who is to blame.
///
/// It records each decision in [`Health`], which ends the waits that depend on it, and tells the
/// other ranks through a [`GossipChannel`]. The channel calls [`on_gossip`](Self::on_gossip) and
/// [`poll`](Self::poll), which never call it back. The host's threads call the rest.
pub struct FailureHandler {
    pub(super) rank: usize,
    pub(super) world_size: usize,
    pub(super) health: Arc<Health>,
    pub(super) calls: Arc<CallLog>,
    pub(super) fault_source: OnceLock<FaultSource>,
    /// The serial of the next cause that this rank finds.
    pub(super) next_serial: AtomicU64,
    outgoing: Mutex<Outgoing>,
    membership: Mutex<Membership>,
    channel: OnceLock<Box<dyn GossipChannel>>,
    failure_hook: OnceLock<Box<dyn Fn() + Send + Sync>>,
}

/// What this rank has yet to broadcast, and what it must not broadcast twice.
#[derive(Default)]
pub(super) struct Outgoing {
    pub queue: Vec<Gossip>,
    pub has_reported_abort: bool,
    /// The peers that have been told that transfers to them were lost.
    pub told_of_loss: BTreeSet<usize>,
}

impl FailureHandler {
    /// A handler that tells nobody anything until it has a channel.
    pub fn new(rank: usize, world_size: usize, health: Arc<Health>) -> Self {
        Self {
            rank,
            world_size,
            health,
            calls: Arc::default(),
            fault_source: OnceLock::new(),
            // The cause of a timeout names another rank, so each rank has its own range of serials.
            next_serial: AtomicU64::new((rank as u64) << 40 | 1),
            outgoing: Mutex::default(),
            membership: Mutex::default(),
            channel: OnceLock::new(),
            failure_hook: OnceLock::new(),
        }
    }

    /// Sets what carries its gossip.
    pub fn set_channel(&self, channel: Box<dyn GossipChannel>) {
        self.channel.get_or_init(|| channel);
    }

    /// Has each poll ask `source`, so that peers hear of a kernel's fault while its host is busy.
    pub(crate) fn set_fault_source(&self, source: FaultSource) {
        self.fault_source.get_or_init(|| source);
    }

    /// Runs `hook` whenever a rank is found to have failed for good. It must not block.
    pub(crate) fn set_failure_hook(&self, hook: impl Fn() + Send + Sync + 'static) {
        self.failure_hook.get_or_init(|| Box::new(hook));
    }

    /// The rank that it belongs to.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// Where its decisions are recorded.
    pub fn health(&self) -> &Arc<Health> {
        &self.health
    }

    /// The log of collective calls, which each poll searches for mismatches.
    pub(crate) fn calls(&self) -> &Arc<CallLog> {
        &self.calls
    }

    pub(super) fn outgoing(&self) -> MutexGuard<'_, Outgoing> {
        self.outgoing.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(in crate::failure) fn membership(&self) -> MutexGuard<'_, Membership> {
        self.membership.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Acts on a message from rank `origin`, which may be this rank.
    pub fn on_gossip(&self, origin: usize, gossip: Gossip) {
        match gossip {
            Gossip::Failure(failure) => self.record(failure),
            Gossip::TransferLost { to, failure } if to == self.rank => self.record(failure),
            Gossip::TransferLost { .. } => {}
            Gossip::Withdrawn => self.health.withdraw(origin),
            Gossip::Fenced { rank } if rank < self.world_size => self.membership().add_fenced(rank),
            Gossip::Fenced { .. } => {}
            Gossip::Shrink(message) => {
                self.membership().on_message(origin, message, self.world_size, &self.health);
            }
            Gossip::Stall(stall) => self.calls.hear_stall(stall),
            Gossip::Call(call) => self.calls.hear_call(call),
            // `Liveness` has acted on these.
            Gossip::Link { .. } | Gossip::Silent(_) => {}
        }
    }

    /// Records a failure, which ends the waits that depend on it.
    pub(super) fn record(&self, mut failure: Failure) {
        if failure.rank >= self.world_size || failure.cause.culprit >= self.world_size {
            return;
        }
        // A rank that cannot reach this one takes it for gone. Seen from here, that rank has failed.
        let takes_us_for_gone = failure.cause.culprit == self.rank && failure.cause.serial == 0;
        if failure.kind == FailureKind::Faulted && takes_us_for_gone && !self.health.aborted() {
            failure.cause = Cause { culprit: failure.rank, serial: u64::MAX, ..failure.cause };
        }
        let is_new = self.health.record_failure(failure.clone());
        if is_new && failure.kind.is_fatal() {
            tracing::error!(rank = self.rank, "{failure}");
            if failure.rank == self.rank {
                // The others have declared this rank failed, and may have gone on without it.
                self.health.abort();
            }
            if let Some(hook) = self.failure_hook.get() {
                hook();
            }
        }
    }

    /// Broadcasts `gossip`, and returns once it is on its way. This rank acts on it too.
    pub(in crate::failure) fn announce(&self, gossip: Gossip) {
        self.outgoing().queue.push(gossip);
        self.flush();
    }

    pub(super) fn flush(&self) {
        if let Some(channel) = self.channel.get() {
            channel.flush();
        }
    }

    /// Tells the other ranks that this one has left, and closes the channel.
    pub(crate) fn leave(&self) {
        if let Some(channel) = self.channel.get() {
            channel.close();
        }
    }

    /// Why `rank` is out of the job, if it is. A rank that only this one cannot reach is still in.
    pub(in crate::failure) fn departure(&self, rank: usize) -> Option<Failure> {
        self.health.gone(rank).filter(|gone| gone.kind != FailureKind::Unreachable)
    }

    /// See [`Membership::sides`].
    pub(in crate::failure) fn sides(&self, agreed: &[usize]) -> Sides {
        self.membership().sides(self.world_size, &self.health, agreed)
    }

    /// The ranks that have not failed or left.
    pub(in crate::failure) fn present_ranks(&self) -> Vec<usize> {
        (0..self.world_size).filter(|&rank| self.departure(rank).is_none()).collect()
    }
}
