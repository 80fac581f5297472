//! The sums of a combine, for which each token is divided into *runs* of pieces, and a warp sums a run at a time.

use crate::chunk::{self, Chunk, VALUES};
use crate::divisor::divide;
use crate::indices::{every, row_start};
use crate::messages::message;
use crate::outputs::place;
use crate::plan::{KernelPlan, NONE, Peer, Runs, SUM_PIECE, input};
use crate::route::{Route, any_route, kind};
use crate::terms::{GROUP, Term, TermGroup, status};
use crate::unfenced;
use gin_device::collective::{opaque, rarely_reached};
use gin_device::prelude::*;

/// Consecutive pieces of one token, with all that a warp needs to sum up to 32 of their terms.
#[derive(Clone, Copy)]
pub(crate) struct Run {
    token: u32,
    first_choice: u32,
    /// Of the warps that share a token, the one with its first piece reports on it.
    reports: bool,
    next_piece: u32,
    end_piece: u32,
    sums: Buffer<Bf16>,
    /// The calling lane's, among the 32 from `first_choice` on.
    term: Term,
    first_group: TermGroup,
}

/// What a token's earlier terms have come to. Where a token has more than 32, the host makes each run one piece.
#[derive(Clone, Copy, Default)]
pub(crate) struct Partial {
    sum: [f32; VALUES],
    lost: u32,
    /// The sum has stopped at this piece, whose unfenced outputs have not all come.
    pub late_piece: Option<u32>,
}

/// The arguments of the sums.
#[derive(Clone, Copy)]
pub(crate) struct Sums {
    pub plan: KernelPlan,
    /// Whether they are for the tokens in the inboxes.
    pub is_forwarding: bool,
    /// Whether outputs may be unfenced. A token then has at most `GROUP` choices.
    pub has_unfenced: bool,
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
    /// See [`KernelPlan::fresh`].
    #[inline(always)]
    pub(crate) fn fresh(&self) -> Self {
        Self { plan: self.plan.fresh(), ..*self }
    }

    #[inline(always)]
    fn runs(&self) -> Runs {
        let program = &self.plan.program;
        if self.is_forwarding { program.forwarded_runs } else { program.own_runs }
    }

    /// The launch's threads store the weights of the program's tokens in the staging window.
    #[inline(always)]
    pub(crate) fn keep_weights(&self) -> Result<(), Fatal> {
        let KernelPlan { gin, shape, program, .. } = &self.plan;
        let thread = gin.thread();
        for at in every(thread.index(), thread.count(), program.count as usize * shape.topk) {
            let weight = match program.has(input::UNWEIGHTED) {
                true => unit_weight(self.routes.load(at)?),
                false => self.weights.load(at)?,
            };
            self.plan.area(shape.weights_out)?.store(at, weight)?;
        }
        Ok(())
    }

