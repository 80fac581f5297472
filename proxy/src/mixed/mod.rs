//! The fabric that a job uses: shm, verbs or tcp for each peer, and staging for the windows that
//! its carrier cannot reach by itself.

mod fabric;
#[cfg(not(feature = "verbs"))]
mod no_verbs;
mod options;
mod region;
mod router;
mod staging_flags;
mod streams;
mod transport;

pub use fabric::{Held, Mixed};
pub use options::{Carrier, Options, PeerGpu};
pub use region::Region;
pub use transport::MixedTransport;

#[cfg(feature = "verbs")]
use crate::verbs;
#[cfg(not(feature = "verbs"))]
use no_verbs as verbs;
