//! The kernel with which a forwarder sends outputs back to the tokens' owners.

use crate::divisor::divide;
use crate::launch::Access;
use crate::plan::{KernelPlan, Peer, Program, Shape};
use crate::route::{Route, any_route, kind};
use gin_device::prelude::*;

/// In decode it sends each output straight from `outputs`, and in prefill each token's sum.
#[kernel(max_threads = 512)]
pub fn moe_return(
    gin: Gin,
    shape: Shape,
    program: Program,
    peers: Buffer<Peer>,
    staging: Window<u8>,
    state: Window<u64>,
    stall_record: Buffer<u64>,
    signals: Signal,
    routes: Buffer<Route>,
    outputs: Window<Bf16>,
) -> Result<(), Fatal> {
    // The signal that follows the rows reports their loss, unless the plan masks failures.
    let gin = gin.already_released().best_effort();
    let plan = KernelPlan {
        gin,
        shape,
        program,
        peers,
        staging,
        state,
        stall_record,
        signals,
        has_network: true,
    };
    if !plan.enter(Access::Local)? {
        return Ok(());
    }
    send_rows(&plan, plan.round()?, routes, outputs)?;
    gin.block().sync()?;
    plan.finish()
}

#[inline(always)]
fn send_rows(
    plan: &KernelPlan,
    round: u32,
    routes: Buffer<Route>,
    outputs: Window<Bf16>,
) -> Result<(), Fatal> {
    let shape = &plan.shape;
    let thread = plan.gin.thread();
    let of_inbox = if shape.is_prefill != 0 { shape.tokens } else { shape.choices() };
    for index in thread.grid_stride(shape.inboxes * of_inbox) {
        let (inbox, place) = divide(index, of_inbox);
        let Some((_, Peer { rank, its_link, .. })) = plan.sender(inbox)? else { continue };
        let (rows, row, place) = if shape.is_prefill != 0 {
            if !any_route(routes.chunk(index, shape.topk)?, |kind| kind != kind::NOTHING)? {
                continue;
            }
            (plan.area(shape.sums_out)?, index, its_link as usize * shape.tokens + place)
        } else {
            let route = routes.load(index)?;
            plan.area(shape.served_out)?.store(index, u8::from(route.kind == kind::ROW))?;
            if route.kind != kind::ROW {
                continue;
            }
            (outputs, plan.place_of(route.row as usize, round)?, place)
        };
        let to = plan.area(shape.returns)?.chunk(place, shape.pitch)?;
        plan.context_for(rank)?.put(thread, rank as usize, to, rows.chunk(row, shape.pitch)?)?;
    }
    Ok(())
}
