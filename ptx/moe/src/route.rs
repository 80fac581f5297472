//! Routing: where each of a token's choices goes.

use crate::holes;
use crate::plan::{CURSOR_STRIDE, DIRECT, KernelPlan, NONE, Shape, code, divide};
use crate::state::{IS_EVICTED, ROUND};
use bytemuck::{Pod, Zeroable};
use gin_device::collective::opaque;
use gin_device::prelude::*;

/// The kinds of [`Route`].
pub(crate) mod kind {
    /// The id is -1, or another forwarder delivers it.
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

/// Whether one of a token's `routes` is of a `wanted` kind.
#[inline(always)]
pub(crate) fn any_route(
    routes: Buffer<Route>,
    wanted: impl Fn(u32) -> bool,
) -> Result<bool, Fatal> {
    let mut is_found = false;
    for choice in 0..routes.len() {
        is_found |= wanted(routes.load(choice)?.kind);
    }
    Ok(is_found)
}

/// The number of the first of a token's `ids` before `choice` that is `id`. An expert gets a token once.
#[inline(always)]
fn repeated(ids: Buffer<i32>, choice: usize, id: i32) -> Result<Option<usize>, Fatal> {
    let mut first = None;
    for earlier in (0..choice).rev() {
        first = if ids.load(earlier)? == id { Some(earlier) } else { first };
    }
    Ok(first)
}

impl KernelPlan {
    /// The route of a token's `choice`, and whether that goes through a forwarder. If the expert is
    /// on a direct member, this claims a row there. `ids` are that token's, and `owner` is the
    /// member that has the token.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(crate) fn route(
        &self,
        ids: Buffer<i32>,
        choice: usize,
        owner: usize,
        is_forwarding: bool,
        state: Buffer<u32>,
    ) -> Result<(Route, bool), Fatal> {
        let shape = &self.shape;
        let id = ids.load(choice)?;
        if id as usize >= shape.experts {
            if id != -1 {
                let text =
                    "a top-k id is {}, but there are {} experts, and only -1 stands for none";
                self.gin.report(code::BAD_EXPERT, text, [id as usize, shape.experts]);
            }
            return Ok((Route::of(if id == -1 { kind::NOTHING } else { kind::LOST }), false));
        }
        let (member, expert) = shape.owner_of(id as usize);
        let peer = self.peers.load(member)?;
        let is_delivered_here =
            if shape.is_prefill != 0 { peer.forwarder == DIRECT } else { member == shape.member };
        if is_forwarding && !is_delivered_here {
            return Ok((Route::of(kind::NOTHING), false));
        }
        let forwarder = self.forwarder_to(member)?;
        if forwarder == NONE {
            return Ok((Route::of(kind::LOST), false));
        } else if let Some(first) = repeated(ids, choice, id)? {
            return Ok((
                Route { row: first as u32, ..Route::of(kind::REPEAT) },
                forwarder != DIRECT,
            ));
        } else if forwarder != DIRECT {
            let mut kind = kind::FORWARDED;
            for earlier in 0..choice {
                let id = ids.load(earlier)? as usize;
                if id < shape.experts && self.forwarder_to(shape.owner_of(id).0)? == forwarder {
                    kind = kind::FORWARDED_EARLIER;
                }
            }
            return Ok((Route { member: forwarder, ..Route::of(kind) }, true));
        }
        let cursors = self.view(peer.rank, self.area::<u64>(shape.cursors)?)?;
        // Partner: `KernelPlan::evict_masked`.
        let mut is_refused = state.atomic(IS_EVICTED, Scope::System)?.load(Ordering::Relaxed) != 0;
        if is_forwarding && shape.masks_failures != 0 {
            let refusal = cursors
                .atomic(opaque(shape.first_refusal as u64) as usize + owner, Scope::System)?;
            is_refused |= refusal.load(Ordering::Relaxed) != 0;
        }
        if is_refused {
            return Ok((Route::of(kind::LOST), false));
        }
        let claim = holes::claim(state.load(ROUND)?, shape.member as u32);
        let cursor =
            cursors.atomic(expert * CURSOR_STRIDE, Scope::System)?.fetch_add(1, Ordering::Relaxed);
        let row = cursor as u32;
        let end = (cursor >> 32) as u32;
        if row < end {
            cursors.store(shape.first_claim + row as usize, claim)?;
        }
        let kind = if row < end { kind::ROW } else { kind::LOST };
        Ok((Route { kind, member: member as u32, rank: peer.rank, row }, false))
    }

    /// The forwarder for `member`'s experts. It is `DIRECT` if they need none, and `NONE` if either
    /// member is masked.
    #[inline(always)]
    fn forwarder_to(&self, member: usize) -> Result<u32, Fatal> {
        let peer = self.peers.load(member)?;
        let is_cut_off = peer.is_masked != 0
            || peer.forwarder < DIRECT && self.peers.load(peer.forwarder as usize)?.is_masked != 0;
        Ok(if is_cut_off { NONE } else { peer.forwarder })
    }
}

/// Adds to `send_counts` the tokens that each expert will get from this rank.
#[kernel]
pub fn moe_count(
    gin: Gin,
    shape: Shape,
    count: usize,
    ids: Buffer<i32>,
    send_counts: Buffer<u32>,
) -> Result<(), Fatal> {
    for index in gin.thread().grid_stride(count * shape.topk) {
        let (token, choice) = divide(index, shape.topk);
        let id = ids.load(index)?;
        if (id as usize) < shape.experts
            && repeated(ids.chunk(token, shape.topk)?, choice, id)?.is_none()
        {
            send_counts.atomic(id as usize, Scope::Device)?.fetch_add(1, Ordering::Relaxed);
        }
    }
    Ok(())
}
