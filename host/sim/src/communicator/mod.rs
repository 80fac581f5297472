//! Serves the calls that host code makes.

pub mod connect;
pub mod control;
pub mod device;
pub mod gossip;
pub mod network;
pub mod shrink;
pub mod transport;
