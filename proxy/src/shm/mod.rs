//! The transport for ranks on one node. Each proxy maps every rank's windows, and copies between
//! them.

mod fabric;
mod file;
mod region;
mod transport;

pub use fabric::{Held, Shm, process_identity};
pub use file::SharedFile;
pub use region::Region;
pub use transport::ShmTransport;
