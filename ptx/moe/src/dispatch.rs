//! The dispatch kernels, which send tokens to their experts: this rank's own, or those that it
//! forwards.
//!
//! Where all members are direct, one launch is the whole dispatch. Each block signals the members as
//! soon as it has written its rows, and the last block to finish waits for theirs.

use crate::chunk::{self, Chunk};
use crate::divisor::divide;
use crate::encode::Part;
use crate::holes::Rows;
use crate::ids::Ids;
use crate::launch::Access;
use crate::leader::Shares;
use crate::messages::{Wait, message};
use crate::plan::{
    KernelPlan, Peer, Program, Shape, every, half, input, rarely_reached, row_start,
};
use crate::route::{Destination, Destinations, Route, any_route, kind};
use crate::segments::Segments;
use crate::state::{MAX_BLOCKS, phase};
use core::ops::Range;
use gin_device::prelude::*;

/// What the blocks of a launch together add to a direct member's signal `SENT`, however many they are.
const ALL_BLOCKS: u32 = MAX_BLOCKS as u32;

macro_rules! entry {
    ($name:ident, fp8: $is_fp8:literal, network: $has_network:literal) => {
        /// Sends this rank's tokens, or in the phase `FORWARDING` delivers those in its inboxes. Shares
        /// are counted in tokens. After the header, shared memory needs 16 bytes for each choice of a
        /// batch.
        #[kernel(max_threads = 512)]
        pub fn $name(
            gin: Gin,
            shape: Shape,
            program: Program,
            peers: Buffer<Peer>,
            staging: Window<u8>,
            state: Window<u64>,
            stall_record: Buffer<u64>,
            signals: Signal,
            tokens: Buffer<u8>,
            token_scales: Buffer<f32>,
            ids: Buffer<i32>,
            routes: Buffer<Route>,
            counts: Buffer<u32>,
            offsets: Buffer<u32>,
            rows: Window<u8>,
            scales: Window<f32>,
            origins: Window<[u32; 2]>,
        ) -> Result<(), Fatal> {
            let has_network = $has_network;
            let gin = match has_network {
                true => gin,
                false => KernelPlan::signalling(gin.direct_only(), shape.masks_failures != 0),
            };
            let dispatch = Dispatch::<$is_fp8> {
                plan: KernelPlan {
                    gin,
                    shape,
                    program,
                    peers,
                    staging,
                    state,
                    stall_record,
                    signals,
                    has_network,
                },
                is_forwarding: has_network && program.next == phase::FORWARDING,
                tokens,
                token_scales,
                ids,
                routes,
                rows: rows.cast()?,
                scales,
                origins,
            };
            dispatch.run(Segments { counts, offsets })
        }
    };
}

entry!(moe_dispatch_bf16, fp8: false, network: true);
entry!(moe_dispatch_fp8, fp8: true, network: true);
entry!(moe_dispatch_bf16_direct, fp8: false, network: false);
entry!(moe_dispatch_fp8_direct, fp8: true, network: false);

/// The arguments of a dispatch kernel.
#[derive(Clone, Copy)]
struct Dispatch<const FP8: bool> {
    plan: KernelPlan,
    is_forwarding: bool,
    tokens: Buffer<u8>,
    /// The scales of tokens that are FP8 already.
    token_scales: Buffer<f32>,
    ids: Buffer<i32>,
    routes: Buffer<Route>,
    rows: Window<Chunk>,
    scales: Window<f32>,
    origins: Window<[u32; 2]>,
}

impl<const FP8: bool> Dispatch<FP8> {
    /// See [`KernelPlan::fresh`].
    #[inline(always)]
    fn fresh(&self) -> Self {
        Self { plan: self.plan.fresh(), ..*self }
    }

    #[inline(always)]
    fn ids(&self) -> Ids {
        Ids::new(self.ids, self.plan.program.has(input::WIDE_IDS))
    }

