//! The host's side of a GPU's inbox.

mod copy_queue;
mod ring;

pub use copy_queue::CopyQueue;
pub use ring::Inbox;
