//! The parameters and tables that the host works out once, and that every kernel takes.

use crate::divisor::{Divisor, divide};
use crate::indices::{every, hidden_zero};
use crate::partition::{Partition, Slots};
use crate::scales::ScaleLayout;
use bytemuck::{Pod, Zeroable};
use core::ops::Range;
use gin_device::collective::CallLabel;
use gin_device::prelude::*;

/// No member, link or inbox.
pub const NONE: u32 = u32::MAX;
/// In place of the forwarder of a direct member.
pub const DIRECT: u32 = u32::MAX - 1;
/// The distance between experts' cursors in words, so that atomics for different experts do not
/// contend.
pub const CURSOR_STRIDE: usize = 16;
/// The channels of a token that a warp dispatches at a time.
pub const DISPATCH_PIECE: usize = 512;
/// The channels of a token that a warp sums at a time.
pub const SUM_PIECE: usize = 256;

/// The codes of the kernels' errors.
pub mod code {
    pub const BAD_EXPERT: u32 = 1;
    pub const OVERFLOW: u32 = 2;
    pub const OUT_OF_STEP: u32 = 3;
    pub const UNMAPPED: u32 = 4;
    pub const BAD_ROUTING: u32 = 5;
}

/// A range of bytes of the plan's `staging` window, which has the same layout on all members.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Area {
    pub start: usize,
    pub len: usize,
}

impl Area {
    /// This area of a member's copy of the staging window.
    #[inline(always)]
    #[track_caller]
    pub(crate) fn of<T: Pod>(self, staging: Buffer<u8>) -> Result<Buffer<T>, Fatal> {
        Ok(staging.slice(self.range())?.cast()?)
    }

    #[inline(always)]
    fn range(self) -> Range<usize> {
        // Otherwise the compiler finds every area at the kernel's start, and keeps them all in registers.
        let zero = hidden_zero();
        let start = self.start ^ zero;
        start..start + (self.len ^ zero)
    }
}

