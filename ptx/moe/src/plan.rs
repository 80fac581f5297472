//! The parameters and tables that the host works out once, and that every kernel takes.

use bytemuck::{Pod, Zeroable};
use core::ops::Range;
use gin_device::collective::opaque;
use gin_device::prelude::*;

/// No member, link or inbox.
pub const NONE: u32 = u32::MAX;
/// In place of the forwarder of a direct member.
pub const DIRECT: u32 = u32::MAX - 1;
/// The distance between experts' cursors in words, so that atomics for different experts do not
/// contend.
pub const CURSOR_STRIDE: usize = 16;
/// The channels that share a scale.
pub const SCALE_GROUP: usize = 128;

/// The codes of the kernels' errors.
pub mod code {
    pub const BAD_EXPERT: u32 = 1;
    pub const OVERFLOW: u32 = 2;
    pub const OUT_OF_STEP: u32 = 3;
    pub const UNMAPPED: u32 = 4;
}

/// A range of bytes of the plan's `staging` window, which has the same layout on all members.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Area {
    pub start: usize,
    pub len: usize,
}

/// The plan's sizes, and the layout of its staging window. Areas named `_out` are the sources of
/// puts. Those named `_in` have a part for each inbox, link or member.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Shape {
    pub members: usize,
    pub member: usize,
    pub experts: usize,
    /// The most that a member dispatches at once.
    pub tokens: usize,
    pub hidden: usize,
    /// The elements of a received row, which is padded.
    pub pitch: usize,
    pub topk: usize,
    /// The number of scales of a row.
    pub scales: usize,
    /// The bytes of a token on the network: its row and then its scales.
    pub record: usize,
    /// The most rows that can be received: in decode by each expert, and in prefill by all of a
    /// member's experts.
    pub capacity: usize,
    pub alignment: usize,
    pub inboxes: usize,
    pub is_prefill: usize,
    pub masks_failures: usize,
    /// How long to wait for a masked member's kernel to stop writing rows. A dead member's never says so.
    pub eviction_ns: u64,
    /// From this word of `cursors` on, each row has a *claim*: which member wrote it, and in which
    /// round.
    pub first_claim: usize,
    /// From this word of `cursors` on, each member has a word that is non-zero once a kernel has
    /// masked it. Forwarders read it.
    pub first_refusal: usize,
    /// It starts with a cursor for each local expert: the end of its rows in the high half, and its
    /// next free row in the low half. Senders claim rows by adding to it.
    pub cursors: Area,
    pub counts_out: Area,
    pub counts_in: Area,
    pub ids_out: Area,
    pub ids_in: Area,
    pub records_out: Area,
    pub records_in: Area,
    pub weights_out: Area,
    pub weights_in: Area,
    /// A byte for each choice that a forwarder got, which says whether its answer includes that
    /// expert's output.
    pub served_out: Area,
    pub served_in: Area,
    pub sums_out: Area,
    /// What forwarders send back: a row for each choice in decode, and for each link and token in
    /// prefill.
    pub returns: Area,
}

/// What this rank knows of one member.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C, align(16))]
pub struct Peer {
    pub rank: u32,
    /// Non-zero once it is masked.
    pub is_masked: u32,
    /// The member that takes this rank's tokens to it, or `DIRECT` or `NONE`.
    pub forwarder: u32,
    /// If it is one of this rank's forwarders, its number among them.
    pub link: u32,
    /// If it is one of this rank's forwarders, this rank's inbox there.
    pub inbox: u32,
    /// If this rank forwards for it, this rank's number among its forwarders.
    pub its_link: u32,
    /// If this rank forwards for it, its inbox here.
    pub its_inbox: u32,
    /// Non-zero once it is masked and known to write no more rows here.
    pub is_evicted: u32,
}

impl Shape {
    /// The first expert of `member`. The first members have one more than the others.
    #[inline(always)]
    pub fn first_expert(&self, member: usize) -> usize {
        let (each, extra) = divide(self.experts, self.members);
        member * each + member.min(extra)
    }

    #[inline(always)]
    pub fn experts_of(&self, member: usize) -> usize {
        self.first_expert(member + 1) - self.first_expert(member)
    }

    /// The member that has `expert`, and the expert's number there.
    #[inline(always)]
    pub(crate) fn owner_of(&self, expert: usize) -> (usize, usize) {
        let (each, extra) = divide(self.experts, self.members);
        match expert.checked_sub(extra * (each + 1)) {
            None => divide(expert, each + 1),
            Some(rest) => {
                let (member, local) = divide(rest, each);
                (extra + member, local)
            }
        }
    }

