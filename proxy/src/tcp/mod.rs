//! TCP connections between ranks, and the staging agent's streams over them.

mod connect;
mod connector;
mod handshake;
mod splicer;
mod state;
mod streams;
mod stripes;

pub use connect::{Address, ConnectLimits, Listener};
pub use connector::Connector;
pub use state::ConnectionState;
pub use streams::TcpStreams;
