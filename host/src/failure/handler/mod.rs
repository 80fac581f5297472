//! The one owner of failure handling. Nothing in this folder does I/O or reads the real clock.

mod blame;
mod liveness;
mod local;
mod membership;
mod reachability;
mod state;

pub use liveness::{LinkEvent, Liveness, Peers};
pub use membership::Quorum;
pub use reachability::initial_neighbours;
pub use state::FailureHandler;
