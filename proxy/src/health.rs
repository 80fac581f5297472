//! The state of a communicator that its threads share: its failures, and whether it was aborted.

use crate::activity::Activity;
use crate::control_block::ControlBlock;
use crate::error::{CommunicatorId, TransferError};
use crate::failure::{Cause, Failure, FailureKind, FailureTable};
use crate::os::fork::Creator;
use gin_device::abi::alarm;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::time::{Duration, Instant};

/// A communicator's failures and its abort flag. It copies each change to the control block, where
/// waiting kernels see it.
///
/// Failures are recorded here as they happen, so asking about them never involves a transport, and
/// asking for the first never blocks.
#[derive(Default)]
pub struct Health {
    /// Names the communicator in error records.
    pub communicator: CommunicatorId,
    /// The process that made the communicator.
    pub creator: Creator,
    /// Whether its kernels are running, by which its proxy threads sleep and wake.
    pub activity: Arc<Activity>,
    aborted: AtomicBool,
    /// Whether the table has a rank that is gone. The data path reads this in place of the lock.
    anyone_gone: AtomicBool,
    /// How many ranks have been given up as frozen or cut off. The table says which.
    silent_ranks: AtomicUsize,
    first_error: OnceLock<Arc<TransferError>>,
    control_block: OnceLock<Weak<ControlBlock>>,
    table: Mutex<FailureTable>,
    /// Since when the host has been in a collective call, and the ranks that it is waiting for.
    collective: Mutex<Option<(Instant, Vec<usize>)>>,
    /// In the simulator: when it started, and the virtual nanoseconds since then.
    virtual_clock: Option<(Instant, Arc<AtomicU64>)>,
}

impl Health {
    /// A `Health` whose clock is the simulator's `nanoseconds`, and not real time.
    pub fn on_clock(nanoseconds: Arc<AtomicU64>) -> Self {
        Self { virtual_clock: Some((Instant::now(), nanoseconds)), ..Self::default() }
    }

    /// The time by which failure handling goes.
    pub fn now(&self) -> Instant {
        self.virtual_clock.as_ref().map_or_else(Instant::now, |(start, nanoseconds)| {
            *start + Duration::from_nanos(nanoseconds.load(Ordering::Relaxed))
        })
    }

    /// From now on, alarms reach the kernels that use `control_block`.
    pub fn attach(&self, control_block: &Arc<ControlBlock>) {
        self.control_block.get_or_init(|| Arc::downgrade(control_block));
        // A read-modify-write, so that either this sees a racing `abort` or that sees the control
        // block.
        if self.aborted.fetch_or(false, Ordering::AcqRel) {
            control_block.raise(alarm::ABORTED);
        }
        self.publish_all(&self.table());
    }

    fn control_block(&self) -> Option<Arc<ControlBlock>> {
        // A forked child shares the control block with its parent, whose kernels it must not stop.
        self.control_block.get().filter(|_| !self.creator.is_ancestor())?.upgrade()
    }

    fn table(&self) -> MutexGuard<'_, FailureTable> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Writes the state of `ranks` to the control block, and raises or lowers the alarm to match.
    fn publish(&self, table: &FailureTable, ranks: impl IntoIterator<Item = usize>) {
        let Some(control_block) = self.control_block() else { return };
        for rank in ranks {
            control_block.set_peer_state(rank, table.peer_state(rank));
        }
        if table.all().any(|failure| table.peer_state(failure.rank) != 0) {
            control_block.raise(alarm::PEER_FAILED);
        } else {
            control_block.lower(alarm::PEER_FAILED);
        }
    }

    fn publish_all(&self, table: &FailureTable) {
        self.publish(table, table.all().map(|failure| failure.rank));
    }

    /// Ends all of this rank's waits, for good.
    pub fn abort(&self) {
        self.aborted.swap(true, Ordering::AcqRel); // Partner: `attach`.
        if let Some(control_block) = self.control_block() {
            control_block.raise(alarm::ABORTED);
        }
    }

    /// Whether [`abort`](Self::abort) has been called.
    pub fn aborted(&self) -> bool {
        self.aborted.load(Ordering::Acquire)
    }

    /// The first request or rank that failed, if any has.
    pub fn first_error(&self) -> Option<Arc<TransferError>> {
        self.first_error.get().cloned()
    }

