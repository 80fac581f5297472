//! The kernels that give the received rows their ids and weights, and an unweighted combine its ones.

use crate::ids::NO_EXPERT;
use crate::indices::every;
use crate::plan::{KernelPlan, NONE, Peer, Program, Shape};
use crate::route::{Route, kind};
use crate::segments::Segments;
use crate::slots::Slots;
use crate::state::HAS_MASKED;
use crate::tables::entry;
use bytemuck::{Pod, Zeroable};
use gin_device::prelude::*;

/// Where this rank reads a member's table: on that member, or on its forwarder in this node.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C, align(8))]
pub struct TableHolder {
    pub rank: u32,
    /// The number of the table there.
    pub table: u32,
}

/// The tables of the members that have sent tokens here in a round.
#[derive(Clone, Copy)]
struct Senders {
    plan: KernelPlan,
    round: u32,
    holders: Buffer<TableHolder>,
}

impl Senders {
    /// The entries of the token with that `origin`.
    #[inline(always)]
    fn entries(&self, [member, token]: [u32; 2]) -> Result<Buffer<u32>, Fatal> {
        let plan = &self.plan;
        let TableHolder { rank, table } = self.holders.load(member as usize)?;
        let tables = plan.tables(plan.view(rank, plan.staging)?, self.round)?;
        let token = table as usize * plan.shape.tokens + token as usize;
        Ok(tables.chunk(token, plan.shape.topk * entry::WORDS)?)
    }
}

/// What the experts get beside the rows. By expert, there are only the weights.
#[derive(Clone, Copy)]
struct Labels {
    weights: Buffer<f32>,
    ids: Buffer<i32>,
    expert_counts: Buffer<u32>,
    /// The rows from each member.
    sources: Segments,
}

/// Follows a dispatch, and stores each row's weights. In the layout by rank it also stores each row's
/// local ids and each member's `counts` and `offsets`, and adds to `expert_counts`, which `moe_choose` has cleared.
#[kernel(max_threads = 512)]
pub fn moe_label_rows(
    gin: Gin,
    shape: Shape,
    program: Program,
    peers: Buffer<Peer>,
    staging: Window<u8>,
    state: Window<u64>,
    stall_record: Buffer<u64>,
    signals: Signal,
    slots: Slots,
    holders: Buffer<TableHolder>,
    counts: Buffer<u32>,
    offsets: Buffer<u32>,
    origins: Buffer<[u32; 2]>,
    weights: Buffer<f32>,
    ids: Buffer<i32>,
    expert_counts: Buffer<u32>,
) -> Result<(), Fatal> {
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
    let senders = Senders { plan, round: plan.rounds_begun()?, holders };
    let first_slot = slots.partition.first(shape.member);
    if shape.is_by_rank == 0 {
        return label_by_expert(
            &senders,
            first_slot,
            Segments { counts, offsets },
            origins,
            weights,
        );
    }
    let sources = Segments { counts, offsets };
    label_by_rank(&senders, first_slot, origins, Labels { weights, ids, expert_counts, sources })
}

/// A row's weight is the sum of those of its token's choices that name its expert.
#[inline(always)]
fn label_by_expert(
    senders: &Senders,
    first_slot: usize,
    segments: Segments,
    origins: Buffer<[u32; 2]>,
    weights: Buffer<f32>,
) -> Result<(), Fatal> {
    let block = senders.plan.gin.block();
    for expert in every(block.index(), block.count(), segments.counts.len()) {
        let start = segments.offsets.load(expert)? as usize;
        let end = start + segments.counts.load(expert)? as usize;
        for row in every(start + block.member(), block.size(), end) {
            let entries = senders.entries(origins.load(row)?)?;
            let mut weight = 0.0;
            for at in every(0, entry::WORDS, entries.len()) {
                if entries.load(at + entry::SLOT)? as usize == first_slot + expert {
                    weight += f32::from_bits(entries.load(at + entry::WEIGHT)?);
                }
            }
            weights.store(row, weight)?;
        }
    }
    Ok(())
}

/// Rows that hold no token get no ids. Those that a failed member left incomplete stay where they are.
#[inline(always)]
fn label_by_rank(
    senders: &Senders,
    first_slot: usize,
    origins: Buffer<[u32; 2]>,
    labels: Labels,
) -> Result<(), Fatal> {
    let plan = &senders.plan;
    let shape = &plan.shape;
    let thread = plan.gin.thread();
    let range_of = |member: usize| -> Result<[u32; 2], Fatal> {
        Ok(plan.area(shape.ranges)?.load(shape.range_index(member, 0))?)
    };
    for member in thread.grid_stride(shape.members) {
        let [start, end] = range_of(member)?;
        labels.sources.offsets.store(member, start)?;
        labels.sources.counts.store(member, end - start)?;
    }

    let has_masked = plan.state.atomic(HAS_MASKED, Scope::Device)?.load(Ordering::Relaxed) != 0;
    let mut source = 0;
    for row in thread.grid_stride(origins.len()) {
        while source < shape.members && range_of(source)?[1] as usize <= row {
            source += 1;
        }
        let mut entries = labels.expert_counts.slice(..0)?;
        if source < shape.members {
            if !has_masked || plan.is_whole(row, senders.round)? {
                entries = senders.entries(origins.load(row)?)?;
            } else {
                origins.store(row, [source as u32, NONE])?;
            }
        }
        label_row(labels, first_slot, row * shape.topk, shape.topk, entries)?;
    }
    Ok(())
}

/// Stores a row's `topk` ids and weights from number `first` on. Its `entries` may be empty.
#[inline(always)]
fn label_row(
    labels: Labels,
    first_slot: usize,
    first: usize,
    topk: usize,
    entries: Buffer<u32>,
) -> Result<(), Fatal> {
    for choice in every(0, 1, topk) {
        let mut id = NO_EXPERT;
        let mut weight = 0.0;
        if !entries.is_empty() {
            let slot = entries.load(choice * entry::WORDS + entry::SLOT)? as usize;
            let expert = slot.wrapping_sub(first_slot);
            if expert < labels.expert_counts.len() {
                id = expert as i32;
                weight = f32::from_bits(entries.load(choice * entry::WORDS + entry::WEIGHT)?);
                labels.expert_counts.atomic(expert, Scope::Device)?.fetch_add(1, Ordering::Relaxed);
            }
        }
        labels.ids.store(first + choice, id)?;
        labels.weights.store(first + choice, weight)?;
    }
    Ok(())
}

/// Stores the weights with which a combine of that many `choices` adds each row once.
#[kernel(max_threads = 512)]
pub fn moe_unit_weights(
    gin: Gin,
    choices: usize,
    routes: Buffer<Route>,
    weights: Buffer<f32>,
) -> Result<(), Fatal> {
    for index in gin.thread().grid_stride(choices) {
        weights.store(index, if routes.load(index)?.kind == kind::REPEAT { 0.0 } else { 1.0 })?;
    }
    Ok(())
}
