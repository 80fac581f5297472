//! The combine kernels. The first stage sends the `outputs` that their tokens' owners cannot read, and the
//! second makes the `sums`: for this rank's own tokens, or in prefill for those that it forwards.
//!
//! Among direct members, a launch with no first stage is usually *quick*: it has no leader, and each block
//! looks for the members' notices by itself while its warps find their rows.

use crate::launch::{Access, Stage, note};
use crate::messages::message;
use crate::outputs::{Outputs, place};
use crate::plan::{KernelPlan, Peer, Program, Shape, every, rarely_reached, work};
use crate::route::Route;
use crate::segments::Segments;
use crate::shares::Shares;
use crate::state::phase;
use crate::sums::Sums;
use gin_device::prelude::*;

/// What the control warp of a quick launch has found.
mod found {
    /// The launch is unusual, and must go the long way.
    pub const NOTHING: u32 = 0;
    /// Each member's outputs are in place.
    pub const IN_PLACE: u32 = 1;
    /// Each member's notice has come, but some outputs are elsewhere.
    pub const ELSEWHERE: u32 = 2;
    pub const LATE_MEMBER: u32 = 3;
}

macro_rules! entry {
    ($name:ident, network: $has_network:literal) => {
        /// The second stage's shares are counted in `SUM_PIECE`s. The first stage also keeps the weights of the
        /// program's tokens in the staging window, for forwarders and for a later launch with no `weights`.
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
            let sums =
                Sums { plan, is_forwarding, weights, routes, outputs: outputs.cast()?, sums, lost };
            run(&sums, Segments { counts, offsets }, origins, private_outputs)
        }
    };
}

entry!(moe_combine, network: true);
entry!(moe_combine_direct, network: false);

