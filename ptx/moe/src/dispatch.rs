//! The dispatch kernels, which send tokens to their experts: this rank's own, or those that it
//! forwards.

use crate::encode::{Part, Row};
use crate::plan::{KernelPlan, Peer, Shape, divide};
use crate::route::{Route, any_route, kind};
use crate::state::{in_phase, phase};
use gin_device::prelude::*;

macro_rules! entry {
    ($name:ident, fp8: $is_fp8:literal, network: $has_network:literal) => {
        /// In the phase `SENDING` it sends this rank's `count` tokens. In `FORWARDING` it delivers
        /// the tokens in the `count` places of its inboxes. Shared memory needs a `Route` for each
        /// thread or for each of a token's choices, whichever are more.
        #[kernel(max_threads = 512)]
        pub fn $name(
            gin: Gin,
            shape: Shape,
            peers: Buffer<Peer>,
            staging: Window<u8>,
            state: Buffer<u32>,
            own_phase: u32,
            count: usize,
            tokens: Buffer<Bf16>,
            ids: Buffer<i32>,
            senders: Buffer<u32>,
            routes: Buffer<Route>,
            rows: Window<u8>,
            scales: Window<f32>,
            origins: Window<[u32; 2]>,
        ) -> Result<(), Fatal> {
            // Without the network's code, there are the registers for wide parts of FP8 too.
            let dispatch = Dispatch::<$is_fp8, { !($is_fp8 && $has_network) }> {
                plan: KernelPlan { gin, shape, peers, staging },
                has_network: $has_network && shape.inboxes != 0,
                is_forwarding: $has_network && own_phase == phase::FORWARDING,
                state,
                tokens,
                ids,
                senders,
                routes,
                rows,
                scales,
                origins,
            };
            in_phase(
                gin,
                state,
                own_phase,
                #[inline(always)]
                || dispatch.run(count),
            )
        }
    };
}

entry!(moe_dispatch_bf16, fp8: false, network: true);
entry!(moe_dispatch_fp8, fp8: true, network: true);
entry!(moe_dispatch_fp8_direct, fp8: true, network: false);

/// The arguments of a dispatch kernel. With `WIDE`, each thread has four chunks in flight instead
/// of two.
struct Dispatch<const FP8: bool, const WIDE: bool> {
    plan: KernelPlan,
    has_network: bool,
    is_forwarding: bool,
    state: Buffer<u32>,
    tokens: Buffer<Bf16>,
    ids: Buffer<i32>,
    senders: Buffer<u32>,
    routes: Buffer<Route>,
    rows: Window<u8>,
    scales: Window<f32>,
    origins: Window<[u32; 2]>,
}

impl<const FP8: bool, const WIDE: bool> Dispatch<FP8, WIDE> {
    #[inline(always)]
    fn run(&self, count: usize) -> Result<(), Fatal> {
        let KernelPlan { gin, shape, .. } = &self.plan;
        let block = gin.block();
        let topk = shape.topk;
        let batch = block.shared::<Route>();
        let uses_network = self.has_network && !self.is_forwarding;
        for (first, tokens) in self.plan.batches(count) {
            for index in block.stride(tokens * topk) {
                let route = self.route(first * topk + index)?;
                self.routes.store(first * topk + index, route)?;
                batch.store(index, route)?;
            }
            block.sync()?;
            let pieces = shape.hidden.div_ceil(Part::<FP8, WIDE>::PIECE);
            for (token, piece) in self.plan.pieces(tokens, pieces) {
                self.deliver(first + token, piece, batch.chunk(token, topk)?)?;
            }
            block.sync()?;
            for index in block.stride(if uses_network { tokens * topk } else { 0 }) {
                self.post(first + divide(index, topk).0, batch.load(index)?)?;
            }
        }
        if uses_network {
            let unused = self.plan.area::<i32>(shape.ids_out)?.slice(count * topk..)?;
            for index in gin.thread().grid_stride(unused.len()) {
                unused.store(index, -1)?;
            }
        }
        Ok(())
    }

