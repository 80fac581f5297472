//! The kernel with which a forwarder sends outputs back to the tokens' owners.

use crate::plan::{KernelPlan, Peer, Shape, divide};
use crate::route::{Route, any_route, kind};
use crate::state::{ROUND, in_phase};
use gin_device::prelude::*;

/// In decode it sends each output straight from `outputs`, and in prefill each token's sum.
#[kernel(max_threads = 512)]
pub fn moe_return(
    gin: Gin,
    shape: Shape,
    peers: Buffer<Peer>,
    staging: Window<u8>,
    state: Buffer<u32>,
    own_phase: u32,
    senders: Buffer<u32>,
    routes: Buffer<Route>,
    outputs: Window<Bf16>,
) -> Result<(), Fatal> {
    // The signal that follows the rows reports their loss, unless the plan masks failures.
    let plan = KernelPlan { gin: gin.already_released().best_effort(), shape, peers, staging };
    in_phase(
        gin,
        state,
        own_phase,
        #[inline(always)]
        || send_rows(&plan, state.load(ROUND)?, senders, routes, outputs),
    )
}

#[inline(always)]
fn send_rows(
    plan: &KernelPlan,
    round: u32,
    senders: Buffer<u32>,
    routes: Buffer<Route>,
    outputs: Window<Bf16>,
) -> Result<(), Fatal> {
    let shape = &plan.shape;
    let thread = plan.gin.thread();
    let of_inbox = if shape.is_prefill != 0 { shape.tokens } else { shape.choices() };
    for index in thread.grid_stride(shape.inboxes * of_inbox) {
        let (inbox, place) = divide(index, of_inbox);
        let Some((_, Peer { rank, its_link, .. })) = plan.sender(senders, inbox)? else { continue };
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
