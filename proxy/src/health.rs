//! A communicator's failures, and the way to wake its kernels.

use crate::control_block::ControlBlock;
use crate::error::{CommunicatorId, TransferError};
use crate::failure::{Cause, Failure, FailureKind, Ledger};
use crate::os::fork::Creator;
use gin_device::abi::alarm;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::time::{Duration, Instant};

/// Failures are pushed here as they happen, so asking about them never involves a transport, and
/// asking for the first never blocks.
#[derive(Default)]
pub struct Health {
    pub communicator: CommunicatorId,
    pub creator: Creator,
    aborted: AtomicBool,
    /// Spares the data path the lock while every peer is there.
    anyone_gone: AtomicBool,
    /// How many ranks have been given up as frozen or cut off. The ledger has them, under its lock.
    silent_ranks: AtomicUsize,
    first_error: OnceLock<Arc<TransferError>>,
    control_block: OnceLock<Weak<ControlBlock>>,
    ledger: Mutex<Ledger>,
    /// Since when the host has been in a collective call, and the ranks that it is waiting for.
    collective: Mutex<Option<(Instant, Vec<usize>)>>,
    /// The simulator's start, and its nanoseconds since.
    virtual_clock: Option<(Instant, Arc<AtomicU64>)>,
}

impl Health {
    /// One that tells recent failures from old ones by `nanoseconds`, and not by real time.
    pub fn on_clock(nanoseconds: Arc<AtomicU64>) -> Self {
        Self { virtual_clock: Some((Instant::now(), nanoseconds)), ..Self::default() }
    }

    fn now(&self) -> Instant {
        self.virtual_clock.as_ref().map_or_else(Instant::now, |(start, nanoseconds)| {
            *start + Duration::from_nanos(nanoseconds.load(Ordering::Relaxed))
        })
    }

    /// From now on, alarms reach the kernels that use `control_block`.
    pub fn attach(&self, control_block: &Arc<ControlBlock>) {
        self.control_block.get_or_init(|| Arc::downgrade(control_block));
        // A read-modify-write, so that either this sees a racing `abort` or that sees the board.
        if self.aborted.fetch_or(false, Ordering::AcqRel) {
            control_block.raise(alarm::ABORTED);
        }
        self.show_all(&self.ledger());
    }

    fn control_block(&self) -> Option<Arc<ControlBlock>> {
        // A forked child shares the board's memory with its parent, whose kernels it must not stop.
        self.control_block.get().filter(|_| !self.creator.is_ancestor())?.upgrade()
    }

    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn show(&self, ledger: &Ledger, ranks: impl IntoIterator<Item = usize>) {
        let Some(control_block) = self.control_block() else { return };
        for rank in ranks {
            control_block.set_peer_state(rank, ledger.state(rank));
        }
        if ledger.all().any(|failure| ledger.state(failure.rank) != 0) {
            control_block.raise(alarm::PEER_FAILED);
        } else {
            control_block.lower(alarm::PEER_FAILED);
        }
    }

    fn show_all(&self, ledger: &Ledger) {
        self.show(ledger, ledger.all().map(|failure| failure.rank));
    }

    pub fn abort(&self) {
        self.aborted.swap(true, Ordering::AcqRel); // Partner: `attach`.
        if let Some(control_block) = self.control_block() {
            control_block.raise(alarm::ABORTED);
        }
    }

    pub fn aborted(&self) -> bool {
        self.aborted.load(Ordering::Acquire)
    }

    pub fn first_error(&self) -> Option<Arc<TransferError>> {
        self.first_error.get().cloned()
    }

    /// Keeps the first failure, and ends the waits for the peer that it cut off.
    pub fn record(&self, error: &Arc<TransferError>) {
        tracing::error!("{error}");
        self.first_error.get_or_init(|| error.clone());
        if let Some(peer) = error.peer() {
            self.enter(Failure::of(peer, FailureKind::Unreachable, error));
        }
    }

    /// Ends the waits that a peer's failure makes hopeless. Returns whether it was news.
    pub fn enter(&self, failure: Failure) -> bool {
        let mut ledger = self.ledger();
        let Some(failure) = ledger.enter_at(self.now(), failure).cloned() else { return false };
        if failure.kind.is_final() {
            if failure.kind != FailureKind::Left {
                self.first_error.get_or_init(|| Arc::new(TransferError::Peer(failure.clone())));
            }
            self.anyone_gone.store(true, Ordering::Relaxed);
            if failure.kind == FailureKind::Silent {
                self.silent_ranks.fetch_add(1, Ordering::Relaxed);
            }
        }
        self.show(&ledger, [failure.rank]);
        true
    }

    #[inline]
    pub fn anyone_gone(&self) -> bool {
        self.anyone_gone.load(Ordering::Relaxed)
    }

    #[inline]
    pub fn silent_ranks(&self) -> usize {
        self.silent_ranks.load(Ordering::Relaxed)
    }

    /// Why `rank` will never answer again, if that is known.
    pub fn gone(&self, rank: usize) -> Option<Failure> {
        self.anyone_gone().then(|| self.ledger().gone(rank).cloned())?
    }

    /// What is known against `rank`, for good or not.
    pub fn failure_of(&self, rank: usize) -> Option<Failure> {
        self.ledger().of(rank).cloned()
    }

    /// The mismatch that `rank` is a party to, unless the application knows of it.
    pub fn fresh_mismatch(&self, rank: usize) -> Option<Cause> {
        let ledger = self.ledger();
        let cause = &ledger.of(rank)?.cause;
        (cause.is_mismatch() && ledger.state(rank) != 0).then(|| cause.clone())
    }

    /// The cause behind an error of rank `asker` that blames `blamed`, which may have only given up.
    pub fn first_cause(&self, blamed: usize, asker: usize) -> Option<Cause> {
        self.ledger().first_cause(blamed, asker).cloned()
    }

    /// The failure that makes `rank`, which is this one, stop work now, if one does.
    pub fn reason_to_give_up(&self, rank: usize) -> Option<Cause> {
        self.ledger().reason_to_give_up(rank, self.now()).cloned()
    }

    pub fn failures(&self) -> Vec<Failure> {
        self.ledger().all().cloned().collect()
    }

    /// The application knows of the failures so far whose culprits are these ranks.
    pub fn acknowledge(&self, ranks: &[usize]) {
        let mut ledger = self.ledger();
        ledger.acknowledge(ranks);
        self.show_all(&ledger);
    }

    /// `rank` will come to no collective call on the host, until `readmit_all`.
    pub fn withdraw(&self, rank: usize) {
        self.ledger().withdrawn.insert(rank);
    }

    pub fn readmit_all(&self) {
        self.ledger().withdrawn.clear();
    }

    /// Why a collective call on the host that still waits for the `awaited` cannot end well.
    pub fn obstacle(&self, awaited: &[usize]) -> Option<Failure> {
        self.ledger().obstacle(awaited)
    }

    /// What dates this rank's failures: the host collectives that it has finished or broken off.
    /// Peers may have finished the one that it broke off, and would take an earlier date for old news.
    pub fn epoch(&self) -> u64 {
        let ledger = self.ledger();
        ledger.epoch + u64::from(ledger.has_broken_off)
    }

    pub fn break_off_collective(&self) {
        self.ledger().has_broken_off = true;
    }

    pub fn finish_collective(&self) {
        let mut ledger = self.ledger();
        let changed = ledger.finish_collective();
        self.show(&ledger, changed);
    }

    /// The host's collective call, if it has been waiting for a while.
    pub fn collective(&self) -> MutexGuard<'_, Option<(Instant, Vec<usize>)>> {
        self.collective.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
