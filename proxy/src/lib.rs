//! The proxy of gin-rt: rings in, transport operations out, completions back.
//!
//! This crate is internal and changes between releases. Depend on `gin-rt`.
#![doc(hidden)]

pub mod accept;
mod allgather;
mod control_block;
mod engine;
mod error;
pub mod failover;
mod failure;
mod health;
mod inbox;
mod memory;
pub mod mixed;
mod name_list;
mod os;
mod rank_names;
pub mod shm;
pub mod staging;
pub mod tcp;
mod thread;
mod timeline;
mod transport;
#[cfg(feature = "verbs")]
pub mod verbs;

pub use allgather::{Allgather, AllgatherError, Pace, is_clear_to_send, mailbox_bytes};
pub use control_block::{
    ControlBlock as Board, ControlBlock, ControlBlockLayout as BoardShape, ControlBlockLayout,
};
pub use engine::{Dispatcher, Drain, Engine, Loss, Receipt, Settings, Traffic};
pub use error::{
    CommunicatorId, CompletionError, ErrorReader, ErrorRecord, LinkLayer, Outcome,
    RETRIES_EXCEEDED, RequestKind, Route, SetupError, Status, TransferError, store_error,
};
pub use failure::{Cause, Failure, FailureKind};
pub use health::Health;
pub use inbox::{CopyQueue, Inbox};
pub use memory::{Allocation, Gpu, Memory};
pub use name_list::NameList;
pub use os::{fork, open_files, open_files as descriptors};
pub use rank_names::name_ranks;
pub use thread::{Idle, Proxy};
pub use timeline::{Point, Timeline, TraceFile};
pub use transport::{
    Completion, Fabric, LaneId, Limits, Offer, Place, RequestId, SIGNAL_SLOT, Transport, Usage,
    Work,
};
