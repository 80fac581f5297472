//! Finding a kernel's fault while its host is busy elsewhere, and telling the peers once.

use crate::launch::describe;
use crate::runtime::slots::SlotMemory;
use gin_device::FaultKind;
use gin_device::abi::FaultRecord;
use gin_proxy::{Cause, Failure, FailureKind, Health};
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Sighting {
    Nothing,
    /// The kernel may still be writing the rest of the record.
    Once,
    Told,
}

/// It is shared with the watch's thread, and so holds nothing that stops that thread when dropped.
pub struct Lookout {
    rank: usize,
    health: Arc<Health>,
    memory: Arc<SlotMemory>,
    /// The name of the kernel in each slot that is taken.
    slots: Mutex<BTreeMap<usize, (&'static str, Sighting)>>,
    serial: AtomicU64,
}

impl Lookout {
    pub fn new(rank: usize, health: Arc<Health>, memory: Arc<SlotMemory>) -> Self {
        // A timeout blames another rank, so its serial must differ from that rank's own.
        let serial = AtomicU64::new((rank as u64) << 40 | 1);
        Self { rank, health, memory, slots: Mutex::default(), serial }
    }

    fn slots(&self) -> MutexGuard<'_, BTreeMap<usize, (&'static str, Sighting)>> {
        self.slots.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn watch(&self, slot: usize, kernel: &'static str) {
        self.slots().insert(slot, (kernel, Sighting::Nothing));
    }

    pub fn forget(&self, slot: usize) {
        self.slots().remove(&slot);
    }

    pub fn is_empty(&self) -> bool {
        self.slots().is_empty()
    }

    /// The kernel whose record is at that address.
    pub fn kernel_of(&self, record: u64) -> Option<&'static str> {
        let slot = self.memory.slot_of_record(record)?;
        Some(self.slots().get(&slot)?.0)
    }

    pub fn has_faulted(&self, slot: usize) -> bool {
        let mut head = [0; 8];
        self.memory.read_record(slot, &mut head);
        head != [0; 8]
    }

    fn record(&self, slot: usize) -> FaultRecord {
        let mut record: FaultRecord = bytemuck::Zeroable::zeroed();
        self.memory.read_record(slot, bytemuck::bytes_of_mut(&mut record));
        record
    }

    /// The faults of running kernels that have not been told yet.
    pub fn scan(&self) -> Vec<Failure> {
        let mut fresh = Vec::new();
        let is_news = |slot| self.has_faulted(slot) && !self.record(slot).is_report();
        for (&slot, (kernel, sighting)) in self.slots().iter_mut().filter(|it| is_news(*it.0)) {
            if *sighting == Sighting::Once {
                fresh.extend(self.failure(kernel, &self.record(slot)));
            }
            *sighting =
                if *sighting == Sighting::Nothing { Sighting::Once } else { Sighting::Told };
        }
        fresh
    }

    /// Takes the record of an ended kernel that has faulted, with what the peers have yet to be told.
    pub fn take(&self, slot: usize) -> Option<(FaultRecord, Option<Failure>)> {
        if !self.has_faulted(slot) {
            return None;
        }
        let mut slots = self.slots();
        let record = self.record(slot);
        self.memory.clear_record(slot);
        let (kernel, sighting) = slots.get_mut(&slot)?;
        let untold = std::mem::replace(sighting, Sighting::Nothing) != Sighting::Told;
        Some((record, untold.then(|| self.failure(kernel, &record)).flatten()))
    }

    fn failure(&self, kernel: &'static str, record: &FaultRecord) -> Option<Failure> {
        let fault = record.fault()?;
        let error = describe(self.rank, kernel, record, None)?;
        let (kind, cause) = match fault.kind() {
            FaultKind::Aborted | FaultKind::Cancelled => return None, // Their cause is told by itself.
            FaultKind::Reported => return None,
            FaultKind::Timeout => {
                (FailureKind::TimedOut, Some(self.cause_of_timeout(fault.peer(), &error)))
            }
            FaultKind::PeerFailed => (
                FailureKind::Faulted,
                fault.peer().and_then(|culprit| self.health.first_cause(culprit, self.rank)),
            ),
            _ => (FailureKind::Faulted, None),
        };
        Some(Failure {
            kind,
            cause: cause.unwrap_or_else(|| self.own_cause(error)),
            rank: self.rank,
            epoch: self.health.epoch(),
        })
    }

    /// A timeout is the doing of the rank that was waited for, or of whatever holds that one up.
    pub fn cause_of_timeout(&self, awaited: Option<usize>, text: impl std::fmt::Display) -> Cause {
        let known = awaited.and_then(|rank| self.health.failure_of(rank)).map(|it| it.cause);
        known.filter(|cause| cause.culprit != self.rank).unwrap_or_else(|| Cause {
            culprit: awaited.unwrap_or(self.rank),
            ..self.own_cause(text)
        })
    }

    pub fn own_cause(&self, text: impl std::fmt::Display) -> Cause {
        Cause::new(self.rank, self.serial.fetch_add(1, Ordering::Relaxed), text)
    }
}
