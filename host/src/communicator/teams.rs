//! A communicator's teams.

use super::Communicator;
use crate::communicator::team::Team;
use gin_base::error::Result;

impl Communicator {
    /// The team of those world `ranks`, which include this one. Its members are numbered in the order
    /// given, so all of them must give the same order.
    #[track_caller]
    pub fn team(&self, ranks: &[usize]) -> Result<Team> {
        Team::new(&self.runtime, ranks.to_vec())
    }

    /// The team of all ranks.
    #[track_caller]
    pub fn world(&self) -> Result<Team> {
        Team::new(&self.runtime, (0..self.world_size()).collect())
    }

    /// The team of the ranks on this rank's node.
    #[track_caller]
    pub fn node(&self) -> Result<Team> {
        self.built_in_team(0)
    }

    /// The team of the ranks that have the same place on their node as this one.
    #[track_caller]
    pub fn rail(&self) -> Result<Team> {
        self.built_in_team(1)
    }

    /// One of the two teams that set-up has worked out: the node or the rail.
    #[track_caller]
    fn built_in_team(&self, index: usize) -> Result<Team> {
        let ranks = &self.runtime.shared.wiring.teams[index];
        Team::new(&self.runtime, ranks.iter().map(|&rank| rank as usize).collect())
    }

    /// Fails if `team` was made by another communicator.
    #[doc(hidden)]
    pub fn check_team(&self, team: &Team) -> Result<()> {
        team.check_owner(self.runtime.serial)
    }
}
