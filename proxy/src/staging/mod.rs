//! Two-sided transfers, for memory that no NIC or mapping reaches: the target's proxy checks each
//! request, copies its data, applies its signal and acknowledges it.
//!
//! A pair of proxy threads shares one byte stream each way, so frames are applied in the order sent.
//! Reading a stream never waits for anything but the local GPU's copies: requests for data are
//! queued, within the sender's credit. So whatever waits for room to send will get it, and peers
//! cannot deadlock each other.

mod agent;
mod buffers;
mod delayed_ack;
mod frame;
mod lane;
mod link;
mod receive;
mod send_queue;
mod streams;
mod window;

pub use agent::Agent;
pub use buffers::Buffers;
pub use streams::{StreamError, Streams};
pub use window::Window;
