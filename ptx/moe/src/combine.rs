//! The combine kernels. The first stage sends the `outputs` that their tokens' owners cannot read, and the
//! second makes the `sums`: for this rank's own tokens, or in prefill for those that it forwards.
//!
//! Among direct members, the second stage is usually *quick*: it has no leader, and each block looks for the
//! members' notices by itself while its warps find their rows.

use crate::chunk::Chunk;
use crate::launch::{Access, Stage, note};
use crate::messages::message;
use crate::outputs::{Outputs, place};
use crate::plan::{KernelPlan, Peer, Program, Shape, work};
use crate::route::Route;
use crate::segments::Segments;
use crate::shares::Shares;
use crate::state::phase;
use crate::sums::{Partial, Sums};
use gin_device::collective::{launch_dependents, rarely_reached};
use gin_device::prelude::*;

/// What the control warp of a quick launch has found.
mod found {
    /// The launch is unusual, and must go the long way.
    pub const NOTHING: u32 = 0;
    /// Each member's outputs are where this rank's are.
    pub const AS_ASSUMED: u32 = 1;
    /// Each member's notice has come, but some outputs are elsewhere.
    pub const ELSEWHERE: u32 = 2;
    pub const LATE_MEMBER: u32 = 3;
}

macro_rules! entry {
    ($name:ident, network: $has_network:literal, threads: $threads:tt) => {
        /// The second stage's shares are counted in runs. The first stage also keeps the weights of the
        /// program's tokens in the staging window, for forwarders and for a later launch with no `weights`.
        #[kernel(max_threads = $threads)]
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
            outputs: Window<u8>,
            sums: Buffer<Bf16>,
            lost: Buffer<u32>,
            private_outputs: Buffer<Bf16>,
            counts: Buffer<u32>,
            offsets: Buffer<u32>,
            origins: Buffer<[u32; 2]>,
        ) -> Result<(), Fatal> {
            let has_network = $has_network;
            let gin = if has_network { gin } else { gin.direct_only() };
            let plan = KernelPlan {
                gin: KernelPlan::signalling(gin, shape.masks_failures != 0),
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
            // A window of the application's may have any length.
            let outputs = outputs.slice(..outputs.len() & !(size_of::<Chunk>() - 1))?.cast()?;
            let private = private_outputs;
            let sums = Sums { plan, is_forwarding, weights, routes, outputs, private, sums, lost };
            run(&sums, Segments { counts, offsets }, origins)
        }
    };
}

// The network's code needs more registers, and so leaves room for fewer threads.
entry!(moe_combine, network: true, threads: 384);
entry!(moe_combine_direct, network: false, threads: 512);

#[cfg_attr(target_arch = "nvptx64", inline(always))]
fn run(sums: &Sums, segments: Segments, origins: Buffer<[u32; 2]>) -> Result<(), Fatal> {
    let plan = &sums.plan;
    let program = &plan.program;
    plan.check_sizes()?;
    let is_quick = !plan.has_network && program.does(work::QUICK);
    let has_first_stage = program.does(work::FIRST_STAGE);
    let outputs =
        Outputs { segments, origins, private: sums.private, shared: sums.outputs.cast()? };
    let mut is_leader = false;
    if has_first_stage || !is_quick {
        rarely_reached();
        if !plan.enter(if has_first_stage { Access::Peers } else { Access::Local })? {
            return Ok(());
        } else if has_first_stage {
            is_leader = send_outputs(&plan.fresh(), &outputs, sums.weights)?;
        }
        if is_quick && is_leader && plan.is_usual()? {
            plan.send(message::OUTPUTS_READY, 1, outputs.place(plan)?)?;
            stop_writing(plan)?;
        }
    }

    let mut shares = None;
    let mut is_last = false;
    if is_quick {
        match run_quickly(sums)? {
            Quick::Done => return Ok(()),
            Quick::SharesWereLeft { was_last } => {
                shares = Some(Shares::the_rest(Stage::Second));
                is_last = was_last;
            }
            Quick::Unusual if !plan.is_in_step()? => return Ok(()),
            Quick::Unusual => {}
        }
        rarely_reached();
    }

    let plan = &plan.fresh();
    if shares.is_some() {
        is_leader = is_last;
    } else if !has_first_stage {
        is_leader = plan.was_first()?;
    }
    if is_leader {
        lead(plan, &outputs, shares.is_none())?;
    }
    if !program.does(work::SECOND_STAGE) {
        return if is_leader { plan.advance() } else { Ok(()) };
    }

    let is_counted = shares.is_some();
    let mut shares = match shares {
        Some(shares) => shares,
        None if program.does(work::RECEIVES) => plan.pass_gate(Stage::Second, is_leader)?,
        None => Shares::at_once(Stage::Second),
    };
    while let Some(share) = shares.next(plan)? {
        sums.sum_share(share)?;
    }
    if is_last || !is_counted && shares.was_last() { plan.advance() } else { Ok(()) }
}

/// The first stage. It returns whether the block was the last to finish.
#[inline(always)]
fn send_outputs(plan: &KernelPlan, outputs: &Outputs, weights: Buffer<f32>) -> Result<bool, Fatal> {
    let KernelPlan { gin, shape, program, .. } = plan;
    outputs.send(plan)?;
    let weights_out = plan.area(shape.weights_out)?;
    for at in gin.thread().grid_stride(program.count as usize * shape.topk) {
        weights_out.store(at, weights.load(at)?)?;
    }
    gin.block().sync()?;
    plan.finish_stage(Stage::First)
}