/// The plan's sizes, and the layout of its staging window. Areas named `_out` are the sources of
/// puts. Those named `_in` have a part for each inbox, link or member.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Shape {
    pub members: usize,
    pub member: usize,
    pub slots: Slots,
    /// The segments of all members.
    pub segments: usize,
    /// The most that a member dispatches at once.
    pub tokens: usize,
    pub hidden: usize,
    /// The elements of a received row, which is padded.
    pub pitch: usize,
    /// The 16-byte chunks of a received row.
    pub row_chunks: u32,
    /// Non-zero if a token crosses once to each direct member, which copies it for its other experts.
    pub crosses_once: u32,
    pub topk: usize,
    pub scales: ScaleLayout,
    /// If a dispatch ends by transposing the scales, the distance between their columns. Otherwise zero.
    pub column_stride: usize,
    /// The bytes of a *record*, in which form a token is staged and crosses the network: its row, and then its scales.
    pub record: usize,
    /// The most rows that can be received: in decode by each expert, and in prefill by all of a
    /// member's experts.
    pub capacity: usize,
    pub alignment: usize,
    pub inboxes: usize,
    pub by_topk: Divisor,
    /// The warps of a block that moves rows.
    pub warps: Divisor,
    /// A token's number of `DISPATCH_PIECE`s, and of `SUM_PIECE`s.
    pub dispatch_pieces: Divisor,
    pub sum_pieces: usize,
    /// Which member has which of the `segments`.
    pub partition: Partition,
    pub is_prefill: usize,
    /// Whether the rows have a fixed [`order`](crate::order). In prefill they always do.
    pub is_ordered: usize,
    pub is_by_rank: usize,
    /// The words of an entry in the [`tables`](crate::tables).
    pub entry_words: usize,
    /// The rows of `returns` that a token has: one for each choice, or by rank for each member if those are fewer.
    /// It is zero if outputs are never pushed.
    pub returns_per_token: usize,
    pub masks_failures: usize,
    /// The world rank of the first member and the distance between members, which wraps. It is zero unless they are
    /// evenly spaced.
    pub first_rank: u32,
    pub rank_stride: u32,
    /// It is zero from the host. See `KernelPlan::if_usual`.
    pub is_known_usual: usize,
    /// How long to wait for a masked member's kernel to stop writing rows. A dead member's never says so.
    pub eviction_ns: u64,
    /// From this word of `cursors` on, each row has a *claim*: which member wrote it, and in which
    /// round.
    pub first_claim: usize,
    /// It starts with a cursor for each local expert: the end of its rows in the high half, and its
    /// next free row in the low half. Senders claim rows by adding to it.
    pub cursors: Area,
    /// For each row, the member that has its token, and the row of `returns` there. Members may write the next
    /// round's while this rank still pushes its outputs, so even and odd rounds have half each.
    pub destinations: Area,
    /// If tokens cross once, for each row, the row that its sender has written its token to.
    pub row_sources: Area,
    /// For each member, a word that is non-zero once it is masked and known to write no more rows here.
    pub evicted: Area,
    /// For each stage of a launch, a bit for each block that has left its share to the others.
    pub left_shares: Area,
    /// The member whose tokens each inbox takes.
    pub senders: Area,
    /// See [`slots::map`](crate::slots::map). It is empty if the plan has none.
    pub expert_map: Area,
    /// In a plan that is ordered or has a map, the slot of each of this rank's choices.
    pub chosen: Area,
    /// See [`order::Marks`](crate::order::Marks).
    pub marks: Area,
    /// See [`tables::note`](crate::tables::note).
    pub notes: Area,
    pub counts_out: Area,
    pub counts_in: Area,
    /// In an ordered plan, for each member and local expert, the rows that the member's tokens go to.
    pub ranges: Area,
    pub tables: Area,
    /// By rank, how many of the ids that have come in this round name each local expert.
    pub id_counts: Area,
    pub ids_out: Area,
    pub ids_in: Area,
    /// This rank's tokens as records. It is empty if blocks stage them in shared memory instead.
    pub records_out: Area,
    pub records_in: Area,
    pub weights_out: Area,
    pub weights_in: Area,
    /// A byte for each choice that a forwarder got, which says whether its answer includes that
    /// expert's output.
    pub served_out: Area,
    pub served_in: Area,
    pub sums_out: Area,
    /// A row of outputs that stays zero.
    pub zeros: Area,
    /// What forwarders send back and direct members push. In prefill across nodes it has a row for each link
    /// and token.
    pub returns: Area,
    /// The same rows, for outputs that are pushed [with no fence](crate::unfenced). It may be empty.
    pub unfenced_returns: Area,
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
    pub padding: u32,
}

impl Shape {
    /// The segment of rows that a token for `slot` goes to.
    #[inline(always)]
    pub(crate) fn segment_of(&self, slot: usize) -> usize {
        if self.is_by_rank == 0 { slot } else { self.slots.partition.owner(slot).0 }
    }

    /// The row of `returns` for a `choice` of a `token`, whose expert is on `member`.
    #[inline(always)]
    pub(crate) fn return_row(&self, token: u32, choice: u32, member: u32) -> u32 {
        let width = self.returns_per_token as u32;
        token * width + if width == self.topk as u32 { choice } else { member }
    }

    /// The most choices that a member dispatches at once.
    #[inline(always)]
    pub fn choices(&self) -> usize {
        self.tokens * self.topk
    }
}

/// The bits of [`Program::work`], in the order in which a launch does them.
pub mod work {
    /// Its blocks write rows for other members: this rank's tokens, or its experts' outputs.
    pub const FIRST_STAGE: u32 = 1;
    /// It tells the members that its rows or its outputs are ready.
    pub const SENDS: u32 = 2;
    /// It waits for theirs, and works on them.
    pub const RECEIVES: u32 = 4;
    /// A dispatch then fills duplicates or transposes scales.
    pub const COMPLETES_ROWS: u32 = 8;
    /// It first tries the short way, which `dispatch::quick` and `combine::quick` describe.
    pub const QUICK: u32 = 16;
}

