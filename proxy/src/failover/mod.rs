//! Moves a lane to another pair of NICs when its connection fails, with no byte lost and no signal
//! counted twice.
//!
//! 1. The sender's [`Lane`] stops its connection, and holds new requests in its journal.
//! 2. Its rank's [`FailoverProtocol`] probes other pairs of NICs, and offers the peer a new
//!    connection over the best one. The peer closes the old connection before it accepts.
//! 3. The lane reads the peer's signal words back. They show which outstanding requests took
//!    effect, and the lane posts the others again.
//! 4. The lane is now on a *detour*. It goes back to its *home* path once that has worked for a
//!    while.
//!
//! Nothing here knows of verbs, threads or clocks. Those come in through [`LaneIo`] and
//! [`Network`].

mod counters;
mod journal;
mod lane;
mod message;
mod paths;
mod protocol;

pub use counters::FailoverCounters;
pub use lane::{Lane, LaneIo, LossCause};
pub use message::{LaneKey, Message, Notice, Path};
pub use protocol::{FailoverProtocol, LaneRegistration, Network};

pub use crate::transport::{Detour, Failovers};
