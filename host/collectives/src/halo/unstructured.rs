//! Works out a mesh's pattern: which member owns each point of each member's halo.

use crate::plan::{allgather, share_outcome};
use crate::regions::{Pattern, Region, RegionView};
use gin_base::fail;
use gin_host::{Communicator, Result, Team};
use std::collections::HashMap;

/// The limit that lets a rank's list fit in one `host_allgather`.
const MAX_HALO: usize = 1_900_000;

/// One rank's points of a mesh.
pub struct Mesh {
    /// From the ids of the points that it owns to their indices.
    owned: HashMap<u64, u32>,
    /// The id and the index of each halo point, by index.
    halo: Vec<(u64, u32)>,
}

impl Mesh {
    pub fn new(ids: &[u64], halo: &[usize]) -> Result<Self> {
        if ids.len() >= u32::MAX as usize {
            fail!(
                InvalidInput,
                "{} points on one rank are not below the limit of 2^32 - 1",
                ids.len()
            );
        }
        if halo.len() > MAX_HALO {
            fail!(
                InvalidInput,
                "a halo of {} points is more than the limit of {MAX_HALO}",
                halo.len()
            );
        }
        let mut is_halo = vec![false; ids.len()];
        for &index in halo {
            match is_halo.get_mut(index) {
                None => {
                    fail!(InvalidInput, "the halo names point {index}, but there are {}", ids.len())
                }
                Some(true) => fail!(InvalidInput, "the halo names point {index} twice"),
                Some(is_halo) => *is_halo = true,
            }
        }
        let mut mesh = Self { owned: HashMap::new(), halo: Vec::new() };
        for (index, (&id, is_halo)) in (0..).zip(ids.iter().zip(is_halo)) {
            if is_halo {
                mesh.halo.push((id, index));
            } else if let Some(first) = mesh.owned.insert(id, index) {
                fail!(
                    InvalidInput,
                    "points {first} and {index} both have the id {id}, and neither is in the halo"
                );
            }
        }
        Ok(mesh)
    }

    /// Collective. Each member says which ids it needs, and then which of the others' it has.
    pub fn pattern(&self, comm: &Communicator, team: &Team) -> Result<Pattern> {
        let halos = allgather(comm, team, self.halo.clone())?;
        let mut pattern = Pattern::default();
        let mut offers = Vec::new();
        for (member, halo) in halos.iter().enumerate() {
            let mut positions = Vec::new();
            let mut to = Vec::new();
            let mut from = Vec::new();
            for (position, (id, index)) in halo.iter().enumerate() {
                if let Some(&own) = self.owned.get(id) {
                    positions.push(position);
                    to.push(*index);
                    from.push(own);
                }
            }
            if !positions.is_empty() {
                let to = pattern.list(&to);
                let from = pattern.list(&from);
                let region = Region { extent: [positions.len(), 1, 1], to, from };
                pattern.add_peer(team.world_ranks()[member], vec![region], Vec::new());
                offers.push((member, positions));
            }
        }
        let offers = allgather(comm, team, offers)?;
        share_outcome(comm, self.accept(team, &offers, pattern))
    }

    /// Adds the receives. Each member has offered, to some members, positions in their halos.
    fn accept(
        &self,
        team: &Team,
        offers: &[Vec<(usize, Vec<usize>)>],
        mut pattern: Pattern,
    ) -> Result<Pattern> {
        let mut owners = vec![None; self.halo.len()];
        for (&peer, offers) in team.world_ranks().iter().zip(offers) {
            let Some((_, positions)) = offers.iter().find(|offer| offer.0 == team.rank()) else {
                continue;
            };
            let mut to = Vec::new();
            for &position in positions {
                let Some(&(id, index)) = self.halo.get(position) else {
                    fail!(InvalidInput, "rank {peer} offered a point that nobody asked it for");
                };
                if let Some(first) = owners[position].replace(peer) {
                    fail!(InvalidInput, "ranks {first} and {peer} both own the id {id}");
                }
                to.push(index);
            }
            let region = Region {
                extent: [to.len(), 1, 1],
                to: pattern.list(&to),
                from: RegionView::default(),
            };
            pattern.add_peer(peer, Vec::new(), vec![region]);
        }
        match self.halo.iter().zip(owners).find(|(_, owner)| owner.is_none()) {
            Some(((id, index), _)) => {
                fail!(InvalidInput, "no member owns the id {id}, which halo point {index} has")
            }
            None => Ok(pattern),
        }
    }
}