/// The bits of [`Program::input`].
pub mod input {
    /// The ids have 64 bits.
    pub const WIDE_IDS: u32 = 1;
    /// The dispatch first finds each choice's slot, and then takes those for the ids.
    pub const CHOSEN_IDS: u32 = 2;
    /// A saved routing stands in place of the ids.
    pub const SAVED_ROUTING: u32 = 4;
    /// The tokens are FP8 already, and have scales.
    pub const FP8_TOKENS: u32 = 8;
    /// The dispatch only sets up the routes.
    pub const NO_TOKENS: u32 = 16;
    /// A combine reads the outputs for this rank's own tokens from the caller's buffer, and does not push them.
    /// Once a member is masked it pushes them all the same, since their rows may have moved.
    pub const KEEPS_OWN_OUTPUTS: u32 = 32;
    /// A combine adds each row once, and has no weights.
    pub const UNWEIGHTED: u32 = 64;
}

/// What one launch does.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Program {
    /// The dispatch or combine that it is part of.
    pub label: CallLabel,
    /// A bit for each phase that it may start from.
    pub after: u32,
    /// The phase that it leads to.
    pub next: u32,
    /// Which parts of the call it does.
    pub work: u32,
    /// The number of this rank's tokens that it sends, or whose weights it keeps.
    pub count: u32,
    /// The number of this rank's tokens in the dispatch that it belongs to.
    pub step_tokens: u32,
    pub padding: u32,
    /// In a dispatch, the tokens that a block sends at a time, and the places of the inboxes that it forwards at a time.
    pub batch: u32,
    pub forwarded_batch: u32,
    /// In a combine, the sums for this rank's own tokens, and for those that it forwards.
    pub own_runs: Runs,
    pub forwarded_runs: Runs,
    /// In a combine, the [`place`](crate::outputs::place) of this rank's outputs. Usually it is that of all.
    pub place: u32,
    /// The longest that a block waits for its leader.
    pub patience_ns: u32,
    /// The form of the call's arguments.
    pub input: u32,
    /// If the scales of FP8 tokens are stored by column, the distance between the columns. Otherwise zero.
    pub scale_stride: u32,
}

impl Program {
    #[inline(always)]
    pub(crate) fn has(&self, input: u32) -> bool {
        self.input & input != 0
    }

    #[inline(always)]
    pub(crate) fn does(&self, work: u32) -> bool {
        self.work & work != 0
    }

    /// Whether it is the first launch of its call.
    #[inline(always)]
    pub(crate) fn starts_call(&self) -> bool {
        self.label.part == 0
    }
}

/// How a combine divides its sums into *runs*, each of which is some consecutive pieces of one token.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Runs {
    /// How the blocks share the runs. A forwarder's blocks share whole tokens instead.
    pub split: Split,
    pub per_token: Divisor,
    /// The `SUM_PIECE`s of a run.
    pub pieces: u32,
    pub padding: u32,
}

/// A division of work among blocks. Each share has `each` items, and the first `extra` have one more.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Split {
    each: u32,
    extra: u32,
}

impl Split {
    /// The number of `items` is below 2^31.
    pub fn new(items: usize, blocks: usize) -> Self {
        Self { each: (items / blocks) as u32, extra: (items % blocks) as u32 }
    }

    /// The items of work in share number `index`.
    #[inline(always)]
    pub(crate) fn share(&self, index: usize) -> Range<usize> {
        let index = index as u32;
        let start = index * self.each + index.min(self.extra);
        let len = self.each + u32::from(index < self.extra);
        start as usize..(start + len) as usize
    }
}

/// The arguments that all the kernels have.
#[derive(Clone, Copy)]
pub(crate) struct KernelPlan {
    pub gin: Gin,
    pub shape: Shape,
    pub program: Program,
    pub peers: Buffer<Peer>,
    pub staging: Window<u8>,
    pub state: Window<u64>,
    pub stall_record: Buffer<u64>,
    pub signals: Signal,
    /// False in the kernels for teams whose members are all direct, which leave out the network's code.
    pub has_network: bool,
}

