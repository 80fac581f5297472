//! Moving a lane to another pair of NICs, with no byte lost and no signal counted twice.
//!
//! Nothing here knows of verbs, threads or clocks. A [`Lane`] runs where its transport does, and each
//! rank's [`FailoverProtocol`] gets it new connections. `docs/architecture.md` has the protocol.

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
