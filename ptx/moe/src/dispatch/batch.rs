//! How a block sends a *batch* of tokens. Its last warps route their choices and claim rows, while the others
//! convert the tokens and stage them as records. Then each warp copies a record to a row.
//!
//! The first batch of a share routes the choices of all its batches. So the rows' labels are written in one burst, while a
//! GPU's cache can still join them into whole sectors.

use super::Dispatch;
use crate::chunk;
use crate::divisor::divide;
use crate::encode::{Part, Records};
use crate::ids::Ids;
use crate::indices::{Share, every, row_start};
use crate::labels::Choices;
use crate::plan::{KernelPlan, Peer, Shape, input};
use crate::route::{Claim, Route, kind};
use crate::tables::entry;
use gin_device::collective::{keep_rolled, rarely_reached};
use gin_device::prelude::*;

/// The bytes that a GPU's caches fetch at a time.
const CACHE_LINE: usize = 128;

/// Consecutive tokens that a block works on together.
#[derive(Clone, Copy)]
pub(super) struct Batch {
    first: usize,
    tokens: usize,
    /// The routes of their choices, in shared memory.
    pub routes: Buffer<Route>,
    records: Records,
}

impl Dispatch {
    /// The block sends the batches of a `share`, but for the first few that it has `sent` already. The shares take
    /// turns, so that the rows which are written at any time lie close together.
    #[inline(always)]
    pub(super) fn send_share(&self, share: Share, sent: usize) -> Result<(), Fatal> {
        let (most, end) = self.batch_and_tokens();
        let step = share.count * most;
        let start = share.index * most + sent * step;
        for first in every(start, step, end) {
            let this = self.fresh();
            this.send_batch(this.batch(first, most.min(end - first))?, first == start)?;
        }
        Ok(())
    }

    /// The most tokens of a batch, and the tokens of the whole stage.
    #[inline(always)]
    fn batch_and_tokens(&self) -> (usize, usize) {
        let KernelPlan { shape, program, .. } = &self.plan;
        match self.is_forwarding {
            true => (program.forwarded_batch as usize, shape.inboxes * shape.tokens),
            false => (program.batch as usize, program.count as usize),
        }
    }

    #[inline(always)]
    pub(super) fn batch(&self, first: usize, tokens: usize) -> Result<Batch, Fatal> {
        let plan = &self.plan;
        let shape = &plan.shape;
        let scratch = plan.scratch::<Route>()?;
        let choices = (tokens as u32 * shape.topk as u32) as usize;
        let mut records = scratch.slice(choices..)?.cast()?;
        if plan.has_network || shape.records_out.len != 0 {
            let area = if self.is_forwarding { shape.records_in } else { shape.records_out };
            records = area.of::<u8>(*plan.staging)?.slice(first * shape.record..)?.cast()?;
        }
        Ok(Batch { first, tokens, routes: scratch.slice(..choices)?, records: Records(records) })
    }

    /// The block sends a `batch`, and ends with a barrier. The first of a share routes the later ones too.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn send_batch(&self, batch: Batch, is_first: bool) -> Result<(), Fatal> {
        let plan = &self.plan;
        let block = plan.gin.block();
        let warp = plan.gin.warp();
        let choices = batch.routes.len();
        self.prefetch_tokens(batch);
        if is_first {
            self.route_share(batch)?;
        } else {
            for index in plan.share_from_end(choices) {
                let routes = plan.routes_of(self.routes, self.is_forwarding)?;
                batch.routes.store(index, routes.load(self.choice_of(batch, index))?)?;
            }
        }
        // The warps that route are spared the staging, unless they are most of the block.
        let warps = plan.shape.warps.get();
        let staging_warps = warps - choices.div_ceil(32).min(warps / 2);
        if !self.is_forwarding && warp.index_in_block() < staging_warps {
            if plan.shape.hidden == plan.shape.pitch && !plan.program.has(input::FP8_TOKENS) {
                self.fresh().with_whole_chunks().stage_tokens(batch, staging_warps)?;
            } else {
                rarely_reached();
                self.fresh().stage_tokens(batch, staging_warps)?;
            }
        }
        block.sync()?;