    /// A forwarder's block sends back the sums of its `share`, but for tokens that have no expert in this node.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(crate) fn return_sums(&self, share: usize) -> Result<(), Fatal> {
        let plan = &self.plan;
        let shape = &plan.shape;
        let block = plan.gin.block();
        let tokens = self.runs().split.share(share);
        block.sync()?;
        for index in every(tokens.start + block.member(), block.size(), tokens.end) {
            let (inbox, token) = divide(index, shape.tokens);
            let Some((_, Peer { rank, its_link, .. })) = plan.sender(inbox)? else { continue };
            let routes = plan.routes_of(self.routes, true)?.chunk(index, shape.topk)?;
            if any_route(routes, |kind| kind != kind::NOTHING)? {
                let place = its_link as usize * shape.tokens + token;
                let to = plan.area::<Bf16>(shape.returns)?.chunk(place, shape.pitch)?;
                let from = plan.area(shape.sums_out)?.chunk(index, shape.pitch)?;
                // The signal that follows the rows reports their loss, unless the plan masks failures.
                let gin = plan.context_for(rank)?.best_effort();
                gin.put(gin.thread(), rank as usize, to, from)?;
            }
        }
        Ok(())
    }

    /// The calling warp sums its runs of a `share`.
    #[inline(always)]
    pub(crate) fn sum_share(&self, share: usize) -> Result<(), Fatal> {
        let plan = &self.plan;
        let mut runs = self.runs().split.share(share);
        if self.is_forwarding {
            let per_token = self.runs().per_token.get();
            runs = runs.start * per_token..runs.end * per_token;
        }
        let first = runs.start + plan.gin.warp().index_in_block();
        for run in every(first, plan.shape.warps.get(), runs.end) {
            if self.has_unfenced {
                self.fresh().sum_when_pushed(run, 0)?;
                continue;
            }
            let mut partial = Partial::default();
            for first_choice in every(0, 32, plan.shape.topk) {
                let this = self.fresh();
                partial = this.sum(this.prepare(run, first_choice, None)?, partial)?;
            }
        }
        Ok(())
    }

    /// The calling warp sums run number `index`, but for the pieces before `first_piece`, however long its unfenced
    /// outputs take. Its token has at most 32 choices, and the members' notices have come.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(crate) fn sum_when_pushed(&self, index: usize, first_piece: u32) -> Result<(), Fatal> {
        if self.has_unfenced {
            self.await_unfenced(index, first_piece)?;
        }
        let run = self.fresh().prepare(opaque(index as u64) as usize, 0, None)?;
        let run = Run { next_piece: run.next_piece.max(first_piece), ..run };
        self.sum(run, Partial::default()).map(drop)
    }

    /// The calling warp waits for the unfenced outputs of run number `index`, but for those before `first_piece`.
    /// `sum` cannot do that, since a wait with a deadline needs most of a thread's registers.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn await_unfenced(&self, index: usize, first_piece: u32) -> Result<(), Fatal> {
        let plan = &self.plan;
        let warp = plan.gin.warp();
        for choice in every(0, 1, plan.shape.topk) {
            let this = self.fresh();
            let pieces = this.runs().pieces as usize;
            let (token, run) = this.runs().per_token.divide(opaque(index as u64) as usize);
            let Term { row, pusher, .. } = this.term(token, choice, None)?;
            let end = if pusher == NONE { 0 } else { row.len().min(32 * (run + 1) * pieces) };
            let row = row.slice(..end)?;
            let first = 32 * (run * pieces).max(first_piece as usize) + warp.member();
            for at in every(first, 32, row.len()) {
                unfenced::wait(plan.gin, pusher, row, at)?;
            }
        }
        Ok(warp.sync()?)
    }

    /// The calling warp prepares 32 terms of run number `index`, from `first_choice` on.
    /// If a place is `assumed` for all members' outputs, their
    /// notices need not have come, but none of them may be masked.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(crate) fn prepare(
        &self,
        index: usize,
        first_choice: usize,
        assumed: Option<u32>,
    ) -> Result<Run, Fatal> {
        let plan = &self.plan;
        let shape = &plan.shape;
        let warp = plan.gin.warp();
        let (token, run) = self.runs().per_token.divide(index);
        let first_piece = run as u32 * self.runs().pieces;
        let term = self.term(token, first_choice + warp.member(), assumed)?;
        let sums = match self.is_forwarding {
            true => *plan.area(shape.sums_out)?.chunk(token, shape.pitch)?,
            false if self.sums.is_empty() => self.sums,
            false => {
                let start = row_start(token as u32, shape.hidden);
                self.sums.slice(start..start + shape.hidden as u32 as usize)?
            }
        };
        Ok(Run {
            token: token as u32,
            first_choice: first_choice as u32,
            reports: first_piece == 0,
            next_piece: first_piece,
            end_piece: (shape.sum_pieces as u32).min(first_piece + self.runs().pieces),
            sums,
            term,
            first_group: TermGroup::of(warp, term, 0)?,
        })
    }

    /// The calling warp adds a run's terms to the `partial` sum, and stores the result.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(crate) fn sum(&self, run: Run, mut partial: Partial) -> Result<Partial, Fatal> {
        let Run { sums, term, first_group, .. } = run;
        let warp = self.plan.gin.warp();
        let terms = (self.plan.shape.topk as u32 - run.first_choice).min(32);
        // A forwarder only reports on a token that has no expert in its node.
        let is_unused = self.is_forwarding
            && self.plan.shape.topk <= 32
            && warp.ballot(term.status != status::NOTHING) == 0;
        let pieces =
            every(run.next_piece as usize, 1, if is_unused { 0 } else { run.end_piece as usize });
        let places = pieces.map(|piece| {
            (piece as u32 * (SUM_PIECE / VALUES) as u32 + warp.member() as u32) as usize
        });
        let unfenced = if self.has_unfenced { warp.ballot(term.pusher != NONE) } else { 0 };
        if unfenced != 0 {
            for at in places {
                let Some(sum) = first_group.take_unfenced(warp, unfenced, at)? else {
                    rarely_reached();
                    return Ok(Partial { late_piece: Some(at as u32 / 32), ..partial });
                };
                chunk::store_in_row(sums, at, Chunk::narrow(sum))?;
            }
        } else if self.has_unfenced || self.plan.shape.topk <= GROUP {
            for at in places {
                chunk::store_in_row(
                    sums,
                    at,
                    Chunk::narrow(first_group.add_to([0.0; VALUES], at)?),
                )?;
            }
        } else {
            rarely_reached();
            for at in places {
                if run.first_choice == 0 {
                    partial.sum = [0.0; VALUES];
                }
                for lane in every(0, GROUP, terms as usize) {
                    partial.sum = TermGroup::of(warp, term, lane)?.add_to(partial.sum, at)?;
                }
                chunk::store_in_row(sums, at, Chunk::narrow(partial.sum))?;
            }
        }
        if run.reports {
            partial.lost += warp.ballot(term.status == status::LOST).count_ones();
            self.report(&run, partial.lost)?;
        }
        Ok(partial)
    }

    /// The calling warp records which of a run's terms are missing, for the token's owner, or else for the caller
    /// how many of its token's are `lost` so far.
    #[inline(always)]
    fn report(&self, run: &Run, lost: u32) -> Result<(), Fatal> {
        let plan = &self.plan;
        let lane = plan.gin.warp().member();
        if self.is_forwarding {
            let served =
                plan.area(plan.shape.served_out)?.chunk(run.token as usize, plan.shape.topk)?;
            chunk::store(
                *served,
                run.first_choice as usize + lane,
                u8::from(run.term.status == status::SERVED),
            )?;
        } else if lane == 0 {
            self.lost.store(run.token as usize, lost)?;
        }
        Ok(())
    }

    /// The term of a token's `choice`, which may be beyond its last.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn term(&self, token: usize, choice: usize, assumed: Option<u32>) -> Result<Term, Fatal> {
        let plan = &self.plan;
        let shape = &plan.shape;
        let chunks = (shape.pitch / VALUES) as u32 as usize;
        let zeros = *plan.area(shape.zeros)?.slice(..chunks)?;
        let nothing = Term { row: zeros, weight: 0.0, status: status::NOTHING, pusher: NONE };
        let lost = Term { status: status::LOST, ..nothing };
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
        let is_unweighted = plan.program.has(input::UNWEIGHTED) && !self.is_forwarding;
        let weight = if is_unweighted { unit_weight(route) } else { weights.load(index)? };
        let mut term = Term { weight, status: status::SERVED, ..nothing };
        let mut is_counted_already = false;
        let mut first = index;
        if route.kind == kind::REPEAT {
            rarely_reached();
            first = first_choice + route.row as usize;
            route = routes.load(first)?;
            // An unweighted combine adds each row once, even if that is not finite.
            is_counted_already = term.weight == 0.0;
        }
        let is_masked = assumed.is_none() && plan.peers.load(route.member as usize)?.is_masked != 0;
        let with_row =
            |term: Term, row| Ok(if is_counted_already { nothing } else { Term { row, ..term } });
        let first_of_token = (first - first_choice) as u32;
        let mut returned_row =
            shape.return_row(token as u32, first_of_token, route.member) as usize;
        let mut returns = shape.returns;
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
                    return with_row(term, row);
                } else if route.member as usize == shape.member
                    && (assumed.is_some() || !plan.had_masked()?)
                    && plan.program.has(input::KEEPS_OWN_OUTPUTS)
                {
                    let start = row_start(route.row, shape.pitch);
                    let row = self.private.slice(start..start + VALUES * chunks)?.cast()?;
                    return with_row(term, row);
                } else if its_place == place::WITHHELD {
                    return Ok(lost);
                } else if self.has_unfenced && its_place == place::UNFENCED {
                    returns = shape.unfenced_returns;
                    term.pusher = route.rank;
                }
            }
            _ => {
                let link = plan.peers.load(route.member as usize)?.link as usize;
                let served = plan.area::<u8>(shape.served_in)?.chunk(link, shape.choices())?;
                if served.load(first)? == 0 {
                    term.status = status::LOST;
                }
                // In prefill, one row has a whole node's sum, and belongs to its first choice.
                if shape.is_prefill != 0 && route.kind == kind::FORWARDED && first == index {
                    returned_row = link * shape.tokens + token;
                    term.weight = 1.0;
                } else if term.status == status::LOST {
                    return Ok(lost);
                } else if shape.is_prefill != 0 {
                    return Ok(nothing);
                }
            }
        }
        let start = row_start(returned_row as u32, chunks);
        with_row(term, *plan.area(returns)?.slice(start..start + chunks)?)
    }
}

/// The weight with which an unweighted combine adds each row once.
#[inline(always)]
fn unit_weight(route: Route) -> f32 {
    if route.kind == kind::REPEAT { 0.0 } else { 1.0 }
}
