//! The dispatch kernels, which send tokens to their experts. The first stage sends this rank's own tokens,
//! and the second forwards those that have come from the network.

mod batch;
mod quick;

use crate::chunk::Chunk;
use crate::holes::Rows;
use crate::ids::Ids;
use crate::launch::{Access, Stage};
use crate::messages::message;
use crate::plan::{KernelPlan, Peer, Program, Shape, input, work};
use crate::route::Route;
use crate::segments::Segments;
use crate::shares::Shares;
use crate::state::phase;
use gin_device::collective::rarely_reached;
use gin_device::prelude::*;
use quick::Progress;

macro_rules! entry {
    ($name:ident, fp8: $is_fp8:literal, network: $has_network:literal, threads: $threads:tt) => {
        /// After the header, shared memory needs a `Route` for each choice of a batch, and then room for the batch's
        /// records unless the plan has `records_out`.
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
            tokens: Buffer<u8>,
            token_scales: Buffer<f32>,
            ids: Buffer<i32>,
            routes: Buffer<Route>,
            counts: Buffer<u32>,
            offsets: Buffer<u32>,
            rows: Window<u8>,
            scales: Window<f32>,
            origins: Window<[u32; 2]>,
        ) -> Result<(), Fatal> {
            let has_network = $has_network;
            let gin = if has_network { gin } else { gin.direct_only() };
            let dispatch = Dispatch::<$is_fp8> {
                plan: KernelPlan {
                    gin: KernelPlan::signalling(gin, shape.masks_failures != 0),
                    shape,
                    program,
                    peers,
                    staging,
                    state,
                    stall_record,
                    signals,
                    has_network,
                },
                is_forwarding: false,
                tokens,
                token_scales,
                ids: Ids::new(ids, program.has(input::WIDE_IDS)),
                routes,
                rows: rows.cast()?,
                scales,
                origins,
            };
            dispatch.run(Segments { counts, offsets })
        }
    };
}

// The network's code needs more registers, and so leaves room for fewer threads.
entry!(moe_dispatch_bf16, fp8: false, network: true, threads: 384);
entry!(moe_dispatch_fp8, fp8: true, network: true, threads: 384);
entry!(moe_dispatch_bf16_direct, fp8: false, network: false, threads: 512);
entry!(moe_dispatch_fp8_direct, fp8: true, network: false, threads: 512);

/// The arguments of a dispatch kernel.
#[derive(Clone, Copy)]
struct Dispatch<const FP8: bool> {
    plan: KernelPlan,
    /// Whether it works on the tokens in the inboxes.
    is_forwarding: bool,
    tokens: Buffer<u8>,
    /// The scales of tokens that are FP8 already.
    token_scales: Buffer<f32>,
    ids: Ids,
    routes: Buffer<Route>,
    rows: Window<Chunk>,
    scales: Window<f32>,
    origins: Window<[u32; 2]>,
}

impl<const FP8: bool> Dispatch<FP8> {
    /// See [`KernelPlan::fresh`].
    #[inline(always)]
    fn fresh(&self) -> Self {
        Self { plan: self.plan.fresh(), ..*self }
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn run(&self, segments: Segments) -> Result<(), Fatal> {
        let plan = &self.plan;
        let program = &plan.program;
        plan.check_sizes()?;
        let mut progress = Progress::Entered { sent: 0 };
        if !plan.has_network && program.does(work::QUICK) {
            progress = self.run_quickly(segments)?;
        } else {
            // In prefill, a forwarder writes to its whole node.
            let writes = program.does(work::FIRST_STAGE) || !program.does(work::RECEIVES);
            plan.enter(if writes { Access::Peers } else { Access::Local })?;
        }
        if progress == Progress::Done || !plan.is_in_step()? {
            return Ok(());
        }
        self.fresh().finish(progress, segments)
    }

    /// All that the block has to do after that much `progress`.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn finish(&self, progress: Progress, segments: Segments) -> Result<(), Fatal> {
        let plan = &self.plan;
        let program = &plan.program;
        let is_leader = match progress {
            Progress::Entered { sent } if program.does(work::FIRST_STAGE) => {
                let is_last = self.send_own_tokens(sent)?;
                if is_last {
                    self.announce_tokens()?;
                }
                is_last
            }
            Progress::Entered { .. } => plan.was_first()?,
            _ => true,
        };
        if is_leader && program.does(work::RECEIVES) {
            plan.wait(message::SENT, 1)?;
        }

        let mut is_last = is_leader;
        if plan.has_network && program.does(work::SECOND_STAGE) {
            is_last = Self { is_forwarding: true, ..*self }.forward_tokens(is_leader)?;
        }
        if !is_last {
            return Ok(());
        }
        if program.does(work::RECEIVES) {
            let tokens = (*self.rows).cast()?;
            plan.close(segments, Rows { tokens, scales: *self.scales, origins: *self.origins })?;
        }
        plan.advance()
    }

    /// The last block to finish the first stage tells the members.
    #[inline(always)]
    fn announce_tokens(&self) -> Result<(), Fatal> {
        let plan = &self.plan;
        if plan.has_network {
            self.clear_unused_ids()?;
        }
        plan.send(message::SENT, 1, 0)?;
        if plan.gin.block().member() == 0 {
            plan.stop_writing(true)?;
        }
        Ok(())
    }

    /// The first stage, of whose share the block has `sent` some batches. It returns whether the block was the
    /// last to finish.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn send_own_tokens(&self, sent: usize) -> Result<bool, Fatal> {
        let plan = &self.plan;
        let mut shares = Shares::at_once(Stage::First);
        // Usually the last combine has shown that the members' rows are free, and there is nothing to wait for.
        let meets = plan.starts_round() && !plan.is_usual()?;
        if meets {
            rarely_reached();
            let is_leader = plan.was_first()?;
            if is_leader {
                plan.meet_members(plan.phase()? != phase::IDLE)?;
                // A masked member must have stopped pushing outputs before the others push this round's.
                plan.evict_masked()?;
            }
            shares = plan.pass_gate(Stage::First, is_leader)?;
        }
        while let Some(share) = shares.next(plan)? {
            if meets {
                plan.check_eviction_again()?;
            }
            self.send_share(share, sent)?;
        }
        if meets && shares.was_last() {
            plan.check_masks_again()?;
        }
        Ok(shares.was_last())
    }

    /// The second stage. It returns whether the block was the last to finish.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn forward_tokens(&self, is_leader: bool) -> Result<bool, Fatal> {
        let plan = &self.plan;
        let has_waited = plan.program.does(work::RECEIVES);
        let mut shares = match has_waited {
            true => plan.pass_gate(Stage::Second, is_leader)?,
            false => Shares::at_once(Stage::Second),
        };
        while let Some(share) = shares.next(plan)? {
            self.send_share(share, 0)?;
        }
        if shares.was_last() && has_waited {
            plan.check_masks_again()?;
        } else if shares.was_last() && plan.is_keeper() {
            plan.stop_writing(false)?;
        }
        Ok(shares.was_last())
    }

    /// Forwarders get a table of ids for the plan's most tokens.
    #[inline(always)]
    fn clear_unused_ids(&self) -> Result<(), Fatal> {
        let KernelPlan { gin, shape, program, .. } = &self.plan;
        let used = program.count as usize * shape.topk;
        let unused = self.plan.area::<i32>(shape.ids_out)?.slice(used..)?;
        for index in gin.block().stride(unused.len()) {
            unused.store(index, -1)?;
        }
        Ok(gin.block().sync()?)
    }
}
