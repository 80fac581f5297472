//! Finds collective calls on which the ranks disagree.
//!
//! Such calls wait for each other for good, and their kernels show that in the plan's stall record
//! (see `gin_device::collective`). The watch's thread reads the records and announces each stall to
//! all ranks. A rank that is stalled then looks for two things:
//!
//! - another member's call that has the same number in the same plan, but another description;
//! - a cycle of ranks, each of which waits for a call that the next has queued behind its own stall.
//!
//! Either is announced as a failure, which ends the waits with `ErrorKind::Mismatch`.

pub mod label;
mod log;
mod mismatch;
mod plan;

pub use label::TypeName;
pub(crate) use log::{Announcement, CallLog, StreamTicket};
pub(crate) use mismatch::{Call, PlanId, Stall};
