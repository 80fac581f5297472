//! The transport over InfiniBand and RoCE: a reliable connection for each context and peer.

mod addresses;
mod completions;
mod connection;
mod datagrams;
mod events;
mod fabric;
mod handle;
mod loopbacks;
mod nic;
mod options;
mod queue;
mod region;
mod request;
mod select;
mod streams;
mod switchboard;
mod transport;
mod warden;
mod wire;

pub use fabric::Verbs;
pub use options::{Locality, Options, Partition, Sources};
pub(crate) use region::{Region, Registered};
pub(crate) use streams::VerbsStreams;
pub use transport::VerbsTransport;
