//! Which member takes whose tokens across the network. Every member works out the same table.

use gin_moe_kernels::plan::{DIRECT, NONE, Peer};

/// A member's way to some far members.
#[derive(Clone, Copy)]
struct Link {
    forwarder: usize,
    inbox: usize,
}

pub(super) struct Forwarders {
    /// Each member's island: the members whose kernels all reach each other's memory.
    group_of: Vec<usize>,
    /// The sets of members that one link serves: islands in prefill, and single members in decode.
    destinations: Vec<Vec<usize>>,
    /// By member and then by region. A member has none to its own island, or once no carrier is left.
    links: Vec<Vec<Option<Link>>>,
    /// For each member, whose tokens its inboxes take. None is ever taken back, since a masked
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
        // Spare inboxes let a region carry for everyone after it has lost one member.
        let needed = |destination: &Vec<usize>| {
            let far = group_of.iter().filter(|&&group| group != group_of[destination[0]]).count();
            far.div_ceil((destination.len() - 1).max(1))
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

    /// Gives each member that lacks a link a carrier: the one on its own rail, or else the least busy.
    fn connect(&mut self) {
        for (member, links) in self.links.iter_mut().enumerate().filter(|it| !self.masked[it.0]) {
            let group = self.group_of[member];
            let place = self.group_of[..member].iter().filter(|&&other| other == group).count();
            for (link, destination) in links.iter_mut().zip(&self.destinations) {
                let is_served = link.is_some_and(|link| !self.masked[link.forwarder]);
                if is_served || self.group_of[destination[0]] == group {
                    continue;
                }
                let free = destination
                    .iter()
                    .filter(|&&it| !self.masked[it] && self.senders[it].len() < self.inboxes);
                let rail = destination[place % destination.len()];
                *link = free.min_by_key(|&&it| (it != rail, self.senders[it].len())).map(
                    |&forwarder| {
                        self.senders[forwarder].push(member);
                        Link { forwarder, inbox: self.senders[forwarder].len() - 1 }
                    },
                );
            }
        }
    }

    /// Leaves `member` out, and finds other carriers for those that used it. The result depends on the
    /// order in which members are masked.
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

    /// The number of `member`'s link to `destination`. Its own region needs no number.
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
            is_evicted: 0,
        };
        let mut peers: Vec<_> = ranks.iter().enumerate().map(blank).collect();
        for (destination, members) in self.destinations.iter().enumerate() {
            if let Some(Link { forwarder, inbox }) = self.links[me][destination] {
                for &member in members.iter() {
                    peers[member].forwarder = forwarder as u32;
                }
                (peers[forwarder].link, peers[forwarder].inbox) =
                    (self.link_number(me, destination), inbox as u32);
            }
            for (inbox, &sender) in
                self.senders[me].iter().enumerate().filter(|_| members.contains(&me))
            {
                (peers[sender].its_link, peers[sender].its_inbox) =
                    (self.link_number(sender, destination), inbox as u32);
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
    fn tokens_keep_to_their_rail_until_its_carrier_is_masked() {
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