    #[inline(always)]
    fn run(&self, segments: Segments) -> Result<(), Fatal> {
        let plan = &self.plan;
        let block = plan.gin.block();
        let is_direct = !plan.has_network;
        plan.take_ticket(Access::Peers)?;
        self.prefetch_tables()?;
        if !plan.share_ticket()? {
            return Ok(());
        }
        if self.uses_network() {
            self.clear_unused_ids()?;
        }

        let mut shares = Shares::OWN;
        let mut share = Some(block.index());
        // Usually the last combine has shown that the members' rows are free, and there is nothing to wait for.
        if is_direct
            && plan.starts_round()
            && (plan.tables_may_differ()? || plan.phase()? != phase::IDLE)
        {
            rarely_reached();
            if plan.is_leader()? {
                self.meet_members()?;
                shares = plan.open_gates()?;
            } else if !plan.wait_for_leader()? {
                share = None;
            }
            plan.check_eviction_again()?;
        }
        while let Some(index) = share {
            self.send_tokens(plan.program.share(index))?;
            share = shares.adopt_next(plan)?;
        }

        if is_direct && plan.program.does(half::SENDS) {
            let others = block.count() as u32 - 1;
            plan.send(message::SENT, if block.index() == 0 { ALL_BLOCKS - others } else { 1 })?;
        }
        // Usually the block counts itself while its signals go out. But the last block may mask a
        // member, and must not do so while another still reads that member's entry.
        if !is_direct || plan.shape.masks_failures != 0 {
            block.sync()?;
        }
        if !plan.finish_writing()? {
            return Ok(());
        }
        if is_direct && plan.program.does(half::RECEIVES) {
            plan.wait(message::SENT, Wait::More(ALL_BLOCKS))?;
            let tokens = (*self.rows).cast()?;
            plan.close(segments, Rows { tokens, scales: *self.scales, origins: *self.origins })?;
        }
        plan.advance()
    }

    #[inline(always)]
    fn prefetch_tables(&self) -> Result<(), Fatal> {
        let plan = &self.plan;
        let first_id = plan.program.share(plan.gin.block().index()).start * plan.shape.topk;
        let ids = self.ids().words_from(first_id)?;
        plan.prefetch(
            ids,
            [plan.staging, self.rows.cast()?, self.scales.cast()?, self.origins.cast()?],
        )
    }

    /// What the leader does before any row is written, once a member is masked, after a change of
    /// the expert map, or after a dispatch that had no combine.
    #[inline(always)]
    fn meet_members(&self) -> Result<(), Fatal> {
        let plan = &self.plan;
        let masks = plan.masks_to_compare()?;
        if masks != 0 {
            plan.exchange(message::MASKS, masks)?;
        }
        if plan.phase()? != phase::IDLE {
            plan.exchange(message::READY, 1)?;
        }
        // A masked member must have stopped pushing outputs before the others push this round's.
        plan.evict_masked()
    }

    /// Whether some of the tokens may go to forwarders.
    #[inline(always)]
    fn uses_network(&self) -> bool {
        self.plan.has_network && !self.is_forwarding
    }

    /// Forwarders get a table of ids for the plan's most tokens.
    #[inline(always)]
    fn clear_unused_ids(&self) -> Result<(), Fatal> {
        let KernelPlan { gin, shape, program, .. } = &self.plan;
        let used = program.count as usize * shape.topk;
        let unused = self.plan.area::<i32>(shape.ids_out)?.slice(used..)?;
        for index in gin.thread().grid_stride(unused.len()) {
            unused.store(index, -1)?;
        }
        Ok(())
    }

    /// The block sends `tokens`, in batches. Its stores are followed by a barrier.
    #[inline(always)]
    fn send_tokens(&self, tokens: Range<usize>) -> Result<(), Fatal> {
        let batch = self.plan.shape.batch;
        for first in every(tokens.start, batch, tokens.end) {
            self.fresh().send_batch(first, batch.min(tokens.end - first))?;
        }
        Ok(())
    }

    /// The block sends `count` tokens from number `first` on.
    #[inline(always)]
    fn send_batch(&self, first: usize, count: usize) -> Result<(), Fatal> {
        let plan = &self.plan;
        let shape = &plan.shape;
        let block = plan.gin.block();
        let warp = plan.gin.warp();
        let topk = shape.topk;
        let destinations = plan.scratch::<Destination>()?;
        let pieces = count * shape.dispatch_pieces.get();

        // Each warp reads and converts its first piece while the rows are being claimed.
        let mut piece = warp.index_in_block();
        let mut part = Part::default();
        if piece < pieces && !self.is_forwarding {
            part = self.read(first, piece)?;
        }
        for index in plan.choices_of_thread(count * topk) {
            destinations.store(index, self.fresh().route(first * topk + index)?)?;
        }
        if piece < pieces {
            part = self.convert(part);
        }
        block.sync()?;
        if piece < pieces && self.is_forwarding {
            part = self.read(first, piece)?;
        }

        while piece < pieces {
            let next = piece + shape.warps.get();
            let mut next_part = Part::default();
            if next < pieces {
                next_part = self.fresh().read(first, next)?;
            }
            self.deliver(first, piece, destinations, part)?;
            if next >= pieces {
                break;
            }
            part = self.fresh().convert(next_part);
            piece = next;
        }
        block.sync()?;

        for index in plan.choices_of_thread(if self.uses_network() && pieces != 0 {
            count * topk
        } else {
            0
        }) {
            let token = first + shape.by_topk.divide(index).0;
            self.fresh().post(token, self.routes.load(first * topk + index)?)?;
        }
        Ok(())
    }

