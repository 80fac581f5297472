//! The combine kernels, which sum the experts' outputs: for this rank's own tokens, or in prefill
//! for those that it forwards.
//!
//! Where all members are direct, one launch can be the whole combine. Its leader signals the members,
//! and every block waits for theirs before it sums.

use crate::chunk::{self, Chunk, VALUES};
use crate::divisor::divide;
use crate::launch::{Access, flag};
use crate::leader::Shares;
use crate::messages::{Wait, message};
use crate::outputs::mark;
use crate::plan::{
    KernelPlan, Peer, Program, SUM_PIECE, Shape, every, half, rarely_reached, row_start,
};
use crate::route::{Route, kind};
use crate::row_address::RowAddress;
use crate::segments::Segments;
use crate::state::phase;
use bytemuck::{Pod, Zeroable};
use core::ops::Range;
use gin_device::collective::keep_order;
use gin_device::prelude::*;

/// What one choice adds to its token's sum. By default that is nothing.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C, align(16))]
struct Term {
    /// In a direct member's outputs, or among the rows that were pushed or sent back.
    row: RowAddress,
    weight: f32,
    is_lost: u32,
}

macro_rules! entry {
    ($name:ident, network: $has_network:literal) => {
        /// Sums for this rank's tokens, or in the phase `REDUCING` for the places of its inboxes. Shares
        /// are counted in `SUM_PIECE`s. With no `weights`, it takes those that were staged. Shared
        /// memory is as for dispatch.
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
            weights: Buffer<f32>,
            routes: Buffer<Route>,
            counts: Buffer<u32>,
            offsets: Buffer<u32>,
            outputs: Window<Bf16>,
            sums: Buffer<Bf16>,
            lost: Buffer<u32>,
        ) -> Result<(), Fatal> {
            let has_network = $has_network;
            let gin = KernelPlan::signalling(gin.direct_only(), shape.masks_failures != 0);
            let plan = KernelPlan {
                gin,
                shape,
                program,
                peers,
                staging,
                state,
                stall_record,
                signals,
                has_network,
            };
            let is_forwarding = has_network && program.next == phase::REDUCING;
            let outputs = outputs.cast()?;
            let combine = Combine { plan, is_forwarding, weights, routes, outputs, sums, lost };
            combine.run(Segments { counts, offsets })
        }
    };
}

entry!(moe_combine, network: true);
entry!(moe_combine_direct, network: false);

/// How many of a token's terms add something, and how many are lost.
#[inline(always)]
fn count_terms(terms: Buffer<Term>) -> Result<(u32, u32), Fatal> {
    let mut used = 0;
    let mut lost = 0;
    for choice in every(0, 1, terms.len()) {
        let Term { row, is_lost, .. } = terms.load(choice)?;
        used += u32::from(row.is_some());
        lost += is_lost;
    }
    Ok((used, lost))
}

/// The arguments of a combine kernel.
#[derive(Clone, Copy)]
struct Combine {
    plan: KernelPlan,
    is_forwarding: bool,
    weights: Buffer<f32>,
    routes: Buffer<Route>,
    outputs: Window<Chunk>,
    sums: Buffer<Bf16>,
    lost: Buffer<u32>,
}

impl Combine {
    /// See [`KernelPlan::fresh`].
    #[inline(always)]
    fn fresh(&self) -> Self {
        Self { plan: self.plan.fresh(), ..*self }
    }

