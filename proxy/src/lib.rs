//! The proxy of gin-rt: host threads that take operations from the kernels' rings, carry them out
//! over a transport, and publish their completion.
//!
//! This crate is internal and changes between releases. Depend on `gin-rt`.
//!
//! # How a put becomes a work request
//!
//! 1. A kernel writes a *descriptor* into its context's ring, which lies in the [`ControlBlock`].
//! 2. A [`Proxy`] thread calls [`Engine::progress`], which gives that ring a turn
//!    (`engine/turn.rs`).
//! 3. The engine checks the descriptor, which makes it an *operation* (`engine/validate.rs`).
//! 4. It splits the operation into *requests*, and passes each one to [`Transport::push`] as a
//!    [`Work`] (`engine/issue.rs`).
//! 5. A job's transport is the [`mixed`] one, which forwards the request to shm, verbs or the
//!    staging agent, depending on the peer and the window.
//! 6. Over verbs, `WorkRequest::new` fills in the `ibv_send_wr` (`verbs/work_request.rs`). At the
//!    end of the turn, [`Transport::submit`] posts each lane's chain with one `ibv_post_send`.
//! 7. [`Transport::poll`] returns the completion, and the engine publishes the descriptor's ticket
//!    as complete (`engine/retire.rs`). That ends the kernel's `flush`.
//!
//! # Modules
//!
//! | Module | Job |
//! |---|---|
//! | `engine`, `thread` | The state machine between rings and a transport, and the thread that steps it |
//! | `activity`, `pacing` | Whether kernels may be running, and when that thread yields or sleeps |
//! | `transport` | The traits that a transport implements. Start here to add one. |
//! | [`shm`], `verbs` | One-sided transports: within a node, and over RDMA |
//! | [`staging`], [`tcp`] | Two-sided transfers over a byte stream, and the TCP streams for them |
//! | [`mixed`] | Combines those into the one transport that a job uses |
//! | [`failover`] | Moves a lane to other NICs |
//! | `control_block`, `inbox`, `memory` | Memory that is shared with kernels, and copies by the GPU |
//! | `allgather` | The host's exchange of set-up data, over a transport |
//! | `error`, `health`, `failure` | Errors, and what is known of failed peers |
#![doc(hidden)]

pub mod accept;
mod activity;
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
mod pacing;
mod rank_names;
pub mod shm;
pub mod staging;
pub mod tcp;
mod thread;
mod timeline;
mod transport;
#[cfg(feature = "verbs")]
pub mod verbs;

pub use activity::{Activity, Kernels, UnseenKernels};
pub use allgather::{Allgather, AllgatherError, Pace, is_clear_to_send, mailbox_bytes};
pub use control_block::{ControlBlock, ControlBlockLayout};
pub use engine::{Dispatcher, Drain, Engine, Loss, Receipt, Settings, Traffic};
pub use error::{
    CommunicatorId, CompletionError, ErrorReader, ErrorRecord, ErrorStatus, LinkLayer, Outcome,
    RETRIES_EXCEEDED, RequestKind, Route, SetupError, Status, TransferError, store_error,
};
pub use failure::{Cause, Failure, FailureKind};
pub use health::Health;
pub use inbox::{CopyQueue, Inbox};
pub use memory::{Allocation, Exported, Gpu, HugePages, Memory};
pub use name_list::NameList;
pub use os::{fork, open_files};
pub use pacing::Idle;
pub use rank_names::name_ranks;
pub use thread::Proxy;
pub use timeline::{Point, Timeline, TraceFile};
pub use transport::{
    Batch, Completion, Fabric, LaneId, Limits, Offer, Offsets, Place, RequestId, SIGNAL_SLOT,
    Sleep, Transport, Usage, Work,
};