    /// Gives a `part` that was read the form in which experts get it. The whole warp calls this.
    #[inline(always)]
    fn convert(&self, part: Part<FP8>) -> Part<FP8> {
        let plan = &self.plan;
        if self.is_forwarding || plan.program.has(input::FP8_TOKENS) {
            return part;
        }
        part.convert(plan.gin.warp(), &plan.shape.scales)
    }

    /// The member that has token number `token` of this launch and its index there, unless it is in
    /// an inbox that is not in use.
    #[inline(always)]
    fn origin(&self, token: usize) -> Result<Option<[u32; 2]>, Fatal> {
        let shape = &self.plan.shape;
        if !self.is_forwarding {
            return Ok(Some([shape.member as u32, token as u32]));
        }
        let (inbox, token) = divide(token, shape.tokens);
        Ok(self.plan.sender(inbox)?.map(|(sender, _)| [sender, token as u32]))
    }

    /// Routes choice `index`, counted over all tokens, and keeps its route for the combine.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn route(&self, index: usize) -> Result<Destination, Fatal> {
        let plan = &self.plan;
        let shape = &self.plan.shape;
        let (token, choice) = shape.by_topk.divide(index);
        let mut route = Route::of(kind::NOTHING);
        let mut destination = Destination::default();
        if let Some(origin) = self.origin(token)? {
            let ids = if self.is_forwarding {
                Ids::new(*plan.area(shape.ids_in)?, false)
            } else {
                self.ids()
            };
            let own_ids = ids.of_token(index - choice, shape.topk)?;
            let is_remote;
            (route, is_remote) = plan.route(own_ids, choice, self.is_forwarding)?;
            if self.uses_network() {
                plan.area(shape.ids_out)?
                    .store(index, if is_remote { ids.load(index)? as i32 } else { -1 })?;
            }
            if route.kind == kind::ROW {
                let Self { rows, scales, origins, .. } = *self;
                let row_chunks = self.row_chunks();
                let to = Destinations { rows, row_chunks, scales, has_scales: FP8, origins };
                (route, destination) = plan.claim_row(route, index, origin, to)?;
            }
        }
        self.routes.store(index, route)?;
        Ok(destination)
    }

    /// Whether one of the routes of `token` is of the `wanted` kind.
    #[inline(always)]
    fn has_route(&self, token: usize, wanted: u32) -> Result<bool, Fatal> {
        any_route(self.routes.chunk(token, self.plan.shape.topk)?, |kind| kind == wanted)
    }

    /// The calling warp reads a `piece` of the batch that starts with token `first`. A forwarder reads
    /// only those that it has routed somewhere.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn read(&self, first: usize, piece: usize) -> Result<Part<FP8>, Fatal> {
        let plan = &self.plan;
        let shape = &self.plan.shape;
        let warp = plan.gin.warp();
        let (token, piece) = shape.dispatch_pieces.divide(piece);
        if FP8 && plan.program.has(input::FP8_TOKENS) {
            rarely_reached();
            self.fresh().read_fp8(first + token, piece)
        } else if !self.is_forwarding {
            let bytes = size_of::<Bf16>() * shape.hidden;
            let start = row_start((first + token) as u32, bytes);
            Part::read(warp, self.tokens.slice(start..start + bytes)?, piece)
        } else if self.has_route(first + token, kind::ROW)? {
            let (row, scales) = self.record(*plan.area(shape.records_in)?, first + token)?;
            Part::load(warp, row, scales, &shape.scales, piece)
        } else {
            Ok(Part::default())
        }
    }

    /// The calling warp reads a `piece` of a `token` that is FP8 already.
    #[inline(always)]
    fn read_fp8(&self, token: usize, piece: usize) -> Result<Part<FP8>, Fatal> {
        let KernelPlan { gin, shape, program, .. } = &self.plan;
        let start = row_start(token as u32, shape.hidden);
        let row = self.tokens.slice(start..start + shape.hidden)?;
        let (first_scale, stride) = match program.scale_stride {
            0 => (row_start(token as u32, shape.scales.words()), 1),
            stride => (token, stride as usize),
        };
        let scales = self.token_scales.slice(first_scale..)?;
        Part::read_fp8(gin.warp(), row, scales, stride, &shape.scales, piece)
    }

    /// The calling warp writes a `piece` of that batch to its token's `destinations`, which the block has
    /// stored for the whole batch.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    #[allow(unsafe_code)]
    fn deliver(
        &self,
        first: usize,
        piece: usize,
        destinations: Buffer<Destination>,
        part: Part<FP8>,
    ) -> Result<(), Fatal> {
        let plan = &self.plan;
        let shape = &self.plan.shape;
        let warp = plan.gin.warp();
        let (token, piece) = shape.dispatch_pieces.divide(piece);
        let start = row_start(token as u32, shape.topk);
        let destinations = destinations.slice(start..start + shape.topk)?;
        for choice in every(0, 4, destinations.len()) {
            // A load does not overtake a store, so the loads come first.
            macro_rules! store {
                ($($turn:literal)+) => {{
                    let loaded = [$(chunk::load(destinations, choice + $turn)?),+];
                    $(
                        // SAFETY: `claim_row` made the address for this batch, with this length.
                        part.store(warp, unsafe { loaded[$turn].row.row(self.row_chunks()) }, piece)?;
                    )+
                }};
            }
            store!(0 1 2 3);
        }

        // The lanes that share a word of scales each store it for different choices.
        let layout = &shape.scales;
        let scale_place = Part::<FP8>::scale_place(warp, layout, piece);
        let turn = warp.member() & (layout.lanes() - 1);
        for choice in every(turn, layout.lanes(), if FP8 { destinations.len() } else { 0 }) {
            // SAFETY: `claim_row` made the address for this batch, with this length.
            let scales = unsafe { destinations.load(choice)?.scales.row(layout.span as usize) };
            chunk::store(scales, row_start(scale_place, layout.stride()), part.scale)?;
        }

        if self.uses_network() && self.has_route(first + token, kind::FORWARDED)? {
            let records = *plan.area(shape.records_out)?;
            let (row, scales) = self.fresh().record(records, first + token)?;
            part.store(warp, row, piece)?;
            if FP8 && turn == 0 {
                chunk::store(scales, scale_place as usize, part.scale)?;
            }
        }
        Ok(())
    }

    /// Puts a token to a forwarder, if `route` is the choice that is responsible for that.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn post(&self, token: usize, route: Route) -> Result<(), Fatal> {
        if route.kind != kind::FORWARDED {
            return Ok(());
        }
        let plan = &self.plan;
        let shape = &self.plan.shape;
        let Peer { rank, inbox, .. } = plan.peers.load(route.member as usize)?;
        let to = plan
            .area::<u8>(shape.records_in)?
            .chunk(inbox as usize * shape.tokens + token, shape.record)?;
        let from = plan.area(shape.records_out)?.chunk(token, shape.record)?;
        // The signal that follows the rows reports their loss, unless the plan masks failures.
        Ok(plan.context_for(rank)?.best_effort().put(plan.gin.thread(), rank as usize, to, from)?)
    }

    #[inline(always)]
    fn row_chunks(&self) -> usize {
        self.plan.shape.pitch / if FP8 { 16 } else { 8 }
    }

    /// A token's row and scales, among `records` that cross the network.
    #[inline(always)]
    fn record(
        &self,
        records: Buffer<u8>,
        token: usize,
    ) -> Result<(Buffer<Chunk>, Buffer<f32>), Fatal> {
        let shape = &self.plan.shape;
        let bytes = self.row_chunks() * size_of::<Chunk>();
        let record = records.chunk(token, shape.record)?;
        let scales = record.slice(bytes..bytes + 4 * shape.scales.words())?.cast()?;
        Ok((record.slice(..bytes)?.cast()?, scales))
    }
}