    #[inline(always)]
    fn run(&self, segments: Segments) -> Result<(), Fatal> {
        let plan = &self.plan;
        let is_direct = !plan.has_network;
        plan.take_ticket(Access::Local)?;
        self.prefetch_tables()?;
        if !plan.share_ticket()? {
            return Ok(());
        }
        let is_leader = plan.is_leader()?;
        if is_direct && plan.program.does(half::SENDS) && is_leader {
            plan.announce_outputs(segments, (*self.outputs).cast()?)?;
        }

        let mut shares = Shares::OWN;
        let mut share = Some(plan.gin.block().index());
        if is_direct && plan.program.does(half::RECEIVES) {
            // If a wait may mask a member, only the leader makes it, so that all blocks agree.
            let waits_itself = is_leader || plan.shape.masks_failures == 0;
            if waits_itself {
                let count = plan.combines()? + 1;
                plan.wait(message::OUTPUTS_READY, Wait::Total { count, is_follower: !is_leader })?;
            }
            if is_leader {
                shares = plan.open_gates()?;
            } else if !waits_itself || plan.is_raised(flag::GAVE_UP)? {
                rarely_reached();
                if !plan.wait_for_leader()? {
                    share = None;
                }
            }
        }
        // No peer depends on this rank's own sums, so the block need not hold up the launch's end.
        if !self.is_forwarding {
            plan.finish()?;
        }

        // A wait has emptied the cache.
        self.prefetch_tables()?;
        while let Some(index) = share {
            self.sum_pieces(plan.program.share(index))?;
            share = shares.adopt_next(plan)?;
        }
        if self.is_forwarding {
            plan.finish()?;
        }
        Ok(())
    }

    #[inline(always)]
    fn prefetch_tables(&self) -> Result<(), Fatal> {
        let plan = &self.plan;
        plan.prefetch(*plan.area(plan.shape.pushed)?, [self.outputs.cast()?])
    }

    /// The block sums `pieces`, which are counted over all tokens.
    #[inline(always)]
    fn sum_pieces(&self, mut pieces: Range<usize>) -> Result<(), Fatal> {
        while !pieces.is_empty() {
            pieces.start = self.fresh().sum_batch(pieces.clone())?;
        }
        Ok(())
    }

    /// The block sums those `pieces` that are in their first batch of tokens, and returns where that ends.
    #[inline(always)]
    fn sum_batch(&self, pieces: Range<usize>) -> Result<usize, Fatal> {
        let plan = &self.plan;
        let shape = &plan.shape;
        let block = plan.gin.block();
        let topk = shape.topk;
        let per_token = shape.sum_pieces;
        let terms = plan.scratch::<Term>()?;
        let start = pieces.start;
        let (first, first_piece) = per_token.divide(start);
        let end = pieces.end.min((first + shape.batch) * per_token.get());
        let tokens = per_token.divide(end - 1).0 + 1 - first;
        for index in plan.choices_of_thread(tokens * topk) {
            terms.store(index, self.fresh().term(first * topk + index)?)?;
        }
        block.sync()?;

        // Of the blocks that share a token, the one with its first piece reports on it.
        for token in plan.choices_of_thread(tokens) {
            if token != 0 || first_piece == 0 {
                self.report(first + token, terms.chunk(token, topk)?)?;
            }
        }

        // Each warp takes consecutive pieces, so that it loads a token's terms only once.
        let each = shape.warps.divide(end - start + shape.warps.get() - 1).0;
        let mut next = start + plan.gin.warp().index_in_block() * each;
        let own_end = end.min(next + each);
        while next < own_end {
            let (token, piece) = per_token.divide(next);
            let run = piece..per_token.get().min(piece + own_end - next);
            next += run.len();
            let first_term = row_start((token - first) as u32, topk);
            let own_terms = terms.slice(first_term..first_term + topk)?;
            self.fresh().sum(token, run, own_terms)?;
        }
        block.sync()?;
        Ok(end)
    }

    /// Records which of a token's `terms` are missing: for the caller, or for the token's owner.
    #[inline(always)]
    fn report(&self, token: usize, terms: Buffer<Term>) -> Result<(), Fatal> {
        if !self.is_forwarding {
            return Ok(self.lost.store(token, count_terms(terms)?.1)?);
        }
        let served = self.plan.area(self.plan.shape.served_out)?.chunk(token, terms.len())?;
        for choice in every(0, 1, terms.len()) {
            served.store(choice, u8::from(terms.load(choice)?.row.is_some()))?;
        }
        Ok(())
    }

