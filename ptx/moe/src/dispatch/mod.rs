//! The dispatch kernels, which send tokens to their experts. A launch goes through these steps, and skips those
//! that its plan or its half of the call does not have.
//!
//! | Who | Does |
//! |---|---|
//! | The blocks that are running | Find the slots, and mark the tokens |
//! | The leader | Exchanges the counts |
//! | All blocks | Send this rank's own tokens |
//! | The leader | Tells the members, and waits for them |
//! | All blocks | Forward the tokens that have come from the network |
//! | The leader | Waits for its node's forwarders, and counts the rows |
//! | All blocks | Fill duplicates, and transpose scales |

mod batch;
mod quick;

use crate::chunk::Chunk;
use crate::entry::plan_kernel;
use crate::holes::Rows;
use crate::indices::Share;
use crate::labels::Labels;
use crate::launch::{Access, Stage};
use crate::messages::message;
use crate::plan::{KernelPlan, input, work};
use crate::route::Route;
use crate::scales;
use crate::segments::Segments;
use crate::shares::{Role, Shares};
use crate::state::phase;
use gin_device::collective::rarely_reached;
use gin_device::prelude::*;
use quick::Progress;

macro_rules! entry {
    ($name:ident, network: $has_network:literal, threads: $threads:tt) => {
        plan_kernel! {
            /// After the header, shared memory needs a `Route` for each choice of a batch, and then room for the
            /// batch's records unless the plan has `records_out`.
            $name(network: $has_network, threads: $threads)
            |plan,
                tokens: Buffer<u8>,
                token_scales: Buffer<f32>,
                ids: Buffer<i32>,
                weights: Buffer<f32>,
                routes: Buffer<Route>,
                counts: Buffer<u32>,
                offsets: Buffer<u32>,
                rows: Window<u8>,
                scales: Window<f32>,
                origins: Window<[u32; 2]>,
                scale_columns: Buffer<f32>,
                row_weights: Window<f32>,
                row_ids: Window<i32>,
                expert_counts: Buffer<u32>,
                source_counts: Buffer<u32>,
                source_offsets: Buffer<u32>,
            | {
                let sources = Segments { counts: source_counts, offsets: source_offsets };
                let dispatch = Dispatch {
                    plan,
                    is_forwarding: false,
                    tokens,
                    token_scales,
                    ids,
                    weights,
                    routes,
                    segments: Segments { counts, offsets },
                    rows: rows.cast()?,
                    scales,
                    origins,
                    scale_columns,
                    labels: Labels { weights: row_weights, ids: row_ids, expert_counts, sources },
                };
                dispatch.run()
            }
        }
    };
}

// The network's code needs more registers, and so leaves room for fewer threads.
entry!(moe_dispatch, network: true, threads: 384);
entry!(moe_dispatch_direct, network: false, threads: 512);

/// The arguments of a dispatch kernel.
#[derive(Clone, Copy)]
struct Dispatch {
    plan: KernelPlan,
    /// Whether it works on the tokens in the inboxes.
    is_forwarding: bool,
    tokens: Buffer<u8>,
    /// The scales of tokens that are FP8 already.
    token_scales: Buffer<f32>,
    /// The caller's ids, or a saved routing.
    ids: Buffer<i32>,
    /// It may be empty.
    weights: Buffer<f32>,
    routes: Buffer<Route>,
    segments: Segments,
    rows: Window<Chunk>,
    scales: Window<f32>,
    origins: Window<[u32; 2]>,
    /// It is empty unless the dispatch transposes the scales.
    scale_columns: Buffer<f32>,
    labels: Labels,
}

impl Dispatch {
    /// See [`KernelPlan::fresh`].
    #[inline(always)]
    fn fresh(&self) -> Self {
        Self { plan: self.plan.fresh(), ..*self }
    }

    /// Whether the launch forwards tokens to other members, as it does in prefill.
    #[inline(always)]
    fn forwards_to_node(&self) -> bool {
        let plan = &self.plan;
        plan.has_network && plan.shape.is_prefill != 0 && plan.program.does(work::RECEIVES)
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn run(&self) -> Result<(), Fatal> {
        let plan = &self.plan;
        let program = &plan.program;
        plan.check_sizes()?;
        let mut progress = Progress::Entered { sent: 0 };
        let is_quick = !plan.has_network && program.does(work::QUICK);
        if is_quick && program.does(work::FIRST_STAGE) {
            progress = self.run_quickly()?;
        } else if is_quick {
            progress = self.fresh().run_second_half_quickly()?;
        } else {
            let writes = program.does(work::FIRST_STAGE) || self.forwards_to_node();
            plan.enter(if writes { Access::Peers } else { Access::Local })?;
        }
        if progress == Progress::Done || !plan.is_in_step()? {
            return Ok(());
        }

        let mut role = match progress {
            Progress::Entered { sent } if program.does(work::FIRST_STAGE) => {
                self.fresh().send_own_tokens(sent)?
            }
            Progress::Sent(role) => role,
            _ => plan.first_role()?,
        };
        if program.does(work::RECEIVES) {
            role = self.fresh().receive(role)?;
        }
        if role == Role::Leader { plan.advance() } else { Ok(()) }
    }

    /// The first half of a dispatch, of whose share the block has `sent` some batches.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn send_own_tokens(&self, sent: usize) -> Result<Role, Fatal> {
        let plan = &self.plan;
        let mut shares = Shares::at_once(Stage::First);
        // In decode, the last combine has usually shown that the members' rows are free.
        let chooses = plan.program.has(input::CHOSEN_IDS);
        let meets = chooses || !plan.is_usual()?;
        if meets {
            rarely_reached();
            let is_leader =
                if chooses { plan.choose_all(self.ids, self.weights)? } else { plan.was_first()? };
            if is_leader {
                self.meet_members()?;
            }
            let role = if is_leader { Role::Leader } else { Role::Follower };
            shares = plan.pass_gate(Stage::First, role)?;
        }
        while let Some(share) = shares.next(plan)? {
            if meets {
                plan.check_eviction_again()?;
            }
            self.send_share(share, sent)?;
        }
        if shares.role() == Role::Leader {
            if meets {
                plan.check_masks_again()?;
            }
            self.fresh().announce_tokens()?;
        }
        Ok(shares.role())
    }

