//! The combine kernels. A launch goes through these steps, and skips those that its plan, its outputs or its half of
//! the call does not have.
//!
//! | Who | Does |
//! |---|---|
//! | All blocks | Send the outputs that their tokens' owners cannot read |
//! | The leader | Tells the members, and waits for them |
//! | All blocks | In prefill across nodes, sum the node's outputs for the tokens in the inboxes, and send those back |
//! | The leader | Tells their owners, and waits for this rank's forwarders |
//! | All blocks | Sum the outputs for this rank's own tokens |

mod quick;

use crate::chunk::Chunk;
use crate::entry::plan_kernel;
use crate::launch::{Access, Stage};
use crate::messages::message;
use crate::outputs::{Outputs, place};
use crate::plan::{KernelPlan, work};
use crate::route::Route;
use crate::segments::Segments;
use crate::shares::{Role, Shares};
use crate::sums::Sums;
use gin_device::collective::rarely_reached;
use gin_device::prelude::*;
use quick::Quick;

macro_rules! entry {
    ($name:ident, network: $has_network:literal, unfenced: $has_unfenced:literal, threads: $threads:tt) => {
        plan_kernel! {
            /// The first stage also keeps the weights of the program's tokens in the staging window, for forwarders
            /// and for a later launch with no `weights`. If `sums` is empty, they are discarded.
            $name(network: $has_network, threads: $threads)
            |plan,
                weights: Buffer<f32>,
                routes: Buffer<Route>,
                outputs: Window<u8>,
                sums: Buffer<Bf16>,
                lost: Buffer<u32>,
                private: Buffer<Bf16>,
                counts: Buffer<u32>,
                offsets: Buffer<u32>,
            | {
                // A window of the application's may have any length.
                let outputs = outputs.slice(..outputs.len() & !(size_of::<Chunk>() - 1))?.cast()?;
                let sums = Sums {
                    plan,
                    is_forwarding: false,
                    has_unfenced: $has_unfenced,
                    weights,
                    routes,
                    outputs,
                    private,
                    sums,
                    lost,
                };
                let segments = Segments { counts, offsets };
                run(&sums, &Outputs { segments, private, shared: outputs.cast()? })
            }
        }
    };
}

// The network's code needs more registers, and so leaves room for fewer threads.
entry!(moe_combine, network: true, unfenced: false, threads: 384);
entry!(moe_combine_direct, network: false, unfenced: false, threads: 512);
// One kernel has too few registers for both unfenced outputs and tokens with many choices.
entry!(moe_combine_unfenced, network: false, unfenced: true, threads: 512);

#[cfg_attr(target_arch = "nvptx64", inline(always))]
fn run(sums: &Sums, outputs: &Outputs) -> Result<(), Fatal> {
    let plan = &sums.plan;
    let program = &plan.program;
    plan.check_sizes()?;
    let is_quick = !plan.has_network && program.does(work::QUICK);
    let has_first_stage = program.does(work::FIRST_STAGE);
    let is_unfenced = sums.has_unfenced && has_first_stage && program.place == place::UNFENCED;
    if is_unfenced {
        quick::enter_to_push(&plan.if_usual(), outputs)?;
    }
    let pushes_quickly = is_unfenced && plan.is_usual()?;
    let mut role = Role::Follower;
    if has_first_stage && !pushes_quickly || !is_quick {
        rarely_reached();
        if !is_unfenced {
            plan.enter(if has_first_stage { Access::Peers } else { Access::Local })?;
        }
        if !plan.is_in_step()? {
            return Ok(());
        } else if has_first_stage {
            role = send_outputs(&sums.fresh(), outputs)?;
        }
        if is_quick && role == Role::Leader && plan.is_usual()? {
            announce_outputs(&plan.fresh(), outputs)?;
        }
    }

    let mut has_been_counted = false;
    if is_quick {
        match quick::run(sums, outputs, pushes_quickly)? {
            Quick::Done => return Ok(()),
            Quick::SharesWereLeft { was_last } => {
                has_been_counted = true;
                role = if was_last { Role::Leader } else { Role::Finished };
            }
            Quick::Unusual if !plan.is_in_step()? => return Ok(()),
            Quick::Unusual => {}
        }
        rarely_reached();
    }

    if !has_been_counted && !has_first_stage {
        role = plan.first_role()?;
    }
    if !has_been_counted && role == Role::Leader && program.does(work::SENDS) {
        if !plan.is_usual()? {
            rarely_reached();
            plan.fresh().compare_masks()?;
            plan.fresh().restore_outputs(outputs.segments, *outputs.shared)?;
        }
        announce_outputs(&plan.fresh(), outputs)?;
    }

    if plan.has_network && plan.shape.is_prefill != 0 && program.does(work::SENDS) {
        role = sum(&Sums { is_forwarding: true, ..sums.fresh() }, role, false)?;
    }
    if program.does(work::RECEIVES) {
        role = sum(&sums.fresh(), role, has_been_counted)?;
    }
    if role == Role::Leader { plan.advance() } else { Ok(()) }
}

/// The first stage.
#[inline(always)]
fn send_outputs(sums: &Sums, outputs: &Outputs) -> Result<Role, Fatal> {
    let plan = &sums.plan;
    outputs.send(plan)?;
    sums.keep_weights()?;
    plan.gin.block().sync()?;
    Ok(if plan.finish_stage(Stage::First)? { Role::Leader } else { Role::Finished })
}

/// The leader tells the members of this rank's outputs.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
fn announce_outputs(plan: &KernelPlan, outputs: &Outputs) -> Result<(), Fatal> {
    plan.send(message::OUTPUTS_READY, 1, outputs.place(plan)?)?;
    // In decode, remote members get their outputs and then a message of their own.
    if plan.has_network && plan.shape.is_prefill == 0 {
        plan.send(message::RETURNED, 1, 0)?;
    }
    if plan.program.does(work::FIRST_STAGE) && plan.gin.block().member() == 0 {
        plan.stop_writing(true)?;
    }
    Ok(())
}

/// The leader waits for the outputs, and the blocks sum them. A block that `has_been_counted` in a quick launch only
/// helps with the shares that others have left.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
fn sum(sums: &Sums, role: Role, has_been_counted: bool) -> Result<Role, Fatal> {
    let plan = &sums.plan;
    let is_forwarding = sums.is_forwarding;
    if role == Role::Leader {
        // In prefill across nodes, the rank has waited for its node when it forwarded.
        if is_forwarding || !plan.has_network || plan.shape.is_prefill == 0 {
            plan.fresh().wait(message::OUTPUTS_READY, 1)?;
        }
        if plan.has_network && !is_forwarding {
            plan.fresh().wait(message::RETURNED, 1)?;
        }
    }
    let stage = if is_forwarding { Stage::Forwarding } else { Stage::Last };
    let mut shares =
        if has_been_counted { Shares::the_rest(stage) } else { plan.pass_gate(stage, role)? };
    while let Some(share) = shares.next(plan)? {
        sums.sum_share(share.index)?;
        if is_forwarding {
            sums.fresh().return_sums(share.index)?;
        }
    }
    if is_forwarding && shares.role() == Role::Leader {
        plan.fresh().send(message::RETURNED, 1, 0)?;
    }
    Ok(if has_been_counted { role } else { shares.role() })
}
