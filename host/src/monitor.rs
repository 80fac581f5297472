//! Watching and stopping a communicator from another thread.

use gin_base::error::{Error, Result, aborted, fail};
use gin_proxy::Health;
use std::sync::Arc;

/// A handle to a communicator's state that any thread may use, even while it is still connecting.
/// Its calls never block.
#[derive(Clone, Default)]
pub struct Monitor(pub(crate) Arc<Health>);

impl Monitor {
    /// The first transfer or peer that failed, if any has, or else whether the communicator was aborted.
    pub fn async_error(&self) -> Result<()> {
        match self.0.first_error() {
            Some(error) => Err(self.trace_back(Error::from(&*error))),
            None if self.0.aborted() => Err(aborted()),
            None => Ok(()),
        }
    }

    /// Moves the blame for a failed request past a peer that had only given up.
    fn trace_back(&self, error: Error) -> Error {
        match error.completion().and_then(|failed| self.0.first_cause(failed.peer, failed.rank)) {
            Some(cause) => error.traced_to(&cause),
            None => error,
        }
    }

    /// Whether `rank` is among the communicator's [`failed_ranks`](crate::Communicator::failed_ranks).
    pub fn has_failed(&self, rank: usize) -> bool {
        self.0.failure_of(rank).is_some_and(|failure| failure.kind.is_fatal())
    }

    /// Whether `rank` is known never to answer again: it has failed, or has dropped its communicator.
    pub fn is_gone(&self, rank: usize) -> bool {
        self.0.gone(rank).is_some()
    }

    /// Ends this rank's waits, in kernels and on the host, and makes its later calls fail. To the
    /// other ranks, this one has then failed. In a forked child it does nothing.
    pub fn abort(&self) {
        // With deep rings, the word that kernels poll is in the driver's memory, which a child must not touch.
        if !self.is_inherited() {
            self.0.abort();
        }
    }

    /// Whether this process is a forked child of the one that made the communicator.
    pub(crate) fn is_inherited(&self) -> bool {
        self.0.creator.is_ancestor()
    }

    /// Fails in such a child.
    pub(crate) fn check_not_inherited(&self) -> Result<()> {
        if self.is_inherited() {
            fail!(InvalidInput, "this process was forked, and the communicator is its parent's");
        }
        Ok(())
    }

    /// Fails once the communicator has been aborted, with the failure that led to it if there was one.
    /// It also fails in a forked child.
    pub(crate) fn check_alive(&self) -> Result<()> {
        self.check_not_inherited()?;
        if !self.0.aborted() {
            return Ok(());
        }
        match self.0.first_error() {
            Some(cause) => Err(aborted().during(format_args!("after `{cause}`"))),
            None => Err(aborted()),
        }
    }
}

impl std::fmt::Debug for Monitor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Monitor").field(&self.async_error()).finish()
    }
}