        for index in plan.share_from_end(choices) {
            self.fresh().pass_on(batch, index)?;
        }
        if plan.shape.is_by_rank != 0 {
            for pair in plan.share_from_end(choices * plan.shape.topk) {
                self.fresh().label_by_rank(batch, pair)?;
            }
        }
        if !plan.program.has(input::NO_TOKENS) {
            self.fresh().write_rows(batch)?;
        }
        Ok(block.sync()?)
    }

    /// The calling thread routes its part of the choices of a `batch`, and of the later batches of the same share.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn route_share(&self, batch: Batch) -> Result<(), Fatal> {
        for number in self.plan.share_from_end(i32::MAX as usize) {
            let this = self.fresh();
            let plan = &this.plan;
            let (most, end) = this.batch_and_tokens();
            let per_batch = row_start(most as u32, plan.shape.topk);
            let (turn, index) = divide(number, per_batch);
            let choice = this.choice_of(batch, index) + turn * plan.gin.block().count() * per_batch;
            if choice >= end * plan.shape.topk {
                break;
            }
            let route = this.claim(choice, this.route(choice)?)?.route();
            if turn == 0 {
                batch.routes.store(index, route)?;
            }
            this.fresh().record(choice, route)?;
        }
        Ok(())
    }

    /// The same arguments, but the compiler knows that the tokens are BF16 and need no padding.
    #[inline(always)]
    pub(super) fn with_whole_chunks(mut self) -> Self {
        self.plan.shape = Shape { hidden: self.plan.shape.hidden & !15, ..self.plan.shape };
        self.plan.program.input &= !input::FP8_TOKENS;
        self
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

    /// The number of a batch's choice `index`, counted over all tokens.
    #[inline(always)]
    pub(super) fn choice_of(&self, batch: Batch, index: usize) -> usize {
        (batch.first as u32 * self.plan.shape.topk as u32 + index as u32) as usize
    }

    /// The slots of this stage's choices.
    #[inline(always)]
    fn slots(&self) -> Result<Ids, Fatal> {
        let plan = &self.plan;
        if self.is_forwarding {
            return Ok(Ids::new(*plan.area(plan.shape.ids_in)?, false));
        } else if plan.program.has(input::CHOSEN_IDS) {
            rarely_reached();
            return Ok(Ids::new(*plan.area(plan.shape.chosen)?, false));
        }
        Ok(Ids::new(self.ids, plan.program.has(input::WIDE_IDS)))
    }

    #[inline(always)]
    fn choices(&self) -> Result<Choices, Fatal> {
        Ok(Choices { slots: self.slots()?, table: *self.plan.tables(self.is_forwarding)? })
    }

    /// Routes choice `index` of this stage. It has yet to `claim` its row.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(super) fn route(&self, index: usize) -> Result<Route, Fatal> {
        let plan = &self.plan;
        let shape = &plan.shape;
        let (token, choice) = shape.by_topk.divide(index);
        if self.origin(token)?.is_none() {
            return Ok(Route::of(kind::NOTHING));
        }
        let slots = self.slots()?;
        let own_slots = slots.of_token(index - choice, shape.topk)?;
        let (route, is_remote) = plan.route(own_slots, choice, self.is_forwarding)?;
        if plan.has_network && !self.is_forwarding {
            let slot = if is_remote { slots.load(index)? as i32 } else { -1 };
            plan.area(shape.ids_out)?.store(index, slot)?;
        }
        Ok(route)
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(super) fn claim(&self, index: usize, route: Route) -> Result<Claim, Fatal> {
        let plan = &self.plan;
        let token = plan.shape.by_topk.divide(index).0;
        let mut place = 0;
        if plan.shape.is_ordered != 0 && !matches!(route.kind, kind::NOTHING | kind::LOST) {
            place = self.fresh().place(index, token)?;
        }
        if route.kind == kind::ROW
            && let Some([owner, _]) = self.origin(token)?
        {
            return plan.claim_row(route, owner as usize, place);
        }
        Ok(Claim::none(route))
    }

    /// In an ordered plan, the place of choice `index`, which belongs to `token`. Forwarders get it in the table.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn place(&self, index: usize, token: usize) -> Result<u32, Fatal> {
        let plan = &self.plan;
        let Choices { slots, table } = self.choices()?;
        let word = index * plan.shape.entry_words + entry::PLACE;
        if self.is_forwarding {
            return Ok(table.load(word)?);
        }
        let segment = plan.shape.segment_of(slots.load(index)? as usize);
        let place = plan.marks()?.count_before(segment, token)?;
        if plan.has_network {
            table.store(word, place)?;
        }
        Ok(place)
    }

    /// Has a GPU start to fetch a batch's tokens into its L2 cache. Any sooner, and stores would evict them first.
    #[inline(always)]
    pub(super) fn prefetch_tokens(&self, batch: Batch) {
        let KernelPlan { gin, shape, program, .. } = &self.plan;
        let block = gin.block();
        let bytes = shape.hidden << u32::from(!program.has(input::FP8_TOKENS));
        let start = row_start(batch.first as u32, bytes);
        let len = if self.is_forwarding { 0 } else { row_start(batch.tokens as u32, bytes) };
        for at in every(CACHE_LINE * block.member(), CACHE_LINE * block.size(), len) {
            self.tokens.prefetch(start + at);
        }
    }

    /// The calling warp, which is one of the block's first `warps`, converts its share of a batch's pieces and
    /// stores them in their records.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(super) fn stage_tokens(&self, batch: Batch, warps: usize) -> Result<(), Fatal> {
        match self.plan.shape.scales.words() {
            0 => self.stage_as::<false>(batch, warps),
            _ => self.stage_as::<true>(batch, warps),
        }
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn stage_as<const FP8: bool>(&self, batch: Batch, warps: usize) -> Result<(), Fatal> {
        let KernelPlan { gin, shape, program, .. } = &self.plan;
        let warp = gin.warp();
        let pieces = batch.tokens as u32 * shape.dispatch_pieces.get() as u32;
        let mut index = warp.index_in_block() as u32;
        if index >= pieces || program.has(input::NO_TOKENS) {
            return Ok(());
        }
        // Each piece is read while the one before it is converted.
        let (mut token, mut piece) = shape.dispatch_pieces.divide(index as usize);
        let mut next = self.read::<FP8>(batch.first + token, piece)?;
        while index < pieces {
            keep_rolled();
            let mut part = next;
            let place = (token, piece);
            index += warps as u32;
            if index < pieces {
                (token, piece) = shape.dispatch_pieces.divide(index as usize);
                next = self.read(batch.first + token, piece)?;
            }
            if !program.has(input::FP8_TOKENS) {
                part = part.convert(warp, &shape.scales);
            }
            part.store(warp, shape, batch.records, place.0, place.1)?;
        }
        Ok(())
    }

    /// The calling warp reads a `piece` of a `token`.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn read<const FP8: bool>(&self, token: usize, piece: usize) -> Result<Part<FP8>, Fatal> {
        let KernelPlan { gin, shape, program, .. } = &self.plan;
        if FP8 && program.has(input::FP8_TOKENS) {
            return self.read_fp8(token, piece);
        }
        let bytes = (size_of::<Bf16>() * shape.hidden) as u32 as usize;
        let start = row_start(token as u32, bytes);
        Part::read(gin.warp(), self.tokens.slice(start..start + bytes)?, piece)
    }

    /// The calling warp reads a `piece` of a `token` that is FP8 already.
    #[inline(always)]
    fn read_fp8<const FP8: bool>(&self, token: usize, piece: usize) -> Result<Part<FP8>, Fatal> {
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

    /// Keeps the `route` of choice `index` for the combine, and labels its row.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(super) fn record(&self, index: usize, route: Route) -> Result<(), Fatal> {
        let plan = &self.plan;
        let shape = &plan.shape;
        let (token, choice) = shape.by_topk.divide(index);
        plan.routes_of(self.routes, self.is_forwarding)?.store(index, route)?;
        if self.is_forwarding && shape.is_prefill == 0 {
            plan.area(shape.served_out)?.store(index, u8::from(route.kind == kind::ROW))?;
        }
        if route.kind == kind::ROW
            && let Some(origin) = self.origin(token)?
        {
            plan.label_row(route, choice, origin, self.origins)?;
            if shape.sends_weights() && shape.is_by_rank == 0 {
                self.labels.store_weight(plan, self.choices()?, index, route)?;
            }
        }
        Ok(())
    }

    /// Once a batch is staged, puts the token of its choice `index` to a forwarder, or tells a member that will
    /// fill the row from where.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(super) fn pass_on(&self, batch: Batch, index: usize) -> Result<(), Fatal> {
        let plan = &self.plan;
        let route = batch.routes.load(index)?;
        let has_tokens = !plan.program.has(input::NO_TOKENS);
        if plan.shape.crosses_once != 0 && route.kind == kind::ROW {
            rarely_reached();
            let source = if has_tokens { plan.source_row(batch.routes, index)? } else { route.row };
            plan.note_source(route, source)?;
        } else if plan.has_network
            && route.kind == kind::FORWARDED
            && has_tokens
            && !self.is_forwarding
        {
            self.post(batch.first + plan.shape.by_topk.divide(index).0, route)?;
        }
        Ok(())
    }

    /// Stores one id and weight of one of a batch's rows. A `pair` is the row's choice and then another of the same
    /// token, so that neighbouring threads store neighbouring words.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn label_by_rank(&self, batch: Batch, pair: usize) -> Result<(), Fatal> {
        let by_topk = self.plan.shape.by_topk;
        let (index, other) = by_topk.divide(pair);
        let route = batch.routes.load(index)?;
        if route.kind != kind::ROW {
            return Ok(());
        }
        let other = self.choice_of(batch, index - by_topk.divide(index).1 + other);
        self.labels.store_choice(&self.plan, self.choices()?, other, route)
    }

    /// The calling warp writes its share of a batch's rows.
    #[inline(always)]
    pub(super) fn write_rows(&self, batch: Batch) -> Result<(), Fatal> {
        let plan = &self.plan;
        for index in
            every(plan.gin.warp().index_in_block(), plan.shape.warps.get(), batch.routes.len())
        {
            let route = batch.routes.load(index)?;
            if route.kind == kind::ROW {
                self.write_row(batch, index, route)?;
            }
        }
        Ok(())
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn write_row(&self, batch: Batch, index: usize, route: Route) -> Result<(), Fatal> {
        let plan = &self.plan;
        let shape = &plan.shape;
        let warp = plan.gin.warp();
        let token = shape.by_topk.divide(index).0;
        if shape.crosses_once == 0 || plan.source_row(batch.routes, index)? == route.row {
            let from = batch.records.row(shape, token)?;
            let start = row_start(route.row, from.len());
            let to = plan.view(route.rank, self.rows)?.slice(start..start + from.len())?;
            chunk::copy_row::<7>(warp, to, from)?;
        }
        if shape.scales.words() != 0 {
            // A row's scales are stored together, since memory is slow to take parts of a 32-byte sector.
            let layout = &shape.scales;
            let from = batch.records.scales(shape, token)?;
            let to = layout.span_of(plan.view(route.rank, self.scales)?, route.row)?;
            for word in every(warp.member(), 32, from.len()) {
                to.store(row_start(word as u32, layout.stride()), from.load(word)?)?;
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
