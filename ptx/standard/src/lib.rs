//! The kernels of gin-rt's standard collectives: all-to-all, allgather, broadcast and the
//! reductions. They are safe code on the device API.
//!
//! As in NCCL, a call is divided into *channels*. Each block runs one channel, and talks only to
//! the same channel on the other members. It works in *rounds*: it sends to every member, and then
//! waits for every member. Even and odd rounds use different mailboxes. A block that has finished a
//! round therefore knows that the mailboxes of the next are free, and nothing has to be
//! acknowledged or flushed.
//!
//! | Kernel | Algorithm | File |
//! |---|---|---|
//! | [`by_packets()`] | Packets that carry their own flag, like NCCL's LL protocol | `packets`, `packet_channel` |
//! | [`in_bulk()`] | Rounds of plain data and a signal, like NCCL's Simple protocol | `bulk`, `slot_channel` |
//! | [`copy_between_windows()`], [`reduce_between_windows()`] | One pass straight between the members' own buffers | `zero_copy`, `meetings` |
//! | [`all_to_all_v()`] | As in bulk, with counts that only the device knows | `variable_counts` |
//! | [`store_counts()`] | Gives an all-to-all-v counts that the host knows | `host_counts` |
//! | [`send_and_receive()`] | Slots between two members, which are acknowledged | `point_to_point` |
//!
//! The kernels with `direct` in their names are for a team whose members all map each other's mailboxes.
//! They have none of the proxy's code, and meet where the others signal.
//!
//! This crate is internal and changes between releases. Copy from it freely.
#![no_std]
#![forbid(unsafe_code)]

mod bulk;
mod call;
mod copies;
mod host_counts;
mod mailboxes;
mod meetings;
mod member_groups;
mod numbers;
mod packed_pieces;
mod packet_channel;
mod packets;
mod point_to_point;
mod reduce;
mod reduce_buffers;
#[cfg(not(target_arch = "nvptx64"))]
mod reduce_on_cpu;
mod reduce_rare;
mod slot_channel;
mod spans;
mod tickets;
mod variable_counts;
mod vectors;
mod workers;
mod zero_copy;

pub use bulk::{in_bulk, in_direct_bulk};
pub use call::{Call, Hop, Members, Pieces, Pipeline};
pub use host_counts::{COUNTS_PER_LAUNCH, DIGEST_SHIFT, store_counts};
pub use mailboxes::{MAILBOXES_PER_MEMBER, pairs_per_mailbox};
pub use member_groups::MemberGroups;
pub use numbers::{data_type, operator};
pub use packets::{by_direct_packets, by_packets};
pub use point_to_point::{
    Batch, Envelope, SLOTS_PER_LANE, TRANSFERS_PER_LAUNCH, point_to_point_signals, send_and_receive,
};
pub use reduce::Reduction;
pub use reduce_buffers::VECTORS_IN_FLIGHT;
pub use slot_channel::HEADER_BYTES;
pub use spans::LINE_BYTES;
pub use tickets::TICKET_BYTES;
pub use variable_counts::{VariableCall, all_to_all_v, direct_all_to_all_v};
pub use vectors::VECTOR_BYTES;
pub use zero_copy::{copy_between_windows, reduce_between_windows};

/// The codes of the errors that these kernels report.
pub mod error {
    /// A member's counts add up to more than its source holds.
    pub const BAD_COUNTS: u32 = 2;
    /// More was sent to this rank than its destination holds.
    pub const NO_ROOM: u32 = 3;
    /// An earlier call left the members out of step.
    pub const BROKEN_PLAN: u32 = 5;
}
