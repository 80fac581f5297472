//! The report that comes with the error when a kernel's wait times out.

use crate::rank_names::name_ranks;
use serde::{Deserialize, Serialize};
use std::fmt;

/// The state of a rank just after one of its waits timed out.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct HangReport {
    /// The signal, if the wait was on a signal or a barrier.
    pub signal: Option<SignalState>,
    /// The ring of each context. The last is the one that the host's stream operations use.
    pub rings: Vec<RingState>,
}

/// The state of a signal on which a wait timed out. Counts are since its last reset.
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
    /// The ranks that had added something that no wait had consumed. If waits consume from the sum of
    /// all senders, these are the ranks that had added the most.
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
    /// Operations that the proxy has read, counted from the oldest one that is not complete.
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
        let mut busy = Vec::new();
        for (context, RingState { queued, in_flight, .. }) in self.rings.iter().enumerate() {
            if queued + in_flight != 0 {
                busy.push(format!(
                    "context {context} has {queued} operations queued and {in_flight} in flight"
                ));
            }
        }
        if busy.is_empty() {
            f.write_str("all of this rank's own operations are complete")
        } else {
            f.write_str(&busy.join(", "))
        }
    }
}