    /// The leader settles with the members all that must come before its rank writes to them, and ends with a barrier.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn meet_members(&self) -> Result<(), Fatal> {
        let block = self.plan.gin.block();
        let is_ordered = self.plan.shape.is_ordered != 0;
        self.plan.fresh().compare_masks()?;
        if is_ordered {
            self.plan.mask_failed()?;
            self.plan.fresh().make_lists()?;
            block.sync()?;
            self.plan.fresh().exchange(message::COUNTS, 1)?;
            self.plan.fresh().pack(self.segments, self.labels.sources)?;
            block.sync()?;
        }
        if is_ordered || self.plan.phase()? != phase::IDLE {
            self.plan.fresh().exchange(message::READY, 1)?;
        }
        // A masked member must have stopped pushing outputs before the others push this round's.
        if self.plan.has_masked()? { self.plan.evict_masked() } else { Ok(()) }
    }

    /// The last block to finish the first stage tells the members.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn announce_tokens(&self) -> Result<(), Fatal> {
        let plan = &self.plan;
        let block = plan.gin.block();
        if plan.has_network {
            plan.send_table()?;
            self.clear_unused_ids()?;
        }
        plan.send(message::SENT, 1, 0)?;
        if block.member() == 0 && !self.forwards_to_node() {
            plan.stop_writing(true)?;
        }
        if plan.shape.is_ordered != 0 {
            plan.marks()?.clear(block, plan.program.count as usize)?;
        }
        Ok(())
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

    /// The second half of a dispatch, which the block starts in that `role`.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn receive(&self, mut role: Role) -> Result<Role, Fatal> {
        let plan = &self.plan;
        if role == Role::Leader {
            plan.wait(message::SENT, 1)?;
        }
        if plan.has_network {
            role = Self { is_forwarding: true, ..self.fresh() }.forward_tokens(role)?;
        }
        if role == Role::Leader {
            self.fresh().close()?;
        }
        if plan.program.does(work::COMPLETES_ROWS) {
            let mut shares = plan.pass_gate(Stage::Last, role)?;
            while let Some(share) = shares.next(plan)? {
                self.fresh().complete_rows(share)?;
            }
            role = shares.role();
        }
        if role == Role::Leader && plan.program.has(input::SAVED_ROUTING) {
            plan.fresh().check_saved_rows(self.segments, *self.origins)?;
        }
        Ok(role)
    }

    /// The leader counts the rows, all of which have come, and ends with a barrier.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn close(&self) -> Result<(), Fatal> {
        let plan = &self.plan;
        let origins = *self.origins;
        let tokens = (*self.rows).cast()?;
        let weights = *self.labels.weights;
        plan.close(self.segments, Rows { tokens, scales: *self.scales, origins, weights })?;
        if plan.shape.is_by_rank != 0 {
            let rows = self.segments.counts.load(0)? as usize;
            self.labels.close(plan, rows)?;
            if plan.has_masked()? {
                rarely_reached();
                self.labels.erase_holes(&plan.fresh(), rows, origins)?;
            }
        }
        Ok(plan.gin.block().sync()?)
    }

    /// The blocks deliver the tokens in the inboxes. The new leader then waits for the other forwarders of its node.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn forward_tokens(&self, role: Role) -> Result<Role, Fatal> {
        let plan = &self.plan;
        let mut shares = plan.pass_gate(Stage::Forwarding, role)?;
        while let Some(share) = shares.next(plan)? {
            if self.forwards_to_node() {
                plan.check_eviction_again()?;
            }
            self.send_share(share, 0)?;
        }
        if shares.role() == Role::Leader {
            plan.check_masks_again()?;
        }
        if shares.role() == Role::Leader && self.forwards_to_node() {
            let plan = plan.fresh();
            plan.send(message::FORWARDING_DONE, 1, 0)?;
            if plan.gin.block().member() == 0 {
                plan.stop_writing(true)?;
            }
            plan.wait(message::FORWARDING_DONE, 1)?;
        }
        Ok(shares.role())
    }

    /// The block does its `share` of what the rows still need once they have come.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn complete_rows(&self, share: Share) -> Result<(), Fatal> {
        let plan = &self.plan;
        let shape = &plan.shape;
        if shape.crosses_once != 0 {
            plan.fill_duplicates(share, self.segments, *self.rows)?;
        }
        let Segments { counts, offsets } = self.segments;
        if shape.column_stride != 0 && !counts.is_empty() {
            let last = counts.len() - 1;
            let rows = (offsets.load(last)? + counts.load(last)?) as usize;
            let sizes = [rows, shape.scales.words(), shape.column_stride];
            let share = share.of_warp(plan.gin);
            scales::transpose(plan.gin.warp(), share, sizes, *self.scales, self.scale_columns)?;
        }
        Ok(())
    }
}
