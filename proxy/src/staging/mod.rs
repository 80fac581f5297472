//! Two-sided transfers, for memory that no NIC or mapping reaches. The target's proxy checks each
//! request, copies its data, applies its signal and acknowledges it.
//!
//! Each proxy thread has an [`Agent`], and a pair of agents shares one byte stream in each
//! direction ([`Streams`]). So frames are applied in the order in which they were sent.
//!
//! | File | Job |
//! |---|---|
//! | `frame` | The wire format |
//! | `lane`, `send_queue` | The sender: from requests to frames, and into the stream |
//! | `receive` | The target: checks and applies frames |
//! | `link` | The state for one peer, in both directions |
//! | `buffers` | The pinned memory that GPU data passes through |
//!
//! Peers cannot deadlock each other. Reading a stream never waits for anything but the local GPU's
//! copies, because requests for data are queued, within the sender's credit. So whatever waits for
//! room to send will get it.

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
pub use streams::Streams;
pub use window::Window;
