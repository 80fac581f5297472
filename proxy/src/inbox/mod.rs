//! The host's side of a GPU's inbox.

mod copy_queue;
mod ring;

pub(crate) use copy_queue::CopyQueue;
pub use ring::Inbox;
