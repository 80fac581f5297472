//! Which member takes whose tokens across the network. Every member works out the same table.

use gin_moe_kernels::plan::{NEAR, NONE, Peer};

/// A member's way to some far members.
#[derive(Clone, Copy)]
struct Link {
    carrier: usize,
    inbox: usize,
}

pub(super) struct Carriers {
    /// Each member's island: the members whose kernels all reach each other's memory.
    island_of: Vec<usize>,
    /// The sets of members that one link serves: islands in prefill, and single members in decode.
    regions: Vec<Vec<usize>>,
    /// By member and then by region. A member has none to its own island, or once no carrier is left.
    links: Vec<Vec<Option<Link>>>,
    /// For each member, whose tokens its inboxes take. None is ever taken back, since a masked
    /// member's puts may still be on their way.
    senders: Vec<Vec<usize>>,
    masked: Vec<bool>,
    inboxes: usize,
}

impl Carriers {
    /// `direct` has, for each member, those that it reaches directly.
    pub fn new(direct: &[Vec<usize>], is_prefill: bool) -> Self {
        let members = direct.len();
        let island = |member: usize| {
            let mates = &direct[member];
            let is_mutual = mates.contains(&member)
                && mates.iter().all(|&mate| direct.get(mate) == Some(mates));
            if is_mutual { mates[0] } else { member }
        };
        let island_of: Vec<_> = (0..members).map(island).collect();
        let mut regions = vec![Vec::new(); members];
        for member in 0..members {
            regions[if is_prefill { island_of[member] } else { member }].push(member);
        }
        regions.retain(|region| !region.is_empty());
        // Spare inboxes let a region carry for everyone after it has lost one member.
        let needed = |region: &Vec<usize>| {
            let far = island_of.iter().filter(|&&island| island != island_of[region[0]]).count();
            far.div_ceil((region.len() - 1).max(1))
        };
        let mut carriers = Self {
            inboxes: regions.iter().map(needed).max().unwrap_or(0),
            links: vec![vec![None; regions.len()]; members],
            senders: vec![Vec::new(); members],
            masked: vec![false; members],
            island_of,
            regions,
        };
        carriers.connect();
        carriers
    }

    /// Gives each member that lacks a link a carrier: the one on its own rail, or else the least busy.
    fn connect(&mut self) {
        for (member, links) in self.links.iter_mut().enumerate().filter(|it| !self.masked[it.0]) {
            let island = self.island_of[member];
            let place = self.island_of[..member].iter().filter(|&&other| other == island).count();
            for (link, region) in links.iter_mut().zip(&self.regions) {
                let is_served = link.is_some_and(|link| !self.masked[link.carrier]);
                if is_served || self.island_of[region[0]] == island {
                    continue;
                }
                let free = region
                    .iter()
                    .filter(|&&it| !self.masked[it] && self.senders[it].len() < self.inboxes);
                let rail = region[place % region.len()];
                *link =
                    free.min_by_key(|&&it| (it != rail, self.senders[it].len())).map(|&carrier| {
                        self.senders[carrier].push(member);
                        Link { carrier, inbox: self.senders[carrier].len() - 1 }
                    });
            }
        }
    }

    /// Leaves `member` out, and finds other carriers for those that used it. The result depends on the
    /// order in which members are masked.
    pub fn mask(&mut self, member: usize) {
        self.masked[member] = true;
        self.connect();
    }

    /// The most links, and the most inboxes, that a member has.
    pub fn extent(&self) -> [usize; 2] {
        [if self.inboxes == 0 { 0 } else { self.regions.len() - 1 }, self.inboxes]
    }

    /// The number of `member`'s link to `region`. Its own region needs no number.
    fn link_number(&self, member: usize, region: usize) -> u32 {
        let own = self.regions.iter().position(|region| region.contains(&member));
        (region - usize::from(own.is_some_and(|own| own < region))) as u32
    }

    /// What `me` knows of each member, whose world ranks are `ranks`.
    pub fn peers(&self, me: usize, ranks: &[usize]) -> Vec<Peer> {
        let blank = |(member, &rank): (usize, &usize)| Peer {
            rank: rank as u32,
            is_absent: self.masked[member].into(),
            carrier: if self.island_of[member] == self.island_of[me] { NEAR } else { NONE },
            link: NONE,
            inbox: NONE,
            its_link: NONE,
            its_inbox: NONE,
            is_evicted: 0,
        };
        let mut peers: Vec<_> = ranks.iter().enumerate().map(blank).collect();
        for (region, members) in self.regions.iter().enumerate() {
            if let Some(Link { carrier, inbox }) = self.links[me][region] {
                for &member in members.iter() {
                    peers[member].carrier = carrier as u32;
                }
                (peers[carrier].link, peers[carrier].inbox) =
                    (self.link_number(me, region), inbox as u32);
            }
            for (inbox, &sender) in
                self.senders[me].iter().enumerate().filter(|_| members.contains(&me))
            {
                (peers[sender].its_link, peers[sender].its_inbox) =
                    (self.link_number(sender, region), inbox as u32);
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
        let carrier = |me| Carriers::new(&direct, true).peers(me, &Vec::from_iter(0..6))[0].carrier;
        assert_eq!([1, 2, 4, 5].map(carrier), [0, 0, 3, 3]);
    }

    #[test]
    fn tokens_keep_to_their_rail_until_its_carrier_is_masked() {
        let direct: Vec<_> =
            (0..12).map(|member| Vec::from_iter(member / 4 * 4..member / 4 * 4 + 4)).collect();
        let mut carriers = Carriers::new(&direct, true);
        let ranks = Vec::from_iter(0..12);
        let used =
            |carriers: &Carriers, me| [0, 4, 8].map(|to| carriers.peers(me, &ranks)[to].carrier);
        assert_eq!([used(&carriers, 1), used(&carriers, 10)], [[NEAR, 5, 9], [2, 6, NEAR]]);
        carriers.mask(5);
        assert_eq!([used(&carriers, 1), used(&carriers, 9)], [[NEAR, 4, 9], [1, 6, NEAR]]);
    }
}
