//! What the simulator knows of a rank's host code.

use crate::race::{Actor, ThreadClock, VectorClock};
use gin_device::observe::SourceLine;

/// What a sleeping host waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum HostWait {
    /// The end of a kernel.
    Launch,
    /// The completion of its kernels' operations.
    Operations,
    /// The other members of that member's communicator, in a collective call.
    Collective(usize),
    /// The other members of that member's communicator, in `shrink`.
    Shrink(usize),
}

/// The host of one process: the coroutine that runs the test's closure.
pub struct Host {
    pub clock: ThreadClock,
    /// The application's latest call into gin-rt.
    pub called_from: Option<SourceLine>,
    /// Set while it sleeps.
    pub wait: Option<HostWait>,
    /// Whether its closure has returned or panicked.
    pub has_returned: bool,
}

impl Host {
    pub fn new(process: usize) -> Self {
        let clock = ThreadClock::new(Actor::host(process), VectorClock::default());
        Self { clock, called_from: None, wait: None, has_returned: false }
    }
}
