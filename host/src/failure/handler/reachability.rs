//! The graph of the failure detector's links, and which ranks can still be heard through it.

use crate::failure::gossip::LinkState;
use gin_proxy::FailureKind;
use std::collections::{BTreeMap, BTreeSet};

/// The ranks that `rank` connects to at set-up: those 3 or a power of two away, in both directions.
///
/// Up to 9 ranks are thus all connected. Beyond that, gossip takes a logarithmic number of hops, and
/// many ranks must fail before the rest fall apart.
pub fn initial_neighbours(rank: usize, world_size: usize) -> BTreeSet<usize> {
    let powers_of_two = (0..usize::BITS).map(|power| 1 << power);
    let mut neighbours = BTreeSet::new();
    for distance in powers_of_two.chain([3]) {
        if distance < world_size {
            neighbours.insert((rank + distance) % world_size);
            neighbours.insert((rank + world_size - distance) % world_size);
        }
    }
    neighbours
}

/// The links between all ranks, as their gossip describes them.
pub struct LinkGraph {
    world_size: usize,
    /// By rank, the neighbours that it has gained since set-up.
    added: BTreeMap<usize, BTreeSet<usize>>,
    /// Pairs of a rank that has fallen silent, and a neighbour that says so.
    silences: BTreeSet<(usize, usize)>,
}

impl LinkGraph {
    pub fn new(world_size: usize) -> Self {
        Self { world_size, added: BTreeMap::new(), silences: BTreeSet::new() }
    }

    pub fn neighbours(&self, rank: usize) -> BTreeSet<usize> {
        let mut all = initial_neighbours(rank, self.world_size);
        all.extend(self.added.get(&rank).into_iter().flatten());
        all
    }

    /// Takes what `listener` says of its link to `speaker`.
    pub fn update(&mut self, listener: usize, speaker: usize, state: LinkState) {
        if speaker == listener || speaker >= self.world_size {
            return;
        }
        match state {
            LinkState::Opened => {
                self.added.entry(listener).or_default().insert(speaker);
                self.added.entry(speaker).or_default().insert(listener);
            }
            LinkState::Closed => {
                self.added.entry(listener).or_default().remove(&speaker);
                self.added.entry(speaker).or_default().remove(&listener);
            }
            LinkState::Silent => {
                if self.neighbours(listener).contains(&speaker) {
                    self.silences.insert((speaker, listener));
                }
            }
            LinkState::Heard => {
                self.silences.remove(&(speaker, listener));
            }
        }
    }

    /// Whether `listener` says that `speaker` is silent.
    pub fn is_silent(&self, listener: usize, speaker: usize) -> bool {
        self.silences.contains(&(speaker, listener))
    }

    /// Whether any neighbour says that `rank` is silent.
    pub fn is_silent_to_anyone(&self, rank: usize) -> bool {
        self.silences.range((rank, 0)..=(rank, usize::MAX)).next().is_some()
    }

    /// The ranks that `rank` hears through some chain of links among ranks that are not gone.
    pub fn heard_by(&self, rank: usize, is_gone: impl Fn(usize) -> bool) -> Vec<usize> {
        let mut visited: Vec<_> = (0..self.world_size).map(is_gone).collect();
        self.search(rank, &mut visited)
    }

    /// The ranks that have no `fate` yet, and that `rank` hears through no chain of links.
    pub fn silent_ranks(
        &self,
        rank: usize,
        fate: impl Fn(usize) -> Option<FailureKind>,
    ) -> Vec<usize> {
        let fates: Vec<_> = (0..self.world_size).map(fate).collect();
        let mut visited: Vec<_> = fates.iter().map(Option::is_some).collect();
        self.search(rank, &mut visited);
        let mut silent = Vec::new();
        for first in 0..self.world_size {
            if visited[first] {
                continue;
            }
            // A group whose neighbours have merely left may be well, and a new link will reach it.
            let group = self.search(first, &mut visited);
            let mut border = group.iter().flat_map(|&member| self.neighbours(member));
            let was_left_behind = border.any(|other| {
                matches!(fates[other], Some(FailureKind::Left | FailureKind::Aborted))
            });
            if !was_left_behind || group.iter().any(|&member| self.is_silent_to_anyone(member)) {
                silent.extend(group);
            }
        }
        silent
    }

    /// A breadth-first search: returns `first` and all that it hears through unvisited ranks, and
    /// marks them as visited.
    fn search(&self, first: usize, visited: &mut [bool]) -> Vec<usize> {
        let mut group = vec![first];
        let mut next = 0;
        visited[first] = true;
        while let Some(&listener) = group.get(next) {
            next += 1;
            for speaker in self.neighbours(listener) {
                if !visited[speaker] && !self.is_silent(listener, speaker) {
                    visited[speaker] = true;
                    group.push(speaker);
                }
            }
        }
        group
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbours_are_mutual_and_few() {
        for world in (1..40).chain([1000]) {
            for rank in 0..world {
                let near = initial_neighbours(rank, world);
                for &other in &near {
                    assert!(other != rank && initial_neighbours(other, world).contains(&rank));
                }
                assert!(if world <= 9 { near.len() == world - 1 } else { near.len() <= 22 });
            }
        }
    }

    #[test]
    fn ranks_behind_dead_neighbours_are_silent_and_those_behind_departed_ones_are_not() {
        for (kind, silent) in [(FailureKind::Died, &[5, 6, 7][..]), (FailureKind::Left, &[])] {
            let fate = |rank| initial_neighbours(0, 12).contains(&rank).then_some(kind);
            assert_eq!(LinkGraph::new(12).silent_ranks(0, fate), silent);
        }
    }
}
