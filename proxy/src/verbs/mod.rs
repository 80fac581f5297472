//! The transport over InfiniBand and RoCE. Each lane is a reliable-connection (RC) queue pair.
//!
//! | To see | Read |
//! |---|---|
//! | How a put becomes an `ibv_send_wr` | `work_request` |
//! | How work requests are chained, posted and polled | `transport` |
//! | Set-up | `fabric`, then `nic`, `select`, `region` and `connect` |
//! | Owners of verbs objects | `queue_pair`, `completion_queue`, `connection`, `handle` |
//! | [`crate::failover`] over verbs | `failover_thread`, `failover_network`, `lane_io` |
//! | The byte streams of [`crate::staging`] over verbs | `streams` |
//! | libibverbs itself | `library`, `sys` |

mod address_handles;
mod chains;
mod completion_queue;
mod connect;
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
