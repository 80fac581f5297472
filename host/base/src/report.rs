//! What a wait that timed out leaves behind.

use crate::rank_names::name_ranks;
use serde::{Deserialize, Serialize};
use std::fmt;

/// The state of a rank just after one of its waits timed out.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct HangReport {
    /// For a wait on a signal or a barrier.
    pub signal: Option<SignalState>,
    /// By context. The last is the host's.
    pub rings: Vec<RingState>,
}

/// A signal that was waited for in vain. Counts are since its last reset.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SignalState {
    /// The signal's number.
    pub index: usize,
    /// The count that the wait needed.
    pub expected: u64,
    /// The count that it last saw.
    pub seen: u64,
    /// What each rank had added.
    pub added: Vec<u64>,
    /// The ranks that had added something that no wait had taken. If waits take from the sum, those
    /// that had added the most.
    pub signalled: Vec<usize>,
    /// The other ranks.
    pub silent: Vec<usize>,
}

/// How far a context's operations have got.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RingState {
    /// Operations that kernels have claimed a slot for, and that the proxy has not read.
    pub queued: u64,
    /// Operations that the proxy has read, from the oldest that is not complete on.
    pub in_flight: u64,
    /// The ring's slots.
    pub capacity: u64,
}

impl HangReport {
    #[doc(hidden)]
    pub fn new(signal: Option<SignalState>, rings: Vec<RingState>) -> Self {
        Self { signal, rings }
    }
}

impl SignalState {
    #[doc(hidden)]
    pub fn new(
        index: usize,
        expected: u64,
        seen: u64,
        added: Vec<u64>,
        signalled: Vec<usize>,
        silent: Vec<usize>,
    ) -> Self {
        Self { index, expected, seen, added, signalled, silent }
    }
}

impl RingState {
    #[doc(hidden)]
    pub fn new(queued: u64, in_flight: u64, capacity: u64) -> Self {
        Self { queued, in_flight, capacity }
    }
}

impl fmt::Display for HangReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(SignalState { signalled, silent, .. }) = &self.signal {
            write!(
                f,
                "{} had signalled and {} had not; ",
                name_ranks(signalled),
                name_ranks(silent)
            )?;
        }
        let busy =
            self.rings.iter().enumerate().filter(|(_, ring)| ring.queued + ring.in_flight != 0);
        let state = |(context, ring): (usize, &RingState)| {
            format!(
                "context {context} has {} operations queued and {} in flight",
                ring.queued, ring.in_flight
            )
        };
        match busy.map(state).collect::<Vec<_>>() {
            busy if busy.is_empty() => {
                f.write_str("all of this rank's own operations are complete")
            }
            busy => f.write_str(&busy.join(", ")),
        }
    }
}
