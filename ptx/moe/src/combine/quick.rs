//! The short way through a usual combine among direct members. It has no leader: each block's control warp looks for
//! the members' notices by itself, while the other warps find their rows and push [`unfenced`](crate::unfenced) outputs.

use crate::indices::Share;
use crate::launch::{Access, Stage, note};
use crate::messages::message;
use crate::outputs::Outputs;
use crate::plan::{KernelPlan, work};
use crate::sums::{Partial, Run, Sums};
use gin_device::collective::{launch_dependents, rarely_reached};
use gin_device::prelude::*;

/// What the control warp has found.
mod found {
    /// The launch is unusual, and must go the long way.
    pub const NOTHING: u32 = 0;
    /// Each member's outputs are where this rank's are.
    pub const AS_ASSUMED: u32 = 1;
    /// Each member's notice has come, but some outputs are elsewhere.
    pub const ELSEWHERE: u32 = 2;
    pub const LATE_MEMBER: u32 = 3;
}

/// How a block ends the short way.
pub(super) enum Quick {
    Done,
    /// It has been counted, and goes on to the shares that others have left.
    SharesWereLeft {
        was_last: bool,
    },
    /// It has done nothing but enter the launch.
    Unusual,
}

/// The members fit in a warp, as do a token's choices, and no warp has more than one run. A launch with a first
/// stage has been entered already. It now `pushes` its outputs, unless it has sent them with a fence.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
pub(super) fn run(sums: &Sums, outputs: &Outputs, pushes: bool) -> Result<Quick, Fatal> {
    let plan = &sums.plan.if_usual();
    let block = plan.gin.block();
    let assumed = plan.program.place;
    let is_control = plan.is_in_control_warp();
    if is_control && !plan.program.does(work::FIRST_STAGE) {
        enter(plan, false)?;
    } else if pushes && !is_control {
        // The last warps take the first tiles, since the first warps have runs.
        let warp = plan.thread_from_end() / 32 - 1;
        let count = (plan.shape.warps.get() - 1) * block.count();
        let share = Share { index: warp * block.count() + block.index(), count };
        outputs.push_unfenced(&plan.fresh(), share)?;
    }
    if pushes && !plan.program.does(work::RECEIVES) {
        sums.fresh().keep_weights()?;
    }
    if is_control {
        look_for_notices(plan)?;
    }
    let runs = plan.program.own_runs.split.share(block.index());
    let index = runs.start + plan.gin.warp().index_in_block();
    let run = if index < runs.end { Some(sums.prepare(index, 0, Some(assumed))?) } else { None };
    block.sync()?;

    let found = plan.note(note::FOUND)?;
    let was_last = if found == found::NOTHING {
        return Ok(Quick::Unusual);
    } else if found == found::LATE_MEMBER {
        plan.leave_share(Stage::Last)?
    } else {
        launch_dependents();
        // Nothing depends on the sums, so the count and the end of the launch overlap with them.
        let count = plan.count_block(Stage::Last, 1, Ordering::Relaxed)?;
        if count == Some(block.count() as u32) {
            plan.advance()?;
        }
        if index < runs.end {
            sum(sums, index, run.filter(|_| found == found::AS_ASSUMED))?;
        }
        plan.was_last()?
    };
    let goes_on = plan.has_any_left()? && (was_last || found != found::LATE_MEMBER);
    Ok(if goes_on { Quick::SharesWereLeft { was_last } } else { Quick::Done })
}

/// The block enters a launch that would push its outputs with no fence.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
pub(super) fn enter_to_push(plan: &KernelPlan, outputs: &Outputs) -> Result<(), Fatal> {
    if plan.is_in_control_warp() {
        enter(plan, true)?;
    } else {
        outputs.prefetch(plan)?;
    }
    Ok(plan.gin.block().sync()?)
}

/// The calling warp sums run number `index`, which it may have `prepared`.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
fn sum(sums: &Sums, index: usize, prepared: Option<Run>) -> Result<(), Fatal> {
    let mut late_piece = Some(0);
    if let Some(run) = prepared {
        late_piece = sums.sum(run, Partial::default())?.late_piece;
    }
    if let Some(piece) = late_piece {
        rarely_reached();
        sums.fresh().sum_when_pushed(index, piece)?;
    }
    Ok(())
}

/// The control warp enters the launch. One block's also sends the rank's notices: the first to start, or if the
/// launch `pushes` then the last, so that no member polls for rows that a block has no room to push.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
fn enter(plan: &KernelPlan, pushes: bool) -> Result<(), Fatal> {
    let warp = plan.gin.warp();
    let entry = plan.take_ticket(if pushes { Access::Peers } else { Access::Local })?;
    let mut notice = None;
    if warp.member() < plan.shape.members as u32 as usize {
        notice = plan.notice_for(message::OUTPUTS_READY, plan.peer(warp.member())?)?;
    }
    let is_usual = plan.fill_header(entry)?;
    warp.sync()?;
    let is_sender = if pushes { plan.started_last()? } else { plan.was_first()? };
    if let Some(word) = notice
        && plan.program.does(work::SENDS) & is_usual & is_sender
    {
        // It covers only what earlier kernels did, so a GPU needs no fence. Partner: the acquire in `try_for_notice`.
        let order =
            if cfg!(target_arch = "nvptx64") { Ordering::Relaxed } else { Ordering::Release };
        word.store(plan.notice_with(plan.program.place)?, order);
        // No member that evicts this rank will read unfenced outputs again.
        if pushes && warp.member() == 0 {
            plan.stop_writing(true)?;
        }
    }
    plan.check_ticket(entry)
}

/// The control warp looks for the members' notices, and notes what it has found.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
fn look_for_notices(plan: &KernelPlan) -> Result<(), Fatal> {
    let warp = plan.gin.warp();
    let assumed = plan.program.place;
    let found = if !plan.is_usual()? {
        found::NOTHING
    } else if !plan.program.does(work::RECEIVES) {
        found::AS_ASSUMED
    } else if plan.program.does(work::FIRST_STAGE) && warp.ballot(!plan.have_all_started()?) != 0 {
        // The members may be waiting for rows from a block that has no room to start.
        found::LATE_MEMBER
    } else {
        let mut place = Some(assumed);
        if warp.member() < plan.shape.members as u32 as usize {
            place = plan.try_for_notice(message::OUTPUTS_READY, warp.member())?;
        }
        if warp.ballot(place != Some(assumed)) == 0 {
            found::AS_ASSUMED
        } else if warp.ballot(place.is_none()) == 0 {
            found::ELSEWHERE
        } else {
            found::LATE_MEMBER
        }
    };
    if plan.is_keeper() {
        plan.header()?.store(note::FOUND, found)?;
    }
    Ok(())
}
