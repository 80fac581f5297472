//! The process-wide log of failed requests. Its records outlive their communicators, and reading
//! removes none.

use super::completion::CompletionError;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

const CAPACITY: usize = 256;
/// How many of the first failures are never dropped. They usually explain the rest.
const FIRST_CAUSES: usize = 16;
/// A flush error this soon after another error on its route is taken to be a consequence of that
/// one.
const FOLLOWS_WITHIN: Duration = Duration::from_secs(5);

static STORE: Mutex<Store> = Mutex::new(Store::new());

/// Identifies a communicator within this process. Each call of `default` gives a new id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CommunicatorId(u64);

impl CommunicatorId {
    pub fn get(self) -> u64 {
        self.0
    }
}

impl Default for CommunicatorId {
    fn default() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// What became of the work behind a failed request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// It was lost.
    Failed,
    /// It failed over to another route, and no kernel noticed.
    Survived,
}

/// A failed request, as an [`ErrorReader`] gives it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ErrorRecord {
    /// Counts this process's records from zero.
    pub sequence: u64,
    /// When the proxy saw it fail.
    pub time: SystemTime,
    /// This host's name.
    pub host: String,
    /// The `Communicator::id` whose ranks the error names.
    pub communicator: u64,
    /// The request, and how it failed.
    pub error: CompletionError,
    /// The requests that were flushed because of it. They have no records of their own.
    pub flushed: u64,
    /// Whether the work was carried out after all, by another route.
    pub survived: bool,
}

/// Adds a record. `flushed` counts the requests that were queued behind the failed one.
#[cold]
pub fn store_error(
    communicator: CommunicatorId,
    error: &CompletionError,
    flushed: u64,
    outcome: Outcome,
) {
    let record = ErrorRecord {
        sequence: 0,
        time: SystemTime::now(),
        host: rustix::system::uname().nodename().to_string_lossy().into_owned(),
        communicator: communicator.get(),
        error: error.clone(),
        flushed,
        survived: outcome == Outcome::Survived,
    };
    store().add(record);
}

/// Reads the failed requests of every communicator that this process has had.
///
/// Each reader has its own cursor and gets each record once, whatever other readers do. The process
/// keeps 256 records: its first 16 failures, and the latest of the rest.
#[derive(Clone, Debug, Default)]
pub struct ErrorReader {
    next: u64,
    missed: u64,
}

impl ErrorReader {
    /// A reader that starts at the process's first record.
    pub fn new() -> Self {
        Self::default()
    }

    /// The records that this reader has not had yet, oldest first. It does not wait for any.
    pub fn read(&mut self) -> Vec<ErrorRecord> {
        self.read_from(&store())
    }

    /// How many records `read` has so far found to be dropped before this reader had them.
    pub fn missed(&self) -> u64 {
        self.missed
    }

    fn read_from(&mut self, store: &Store) -> Vec<ErrorRecord> {
        let unread = store.records.iter().filter(|record| record.sequence >= self.next);
        let unread: Vec<_> = unread.cloned().collect();
        self.missed += store.added - self.next - unread.len() as u64;
        self.next = store.added;
        unread
    }
}

fn store() -> MutexGuard<'static, Store> {
    STORE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The bounded log behind [`store_error`] and [`ErrorReader`].
struct Store {
    /// Oldest first.
    records: Vec<ErrorRecord>,
    /// How many records have ever been added.
    added: u64,
}

impl Store {
    const fn new() -> Self {
        Self { records: Vec::new(), added: 0 }
    }

    fn add(&mut self, record: ErrorRecord) {
        if let Some(cause) = self.records.iter_mut().rfind(|cause| follows(&record, cause)) {
            cause.flushed += 1 + record.flushed;
            return;
        }
        if self.records.len() == CAPACITY {
            let mut failures = 0;
            let oldest_dispensable = self.records.iter().position(|record| {
                failures += usize::from(!record.survived);
                record.survived || failures > FIRST_CAUSES
            });
            self.records.remove(oldest_dispensable.unwrap_or(FIRST_CAUSES));
        }
        self.records.push(ErrorRecord { sequence: self.added, ..record });
        self.added += 1;
    }
}

/// Whether `record` is only a flush error that `cause` brought about, on another connection of the
/// same route.
fn follows(record: &ErrorRecord, cause: &ErrorRecord) -> bool {
    record.error.status.is_flush()
        && (record.communicator, record.survived) == (cause.communicator, cause.survived)
        && (record.error.peer, &record.error.route) == (cause.error.peer, &cause.error.route)
        && record.time.duration_since(cause.time).unwrap_or_default() <= FOLLOWS_WITHIN
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::{RequestKind, Route, Status};

    fn record(peer: usize, status: u32) -> ErrorRecord {
        let error = CompletionError {
            rank: 0,
            peer,
            kind: RequestKind::Put,
            bytes: 8,
            status: Status::Verbs(status),
            vendor_error: 0,
            route: Route::named("mlx5_0"),
        };
        let time = SystemTime::UNIX_EPOCH;
        let host = String::new();
        ErrorRecord { sequence: 0, time, host, communicator: 0, error, flushed: 0, survived: false }
    }

    #[test]
    fn a_flood_keeps_the_first_cause_and_a_slow_reader_learns_what_it_missed() {
        let mut store = Store::new();
        let mut quick = ErrorReader::new();
        let mut slow = ErrorReader::new();
        for peer in 0..1000 {
            store.add(ErrorRecord { survived: peer < 100, ..record(peer, 12) });
            assert_eq!(quick.read_from(&store).len(), 1);
        }
        let peers: Vec<_> = slow.read_from(&store).iter().map(|record| record.error.peer).collect();
        assert_eq!(peers, Vec::from_iter((100..116).chain(760..1000)));
        assert!(slow.read_from(&store).is_empty());
        assert_eq!((quick.missed(), slow.missed()), (0, 744));
    }

    #[test]
    fn a_flush_error_folds_only_into_a_recent_cause_on_its_own_route() {
        let flush = record(1, 5);
        let mut elsewhere = flush.clone();
        elsewhere.error.route = Route::named("mlx5_1");
        for (second, folds) in [
            (flush.clone(), true),
            (record(1, 12), false),
            (record(2, 5), false),
            (elsewhere, false),
            (ErrorRecord { communicator: 1, ..flush.clone() }, false),
            (ErrorRecord { survived: true, ..flush.clone() }, false),
            (ErrorRecord { time: flush.time + 2 * FOLLOWS_WITHIN, ..flush.clone() }, false),
        ] {
            let mut store = Store::new();
            store.add(record(1, 12));
            store.add(second.clone());
            let expected = if folds { (1, 1) } else { (2, 0) };
            assert_eq!((store.records.len(), store.records[0].flushed), expected, "{second:?}");
        }
    }
}
