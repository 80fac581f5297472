//! The transport over InfiniBand and RoCE: a reliable connection for each context and peer.

mod address_handles;
mod completion_queue;
mod connection;
mod datagrams;
mod events;
mod fabric;
mod failover_network;
mod failover_thread;
mod handle;
mod lane_io;
mod library;
mod loopback_reads;
mod nic;
mod options;
mod queue_pair;
mod region;
mod select;
mod streams;
pub mod sys;
mod transport;
mod work_request;

pub use fabric::Verbs;
pub use library::Library;
pub use options::{Locality, Options, Partition, Sources};
pub(crate) use region::{Region, RegisteredMemory};
pub(crate) use streams::VerbsStreams;
pub use transport::VerbsTransport;
