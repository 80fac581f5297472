//! Moving a lane to another pair of NICs, with no byte lost and no signal counted twice.
//!
//! Nothing here knows of verbs, threads or clocks. A [`Lane`] runs where its transport does, and each
//! rank's [`Broker`] gets it new connections. `docs/architecture.md` has the protocol.

mod broker;
mod journal;
mod lane;
mod message;
mod paths;
mod tally;

pub use broker::{Broker, Enrolment, Network};
pub use lane::{Cause, Lane, Wire};
pub use message::{LaneKey, Message, Notice, Path};
pub use tally::Tally;

pub use crate::transport::{Detour, Failovers};
