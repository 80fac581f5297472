//! The host's side of a GPU's inbox, through which proxy threads have the GPU copy data for them.
//!
//! A driver call can block behind a kernel that is waiting for the proxy, so a proxy thread never
//! calls CUDA. It stores an entry in the [`Inbox`], a ring in pinned memory, and the device code in
//! `gin_device::inbox` carries the entry out. Each transport does that through a `CopyQueue`, which
//! splits long copies and keeps the order that signals need.

mod copy_queue;
mod ring;

pub use copy_queue::CopyQueue;
pub use ring::Inbox;
