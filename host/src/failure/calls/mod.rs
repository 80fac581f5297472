//! The call log, which finds collective calls on which the ranks disagree.
//!
//! Kernels whose calls disagree never take each other's data, so they wait for each other forever.
//! A wait that lasts 20 ms is a *stall*: the kernel writes it to its plan's stall record in pinned
//! memory (see `gin_device::collective`). The failure detector's thread calls [`CallLog::review`],
//! which reads those records, and announces each stall to all ranks. A stalled rank then looks for:
//!
//! - another member's call with the same number in the same plan, but with other arguments;
//! - a cycle of ranks, each of which waits for a call that the next cannot begin until its own
//!   stall has ended.
//!
//! Either is announced as a failure of those ranks, which ends their waits with `ErrorKind::Mismatch`.
//! Calls that agree send nothing.
//!
//! | File | Holds |
//! |---|---|
//! | `description` | A call in words, and its hash |
//! | `mismatch` | What ranks tell each other, and the two searches above |
//! | `counters` | Reading the device's counts of calls, for plans that are replayed in graphs |
//! | `plan` | One plan's calls on this rank, and which of them a stall holds up |
//! | `log` | All plans of a communicator, and what it has heard from the other ranks |

mod counters;
mod description;
mod log;
mod mismatch;
mod plan;
#[cfg(test)]
mod tests;

pub(crate) use counters::DeviceCounter;
pub(crate) use description::Description;
pub(crate) use log::{Announcement, CallLog, StreamTicket};
pub(crate) use mismatch::{Call, PlanId, Stall};
pub(crate) use plan::{ApplicationGraph, PlanLog, StallLimits};