impl KernelPlan {
    /// The same plan, for a quick launch that turns out to be usual. The compiler then knows that the members are
    /// evenly spaced, that none is masked, and that none has evicted this rank.
    #[inline(always)]
    pub fn if_usual(&self) -> Self {
        Self { shape: Shape { is_known_usual: 1, masks_failures: 0, ..self.shape }, ..*self }
    }

    /// This rank's `area` of the staging window.
    #[inline(always)]
    #[track_caller]
    pub fn area<T: Pod>(&self, area: Area) -> Result<Window<T>, Fatal> {
        Ok(self.staging.slice(area.range())?.cast()?)
    }

    /// The copy of `window` on the direct member `rank`.
    #[inline(always)]
    #[track_caller]
    pub fn view<T: Pod>(&self, rank: u32, window: Window<T>) -> Result<Buffer<T>, Fatal> {
        let theirs = self.gin.world().view_or_empty(rank as usize, window);
        // A rank may be set to reach even itself through the proxy.
        let view = if rank as usize == self.gin.rank() { *window } else { theirs };
        if view.len() != window.len() {
            return Err(Fault::custom(code::UNMAPPED).into());
        }
        Ok(view)
    }

    /// The entry of `member`.
    #[inline(always)]
    #[track_caller]
    pub fn peer(&self, member: usize) -> Result<Peer, Fatal> {
        let shape = &self.shape;
        let peer = match shape.is_known_usual {
            0 => self.peers.load(member)?,
            _ => Peer {
                rank: shape
                    .first_rank
                    .wrapping_add((member as u32).wrapping_mul(shape.rank_stride)),
                ..Peer::zeroed()
            },
        };
        Ok(match self.has_network {
            true => peer,
            false => Peer { forwarder: DIRECT, link: NONE, its_inbox: NONE, ..peer },
        })
    }

    /// The handle for operations with `rank`. They all use one context, so that a signal covers the
    /// puts before it.
    #[inline(always)]
    pub fn context_for(&self, rank: u32) -> Result<Gin, Fatal> {
        if !self.has_network {
            return Ok(self.gin);
        }
        Ok(self.gin.context(divide(self.gin.rank() + rank as usize, self.gin.contexts()).1)?)
    }

    /// The member whose tokens are in `inbox`, unless it has none or that member is masked.
    #[inline(always)]
    pub fn sender(&self, inbox: usize) -> Result<Option<(u32, Peer)>, Fatal> {
        let member = self.area::<u32>(self.shape.senders)?.load(inbox)?;
        if member == NONE {
            return Ok(None);
        }
        let peer = self.peers.load(member as usize)?;
        Ok((peer.is_masked == 0).then_some((member, peer)))
    }

    /// The calling thread's share of the members.
    #[inline(always)]
    pub fn members_of_thread(&self) -> impl Iterator<Item = usize> + use<> {
        let block = self.gin.block();
        every(block.member(), block.size(), self.shape.members)
    }

    /// The calling thread's number, counted from the block's last thread.
    #[inline(always)]
    pub fn thread_from_end(&self) -> usize {
        let block = self.gin.block();
        (block.size() as u32 - 1 - block.member() as u32) as usize
    }

    /// The calling thread's share of some `items`. The block's last warps take them, since the first ones
    /// have the most rows to move.
    #[inline(always)]
    pub fn share_from_end(&self, items: usize) -> impl Iterator<Item = usize> + use<> {
        every(self.thread_from_end(), self.gin.block().size(), items)
    }

    /// The routes of this rank's own choices, or of those in its inboxes, which follow them.
    #[inline(always)]
    pub fn routes_of<T: Pod>(
        &self,
        routes: Buffer<T>,
        of_inboxes: bool,
    ) -> Result<Buffer<T>, Fatal> {
        Ok(if of_inboxes { routes.slice(self.shape.choices()..)? } else { routes })
    }
}
