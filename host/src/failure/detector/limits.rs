//! How long a rank may be silent before the others declare it failed.

use serde::{Deserialize, Serialize};
use std::time::Duration;

/// The failure detector's two timeouts. All ranks of a job use the same.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct SilenceLimits {
    /// For a rank whose host does not answer either.
    pub cut_off: Duration,
    /// For a rank whose host still acknowledges TCP, as under a debugger. It is at least `cut_off`.
    pub frozen: Duration,
}

impl SilenceLimits {
    /// The longer of each limit.
    pub fn max(self, other: Self) -> Self {
        Self { cut_off: self.cut_off.max(other.cut_off), frozen: self.frozen.max(other.frozen) }
    }

    /// The time between two heartbeats.
    pub fn heartbeat(self) -> Duration {
        self.cut_off / 10
    }
}
