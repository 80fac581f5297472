//! The end of a wait on the host.

use crate::monitor::Monitor;
use gin_base::error::{Result, fail};
use std::time::{Duration, Instant};

/// When a wait on the host gives up: at a time, or once the communicator has failed.
pub struct Deadline<'a> {
    /// The length of the whole wait, for the error message.
    pub timeout: Duration,
    pub end: Instant,
    pub monitor: &'a Monitor,
}

impl<'a> Deadline<'a> {
    /// A deadline `timeout` from now.
    pub fn new(timeout: Duration, monitor: &'a Monitor) -> Self {
        Self { timeout, end: Instant::now() + timeout, monitor }
    }

    /// Fails once the time is up, the communicator was aborted, or a peer is known to have failed.
    pub fn check(&self) -> Result<()> {
        self.check_own()?;
        self.monitor.async_error()
    }

    /// As `check`, for a wait that goes on although peers have failed.
    pub fn check_own(&self) -> Result<()> {
        self.monitor.check_alive()?;
        if Instant::now() >= self.end {
            fail!(Timeout, "gave up after {:?} (GIN_TIMEOUT)", self.timeout);
        }
        Ok(())
    }
}