/// The leader tells the members of this rank's outputs, if it `may_send`, and waits for theirs.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
fn lead(plan: &KernelPlan, outputs: &Outputs, may_send: bool) -> Result<(), Fatal> {
    let program = &plan.program;
    if may_send && program.does(work::SENDS) {
        if !plan.is_usual()? {
            rarely_reached();
            plan.meet_members(false)?;
            plan.restore_outputs(outputs.segments, *outputs.shared)?;
        }
        let place = outputs.place(plan)?;
        plan.send(message::OUTPUTS_READY, 1, place)?;
        // In decode, remote members get their outputs and then a message of their own.
        if plan.has_network {
            plan.send(message::RETURNED, 1, 0)?;
        }
    }
    if may_send && program.does(work::FIRST_STAGE) {
        stop_writing(plan)?;
    }
    if program.does(work::RECEIVES) {
        plan.wait(message::OUTPUTS_READY, 1)?;
        if plan.has_network {
            plan.wait(message::RETURNED, 1)?;
        }
    }
    Ok(())
}

#[inline(always)]
fn stop_writing(plan: &KernelPlan) -> Result<(), Fatal> {
    if plan.gin.block().member() == 0 {
        plan.stop_writing(plan.program.does(work::SENDS))?;
    }
    Ok(())
}

/// How a block ends a quick second stage.
enum Quick {
    Done,
    /// It has been counted, and goes on to the shares that others have left.
    SharesWereLeft {
        was_last: bool,
    },
    /// It has done nothing but enter the launch.
    Unusual,
}

/// The members fit in a warp, as do a token's choices, and no warp has more than one run. A launch with a first stage has been entered already.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
fn run_quickly(sums: &Sums) -> Result<Quick, Fatal> {
    let plan = &sums.plan.if_usual();
    let block = plan.gin.block();
    let assumed =
        if plan.program.does(work::FIRST_STAGE) { place::PUSHED } else { place::IN_PLACE };
    if plan.is_in_control_warp() {
        let found = exchange_notices(plan, assumed)?;
        if plan.is_keeper() {
            plan.header()?.store(note::FOUND, found)?;
        }
    }
    let runs = plan.program.split.share(block.index());
    let index = runs.start + plan.gin.warp().index_in_block();
    let run = if index < runs.end { Some(sums.prepare(index, 0, Some(assumed))?) } else { None };
    block.sync()?;

    let found = plan.note(note::FOUND)?;
    let was_last = if found == found::NOTHING {
        return Ok(Quick::Unusual);
    } else if found == found::LATE_MEMBER {
        plan.leave_share(Stage::Second)?
    } else {
        launch_dependents();
        // Nothing depends on the sums, so the count and the end of the launch overlap with them.
        let count = plan.count_block(Stage::Second, 1, Ordering::Relaxed)?;
        if count == Some(block.count() as u32) {
            plan.advance()?;
        }
        if let Some(mut run) = run {
            if found != found::AS_ASSUMED {
                rarely_reached();
                run = Sums { plan: sums.plan.fresh(), ..*sums }.prepare(index, 0, None)?;
            }
            sums.sum(run, Partial::default())?;
        }
        plan.was_last()?
    };
    let goes_on = plan.has_any_left()? && (was_last || found != found::LATE_MEMBER);
    Ok(if goes_on { Quick::SharesWereLeft { was_last } } else { Quick::Done })
}

/// The control warp looks for the members' notices, and returns what it has `found`. With no first stage, it
/// first enters the launch, and sends the rank's own notices if its block is the first.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
fn exchange_notices(plan: &KernelPlan, assumed: u32) -> Result<u32, Fatal> {
    let warp = plan.gin.warp();
    let has_member = warp.member() < plan.shape.members as u32 as usize;
    let mut is_in_the_way = false;
    if plan.program.does(work::FIRST_STAGE) {
        // The members may be waiting for rows from a block that has no room to start.
        is_in_the_way = warp.ballot(!plan.have_all_started()?) != 0;
    } else {
        let entry = plan.take_ticket(Access::Local)?;
        let mut notice = None;
        if has_member {
            notice = plan.notice_for(message::OUTPUTS_READY, plan.peer(warp.member())?)?;
        }
        let is_usual = plan.fill_header(entry)?;
        warp.sync()?;
        if let Some(word) = notice
            && plan.program.does(work::SENDS) & is_usual & plan.was_first()?
        {
            // Earlier kernels wrote the outputs, so a GPU needs no fence. Partner: the acquire in `try_for_notice`.
            let order =
                if cfg!(target_arch = "nvptx64") { Ordering::Relaxed } else { Ordering::Release };
            word.store(plan.notice_with(place::IN_PLACE)?, order);
        }
        plan.check_ticket(entry)?;
    }
    if !plan.is_usual()? {
        return Ok(found::NOTHING);
    } else if is_in_the_way {
        return Ok(found::LATE_MEMBER);
    }

    let mut place = Some(assumed);
    if has_member {
        place = plan.try_for_notice(message::OUTPUTS_READY, warp.member())?;
    }
    Ok(if warp.ballot(place != Some(assumed)) == 0 {
        found::AS_ASSUMED
    } else if warp.ballot(place.is_none()) == 0 {
        found::ELSEWHERE
    } else {
        found::LATE_MEMBER
    })
}
