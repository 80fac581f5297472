//! The second stage of a combine, in which each token is divided into *runs* of pieces, and a warp sums a run at a time.

use crate::chunk::{self, Chunk, VALUES};
use crate::divisor::divide;
use crate::messages::message;
use crate::outputs::place;
use crate::plan::{KernelPlan, SUM_PIECE, every, input, rarely_reached, row_start};
use crate::route::{Route, kind};
use gin_device::collective::keep_order;
use gin_device::prelude::*;

/// The terms whose loads are under way together: a token's first ones, and then each further group.
const FIRST_GROUP: usize = 8;
const LATER_GROUP: usize = 4;

/// What one choice adds to its token's sum. Each lane of a warp holds that of one choice.
#[derive(Clone, Copy)]
struct Term {
    /// In a direct member's outputs, or among the rows that were pushed or sent back. It is empty if the choice
    /// adds nothing.
    row: Buffer<Chunk>,
    weight: f32,
    is_lost: bool,
}

/// Consecutive pieces of one token, with all that a warp needs to sum them.
#[derive(Clone, Copy)]
pub(crate) struct Run {
    token: u32,
    first_piece: u32,
    end_piece: u32,
    sums: Buffer<Bf16>,
    /// The calling lane's, among the token's first 32.
    term: Term,
    first_group: TermGroup<FIRST_GROUP>,
}

/// The arguments of the sums.
#[derive(Clone, Copy)]
pub(crate) struct Sums {
    pub plan: KernelPlan,
    /// Whether they are for the tokens in the inboxes.
    pub is_forwarding: bool,
    /// If it is empty, the weights are in the staging window.
    pub weights: Buffer<f32>,
    pub routes: Buffer<Route>,
    pub outputs: Window<Chunk>,
    /// The caller's outputs. It is empty if they are in the window.
    pub private: Buffer<Bf16>,
    pub sums: Buffer<Bf16>,
    pub lost: Buffer<u32>,
}

impl Sums {
    /// The calling warp sums its runs of a `share`.
    #[inline(always)]
    pub(crate) fn sum_share(&self, share: usize) -> Result<(), Fatal> {
        let plan = &self.plan;
        let runs = plan.program.split.share(share);
        for run in
            every(runs.start + plan.gin.warp().index_in_block(), plan.shape.warps.get(), runs.end)
        {
            let this = Self { plan: plan.fresh(), ..*self };
            this.sum(this.prepare(run, None)?)?;
        }
        Ok(())
    }

    /// The calling warp prepares run number `index`. If a place is `assumed` for all members' outputs, their
    /// notices need not have come, but none of them may be masked.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(crate) fn prepare(&self, index: usize, assumed: Option<u32>) -> Result<Run, Fatal> {
        let plan = &self.plan;
        let shape = &plan.shape;
        let warp = plan.gin.warp();
        let (token, run) = plan.program.runs.divide(index);
        let first_piece = run as u32 * plan.program.run_pieces;
        let term = self.term(token, warp.member(), assumed)?;
        let sums = match self.is_forwarding {
            true => *plan.area(shape.sums_out)?.chunk(token, shape.pitch)?,
            false => {
                let start = row_start(token as u32, shape.hidden);
                self.sums.slice(start..start + shape.hidden as u32 as usize)?
            }
        };
        Ok(Run {
            token: token as u32,
            first_piece,
            end_piece: (shape.sum_pieces as u32).min(first_piece + plan.program.run_pieces),
            sums,
            term,
            first_group: TermGroup::of(warp, term, 0)?,
        })
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(crate) fn sum(&self, run: Run) -> Result<(), Fatal> {
        let Run { sums, term, first_group, .. } = run;
        let plan = &self.plan;
        let shape = &plan.shape;
        let warp = plan.gin.warp();
        let token = run.token as usize;
        // A forwarder only reports on a token that has no expert in its node.
        let is_unused = self.is_forwarding
            && shape.topk <= 32
            && warp.ballot(term.is_lost || !term.row.is_empty()) == 0;
        let mut later_lost = 0;
        for piece in
            every(run.first_piece as usize, 1, if is_unused { 1 } else { run.end_piece as usize })
        {
            let at = (piece as u32 * (SUM_PIECE / VALUES) as u32 + warp.member() as u32) as usize;
            let mut sum = first_group.add_to([0.0; VALUES], at)?;
            let mut term = term;
            for choice in every(FIRST_GROUP, LATER_GROUP, shape.topk) {
                rarely_reached();
                if choice % 32 == 0 {
                    let this = Self { plan: plan.fresh(), ..*self };
                    term = this.term(token, choice + warp.member(), None)?;
                    if piece == 0 {
                        later_lost = this.report(token, choice, term, later_lost)?;
                    }
                }
                sum = TermGroup::<LATER_GROUP>::of(warp, term, choice)?.add_to(sum, at)?;
            }
            chunk::store_in_row(sums, at, Chunk::narrow(sum))?;
        }
        // Of the warps that share a token, the one with its first piece reports on it.
        if run.first_piece == 0 {
            self.report(token, 0, term, later_lost)?;
        }
        Ok(())
    }

