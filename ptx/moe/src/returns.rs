//! The kernel with which a forwarder in prefill sends its node's sums back to the tokens' owners.

use crate::divisor::divide;
use crate::launch::{Access, Stage};
use crate::plan::{KernelPlan, Peer, Program, Shape};
use crate::route::{Route, any_route, kind};
use gin_device::prelude::*;

/// Sends the sum of each token in the inboxes, unless none of its experts is in this node.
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
    let thread = gin.thread();
    let routes = plan.routes_of(routes, true)?;
    for index in thread.grid_stride(shape.inboxes * shape.tokens) {
        let (inbox, token) = divide(index, shape.tokens);
        let Some((_, Peer { rank, its_link, .. })) = plan.sender(inbox)? else { continue };
        if any_route(routes.chunk(index, shape.topk)?, |kind| kind != kind::NOTHING)? {
            let place = its_link as usize * shape.tokens + token;
            let to = plan.area::<Bf16>(shape.returns)?.chunk(place, shape.pitch)?;
            let from = plan.area(shape.sums_out)?.chunk(index, shape.pitch)?;
            plan.context_for(rank)?.put(thread, rank as usize, to, from)?;
        }
    }
    gin.block().sync()?;
    if plan.finish_stage(Stage::First)? { plan.advance() } else { Ok(()) }
}
