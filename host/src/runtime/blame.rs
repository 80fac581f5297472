//! From an error of this rank's to its first cause, and to what the peers are told of it.

use crate::runtime::Runtime;
use gin_base::error::{Error, ErrorKind, Result};
use gin_proxy::{Cause, Failure, FailureKind};

impl Runtime {
    /// Looks past a culprit that had only given up.
    pub fn trace_back(&self, error: Error) -> Error {
        let Some(blamed) = error.culprit() else { return error };
        self.watch.catch_up();
        match self.monitor.0.first_cause(blamed, self.rank()) {
            Some(cause) if cause.is_mismatch() && error.kind() == ErrorKind::Kernel => {
                Error::new(ErrorKind::Mismatch, cause.text)
            }
            Some(cause) => error.traced_to(&cause),
            None => error,
        }
    }

    /// Fails if this rank's call was found to disagree with another's, and nothing has reported that.
    /// Its kernel may have finished all the same, once the other rank's had given up.
    pub fn check_calls(&self) -> Result<()> {
        match self.monitor.0.unacknowledged_mismatch(self.rank()) {
            Some(cause) => Err(Error::new(ErrorKind::Mismatch, cause.text)),
            None => Ok(()),
        }
    }

    /// Tells the peers of an error that no kernel's record tells, since they may wait for this rank.
    pub fn tell_peers_of(&self, error: &Error) {
        let rank = self.rank();
        let health = &self.monitor.0;
        let text = format!("on rank {rank}, {error}");
        let (kind, cause) = match (error.culprit(), error.kind()) {
            (Some(culprit), _) => (FailureKind::Faulted, health.first_cause(culprit, rank)),
            (None, ErrorKind::Timeout) => {
                let awaited = error.awaited().into_iter().find(|&other| other != rank);
                (FailureKind::TimedOut, Some(self.lookout.cause_of_timeout(awaited, text)))
            }
            (None, ErrorKind::Transfer | ErrorKind::Device) => {
                (FailureKind::Faulted, Some(self.lookout.own_cause(text)))
            }
            _ => return,
        };
        if let Some(cause) = cause {
            self.watch.tell(Failure { rank, kind, cause, epoch: health.epoch() });
        }
    }

    /// Takes the error of a launch or a stream. One of the device's leaves no record of a fault.
    pub fn report_if_of_device(&self, error: &Error) {
        if error.kind() == ErrorKind::Device {
            self.tell_peers_of(error);
            self.report_failure(error);
            self.acknowledge(error); // The device has ended this rank's own waits by itself.
        }
    }

    /// Takes the error of a collective call. One that involves other ranks goes into reports and dumps.
    pub fn collective_failed(&self, error: Error) -> Error {
        let error = self.trace_back(error);
        if error.is_out_of_step() {
            self.monitor.0.break_off_collective();
            self.tell_peers_of(&error);
            self.watch.withdraw();
        }
        if !matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Setup) {
            self.report_failure(&error);
        }
        error
    }

    /// The application is about to get this error of a launch, and so knows of its cause.
    pub fn acknowledge(&self, error: &Error) {
        let mut culprits = vec![self.rank(), error.culprit().unwrap_or(self.rank())];
        if error.kind() == ErrorKind::Mismatch {
            let causes = self.monitor.0.failures().into_iter().map(|failure| failure.cause);
            culprits.extend(causes.filter(Cause::is_mismatch).map(|cause| cause.culprit));
        }
        self.monitor.0.acknowledge(&culprits);
    }

    /// The ranks that have failed for good, of which the application then knows.
    pub fn failed_ranks(&self) -> Vec<usize> {
        let mut failures = self.monitor.0.failures();
        failures.retain(|failure| failure.kind.is_final() && failure.kind != FailureKind::Left);
        let ranks = Vec::from_iter(failures.iter().map(|failure| failure.rank));
        self.monitor.0.acknowledge(&ranks);
        ranks
    }
}
