//! The kernels of gin-rt's standard collectives. They are safe code on the device API.
//!
//! Each block of a launch takes a *lane*, and works only with that lane of the other members.
//! In every *round* it hears from all of them. Rounds take turns between two sets of mailboxes, so
//! a block that has finished one round knows that the mailboxes of the next are free, and nothing
//! needs to be acknowledged or flushed.
//!
//! This crate is internal and changes between releases. Copy from it freely.
#![no_std]
#![forbid(unsafe_code)]

mod bulk;
mod call;
mod mailboxes;
mod packets;
mod reduce;
mod slot_channel;
mod spans;
mod tickets;
mod variable_counts;
mod zero_copy;

pub use bulk::{in_bulk, in_direct_bulk};
pub use call::{Call, Hop, Pieces};
pub use mailboxes::MAILBOXES_PER_MEMBER;
pub use packets::{by_direct_packets, by_packets};
pub use reduce::{Reduction, VECTOR_BYTES, data_type, operator};
pub use slot_channel::HEADER_BYTES;
pub use spans::{LINE_BYTES, Split};
pub use tickets::TICKET_BYTES;
pub use variable_counts::{VariableCall, all_to_all_v};

/// The codes of the errors that these kernels report.
pub mod error {
    /// A member's counts add up to more than its source holds.
    pub const BAD_COUNTS: u32 = 2;
    /// More was sent to this rank than its destination holds.
    pub const NO_ROOM: u32 = 3;
    /// A window that all members could see has no view, which would be a defect in gin-rt.
    pub const UNMAPPED_WINDOW: u32 = 4;
    /// An earlier call left the members out of step.
    pub const BROKEN_PLAN: u32 = 5;
}
