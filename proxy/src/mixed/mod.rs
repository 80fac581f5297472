//! The fabric and transport that a job uses. They combine the others.
//!
//! Each peer has a [`Carrier`]: shm, verbs or tcp. A request goes one-sided over its peer's carrier
//! if that can reach both of its windows. Otherwise, and always over tcp, it goes through the
//! staging agent. `router` makes that choice, and `transport` keeps a lane in order when the choice
//! changes.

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
