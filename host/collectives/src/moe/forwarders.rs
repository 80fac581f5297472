//! Chooses which member takes whose tokens from the network. Every member works out the same table.

use gin_moe_kernels::plan::{DIRECT, NONE, Peer};

/// A member's route to one destination: the forwarder there, and the inbox that the forwarder keeps
/// for it.
#[derive(Clone, Copy)]
struct Link {
    forwarder: usize,
    inbox: usize,
}

/// The links of all members of a team.
pub(super) struct Forwarders {
    /// Each member's *group*, named by its first member. A group's kernels all reach each other's
    /// memory, so it is usually a node.
    group_of: Vec<usize>,
    /// The sets of members that one link serves: groups in prefill, and single members in decode.
    destinations: Vec<Vec<usize>>,
    /// By member and then by destination. There is no link within a group, or to a destination that
    /// has no forwarder left.
    links: Vec<Vec<Option<Link>>>,
    /// For each member, whose tokens its inboxes take. An inbox is never reused, since a masked
    /// member's puts may still be on their way.
    senders: Vec<Vec<usize>>,
    masked: Vec<bool>,
    inboxes: usize,
}

impl Forwarders {
    /// `direct` has, for each member, those that it reaches directly.
    pub fn new(direct: &[Vec<usize>], is_prefill: bool) -> Self {
        let members = direct.len();
        let group = |member: usize| {
            let reached = &direct[member];
            let is_mutual = reached.contains(&member)
                && reached.iter().all(|&other| direct.get(other) == Some(reached));
            if is_mutual { reached[0] } else { member }
        };
        let group_of: Vec<_> = (0..members).map(group).collect();
        let mut destinations = vec![Vec::new(); members];
        for member in 0..members {
            destinations[if is_prefill { group_of[member] } else { member }].push(member);
        }
        destinations.retain(|destination| !destination.is_empty());
        // Spare inboxes let a destination go on forwarding for everyone after it has lost one
        // member.
        let needed = |destination: &Vec<usize>| {
            let remote =
                group_of.iter().filter(|&&group| group != group_of[destination[0]]).count();
            remote.div_ceil((destination.len() - 1).max(1))
        };
        let mut forwarders = Self {
            inboxes: destinations.iter().map(needed).max().unwrap_or(0),
            links: vec![vec![None; destinations.len()]; members],
            senders: vec![Vec::new(); members],
            masked: vec![false; members],
            group_of,
            destinations,
        };
        forwarders.connect();
        forwarders
    }

    /// Gives a forwarder to each link that lacks one: the member on the sender's own rail, or else
    /// the least busy.
    fn connect(&mut self) {
        for member in 0..self.links.len() {
            let group = self.group_of[member];
            let rail = self.group_of[..member].iter().filter(|&&other| other == group).count();
            for (link, destination) in self.links[member].iter_mut().zip(&self.destinations) {
                let is_served = link.is_some_and(|link| !self.masked[link.forwarder]);
                if is_served || self.masked[member] || self.group_of[destination[0]] == group {
                    continue;
                }
                let on_rail = destination[rail % destination.len()];
                let has_room =
                    |&it: &usize| !self.masked[it] && self.senders[it].len() < self.inboxes;
                let candidates = destination.iter().copied().filter(has_room);
                let best = candidates.min_by_key(|&it| (it != on_rail, self.senders[it].len()));
                *link =
                    best.map(|forwarder| Link { forwarder, inbox: self.senders[forwarder].len() });
                if let Some(forwarder) = best {
                    self.senders[forwarder].push(member);
                }
            }
        }
    }

    /// Leaves `member` out, and finds other forwarders for the members that used it. The result
    /// depends on the order in which members are masked.
    pub fn mask(&mut self, member: usize) {
        self.masked[member] = true;
        self.connect();
    }

    /// The most links that a member has: one to each destination but its own.
    pub fn most_links(&self) -> usize {
        if self.inboxes == 0 { 0 } else { self.destinations.len() - 1 }
    }

    /// The number of inboxes, which is the same on every member.
    pub fn most_inboxes(&self) -> usize {
        self.inboxes
    }

    /// The number of `member`'s link to `destination`. The numbers skip the destination that it is
    /// in itself.
    fn link_number(&self, member: usize, destination: usize) -> u32 {
        let own = self.destinations.iter().position(|destination| destination.contains(&member));
        (destination - usize::from(own.is_some_and(|own| own < destination))) as u32
    }

    /// What `me` knows of each member, whose world ranks are `ranks`.
    pub fn peers(&self, me: usize, ranks: &[usize]) -> Vec<Peer> {
        let blank = |(member, &rank): (usize, &usize)| Peer {
            rank: rank as u32,
            is_masked: self.masked[member].into(),
            forwarder: if self.group_of[member] == self.group_of[me] { DIRECT } else { NONE },
            link: NONE,
            inbox: NONE,
            its_link: NONE,
            its_inbox: NONE,
            padding: 0,
        };
        let mut peers: Vec<_> = ranks.iter().enumerate().map(blank).collect();
        for (destination, members) in self.destinations.iter().enumerate() {
            if let Some(Link { forwarder, inbox }) = self.links[me][destination] {
                for &member in members.iter() {
                    peers[member].forwarder = forwarder as u32;
                }
                peers[forwarder].link = self.link_number(me, destination);
                peers[forwarder].inbox = inbox as u32;
            }
            if members.contains(&me) {
                for (inbox, &sender) in self.senders[me].iter().enumerate() {
                    peers[sender].its_link = self.link_number(sender, destination);
                    peers[sender].its_inbox = inbox as u32;
                }
            }
        }
        peers
    }

    /// The member whose tokens each of `me`'s inboxes takes.
    pub fn senders(&self, me: usize) -> Vec<u32> {
        let senders = self.senders[me].iter().map(|&sender| sender as u32);
        senders.chain(std::iter::repeat(NONE)).take(self.inboxes).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rails_do_not_depend_on_how_ranks_are_numbered() {
        let direct: Vec<_> = (0..6).map(|member| vec![member % 3, member % 3 + 3]).collect();
        let forwarder =
            |me| Forwarders::new(&direct, true).peers(me, &Vec::from_iter(0..6))[0].forwarder;
        assert_eq!([1, 2, 4, 5].map(forwarder), [0, 0, 3, 3]);
    }

    #[test]
    fn tokens_keep_to_their_rail_until_its_forwarder_is_masked() {
        let direct: Vec<_> =
            (0..12).map(|member| Vec::from_iter(member / 4 * 4..member / 4 * 4 + 4)).collect();
        let mut forwarders = Forwarders::new(&direct, true);
        let ranks = Vec::from_iter(0..12);
        let used = |forwarders: &Forwarders, me| {
            [0, 4, 8].map(|to| forwarders.peers(me, &ranks)[to].forwarder)
        };
        assert_eq!([used(&forwarders, 1), used(&forwarders, 10)], [[DIRECT, 5, 9], [2, 6, DIRECT]]);
        forwarders.mask(5);
        assert_eq!([used(&forwarders, 1), used(&forwarders, 9)], [[DIRECT, 4, 9], [1, 6, DIRECT]]);
    }
}
