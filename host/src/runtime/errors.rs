//! Where a communicator's errors go: to the failure handler, and into `gin status` and dumps.

use super::{Runtime, error_of_record};
use gin_base::{Error, ErrorKind};
use gin_device::FaultKind;
use std::sync::{Arc, PoisonError};
use std::time::SystemTime;

/// What `gin status` shows of a communicator's latest error.
#[derive(Clone, Debug)]
pub struct LastError {
    pub at: SystemTime,
    pub text: String,
    /// See [`Error::culprit`].
    pub culprit: Option<usize>,
    pub timed_out: bool,
    /// If it is a timeout, the ranks that it had been waiting for.
    pub waited_for: Vec<usize>,
}

impl LastError {
    pub fn of(error: &Error) -> Self {
        Self {
            at: SystemTime::now(),
            text: error.to_string(),
            culprit: error.culprit(),
            timed_out: error.kind() == ErrorKind::Timeout
                || error.kernel_fault().is_some_and(|it| it.fault.kind() == FaultKind::Timeout),
            waited_for: error.awaited(),
        }
    }
}

impl Runtime {
    /// Runs `hook` whenever an error is recorded, and on a thread of its own when a rank is declared
    /// failed. It must not keep the runtime alive.
    pub(crate) fn set_error_hook(&self, hook: impl Fn() + Send + Sync + 'static) {
        let hook = self.error_hook.get_or_init(|| Arc::new(hook)).clone();
        self.failures.set_failure_hook(move || {
            // The failure detector's thread must not wait for it. If no thread starts, it is skipped.
            let hook = hook.clone();
            let _ = std::thread::Builder::new().spawn(move || hook());
        });
    }

    /// See [`Communicator::on_kernel_error`](crate::Communicator::on_kernel_error). Returns false if
    /// there is a hook already.
    pub(crate) fn set_kernel_error_hook(&self, hook: impl FnOnce(Error) + Send + 'static) -> bool {
        let failures = Arc::downgrade(&self.failures);
        self.fault_poller.set_hook(Box::new(move |kernel, record| {
            let Some(failures) = failures.upgrade() else { return };
            failures.catch_up();
            let cause = record.fault().and_then(|fault| failures.cause_of_fault(fault, &Ok(())));
            if let Some(error) = error_of_record(failures.rank(), kernel, record, cause) {
                hook(failures.trace_to_first_cause(error));
            }
        }))
    }

    /// Keeps `error` as the latest, and runs the hook.
    pub(crate) fn record_error(&self, error: &Error) {
        *self.last_error.lock().unwrap_or_else(PoisonError::into_inner) =
            Some(LastError::of(error));
        if let Some(hook) = self.error_hook.get() {
            hook();
        }
    }

    pub(crate) fn last_error(&self) -> Option<LastError> {
        self.last_error.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Reports the error of a launch or a stream if it is the device's, which leaves no fault record.
    pub(crate) fn report_if_of_device(&self, error: &Error) {
        if error.kind() == ErrorKind::Device {
            self.failures.report_error(error);
            self.record_error(error);
            // The device has ended this rank's own waits by itself.
            self.failures.acknowledge(error);
        }
    }

    /// Reports the error of a collective call on the host, and returns it with the blame on its first
    /// cause. It is recorded unless it is only about this call's arguments or resources.
    pub(crate) fn collective_failed(&self, error: Error) -> Error {
        let error = self.failures.report_collective_error(error);
        if !matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Setup) {
            self.record_error(&error);
        }
        error
    }
}
