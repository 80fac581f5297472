//! The dispatch kernels, which send tokens to their experts. The first stage sends this rank's own tokens,
//! and the second forwards those that have come from the network.
//!
//! A block works on a *batch* of tokens at a time. Its last warps route their choices and claim rows, while
//! the others convert the tokens and stage them as records. Then each warp copies a record to a row.

use crate::chunk::{self, Chunk};
use crate::divisor::divide;
use crate::encode::{Part, Record};
use crate::holes::Rows;
use crate::ids::Ids;
use crate::launch::{Access, Entry, Stage};
use crate::messages::message;
use crate::plan::{
    KernelPlan, Peer, Program, Shape, every, input, rarely_reached, row_start, work,
};
use crate::route::{Route, kind};
use crate::segments::Segments;
use crate::shares::Shares;
use crate::state::phase;
use core::ops::Range;
use gin_device::prelude::*;

/// The bytes that a GPU's caches fetch at a time.
const CACHE_LINE: usize = 128;

macro_rules! entry {
    ($name:ident, fp8: $is_fp8:literal, network: $has_network:literal) => {
        /// The first stage's shares are counted in tokens, and the second's in places of the inboxes. After the
        /// header, shared memory needs a `Route` for each choice of a batch, and then room for the batch's
        /// records unless the plan has `records_out`.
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
            let gin = if has_network { gin } else { gin.direct_only() };
            let dispatch = Dispatch::<$is_fp8> {
                plan: KernelPlan {
                    gin: KernelPlan::signalling(gin, shape.masks_failures != 0),
                    shape,
                    program,
                    peers,
                    staging,
                    state,
                    stall_record,
                    signals,
                    has_network,
                },
                is_forwarding: false,
                tokens,
                token_scales,
                ids: Ids::new(ids, program.has(input::WIDE_IDS)),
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
    /// Whether it works on the tokens in the inboxes.
    is_forwarding: bool,
    tokens: Buffer<u8>,
    /// The scales of tokens that are FP8 already.
    token_scales: Buffer<f32>,
    ids: Ids,
    routes: Buffer<Route>,
    rows: Window<Chunk>,
    scales: Window<f32>,
    origins: Window<[u32; 2]>,
}

/// Consecutive tokens that a block works on together.
#[derive(Clone, Copy)]
struct Batch {
    first: usize,
    tokens: usize,
    /// The routes of their choices, in shared memory.
    routes: Buffer<Route>,
    records: Buffer<Chunk>,
}

impl<const FP8: bool> Dispatch<FP8> {
    /// See [`KernelPlan::fresh`].
    #[inline(always)]
    fn fresh(&self) -> Self {
        Self { plan: self.plan.fresh(), ..*self }
    }

    #[inline(always)]
    fn run(&self, segments: Segments) -> Result<(), Fatal> {
        let plan = &self.plan;
        let program = &plan.program;
        plan.check_sizes()?;
        let writes =
            program.does(work::FIRST_STAGE) || plan.has_network && !program.does(work::RECEIVES);
        let own = program.splits[0].share(plan.gin.block().index());
        let mut sent = None;
        // If a wait may mask a member, no block may read the members' entries before it.
        if !plan.has_network && writes && plan.shape.masks_failures == 0 {
            sent = self.enter_with_first_batch(own.clone())?;
        } else {
            rarely_reached();
            plan.enter(if writes { Access::Peers } else { Access::Local })?;
        }
        let is_leader = if sent == Some(own.len()) {
            plan.finish_stage(Stage::First)?
        } else {
            rarely_reached();
            if !plan.is_in_step()? {
                return Ok(());
            } else if program.does(work::FIRST_STAGE) {
                self.fresh().send_own_tokens(sent.unwrap_or(0))?
            } else {
                plan.was_first()?
            }
        };

        if is_leader {
            if plan.has_network && program.does(work::FIRST_STAGE) {
                self.clear_unused_ids()?;
            }
            if program.does(work::SENDS) {
                plan.send(message::SENT, 1, 0)?;
            }
            if program.does(work::FIRST_STAGE) {
                plan.stop_writing(program.does(work::SENDS))?;
            }
            if program.does(work::RECEIVES) {
                plan.wait(message::SENT, 1)?;
            }
        }

        let mut is_last = is_leader;
        if plan.has_network && program.does(work::SECOND_STAGE) {
            is_last = Self { is_forwarding: true, ..*self }.forward_tokens(is_leader)?;
        }
        if !is_last {
            return Ok(());
        }
        if program.does(work::RECEIVES) {
            let tokens = (*self.rows).cast()?;
            plan.close(segments, Rows { tokens, scales: *self.scales, origins: *self.origins })?;
        }
        plan.advance()
    }

    /// The block enters the launch while it starts on its `own` tokens. It returns how many of them it has sent,
    /// or nothing if the launch is unusual.
    #[inline(always)]
    fn enter_with_first_batch(&self, own: Range<usize>) -> Result<Option<usize>, Fatal> {
        let plan = &self.plan;
        let mut entry = Entry::default();
        if plan.is_in_control_warp() {
            entry = plan.take_ticket(Access::Peers)?;
        }
        let tokens = own.len().min(plan.shape.batch);
        Ok(self.send_batch(self.batch(own.start, tokens)?, Some(entry))?.then_some(tokens))
    }

    /// The first stage, of whose share the block has `sent` some tokens. It returns whether the block was the
    /// last to finish.
    #[inline(always)]
    fn send_own_tokens(&self, sent: usize) -> Result<bool, Fatal> {
        let plan = &self.plan;
        let mut shares = Shares::at_once(Stage::First);
        // Usually the last combine has shown that the members' rows are free, and there is nothing to wait for.
        let meets = plan.starts_round() && !plan.is_usual()?;
        if meets {
            rarely_reached();
            let is_leader = plan.was_first()?;
            if is_leader {
                plan.meet_members(plan.phase()? != phase::IDLE)?;
                // A masked member must have stopped pushing outputs before the others push this round's.
                plan.evict_masked()?;
            }
            shares = plan.pass_gate(Stage::First, is_leader)?;
        }
        while let Some(share) = shares.next(plan)? {
            if meets {
                plan.check_eviction_again()?;
            }
            let tokens = plan.program.splits[0].share(share);
            self.send_tokens(tokens.start + sent..tokens.end, plan.shape.batch)?;
        }
        if meets && shares.was_last() {
            plan.check_masks_again()?;
        }
        Ok(shares.was_last())
    }

    /// The second stage. It returns whether the block was the last to finish.
    #[inline(always)]
    fn forward_tokens(&self, is_leader: bool) -> Result<bool, Fatal> {
        let plan = &self.plan;
        let has_waited = plan.program.does(work::RECEIVES);
        let mut shares = match has_waited {
            true => plan.pass_gate(Stage::Second, is_leader)?,
            false => Shares::at_once(Stage::Second),
        };
        while let Some(share) = shares.next(plan)? {
            self.send_tokens(plan.program.splits[1].share(share), plan.shape.forwarded_batch)?;
        }
        if shares.was_last() && has_waited {
            plan.check_masks_again()?;
        } else if shares.was_last() {
            // In prefill the tokens have gone to the whole node.
            plan.stop_writing(false)?;
        }
        Ok(shares.was_last())
    }

    /// Forwarders get a table of ids for the plan's most tokens.
    #[inline(always)]
    fn clear_unused_ids(&self) -> Result<(), Fatal> {
        let KernelPlan { gin, shape, program, .. } = &self.plan;
        let used = program.count as usize * shape.topk;
        let unused = self.plan.area::<i32>(shape.ids_out)?.slice(used..)?;
        for index in gin.block().stride(unused.len()) {
            unused.store(index, -1)?;
        }
        Ok(gin.block().sync()?)
    }

    /// The block sends `tokens`, in batches of `most`.
    #[inline(always)]
    fn send_tokens(&self, tokens: Range<usize>, most: usize) -> Result<(), Fatal> {
        for first in every(tokens.start, most, tokens.end) {
            let this = self.fresh();
            this.send_batch(this.batch(first, most.min(tokens.end - first))?, None)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn batch(&self, first: usize, tokens: usize) -> Result<Batch, Fatal> {
        let plan = &self.plan;
        let shape = &plan.shape;
        let scratch = plan.scratch::<Route>()?;
        let choices = row_start(tokens as u32, shape.topk);
        let mut records = scratch.slice(choices..)?.cast()?;
        if plan.has_network || shape.records_out.len != 0 {
            let area = if self.is_forwarding { shape.records_in } else { shape.records_out };
            records = area.of::<u8>(*plan.staging)?.slice(first * shape.record..)?.cast()?;
        }
        Ok(Batch { first, tokens, routes: scratch.slice(..choices)?, records })
    }

    /// The block sends a `batch`, and ends with a barrier. With an `entry`, it also finishes entering the
    /// launch. If that turns out to be unusual, it writes no row and returns false.
    #[inline(always)]
    fn send_batch(&self, batch: Batch, entry: Option<Entry>) -> Result<bool, Fatal> {
        let plan = &self.plan;
        let block = plan.gin.block();
        let choices = batch.routes.len();
        let first_choice = row_start(batch.first as u32, plan.shape.topk);
        let has_tokens = plan.shape.dispatch_pieces.get() != 0;
        if !self.is_forwarding && batch.tokens > 1 {
            self.prefetch_tokens(batch)?;
        }

        for index in plan.share_from_end(choices) {
            batch.routes.store(index, self.fresh().route(first_choice + index)?)?;
        }
        if let Some(entry) = entry {
            if plan.is_in_control_warp() {
                plan.fill_header(entry)?;
            }
            if choices > 32 {
                block.sync()?;
            }
        }
        for index in plan.share_from_end(choices) {
            if entry.is_none() || plan.is_usual()? {
                let route = self.fresh().claim(first_choice + index, batch.routes.load(index)?)?;
                batch.routes.store(index, route)?;
            }
        }
        if !self.is_forwarding && !plan.is_in_control_warp() {
            self.stage_tokens(batch, entry.is_some())?;
        }
        block.sync()?;
        if entry.is_some() && !plan.is_usual()? {
            return Ok(false);
        }

        for index in plan.share_from_end(choices) {
            self.fresh().record_choice(batch, index, has_tokens)?;
        }
        let warp = plan.gin.warp();
        for index in every(warp.index_in_block(), plan.shape.warps.get(), choices) {
            if has_tokens {
                self.fresh().write_row(batch, index)?;
            }
        }
        block.sync()?;
        Ok(true)
    }

    /// The member that has token number `token` of this stage and its index there, unless it is in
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

    /// Routes choice `index`, counted over all tokens. It has yet to `claim` its row.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn route(&self, index: usize) -> Result<Route, Fatal> {
        let plan = &self.plan;
        let shape = &plan.shape;
        let (token, choice) = shape.by_topk.divide(index);
        if self.origin(token)?.is_none() {
            return Ok(Route::of(kind::NOTHING));
        }
        let ids = match self.is_forwarding {
            true => Ids::new(*plan.area(shape.ids_in)?, false),
            false => self.ids,
        };
        let own_ids = ids.of_token(index - choice, shape.topk)?;
        let (route, is_remote) = plan.route(own_ids, choice, self.is_forwarding)?;
        if plan.has_network && !self.is_forwarding {
            let id = if is_remote { ids.load(index)? as i32 } else { -1 };
            plan.area(shape.ids_out)?.store(index, id)?;
        }
        Ok(route)
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn claim(&self, index: usize, route: Route) -> Result<Route, Fatal> {
        let plan = &self.plan;
        if route.kind == kind::ROW
            && let Some([owner, _]) = self.origin(plan.shape.by_topk.divide(index).0)?
        {
            return plan.claim_row(route, index, owner as usize);
        }
        Ok(route)
    }

    /// Has a GPU start to fetch a batch's tokens into its L2 cache.
    #[inline(always)]
    fn prefetch_tokens(&self, batch: Batch) -> Result<(), Fatal> {
        let KernelPlan { gin, shape, program, .. } = &self.plan;
        let block = gin.block();
        let bytes = shape.hidden << u32::from(!program.has(input::FP8_TOKENS));
        let start = row_start(batch.first as u32, bytes);
        let len = row_start(batch.tokens as u32, bytes);
        for at in every(CACHE_LINE * block.member(), CACHE_LINE * block.size(), len) {
            self.tokens.prefetch(start + at);
        }
        Ok(())
    }

    /// The calling warp converts its share of a batch's pieces, and stores them in their records.
    #[inline(always)]
    fn stage_tokens(&self, batch: Batch, is_first_batch: bool) -> Result<(), Fatal> {
        let plan = &self.plan;
        let warp = plan.gin.warp();
        let warps = plan.shape.warps.get() - 1;
        // This warp has the fewest pieces. It spares the others a wait for each of these tables.
        if is_first_batch && warp.index_in_block() == warps - 1 && warp.member() < plan.peers.len()
        {
            let rank = plan.peer(warp.member())?.rank;
            plan.fetch_address(rank, plan.staging)?;
            plan.fetch_address(rank, self.rows)?;
            if FP8 {
                plan.fetch_address(rank, self.scales)?;
            }
        }
        let pieces = row_start(batch.tokens as u32, plan.shape.dispatch_pieces.get());
        for piece in every(warp.index_in_block(), warps, pieces) {
            let shape = &plan.shape;
            let (token, piece) = shape.dispatch_pieces.divide(piece);
            let part = self.read(batch.first + token, piece)?;
            part.store(warp, Record::of(shape, batch.records, token)?, &shape.scales, piece)?;
        }
        Ok(())
    }

    /// The calling warp reads a `piece` of a `token`, and gives it the form in which experts get it.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn read(&self, token: usize, piece: usize) -> Result<Part<FP8>, Fatal> {
        let KernelPlan { gin, shape, program, .. } = &self.plan;
        let warp = gin.warp();
        if FP8 && program.has(input::FP8_TOKENS) {
            rarely_reached();
            return self.fresh().read_fp8(token, piece);
        }
        let bytes = (size_of::<Bf16>() * shape.hidden) as u32 as usize;
        let start = row_start(token as u32, bytes);
        Ok(Part::read(warp, self.tokens.slice(start..start + bytes)?, piece)?
            .convert(warp, &shape.scales))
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

    /// Keeps the route of a batch's choice `index` for the combine. It also labels the choice's row, or puts
    /// its token to a forwarder.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn record_choice(&self, batch: Batch, index: usize, has_tokens: bool) -> Result<(), Fatal> {
        let plan = &self.plan;
        let shape = &plan.shape;
        let route = batch.routes.load(index)?;
        let token = batch.first + shape.by_topk.divide(index).0;
        let choice = row_start(batch.first as u32, shape.topk) + index;
        plan.routes_of(self.routes, self.is_forwarding)?.store(choice, route)?;
        if self.is_forwarding && shape.is_prefill == 0 {
            plan.area(shape.served_out)?.store(choice, u8::from(route.kind == kind::ROW))?;
        }
        if route.kind == kind::ROW
            && let Some(origin) = self.origin(token)?
        {
            plan.label_row(route, choice, origin, self.origins)?;
            if shape.crosses_once != 0 {
                rarely_reached();
                let source =
                    if has_tokens { plan.source_row(batch.routes, index)? } else { route.row };
                plan.note_source(route, source)?;
            }
        } else if plan.has_network
            && route.kind == kind::FORWARDED
            && has_tokens
            && !self.is_forwarding
        {
            self.post(token, route)?;
        }
        Ok(())
    }

    /// The calling warp writes the row of a batch's choice `index`, if that has one.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn write_row(&self, batch: Batch, index: usize) -> Result<(), Fatal> {
        let plan = &self.plan;
        let shape = &plan.shape;
        let warp = plan.gin.warp();
        let route = batch.routes.load(index)?;
        if route.kind != kind::ROW {
            return Ok(());
        }
        let record = Record::of(shape, batch.records, shape.by_topk.divide(index).0)?;
        if shape.crosses_once == 0 || plan.source_row(batch.routes, index)? == route.row {
            let start = row_start(route.row, record.row.len());
            let row = plan.view(route.rank, self.rows)?.slice(start..start + record.row.len())?;
            chunk::copy_row(warp, row, record.row)?;
        }
        if FP8 {
            // A row's scales are stored together, since memory is slow to take parts of a 32-byte sector.
            let layout = &shape.scales;
            let scales = layout.span_of(plan.view(route.rank, self.scales)?, route.row)?;
            for word in every(warp.member(), 32, layout.words()) {
                scales.store(row_start(word as u32, layout.stride()), record.scales.load(word)?)?;
            }
        }
        Ok(())
    }

    /// Puts a token to the forwarder of its `route`.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn post(&self, token: usize, route: Route) -> Result<(), Fatal> {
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
}