    /// Records an error of the proxy. If it names a peer, that peer is unreachable from now on.
    pub fn record_error(&self, error: &Arc<TransferError>) {
        tracing::error!("{error}");
        self.first_error.get_or_init(|| error.clone());
        if let Some(peer) = error.peer() {
            self.record_failure(Failure::of(peer, FailureKind::Unreachable, error));
        }
    }

    /// Records a failure, and ends the waits that depend on it. Returns whether it was new.
    pub fn record_failure(&self, failure: Failure) -> bool {
        let mut table = self.table();
        let Some(failure) = table.record(self.now(), failure).cloned() else { return false };
        if failure.kind.is_final() {
            if failure.kind.is_fatal() {
                self.first_error.get_or_init(|| Arc::new(TransferError::Peer(failure.clone())));
            }
            self.anyone_gone.store(true, Ordering::Relaxed);
            if failure.kind == FailureKind::Silent {
                self.silent_ranks.fetch_add(1, Ordering::Relaxed);
                self.activity.wake_proxies(); // They must close its connections.
            }
        }
        self.publish(&table, [failure.rank]);
        true
    }

    /// Whether any rank is gone. It takes no lock.
    #[inline]
    pub fn anyone_gone(&self) -> bool {
        self.anyone_gone.load(Ordering::Relaxed)
    }

    /// How many ranks have been given up as frozen or cut off. It takes no lock.
    #[inline]
    pub fn silent_ranks(&self) -> usize {
        self.silent_ranks.load(Ordering::Relaxed)
    }

    /// Why `rank` will never answer again, if that is known.
    pub fn gone(&self, rank: usize) -> Option<Failure> {
        self.anyone_gone().then(|| self.table().gone(rank).cloned())?
    }

    /// Why `rank` is gone, or else its latest fault.
    pub fn failure_of(&self, rank: usize) -> Option<Failure> {
        self.table().of(rank).cloned()
    }

    /// The mismatch that `rank` is a party to, unless the application knows of it.
    pub fn unacknowledged_mismatch(&self, rank: usize) -> Option<Cause> {
        let table = self.table();
        let cause = &table.of(rank)?.cause;
        (cause.is_mismatch() && table.peer_state(rank) != 0).then(|| cause.clone())
    }

    /// The cause behind an error of rank `asker` that blames `blamed`, which may have only given up.
    pub fn first_cause(&self, blamed: usize, asker: usize) -> Option<Cause> {
        self.table().first_cause(blamed, asker).cloned()
    }

    /// The failure that makes `rank`, which is this one, stop work now, if one does.
    pub fn reason_to_give_up(&self, rank: usize) -> Option<Cause> {
        self.table().reason_to_give_up(rank, self.now()).cloned()
    }

    /// All recorded failures, this rank's included.
    pub fn failures(&self) -> Vec<Failure> {
        self.table().all().cloned().collect()
    }

    /// Notes that the application knows of the failures so far whose culprits are these ranks.
    pub fn acknowledge(&self, ranks: &[usize]) {
        let mut table = self.table();
        table.acknowledge(ranks);
        self.publish_all(&table);
    }

    /// Notes that `rank` will come to no collective call on the host, until `readmit_all`.
    pub fn withdraw(&self, rank: usize) {
        self.table().withdrawn.insert(rank);
    }

    /// Undoes every [`withdraw`](Self::withdraw).
    pub fn readmit_all(&self) {
        self.table().withdrawn.clear();
    }

    /// Why a collective call on the host that still waits for the `awaited` ranks cannot succeed.
    pub fn obstacle(&self, awaited: &[usize]) -> Option<Failure> {
        self.table().obstacle(awaited)
    }

    /// The [`Failure::epoch`] of this rank's failures. A collective call that it broke off counts, since
    /// peers may have finished that call, and would ignore a fault from before it.
    pub fn epoch(&self) -> u64 {
        let table = self.table();
        table.epoch + u64::from(table.has_broken_off)
    }

    /// Notes that a collective call on the host has failed on this rank.
    pub fn break_off_collective(&self) {
        self.table().has_broken_off = true;
    }

    /// Notes that a collective call on the host has succeeded, which clears the faults before it.
    pub fn finish_collective(&self) {
        let mut table = self.table();
        let changed = table.finish_collective();
        self.publish(&table, changed);
    }

    /// For `gin status`: when a slow collective call on the host began, and the ranks that it waits for.
    pub fn collective(&self) -> MutexGuard<'_, Option<(Instant, Vec<usize>)>> {
        self.collective.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
