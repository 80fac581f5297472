//! Who is to blame for an error: the first rank that failed, and not one that gave up after it.

use super::state::FailureHandler;
use crate::monitor::Monitor;
use gin_base::{Error, ErrorKind, Result};
use gin_device::{Fault, FaultKind};
use gin_proxy::{Cause, Failure, FailureKind, TransferError};
use std::fmt::Display;
use std::sync::atomic::Ordering;

impl FailureHandler {
    /// A new cause whose culprit is this rank.
    pub(super) fn new_cause(&self, text: impl Display) -> Cause {
        Cause::new(self.rank, self.next_serial.fetch_add(1, Ordering::Relaxed), text)
    }

    /// A timeout is blamed on the rank that was waited for, or on whatever holds that rank up.
    pub(super) fn cause_of_timeout(&self, awaited: Option<usize>, text: impl Display) -> Cause {
        let Some(awaited) = awaited else { return self.new_cause(text) };
        match self.health.failure_of(awaited) {
            Some(failure) if failure.cause.culprit != self.rank => failure.cause,
            _ => Cause { culprit: awaited, ..self.new_cause(text) },
        }
    }

    /// If a request has failed, takes in the gossip that has arrived. A peer that gives up says why
    /// before it closes its connections, but the proxy may be quicker than the failure detector.
    pub(crate) fn catch_up(&self) {
        if self.health.failures().iter().any(|failure| failure.kind == FailureKind::Unreachable) {
            self.flush();
        }
    }

    /// Moves the blame past a culprit that had only given up after another rank's failure.
    pub(crate) fn trace_to_first_cause(&self, error: Error) -> Error {
        let Some(blamed) = error.culprit() else { return error };
        self.catch_up();
        match self.health.first_cause(blamed, self.rank) {
            Some(cause) if cause.is_mismatch() && error.kind() == ErrorKind::Kernel => {
                Error::new(ErrorKind::Mismatch, cause.text)
            }
            Some(cause) => error.traced_to(&cause),
            None => error,
        }
    }

    /// What led to a kernel's fault, if that is known. `drained` says how the kernel's remaining
    /// operations ended.
    pub(crate) fn cause_of_fault(&self, fault: Fault, drained: &Result<()>) -> Option<Error> {
        let unless_aborted =
            |outcome: Result<()>| outcome.err().filter(|error| error.kind() != ErrorKind::Aborted);
        let lost = unless_aborted(drained.clone());
        let earlier = || unless_aborted(Monitor(self.health.clone()).async_error());
        let as_error = |failure| Error::from(&TransferError::Peer(failure));
        match (fault.kind(), fault.peer()) {
            (FaultKind::PeerFailed, Some(peer)) => {
                // A failed request says more than the failure that was recorded for it.
                let gone = self.health.gone(peer);
                if gone.is_some_and(|gone| gone.kind == FailureKind::Unreachable)
                    && let Some(request) = lost.clone().or_else(earlier)
                    && request.culprit() == Some(peer)
                {
                    return Some(request);
                }
                // A cause with another culprit is added later, by `trace_to_first_cause`.
                match self.health.first_cause(peer, self.rank) {
                    Some(cause) if cause.culprit == peer => {
                        let kind = FailureKind::Faulted;
                        Some(as_error(Failure { rank: peer, kind, cause, epoch: 0 }))
                    }
                    _ => lost,
                }
            }
            (FaultKind::Aborted, _) => lost.or_else(earlier),
            // The rank that was waited for may have been stuck itself.
            (FaultKind::Timeout, Some(peer)) if peer != self.rank => {
                lost.or_else(|| self.health.failure_of(peer).map(as_error))
            }
            _ => lost,
        }
    }

    /// Fails if this rank's collective call disagreed with another's, and no error has said so yet.
    /// Its kernel may have finished all the same, once the other rank's had given up.
    pub(crate) fn check_for_mismatch(&self) -> Result<()> {
        match self.health.unacknowledged_mismatch(self.rank) {
            Some(cause) => Err(Error::new(ErrorKind::Mismatch, cause.text)),
            None => Ok(()),
        }
    }

    /// Notes that the application is about to get `error`. Its cause then stops ending waits, since
    /// what the application launches next is meant to carry on.
    pub(crate) fn acknowledge(&self, error: &Error) {
        let mut culprits = vec![self.rank];
        culprits.extend(error.culprit());
        if error.kind() == ErrorKind::Mismatch {
            for failure in self.health.failures() {
                if failure.cause.is_mismatch() {
                    culprits.push(failure.cause.culprit);
                }
            }
        }
        self.health.acknowledge(&culprits);
    }

    /// The ranks that have failed for good. The application then counts as knowing of them.
    pub(crate) fn failed_ranks(&self) -> Vec<usize> {
        let mut ranks = Vec::new();
        for failure in self.health.failures() {
            if failure.kind.is_fatal() {
                ranks.push(failure.rank);
            }
        }
        self.health.acknowledge(&ranks);
        ranks
    }
}
