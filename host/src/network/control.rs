//! The control plane: how the ranks' hosts exchange small messages once the transport is connected.

use gin_base::error::{Result, aborted};
use gin_base::outcome::{self, agree};
use gin_proxy::{Allgather, Transport};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::sync::{Mutex, PoisonError};

/// The collective call that an exchange belongs to. Each message carries it, so ranks that have
/// made different calls get an error that names both.
#[derive(Clone, Copy, Debug)]
pub enum Step {
    /// Setting the communicator up.
    Connect,
    /// Allocating or registering a window.
    Window,
    /// The hosts' barrier.
    Barrier,
    /// The application's allgather among the hosts.
    Allgather,
    /// Freeing a window at once.
    Deregister,
    /// Reserving signals.
    Signals,
    /// Loading kernels after set-up.
    Load,
}

/// By [`Step`]: the name of the call in the public API.
const CALL_NAMES: [&str; 7] = [
    "connect",
    "window",
    "host_barrier",
    "host_allgather",
    "deregister",
    "reserve_signals",
    "load_kernels",
];

/// An allgather among the hosts of a communicator's ranks, over its transport.
pub trait Control {
    /// Collective: every rank's `message`, in rank order.
    fn allgather(&self, message: &[u8]) -> Result<Vec<Vec<u8>>>;
}

impl<T: Transport> Control for Mutex<Allgather<T>> {
    fn allgather(&self, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        Ok(self.lock().unwrap_or_else(PoisonError::into_inner).run(message)?)
    }
}

/// An allgather that may have been closed.
impl<T: Transport> Control for Mutex<Option<Allgather<T>>> {
    fn allgather(&self, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        let mut allgather = self.lock().unwrap_or_else(PoisonError::into_inner);
        Ok(allgather.as_mut().ok_or_else(aborted)?.run(message)?)
    }
}

impl dyn Control + '_ {
    /// Collective: gives every rank what `message` makes of each rank's `outcome`, or else the first
    /// error. See [`outcome::share`].
    pub fn share<S, T: Serialize + DeserializeOwned>(
        &self,
        step: Step,
        outcome: Result<S>,
        message: impl FnOnce(&S) -> T,
    ) -> Result<(S, Vec<T>)> {
        outcome::share(outcome, message, |bytes| self.allgather_in_step(step, bytes))
    }

    /// Collective: passes on this rank's `outcome`, but fails on every rank if it has failed on any.
    pub fn confirm<S>(&self, step: Step, outcome: Result<S>) -> Result<S> {
        let (value, _) = self.share(step, outcome, |_| ())?;
        Ok(value)
    }

    /// An allgather that fails unless every rank is in `step`, which travels as a last byte.
    fn allgather_in_step(&self, step: Step, mut bytes: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        bytes.push(step as u8);
        let mut gathered =
            self.allgather(&bytes).map_err(|error| error.during(CALL_NAMES[step as usize]))?;
        let mut calls = Vec::with_capacity(gathered.len());
        for message in &mut gathered {
            let name = message.pop().and_then(|step| CALL_NAMES.get(usize::from(step)));
            calls.push(name.copied().unwrap_or("?"));
        }
        agree("which collective call comes next", calls)?;
        Ok(gathered)
    }
}