    /// The most choices that a member dispatches at once.
    #[inline(always)]
    pub fn choices(&self) -> usize {
        self.tokens * self.topk
    }
}

/// The arguments that all the kernels have.
#[derive(Clone, Copy)]
pub(crate) struct KernelPlan {
    pub gin: Gin,
    pub shape: Shape,
    pub peers: Buffer<Peer>,
    pub staging: Window<u8>,
}

impl KernelPlan {
    #[inline(always)]
    #[track_caller]
    pub fn area<T: Pod>(&self, Area { start, len }: Area) -> Result<Window<T>, Fatal> {
        // Otherwise the compiler finds every area at the kernel's start, and keeps them all in
        // registers.
        let start = opaque(start as u64) as usize;
        Ok(self.staging.slice(start..start + len)?.cast()?)
    }

    /// The copy of `window` on the direct member `rank`.
    #[inline(always)]
    #[track_caller]
    pub fn view<T: Pod>(&self, rank: u32, window: Window<T>) -> Result<Buffer<T>, Fatal> {
        if rank as usize == self.gin.rank() {
            return Ok(*window);
        }
        match self.gin.peer_view(rank as usize, window)? {
            Some(view) => Ok(view),
            None => Err(Fault::custom(code::UNMAPPED).into()),
        }
    }

    /// The handle for operations with `rank`. They all use one context, so that a signal covers the
    /// puts before it.
    #[inline(always)]
    pub fn context_for(&self, rank: u32) -> Result<Gin, Fatal> {
        Ok(self.gin.context(divide(self.gin.rank() + rank as usize, self.gin.contexts()).1)?)
    }

    /// The member whose tokens are in `inbox`, unless it has none or that member is masked.
    #[inline(always)]
    pub fn sender(&self, senders: Buffer<u32>, inbox: usize) -> Result<Option<(u32, Peer)>, Fatal> {
        let member = senders.load(inbox)?;
        if member == NONE {
            return Ok(None);
        }
        let peer = self.peers.load(member as usize)?;
        Ok((peer.is_masked == 0).then_some((member, peer)))
    }

    /// The calling block's share of `tokens`, in batches that have about a thread for each choice.
    #[inline(always)]
    pub fn batches(&self, tokens: usize) -> impl Iterator<Item = (usize, usize)> + use<> {
        let block = self.gin.block();
        let (each, extra) = divide(tokens, block.count());
        let start = |index: usize| index * each + index.min(extra);
        let batch = divide(block.size(), self.shape.topk).0.max(1);
        let end = start(block.index() + 1);
        every(start(block.index()), batch, end).map(move |first| (first, batch.min(end - first)))
    }

    /// The calling warp's share of the `pieces` pieces of each of a batch's `tokens`.
    #[inline(always)]
    pub fn pieces(
        &self,
        tokens: usize,
        pieces: usize,
    ) -> impl Iterator<Item = (usize, usize)> + use<> {
        let warp = self.gin.warp().index_in_block();
        let warps = self.gin.block().size() / 32;
        every(warp, warps, tokens * pieces).map(move |item| divide(item, pieces))
    }

    /// As `pieces`, but the warp's pieces are consecutive, and come as one range for each token.
    #[inline(always)]
    pub fn runs(
        &self,
        tokens: usize,
        pieces: usize,
    ) -> impl Iterator<Item = (usize, Range<usize>)> + use<> {
        let warp = self.gin.warp().index_in_block();
        let warps = self.gin.block().size() / 32;
        let each = divide(tokens * pieces + warps - 1, warps).0;
        let mut next = warp * each;
        let end = (tokens * pieces).min((warp + 1) * each);
        core::iter::from_fn(move || {
            let (token, first) = divide(next, pieces);
            let left = end.saturating_sub(next);
            let run = first..pieces.min(first + left);
            next += run.len();
            (left != 0).then_some((token, run))
        })
    }
}

/// The quotient and the remainder. The host keeps all counts below 2^31, and a GPU divides 64 bits slowly.
#[inline(always)]
pub(crate) fn divide(value: usize, by: usize) -> (usize, usize) {
    let value = value as u32;
    let by = (by as u32).max(1);
    ((value / by) as usize, (value % by) as usize)
}

/// The numbers from `next` to `end`, `step` apart. `step_by` would divide, and with the saturating
/// add of `Stride`, the combine kernel spills registers.
#[inline(always)]
pub(crate) fn every(mut next: usize, step: usize, end: usize) -> impl Iterator<Item = usize> {
    core::iter::from_fn(move || {
        next += step;
        Some(next - step).filter(|&index| index < end)
    })
}
