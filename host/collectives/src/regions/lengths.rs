//! The check that every member's copy of a window is long enough for its array.

use gin_base::fail;
use gin_host::{Result, Team, UntypedWindow};
use std::fmt::Display;

/// The points that each member's array must have, by world rank. Every member checks them all, so that
/// all members refuse a call together.
pub struct RequiredLengths(Vec<usize>);

impl RequiredLengths {
    /// `points` has each member's, in the team's order.
    pub fn new(team: &Team, points: impl IntoIterator<Item = usize>) -> Self {
        let mut by_rank = vec![0; team.world_ranks().iter().max().map_or(0, |last| last + 1)];
        for (&rank, points) in team.world_ranks().iter().zip(points) {
            by_rank[rank] = points;
        }
        Self(by_rank)
    }

    pub fn of(&self, rank: usize) -> usize {
        self.0[rank]
    }

    /// `name` is what an error calls the window.
    pub fn check(
        &self,
        name: impl Display,
        window: &UntypedWindow,
        point_bytes: usize,
    ) -> Result<()> {
        let element_size = window.element().size();
        for (rank, (&bytes, points)) in window.byte_lens().iter().zip(&self.0).enumerate() {
            let needed = points * point_bytes;
            if (bytes as usize) < needed {
                fail!(
                    InvalidInput,
                    "{name} has {} elements on rank {rank}, but needs {}",
                    bytes as usize / element_size,
                    needed / element_size
                );
            }
        }
        Ok(())
    }
}
