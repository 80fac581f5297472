//! How the parts of a communicator find their member in the simulation.

use super::engines::Engines;
use crate::world::WorldId;

/// One member of one run. Unlike a reference to the run's state, it is `Send`, and may outlive the run.
#[derive(Clone)]
pub struct MemberHandle {
    pub world: WorldId,
    pub member: usize,
    pub engines: Engines,
}
