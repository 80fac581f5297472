//! Routing: where each of a token's choices goes.

use crate::holes;
use crate::ids::{Ids, NO_EXPERT, report_bad_id};
use crate::indices::every;
use crate::plan::{CURSOR_STRIDE, DIRECT, KernelPlan, NONE, Peer, input};
use bytemuck::{Pod, Zeroable};
use gin_device::collective::rarely_reached;
use gin_device::prelude::*;

/// The kinds of [`Route`].
pub(crate) mod kind {
    /// The id is -1, or another forwarder delivers it. By rank, an earlier choice may have its member too.
    pub const NOTHING: u32 = 0;
    /// The expert does not exist, is masked, or is full.
    pub const LOST: u32 = 1;
    /// It goes to `row` of a direct member.
    pub const ROW: u32 = 2;
    /// The token has that expert as its earlier choice number `row` too.
    pub const REPEAT: u32 = 3;
    /// It goes through the forwarder `member`, and is the token's first choice that does. This
    /// choice sends the token.
    pub const FORWARDED: u32 = 4;
    /// It goes through the forwarder `member`, which gets the token for an earlier choice.
    pub const FORWARDED_EARLIER: u32 = 5;
}

/// Where one choice went. A dispatch stores it, and the combine finds the expert's output by it.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C, align(16))]
pub struct Route {
    pub(crate) kind: u32,
    pub(crate) member: u32,
    /// The member's world rank.
    pub(crate) rank: u32,
    pub(crate) row: u32,
}

impl Route {
    #[inline(always)]
    pub(crate) fn of(kind: u32) -> Self {
        Self { kind, ..Self::default() }
    }
}

/// Where a row's output goes, unless it is read in place.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(8))]
pub(crate) struct Destination {
    /// The member that has the row's token.
    pub owner: u32,
    /// The row of `returns` there.
    pub row: u32,
}

/// The answer to a choice's claim for a row. A GPU waits for it only where it is used.
#[derive(Clone, Copy)]
pub(crate) struct Claim {
    route: Route,
    row: u32,
    /// The end of the rows that it may use.
    end: u32,
}

impl Claim {
    /// For a `route` that needs no row, or may have none.
    #[inline(always)]
    pub(crate) fn none(route: Route) -> Self {
        Self { route, row: 0, end: 0 }
    }

    /// The final route. If it needed a row and there was no room, it is `LOST`.
    #[inline(always)]
    pub(crate) fn route(self) -> Route {
        let Self { route, row, end } = self;
        let kind = if route.kind == kind::ROW && row >= end { kind::LOST } else { route.kind };
        Route { kind, row: if row < end { row } else { route.row }, ..route }
    }
}

/// Whether one of a token's `routes` is of a `wanted` kind.
#[inline(always)]
pub(crate) fn any_route(
    routes: Buffer<Route>,
    wanted: impl Fn(u32) -> bool,
) -> Result<bool, Fatal> {
    let mut is_found = false;
    for choice in every(0, 1, routes.len()) {
        is_found |= wanted(routes.load(choice)?.kind);
    }
    Ok(is_found)
}

