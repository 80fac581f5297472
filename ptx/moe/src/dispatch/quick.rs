//! The short way through a usual decode dispatch among direct members.
//!
//! With few tokens, a dispatch takes as long as the longest chain of instructions that its warps run one after
//! another. So this has no loops, and each warp prepares its next step while it would otherwise be waiting. Its
//! steps are those of the long way, which it joins if anything is unusual.

use super::Dispatch;
use crate::ids::Ids;
use crate::launch::{Access, Stage, note};
use crate::messages::message;
use crate::plan::{Area, Program, Shape, input, work};
use crate::route::{Claim, Route, kind};
use crate::shares::Role;
use gin_device::collective::{launch_dependents, rarely_reached};
use gin_device::prelude::*;

/// How far a block has come.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Progress {
    /// It has entered the launch, and sent that many of its batches.
    Entered {
        sent: usize,
    },
    /// It has sent its tokens. If it was the last, it has told the members and leads the rest.
    Sent(Role),
    Done,
}

impl Dispatch {
    /// The same arguments, but the compiler knows what the host has checked before it asks for a quick launch.
    #[inline(always)]
    fn simplified(&self) -> Self {
        let mut this = self.with_whole_chunks();
        let shape = this.plan.if_usual().shape;
        this.plan.shape = Shape {
            is_prefill: 0,
            is_ordered: 0,
            is_by_rank: 0,
            entry_words: 0,
            returns_per_token: shape.topk,
            records_out: Area::default(),
            ..shape
        };
        this.plan.program.input &= !(input::NO_TOKENS | input::SAVED_ROUTING);
        this
    }

    /// A batch's choices fit in a warp, and so do the members. The local experts fit in the block. With an expert
    /// map, no block has a second batch.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(super) fn run_quickly(&self) -> Result<Progress, Fatal> {
        let this = self.simplified();
        let plan = &this.plan;
        let block = plan.gin.block();
        let warp = plan.gin.warp();
        let lane = warp.member();
        let Program { count, batch: most, .. } = plan.program;
        let first = block.index() as u32 * most;
        let batch = this.batch(first as usize, most.min(count.saturating_sub(first)) as usize)?;
        let has_choice = plan.is_in_control_warp() && lane < batch.routes.len();
        let choice = this.choice_of(batch, lane);
        // The warp before the control warp has the fewest pieces to stage. It has a lane for each member.
        let signals = plan.thread_from_end() / 32 == 1 && lane < plan.shape.members as u32 as usize;

        let mut notice = None;
        if plan.is_in_control_warp() {
            let entry = plan.take_ticket(Access::Peers)?;
            if plan.program.has(input::CHOSEN_IDS) {
                rarely_reached();
                if has_choice {
                    let ids = Ids::new(this.ids, plan.program.has(input::WIDE_IDS));
                    plan.fresh().choose(Some(ids), this.weights, choice)?;
                }
                warp.sync()?;
            }
            let route = if has_choice { this.route(choice)? } else { Route::of(kind::NOTHING) };
            let is_usual = plan.fill_header(entry)?;
            let claim = if is_usual { this.claim(choice, route)? } else { Claim::none(route) };
            plan.check_ticket(entry)?;
            if has_choice {
                batch.routes.store(lane, claim.route())?;
            }
        } else {
            if most > 1 {
                this.prefetch_tokens(batch);
            }
            if signals {
                notice = this.fetch_addresses(lane)?;
            }
            this.stage_tokens(batch, plan.shape.warps.get() - 1)?;
        }
        block.sync()?;
        if !plan.is_usual()? {
            return Ok(Progress::Entered { sent: 0 });
        }

        if !plan.program.does(work::RECEIVES) {
            launch_dependents();
        }
        if has_choice {
            this.record(choice, batch.routes.load(lane)?)?;
            this.pass_on(batch, lane)?;
        }
        this.write_rows(batch)?;
        block.sync()?;
        if block.count() as u32 * most < count {
            return Ok(Progress::Entered { sent: 1 });
        } else if !plan.finish_stage(Stage::First)? {
            let goes_on = plan.program.does(work::COMPLETES_ROWS);
            return Ok(if goes_on { Progress::Sent(Role::Finished) } else { Progress::Done });
        }

        // No member is masked, so each of these lanes has a notice to send.
        if let Some(word) = notice {
            let notice = plan.notice_with(0)?;
            // Partner: the acquire in `try_for_notice`.
            plan.gin.release(plan.gin.thread())?;
            word.store(notice, Ordering::Relaxed);
            if lane == 0 {
                plan.stop_writing(true)?;
            }
        }
        if plan.program.does(work::COMPLETES_ROWS)
            || plan.program.does(work::RECEIVES) && !this.receive_quickly()?
        {
            rarely_reached();
            return Ok(Progress::Sent(Role::Leader));
        }
        plan.advance()?;
        Ok(Progress::Done)
    }

    /// The launch is one block.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(super) fn run_second_half_quickly(&self) -> Result<Progress, Fatal> {
        let this = self.simplified();
        let plan = &this.plan;
        plan.enter(Access::Local)?;
        if !plan.is_usual()? || !this.receive_quickly()? {
            rarely_reached();
            return Ok(Progress::Entered { sent: 0 });
        }
        plan.advance()?;
        Ok(Progress::Done)
    }

    /// Brings the addresses of the windows on `member` into a GPU's L1 cache, where the other warps will look for
    /// them. It returns the word for this rank's notice there.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn fetch_addresses(&self, member: usize) -> Result<Option<gin_device::Atomic<u64>>, Fatal> {
        let plan = &self.plan;
        let gin = plan.gin;
        let peer = plan.peer(member)?;
        let rank = peer.rank as usize;
        let addresses = gin.world().view_or_empty(rank, plan.staging).as_ptr() as u32
            ^ gin.world().view_or_empty(rank, self.rows).as_ptr() as u32
            ^ gin.world().view_or_empty(rank, self.scales).as_ptr() as u32
            ^ gin.world().view_or_empty(rank, self.origins).as_ptr() as u32;
        let notice = plan.notice_for(message::SENT, peer)?;
        // The assembler would drop loads whose values are not used.
        plan.header()?.atomic(note::UNUSED, Scope::Block)?.store(addresses, Ordering::Relaxed);
        Ok(notice)
    }

    /// The block waits for the members' notices, and counts its rows. It returns false instead if one is late.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn receive_quickly(&self) -> Result<bool, Fatal> {
        let segments = self.segments;
        let plan = &self.plan;
        let block = plan.gin.block();
        let warp = plan.gin.warp();
        let mut counter = None;
        if block.member() < segments.counts.len() {
            counter = Some(plan.row_counter(segments, block.member())?);
        }
        if plan.is_in_control_warp() {
            let is_late = warp.member() < plan.shape.members
                && plan.try_for_notice(message::SENT, warp.member())?.is_none();
            let late = warp.ballot(is_late);
            if plan.is_keeper() {
                plan.header()?.store(note::FOUND, late)?;
            }
        }
        block.sync()?;
        if plan.note(note::FOUND)? != 0 {
            return Ok(false);
        }
        launch_dependents();
        if let Some(counter) = counter {
            counter.count(plan)?;
        }
        Ok(true)
    }
}
