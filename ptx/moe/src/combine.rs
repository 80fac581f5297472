//! The combine kernel, which sums the experts' outputs: for this rank's own tokens, or in prefill
//! for those that it forwards.

use crate::chunk::{self, Chunk, VALUES};
use crate::plan::{KernelPlan, Peer, Shape, divide};
use crate::route::{Route, kind};
use crate::state::{in_phase, phase};
use bytemuck::{Pod, Zeroable};
use core::ops::Range;
use gin_device::prelude::*;

/// The chunks of a row that a warp sums at a time.
const PIECE: usize = 32;

/// Where a term's row is: nowhere, in a direct member's outputs, or among the rows that forwarders
/// sent back.
mod source {
    pub const NONE: u16 = 0;
    pub const OUTPUTS: u16 = 1;
    pub const RETURNS: u16 = 2;
}

/// What one choice adds to its token's sum.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C, align(16))]
struct Term {
    source: u16,
    is_lost: u16,
    rank: u32,
    row: u32,
    weight: f32,
}

/// In the phase `IDLE` it sums for this rank's `count` tokens, and in `REDUCING` for the `count` places
/// of its inboxes. With no `weights`, it takes those that were staged. Shared memory is as for dispatch.
#[kernel(max_threads = 512)]
pub fn moe_combine(
    gin: Gin,
    shape: Shape,
    peers: Buffer<Peer>,
    staging: Window<u8>,
    state: Buffer<u32>,
    own_phase: u32,
    count: usize,
    weights: Buffer<f32>,
    senders: Buffer<u32>,
    routes: Buffer<Route>,
    outputs: Window<Bf16>,
    sums: Buffer<Bf16>,
    lost: Buffer<u32>,
) -> Result<(), Fatal> {
    let plan = KernelPlan { gin, shape, peers, staging };
    let is_forwarding = own_phase == phase::REDUCING;
    let combine = Combine { plan, is_forwarding, weights, senders, routes, outputs, sums };
    in_phase(
        gin,
        state,
        own_phase,
        #[inline(always)]
        || combine.run(count, lost),
    )
}

/// How many of a token's terms add something, and how many are lost.
#[inline(always)]
fn count_terms(terms: Buffer<Term>) -> Result<(u32, u32), Fatal> {
    let mut used = 0;
    let mut lost = 0;
    for choice in 0..terms.len() {
        let Term { source, is_lost, .. } = terms.load(choice)?;
        used += u32::from(source != source::NONE);
        lost += u32::from(is_lost);
    }
    Ok((used, lost))
}

/// The arguments of the combine kernel.
struct Combine {
    plan: KernelPlan,
    is_forwarding: bool,
    weights: Buffer<f32>,
    senders: Buffer<u32>,
    routes: Buffer<Route>,
    outputs: Window<Bf16>,
    sums: Buffer<Bf16>,
}

impl Combine {
    #[inline(always)]
    fn run(&self, count: usize, lost: Buffer<u32>) -> Result<(), Fatal> {
        let Self { plan, is_forwarding, .. } = *self;
        let block = plan.gin.block();
        let topk = plan.shape.topk;
        let batch = block.shared::<Term>();
        for (first, tokens) in plan.batches(count) {
            for index in block.stride(tokens * topk) {
                batch.store(index, self.term(first * topk + index)?)?;
            }
            block.sync()?;
            for (token, pieces) in plan.runs(tokens, plan.shape.pitch.div_ceil(PIECE * VALUES)) {
                self.sum(first + token, pieces, batch.chunk(token, topk)?)?;
            }
            for token in block.stride(if is_forwarding { 0 } else { tokens }) {
                lost.store(first + token, count_terms(batch.chunk(token, topk)?)?.1)?;
            }
            block.sync()?;
        }
        Ok(())
    }

    /// The term of choice `index`, counted over all tokens.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn term(&self, index: usize) -> Result<Term, Fatal> {
        let plan = &self.plan;
        let shape = &self.plan.shape;
        let token = divide(index, shape.topk).0;
        let mut weights = self.weights;
        if self.is_forwarding {
            if plan.sender(self.senders, divide(token, shape.tokens).0)?.is_none() {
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
        let mut term = Term { rank: route.rank, row: route.row, weight, ..Term::default() };
        match route.kind {
            kind::NOTHING => {}
            _ if route.kind == kind::LOST || peer.is_masked != 0 => term.is_lost = 1,
            kind::ROW => term.source = source::OUTPUTS,
            _ => {
                let served =
                    plan.area::<u8>(shape.served_in)?.chunk(peer.link as usize, shape.choices())?;
                term.is_lost = u16::from(served.load(first)? == 0);
                if shape.is_prefill == 0 && term.is_lost == 0 {
                    term.source = source::RETURNS;
                    term.row = first as u32;
                } else if shape.is_prefill != 0 && route.kind == kind::FORWARDED && first == index {
                    let row = peer.link * shape.tokens as u32 + token as u32;
                    term.source = source::RETURNS;
                    term.row = row;
                    term.weight = 1.0;
                }
            }
        }
        if self.is_forwarding {
            plan.area(shape.served_out)?.store(index, u8::from(term.source != source::NONE))?;
        }
        Ok(term)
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
        // Finding a row takes longer than a piece of it, so the first few are found only once.
        macro_rules! rows {
            ($($choice:literal)+) => { [$(self.row(terms, $choice)?),+] };
        }
        let first = rows!(0 1 2 3 4 5 6 7);
        for at in pieces.map(|piece| piece * PIECE + plan.gin.warp().member()) {
            // All their loads are under way before the first is used.
            macro_rules! sum {
                ($($choice:literal)+) => {{
                    let chunks = [$(chunk::load(first[$choice].1, at)?),+];
                    let mut sum = [0.0; VALUES];
                    $(sum = add(sum, first[$choice].0, chunks[$choice]);)+
                    sum
                }};
            }
            let mut sum = sum!(0 1 2 3 4 5 6 7);
            for choice in first.len()..terms.len() {
                let (weight, chunks) = self.row(terms, choice)?;
                sum = add(sum, weight, chunk::load(chunks, at)?);
            }
            chunk::store_in_row(row, at, Chunk::narrow(sum))?;
        }
        Ok(())
    }

    /// A term's weight and its row, which is empty if it adds nothing.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn row(&self, terms: Buffer<Term>, choice: usize) -> Result<(f32, Buffer<Chunk>), Fatal> {
        let plan = &self.plan;
        let shape = &self.plan.shape;
        let term = if choice < terms.len() { terms.load(choice)? } else { Term::default() };
        let rows = match term.source {
            source::NONE => return Ok((0.0, terms.slice(..0)?.cast()?)),
            source::OUTPUTS => plan.view(term.rank, self.outputs)?,
            _ => *plan.area(shape.returns)?,
        };
        Ok((term.weight, rows.chunk(term.row as usize, shape.pitch)?.cast()?))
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