impl KernelPlan {
    /// The route of a token's `choice`, and whether that goes through a forwarder. A route of the kind
    /// `ROW` has no row yet: until `claim_row`, it holds the segment's number on its member instead.
    /// `ids` are that token's.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(crate) fn route(
        &self,
        ids: Ids,
        choice: usize,
        is_forwarding: bool,
    ) -> Result<(Route, bool), Fatal> {
        let shape = &self.shape;
        let id = ids.load(choice)?;
        let slots = shape.slots.count as usize;
        let partition = &shape.slots.partition;
        if id as usize >= slots {
            if id == NO_EXPERT.into() {
                return Ok((Route::of(kind::NOTHING), false));
            }
            rarely_reached();
            if !self.program.has(input::CHOSEN_IDS) {
                report_bad_id(self.gin, id, slots);
            }
            return Ok((Route::of(kind::LOST), false));
        }
        let (member, mut segment) = partition.owner(id as usize);
        let peer = self.peer(member)?;
        let mut repeated = None;
        if shape.is_by_rank == 0 {
            repeated = ids.find_before(choice, id)?;
        } else {
            segment = 0;
            for earlier in every(0, 1, choice) {
                let there = (ids.load(earlier)? as usize).wrapping_sub(partition.first(member));
                repeated = if there < partition.count(member) { Some(earlier) } else { repeated };
            }
        }
        let is_delivered_here =
            if shape.is_prefill != 0 { peer.forwarder == DIRECT } else { member == shape.member };
        if is_forwarding && !is_delivered_here {
            return Ok((Route::of(kind::NOTHING), false));
        }
        let forwarder = self.forwarder_to(peer)?;
        if shape.is_by_rank != 0 && repeated.is_some() {
            return Ok((Route::of(kind::NOTHING), forwarder < DIRECT));
        } else if forwarder == NONE {
            return Ok((Route::of(kind::LOST), false));
        } else if let Some(first) = repeated {
            return Ok((
                Route { row: first as u32, ..Route::of(kind::REPEAT) },
                forwarder != DIRECT,
            ));
        } else if forwarder != DIRECT {
            let mut kind = kind::FORWARDED;
            for earlier in every(0, 1, choice) {
                let id = ids.load(earlier)? as usize;
                if id < slots && self.forwarder_to(self.peer(partition.owner(id).0)?)? == forwarder
                {
                    kind = kind::FORWARDED_EARLIER;
                }
            }
            return Ok((Route { member: forwarder, ..Route::of(kind) }, true));
        }
        let row = segment as u32;
        Ok((Route { kind: kind::ROW, member: member as u32, rank: peer.rank, row }, false))
    }

    /// Claims a row for a `route` of the kind `ROW`, whose token the member `owner` has. In an ordered plan, the
    /// choice has that `place`.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(crate) fn claim_row(&self, route: Route, owner: usize, place: u32) -> Result<Claim, Fatal> {
        let shape = &self.shape;
        let staging = self.view(route.rank, self.staging)?;
        if self.is_evicted()? {
            return Ok(Claim::none(route));
        }
        let halves = shape.cursors.of::<u32>(staging)?;
        let low_half = 2 * CURSOR_STRIDE * route.row as usize;
        let cursor = halves.atomic(low_half, Scope::System)?;
        if shape.is_ordered == 0 {
            let end = halves.load(low_half + 1)?;
            return Ok(Claim { route, row: cursor.fetch_add(1, Ordering::Relaxed), end });
        }

        // The range is empty if the member masked `owner` before it had its counts.
        let ranges = shape.ranges.of::<[u32; 2]>(staging)?;
        let [start, end] = ranges.load(shape.range_index(owner, route.row as usize))?;
        let row = start.saturating_add(place);
        if self.has_network && row < end {
            // The cursor only counts the rows that have come.
            cursor.fetch_add(1, Ordering::Relaxed);
        }
        Ok(Claim { route, row, end })
    }

    /// Writes beside the row of a `route` whose token it has, where its output goes, and who wrote it. It is for that
    /// token's `choice`.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(crate) fn label_row(
        &self,
        route: Route,
        choice: usize,
        [owner, token]: [u32; 2],
        origins: Window<[u32; 2]>,
    ) -> Result<(), Fatal> {
        let shape = &self.shape;
        let row = route.row as usize;
        let staging = self.view(route.rank, self.staging)?;
        self.view(route.rank, origins)?.store(row, [owner, token])?;
        let claim = holes::claim(self.round()?, shape.member as u32);
        shape.cursors.of(staging)?.store(shape.first_claim + row, claim)?;
        if shape.returns_per_token != 0 {
            let row_there = shape.return_row(token, choice as u32, route.member);
            self.destinations(staging)?.store(row, Destination { owner, row: row_there })?;
        }
        Ok(())
    }

    /// This round's destinations, on the member whose staging window is given.
    #[inline(always)]
    pub(crate) fn destinations(&self, staging: Buffer<u8>) -> Result<Buffer<Destination>, Fatal> {
        let both = self.shape.destinations.of::<Destination>(staging)?;
        Ok(both.slice(if self.round()? % 2 == 0 { 0 } else { both.len() / 2 }..)?)
    }

    /// The forwarder for `peer`'s experts. It is `DIRECT` if they need none, and `NONE` if either
    /// member is masked.
    #[inline(always)]
    pub(crate) fn forwarder_to(&self, peer: Peer) -> Result<u32, Fatal> {
        let is_cut_off = peer.is_masked != 0
            || peer.forwarder < DIRECT && self.peers.load(peer.forwarder as usize)?.is_masked != 0;
        Ok(if is_cut_off { NONE } else { peer.forwarder })
    }
}
