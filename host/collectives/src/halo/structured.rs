//! Works out a structured grid's pattern: which member owns each point of each member's halo.

use crate::regions::{Domain3, Pattern, Region};
use gin_base::fail;
use gin_host::{Result, Team};
use std::array::from_fn;

/// Only a halo that wraps round its grid many times comes near this.
const MAX_REGIONS: usize = 1 << 16;

/// A run of one dimension that a receiver has and a sender owns.
#[derive(Clone, Copy)]
struct Overlap {
    /// Its first coordinate, for the receiver and for the sender. They differ by whole periods.
    to: isize,
    from: isize,
    len: usize,
}

/// The runs of dimension `at` in which the sender's box, or a periodic image of it, meets the
/// receiver's box and halo. It stops a little beyond [`MAX_REGIONS`].
fn overlaps(receiver: &Domain3, sender: &Domain3, at: usize) -> Vec<Overlap> {
    let [below, above] = receiver.halo[at].map(|width| width as isize);
    let origin = receiver.origin[at] as isize;
    let period = receiver.grid[at] as isize;
    let low = origin - below;
    let high = origin + receiver.extent[at] as isize + above;
    let images = match receiver.periodic[at] {
        true => low.div_euclid(period)..=(high - 1).div_euclid(period),
        false => 0..=0,
    };
    let overlap = |image: isize| {
        let first = sender.origin[at] as isize + image * period;
        let to = first.max(low);
        let end = (first + sender.extent[at] as isize).min(high);
        (to < end).then(|| Overlap { to, from: to - image * period, len: (end - to) as usize })
    };
    images.filter_map(overlap).take(MAX_REGIONS + 2).collect()
}

/// The regions that `sender` sends to `receiver`.
fn regions(receiver: &Domain3, sender: &Domain3, is_self: bool) -> Result<Vec<Region>> {
    if receiver.is_empty() || sender.is_empty() {
        return Ok(Vec::new());
    }
    let [xs, ys, zs] = from_fn(|at| overlaps(receiver, sender, at));
    if xs.len() * ys.len() * zs.len() > MAX_REGIONS {
        fail!(
            InvalidInput,
            "a halo wraps round its grid so often that it has over {MAX_REGIONS} copies of one domain"
        );
    }
    let mut regions = Vec::new();
    for &z in &zs {
        for &y in &ys {
            for runs in xs.iter().map(|&x| [x, y, z]) {
                let to = runs.map(|run| run.to);
                let from = runs.map(|run| run.from);
                if !is_self || to != from {
                    let to = receiver.view(to);
                    let from = sender.view(from);
                    regions.push(Region { extent: runs.map(|run| run.len), to, from });
                }
            }
        }
    }
    Ok(regions)
}

/// This rank's pattern. `domains` has each member's, and they have been checked.
pub fn pattern(team: &Team, domains: &[Domain3]) -> Result<Pattern> {
    let own = &domains[team.rank()];
    let me = team.world_ranks()[team.rank()];
    let mut pattern = Pattern::default();
    for (&peer, theirs) in team.world_ranks().iter().zip(domains) {
        if peer != me && own.shared_with(theirs).is_some() {
            fail!(InvalidInput, "the domains of ranks {me} and {peer} overlap");
        }
        pattern.add_peer(
            peer,
            regions(theirs, own, peer == me)?,
            regions(own, theirs, peer == me)?,
        );
    }
    Ok(pattern)
}