    /// The calling warp records which of a token's terms from `first_choice` on are missing: for the caller, or for
    /// the token's owner. It returns their number, plus those that were `lost` before.
    #[inline(always)]
    fn report(
        &self,
        token: usize,
        first_choice: usize,
        term: Term,
        lost: u32,
    ) -> Result<u32, Fatal> {
        let plan = &self.plan;
        let warp = plan.gin.warp();
        let lost = lost + warp.ballot(term.is_lost).count_ones();
        if self.is_forwarding {
            let served = plan.area(plan.shape.served_out)?.chunk(token, plan.shape.topk)?;
            chunk::store(*served, first_choice + warp.member(), u8::from(!term.row.is_empty()))?;
        } else if warp.member() == 0 {
            self.lost.store(token, lost)?;
        }
        Ok(lost)
    }

    /// The term of a token's `choice`, which may be beyond its last.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn term(&self, token: usize, choice: usize, assumed: Option<u32>) -> Result<Term, Fatal> {
        let plan = &self.plan;
        let shape = &plan.shape;
        let nothing = Term { row: (*self.outputs).slice(..0)?, weight: 0.0, is_lost: false };
        let lost = Term { is_lost: true, ..nothing };
        if choice >= shape.topk {
            return Ok(nothing);
        }
        let mut weights = self.weights;
        if self.is_forwarding {
            if plan.sender(divide(token, shape.tokens).0)?.is_none() {
                return Ok(nothing);
            }
            weights = *plan.area(shape.weights_in)?;
        } else if weights.is_empty() {
            weights = *plan.area(shape.weights_out)?;
        }
        let routes = plan.routes_of(self.routes, self.is_forwarding)?;
        let first_choice = row_start(token as u32, shape.topk);
        let index = first_choice + choice;
        let mut route = routes.load(index)?;
        let mut term = Term { weight: weights.load(index)?, ..nothing };
        let mut first = index;
        if route.kind == kind::REPEAT {
            rarely_reached();
            first = first_choice + route.row as usize;
            route = routes.load(first)?;
        }
        let is_masked = assumed.is_none() && plan.peers.load(route.member as usize)?.is_masked != 0;
        let chunks = (shape.pitch / VALUES) as u32 as usize;
        let mut returned_row = first;
        match route.kind {
            kind::NOTHING => return Ok(nothing),
            _ if route.kind == kind::LOST || is_masked => return Ok(lost),
            _ if route.kind == kind::ROW || !plan.has_network => {
                let its_place = match assumed {
                    Some(place) => place,
                    None => plan.notice_data(message::OUTPUTS_READY, route.member as usize)?,
                };
                if its_place == place::IN_PLACE {
                    let start = row_start(route.row, chunks);
                    let row = plan.view(route.rank, self.outputs.slice(start..start + chunks)?)?;
                    return Ok(Term { row, ..term });
                } else if route.member as usize == shape.member
                    && plan.program.has(input::KEEPS_OWN_OUTPUTS)
                {
                    let mut row = route.row as usize;
                    if assumed.is_none() && plan.had_masked()? {
                        row = plan.place_of(row, plan.round()?)?;
                    }
                    return Ok(Term { row: self.private.chunk(row, shape.pitch)?.cast()?, ..term });
                } else if its_place == place::WITHHELD {
                    return Ok(lost);
                }
            }
            _ => {
                let link = plan.peers.load(route.member as usize)?.link as usize;
                let served = plan.area::<u8>(shape.served_in)?.chunk(link, shape.choices())?;
                term.is_lost = served.load(first)? == 0;
                // In prefill, one row has a whole node's sum, and belongs to its first choice.
                if shape.is_prefill != 0 && route.kind == kind::FORWARDED && first == index {
                    returned_row = link * shape.tokens + token;
                    term.weight = 1.0;
                } else if shape.is_prefill != 0 || term.is_lost {
                    return Ok(Term { weight: 0.0, ..term });
                }
            }
        }
        Ok(Term { row: *plan.area(shape.returns)?.chunk(returned_row, chunks)?, ..term })
    }
}

/// Consecutive terms of a token, of which each lane has a copy.
#[derive(Clone, Copy)]
struct TermGroup<const N: usize> {
    rows: [Buffer<Chunk>; N],
    weights: [f32; N],
}

impl<const N: usize> TermGroup<N> {
    /// The whole warp calls this, and gets the terms of its lanes from `first_lane` on, modulo 32.
    #[inline(always)]
    fn of(warp: Warp, own: Term, first_lane: usize) -> Result<Self, Fatal> {
        let (rows, weights) = warp.gather_buffers(own.row, own.weight, first_lane)?;
        Ok(Self { rows, weights })
    }

    /// Adds chunk `at` of each row to `sum`, in order.
    #[inline(always)]
    fn add_to(&self, mut sum: [f32; VALUES], at: usize) -> Result<[f32; VALUES], Fatal> {
        // The compiler would not unroll loops here, and the arrays would then not be registers.
        let mut chunks = [Chunk::default(); N];
        macro_rules! add {
            ($($term:literal)+) => {{
                $(if let (Some(chunk), Some(&row)) = (chunks.get_mut($term), self.rows.get($term)) {
                    *chunk = chunk::load(row, at)?;
                })+
                // All the loads are under way before the first is used.
                keep_order();
                $(if let (Some(&chunk), Some(&weight)) = (chunks.get($term), self.weights.get($term)) {
                    sum = add(sum, weight, chunk);
                })+
            }};
        }
        add!(0 1 2 3 4 5 6 7);
        Ok(sum)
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