#[inline(always)]
fn run(
    sums: &Sums,
    segments: Segments,
    origins: Buffer<[u32; 2]>,
    private: Buffer<Bf16>,
) -> Result<(), Fatal> {
    let plan = &sums.plan;
    let program = &plan.program;
    plan.check_sizes()?;
    // If a wait may mask a member, only a leader makes it, so that all blocks agree.
    let is_quick = !plan.has_network
        && program.work & !work::SENDS == work::RECEIVES | work::SECOND_STAGE
        && plan.shape.masks_failures == 0;
    let mut has_the_rest = false;
    if is_quick {
        match run_quickly(sums)? {
            Quick::Done => return Ok(()),
            Quick::HasTheRest => has_the_rest = true,
            Quick::Unusual => {}
        }
        rarely_reached();
    } else {
        plan.enter(if program.does(work::FIRST_STAGE) { Access::Peers } else { Access::Local })?;
    }
    if !plan.is_in_step()? {
        return Ok(());
    }

    let plan = &plan.fresh();
    let shared = sums.outputs.cast()?;
    let outputs = Outputs { segments, origins, private, shared };
    let mut is_leader = has_the_rest || plan.was_first()?;
    if program.does(work::FIRST_STAGE) {
        is_leader = send_outputs(plan, &outputs, sums.weights)?;
    }
    if is_leader {
        lead(plan, &outputs, program.does(work::SENDS) && !has_the_rest)?;
    }

    let mut is_last = is_leader;
    if program.does(work::SECOND_STAGE) {
        let mut shares = if has_the_rest {
            Shares::the_rest(Stage::Second)
        } else if program.does(work::RECEIVES) {
            plan.pass_gate(Stage::Second, is_leader)?
        } else {
            Shares::at_once(Stage::Second)
        };
        while let Some(share) = shares.next(plan)? {
            sums.sum_pieces(sums.pieces_of_warp(share), None)?;
        }
        is_last = shares.was_last();
    }
    if is_last { plan.advance() } else { Ok(()) }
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

/// The leader tells the members of this rank's outputs if it `sends`, and waits for theirs.
#[inline(always)]
fn lead(plan: &KernelPlan, outputs: &Outputs, sends: bool) -> Result<(), Fatal> {
    let program = &plan.program;
    // In decode, remote members get their outputs and then a message of their own.
    let messages = 1 + usize::from(plan.has_network);
    let message = |turn| if turn == 0 { message::OUTPUTS_READY } else { message::RETURNED };
    if sends {
        if !plan.is_usual()? {
            rarely_reached();
            plan.meet_members(false)?;
            plan.restore_outputs(outputs.segments, *outputs.shared)?;
        }
        let place = outputs.place(plan)?;
        for turn in every(0, 1, messages) {
            plan.send(message(turn), 1, place)?;
        }
    }
    if program.does(work::FIRST_STAGE) {
        plan.stop_writing(sends)?;
    }
    for turn in every(0, 1, if program.does(work::RECEIVES) { messages } else { 0 }) {
        plan.wait(message(turn), 1)?;
    }
    Ok(())
}

/// How a block ends a quick launch.
enum Quick {
    Done,
    /// It was the last to finish, but some blocks have left their shares.
    HasTheRest,
    /// It has only entered the launch.
    Unusual,
}

#[inline(always)]
fn run_quickly(sums: &Sums) -> Result<Quick, Fatal> {
    let plan = &sums.plan;
    let block = plan.gin.block();
    if plan.is_in_control_warp() {
        let found = exchange_notices(plan)?;
        if plan.is_keeper() {
            plan.header()?.store(note::FOUND, found.into())?;
        }
    }
    let pieces = sums.pieces_of_warp(block.index());
    let term = sums.first_term(&pieces, true)?;
    block.sync()?;

    let found = plan.note(note::FOUND)?;
    let is_last = if found == found::NOTHING {
        return Ok(Quick::Unusual);
    } else if found == found::LATE_MEMBER {
        plan.leave_share(Stage::Second)?
    } else {
        // Nothing depends on the sums, so the count overlaps with them.
        plan.count_block(Stage::Second, 1, Ordering::Relaxed)?;
        sums.sum_pieces(pieces, (found == found::IN_PLACE).then_some(term))?;
        plan.was_last()?
    };
    if !is_last {
        return Ok(Quick::Done);
    } else if plan.has_any_left()? {
        return Ok(Quick::HasTheRest);
    }
    plan.advance()?;
    Ok(Quick::Done)
}

/// The control warp enters a quick launch, sends the rank's notices if its block is the first, and looks for the
/// members'. It returns what it has `found`.
#[inline(always)]
fn exchange_notices(plan: &KernelPlan) -> Result<u32, Fatal> {
    let warp = plan.gin.warp();
    let entry = plan.take_ticket(Access::Local)?;
    let mut notice = None;
    if warp.member() < plan.shape.members {
        notice = plan.notice_for(message::OUTPUTS_READY, plan.peer(warp.member())?)?;
    }
    plan.fill_header(entry)?;
    if !plan.is_usual()? {
        return Ok(found::NOTHING);
    }

    // Earlier kernels wrote the outputs, so a GPU needs no fence. Partner: the acquire in `try_for_notice`.
    let order = if cfg!(target_arch = "nvptx64") { Ordering::Relaxed } else { Ordering::Release };
    if plan.program.does(work::SENDS) && plan.was_first()? {
        for member in every(warp.member(), 32, plan.shape.members) {
            if member >= 32 {
                rarely_reached();
                notice = plan.notice_for(message::OUTPUTS_READY, plan.peer(member)?)?;
            }
            if let Some(word) = notice {
                word.store(plan.notice_with(place::IN_PLACE)?, order);
            }
        }
    }
    let mut is_late = false;
    let mut is_elsewhere = false;
    for member in every(warp.member(), 32, plan.shape.members) {
        let place = plan.try_for_notice(message::OUTPUTS_READY, member)?;
        is_late |= place.is_none();
        is_elsewhere |= place != Some(place::IN_PLACE);
    }
    Ok(if warp.ballot(is_elsewhere) == 0 {
        found::IN_PLACE
    } else if warp.ballot(is_late) == 0 {
        found::ELSEWHERE
    } else {
        found::LATE_MEMBER
    })
}