    /// Routes choice `index`, counted over all tokens.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn route(&self, index: usize) -> Result<Route, Fatal> {
        let plan = &self.plan;
        let shape = &self.plan.shape;
        let (token, choice) = divide(index, shape.topk);
        let mut ids = self.ids;
        let mut origin = [shape.member as u32, token as u32];
        if self.is_forwarding {
            let (inbox, token) = divide(token, shape.tokens);
            let Some((sender, _)) = plan.sender(self.senders, inbox)? else {
                return Ok(Route::of(kind::NOTHING));
            };
            ids = *plan.area(shape.ids_in)?;
            origin = [sender, token as u32];
        }
        let (route, is_remote) = plan.route(
            ids.chunk(token, shape.topk)?,
            choice,
            origin[0] as usize,
            self.is_forwarding,
            self.state,
        )?;
        if route.kind == kind::ROW {
            plan.view(route.rank, self.origins)?.store(route.row as usize, origin)?;
        }
        if self.has_network && !self.is_forwarding {
            plan.area(shape.ids_out)?
                .store(index, if is_remote { ids.load(index)? } else { -1 })?;
        }
        Ok(route)
    }

    /// The calling warp reads one piece of a token, and writes it wherever the token's `routes` lead.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn deliver(&self, token: usize, piece: usize, routes: Buffer<Route>) -> Result<(), Fatal> {
        let plan = &self.plan;
        let shape = &self.plan.shape;
        let warp = self.plan.gin.warp();
        let part = if !self.is_forwarding {
            Part::<FP8, WIDE>::encode(warp, self.tokens.chunk(token, shape.hidden)?, piece)?
        } else if any_route(routes, |kind| kind == kind::ROW)? {
            Part::load(warp, self.record(*plan.area(shape.records_in)?, token)?, piece)?
        } else {
            return Ok(());
        };
        let mut is_forwarded = false;
        for choice in 0..routes.len() {
            let Route { kind, rank, row, .. } = routes.load(choice)?;
            is_forwarded |= kind == kind::FORWARDED;
            if kind == kind::ROW {
                let chunks =
                    plan.view(rank, self.rows)?.chunk(row as usize, self.row_bytes())?.cast()?;
                let scales = match FP8 {
                    true => plan.view(rank, self.scales)?.chunk(row as usize, shape.scales)?,
                    false => *self.scales,
                };
                part.store(warp, Row { chunks, scales }, piece)?;
            }
        }
        if self.has_network && is_forwarded {
            part.store(warp, self.record(*plan.area(shape.records_out)?, token)?, piece)?;
        }
        Ok(())
    }

    /// Puts a token to a forwarder, if `route` is the choice that is responsible for that.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn post(&self, token: usize, route: Route) -> Result<(), Fatal> {
        if route.kind != kind::FORWARDED {
            return Ok(());
        }
        let plan = &self.plan;
        let shape = &self.plan.shape;
        let Peer { rank, inbox, .. } = plan.peers.load(route.member as usize)?;
        let to = plan
            .area::<u8>(shape.records_in)?
            .chunk(inbox as usize * shape.tokens + token, shape.record)?;
        let from = plan.area(shape.records_out)?.chunk(token, shape.record)?;
        // The signal that follows the rows reports their loss, unless the plan masks failures.
        Ok(plan.context_for(rank)?.best_effort().put(plan.gin.thread(), rank as usize, to, from)?)
    }

    #[inline(always)]
    fn row_bytes(&self) -> usize {
        self.plan.shape.pitch * if FP8 { 1 } else { 2 }
    }

    #[inline(always)]
    fn record(&self, records: Buffer<u8>, token: usize) -> Result<Row, Fatal> {
        let shape = &self.plan.shape;
        let bytes = self.row_bytes();
        let record = records.chunk(token, shape.record)?;
        let scales = record.slice(bytes..bytes + 4 * shape.scales)?.cast()?;
        Ok(Row { chunks: record.slice(..bytes)?.cast()?, scales })
    }
}