    /// The term of choice `index`, counted over all tokens.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn term(&self, index: usize) -> Result<Term, Fatal> {
        let plan = &self.plan;
        let shape = &self.plan.shape;
        let token = shape.by_topk.divide(index).0;
        let mut weights = self.weights;
        if self.is_forwarding {
            if plan.sender(divide(token, shape.tokens).0)?.is_none() {
                return Ok(Term::default());
            }
            weights = *plan.area(shape.weights_in)?;
        } else if weights.is_empty() {
            weights = *plan.area(shape.weights_out)?;
        }
        let weight = weights.load(index)?;
        let mut route = self.routes.load(index)?;
        let mut first = index;
        if route.kind == kind::REPEAT {
            first = token * shape.topk + route.row as usize;
            route = self.routes.load(first)?;
        }
        let peer = plan.peers.load(route.member as usize)?;
        let lost = Term { is_lost: 1, ..Term::default() };
        let mut term = Term { weight, ..Term::default() };
        let mut rows = *plan.area(shape.returns)?;
        let mut row = first as u32;
        match route.kind {
            kind::NOTHING => return Ok(Term::default()),
            _ if route.kind == kind::LOST || peer.is_masked != 0 => return Ok(lost),
            _ if route.kind == kind::ROW || !plan.has_network => {
                let round = plan.round()?;
                let its_mark = plan.area::<u64>(shape.pushed)?.load(route.member as usize)?;
                if its_mark == mark::withheld(round) {
                    return Ok(lost);
                } else if its_mark != mark::pushed(round) {
                    rows = plan.view(route.rank, self.outputs)?;
                    row = route.row;
                }
            }
            _ => {
                let served =
                    plan.area::<u8>(shape.served_in)?.chunk(peer.link as usize, shape.choices())?;
                term.is_lost = u32::from(served.load(first)? == 0);
                // In prefill, one row has a whole node's sum, and belongs to its first choice.
                if shape.is_prefill != 0 && route.kind == kind::FORWARDED && first == index {
                    row = peer.link * shape.tokens as u32 + token as u32;
                    term.weight = 1.0;
                } else if shape.is_prefill != 0 || term.is_lost != 0 {
                    return Ok(Term { weight: 0.0, ..term });
                }
            }
        }
        Ok(Term { row: RowAddress::of(rows, row, self.row_chunks())?, ..term })
    }

    /// The calling warp sums some `pieces` of a token.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn sum(&self, token: usize, pieces: Range<usize>, terms: Buffer<Term>) -> Result<(), Fatal> {
        let plan = &self.plan;
        let shape = &self.plan.shape;
        if self.is_forwarding && count_terms(terms)? == (0, 0) {
            return Ok(());
        }
        let row = match self.is_forwarding {
            true => *plan.area(shape.sums_out)?.chunk(token, shape.pitch)?,
            false => self.sums.chunk(token, shape.hidden)?,
        };
        macro_rules! terms {
            ($($choice:literal)+) => { [$(chunk::load(terms, $choice)?),+] };
        }
        let first = terms!(0 1 2 3 4 5 6 7);
        for piece in every(pieces.start, 1, pieces.end) {
            let at = piece * (SUM_PIECE / VALUES) + plan.gin.warp().member();
            // All their loads are under way before the first is used.
            macro_rules! sum {
                ($($choice:literal)+) => {{
                    let chunks = [$(self.load(first[$choice], at)?),+];
                    keep_order();
                    let mut sum = [0.0; VALUES];
                    $(sum = add(sum, first[$choice].weight, chunks[$choice]);)+
                    sum
                }};
            }
            let mut sum = sum!(0 1 2 3 4 5 6 7);
            for choice in every(first.len(), 1, terms.len()) {
                let term = terms.load(choice)?;
                sum = add(sum, term.weight, self.load(term, at)?);
            }
            chunk::store_in_row(row, at, Chunk::narrow(sum))?;
        }
        Ok(())
    }

    /// Chunk `at` of a term's row, or zeros.
    #[inline(always)]
    #[allow(unsafe_code)]
    fn load(&self, term: Term, at: usize) -> Result<Chunk, Fatal> {
        // SAFETY: every term is the default or comes from `term`, which uses this length.
        chunk::load(unsafe { term.row.row(self.row_chunks()) }, at)
    }

    #[inline(always)]
    fn row_chunks(&self) -> usize {
        self.plan.shape.pitch / VALUES
    }
}

#[inline(always)]
fn add(mut sum: [f32; VALUES], weight: f32, chunk: Chunk) -> [f32; VALUES] {
    let values = chunk.widen();
    for at in 0..VALUES {
        sum[at] = math::mul_add(weight, values[at], sum[at]);
    }
    sum
}
