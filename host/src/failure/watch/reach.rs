//! Who is whose neighbour, and which ranks can still be heard through any of them.

use gin_proxy::FailureKind;
use std::collections::{BTreeMap, BTreeSet};

/// Up to 9 ranks all know each other. Beyond that, news takes a logarithmic number of hops, and
/// many ranks must fail before the rest fall apart.
pub fn neighbours(rank: usize, world: usize) -> BTreeSet<usize> {
    let distances = [3]
        .into_iter()
        .chain((0..usize::BITS).map(|power| 1 << power))
        .filter(|&distance| distance < world);
    distances
        .flat_map(|distance| [(rank + distance) % world, (rank + world - distance) % world])
        .collect()
}

/// What the ranks have said of their links.
pub struct Reach {
    world: usize,
    /// By rank, the neighbours that it has gained since set-up.
    new_links: BTreeMap<usize, BTreeSet<usize>>,
    /// Each is a rank that has fallen silent, and a neighbour that says so.
    silences: BTreeSet<(usize, usize)>,
    /// The ranks that have said goodbye.
    left: BTreeSet<usize>,
}

impl Reach {
    pub fn new(world: usize) -> Self {
        Self { world, new_links: BTreeMap::new(), silences: BTreeSet::new(), left: BTreeSet::new() }
    }

    fn neighbours(&self, rank: usize) -> BTreeSet<usize> {
        let mut all = neighbours(rank, self.world);
        all.extend(self.new_links.get(&rank).into_iter().flatten());
        all
    }

    pub fn add_link(&mut self, a: usize, b: usize) {
        if a != b && a.max(b) < self.world {
            self.new_links.entry(a).or_default().insert(b);
            self.new_links.entry(b).or_default().insert(a);
        }
    }

    pub fn note_link(&mut self, listener: usize, speaker: usize, is_heard: bool) {
        if is_heard {
            self.silences.remove(&(speaker, listener));
        } else if self.neighbours(listener).contains(&speaker) {
            self.silences.insert((speaker, listener));
        }
    }

    pub fn note_goodbye(&mut self, rank: usize) {
        self.left.insert(rank);
    }

    pub fn has_left(&self, rank: usize) -> bool {
        self.left.contains(&rank)
    }

    /// Whether some neighbour says that `rank` is silent.
    pub fn is_missed(&self, rank: usize) -> bool {
        self.silences.range((rank, 0)..=(rank, usize::MAX)).next().is_some()
    }

    pub fn is_missed_by(&self, listener: usize, speaker: usize) -> bool {
        self.silences.contains(&(speaker, listener))
    }

    /// The ranks that `rank` hears by no route, and that have no `fate` yet.
    pub fn lost_to(&self, rank: usize, fate: impl Fn(usize) -> Option<FailureKind>) -> Vec<usize> {
        let fates = Vec::from_iter((0..self.world).map(fate));
        let mut placed = Vec::from_iter(fates.iter().map(Option::is_some));
        self.spread(rank, &mut placed);
        let mut lost = Vec::new();
        for first in 0..self.world {
            if placed[first] {
                continue;
            }
            // A group whose neighbours have merely left may be well, and a new link will reach it.
            let group = self.spread(first, &mut placed);
            let mut border = group.iter().flat_map(|&member| self.neighbours(member));
            let is_deserted = border.any(|other| {
                matches!(fates[other], Some(FailureKind::Left | FailureKind::Aborted))
            });
            if !is_deserted || group.iter().any(|&member| self.is_missed(member)) {
                lost.extend(group);
            }
        }
        lost
    }

    /// Places `first` and all that it hears through ranks that are not placed yet, and returns them.
    fn spread(&self, first: usize, placed: &mut [bool]) -> Vec<usize> {
        let mut group = vec![first];
        let mut visited = 0;
        placed[first] = true;
        while let Some(&listener) = group.get(visited) {
            visited += 1;
            for speaker in self.neighbours(listener) {
                if !placed[speaker] && !self.is_missed_by(listener, speaker) {
                    placed[speaker] = true;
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
                let near = neighbours(rank, world);
                assert!(
                    near.iter()
                        .all(|&other| other != rank && neighbours(other, world).contains(&rank))
                );
                assert!(if world <= 9 { near.len() == world - 1 } else { near.len() <= 22 });
            }
        }
    }

    #[test]
    fn ranks_behind_dead_neighbours_are_lost_and_those_behind_departed_ones_are_not() {
        for (kind, lost) in [(FailureKind::Died, &[5, 6, 7][..]), (FailureKind::Left, &[])] {
            let gone = |rank| neighbours(0, 12).contains(&rank).then_some(kind);
            assert_eq!(Reach::new(12).lost_to(0, gone), lost);
        }
    }
}
