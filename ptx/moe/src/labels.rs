//! The ids and weights that the experts get beside their rows. Whoever writes a row labels it too.

use crate::chunk;
use crate::ids::{Ids, NO_EXPERT};
use crate::indices::{every, row_start};
use crate::plan::{KernelPlan, NONE};
use crate::route::{Destination, Route};
use crate::segments::Segments;
use crate::tables::{entry, note};
use gin_device::prelude::*;

/// The plan's memory for the labels. By expert, there are only the weights.
#[derive(Clone, Copy)]
pub(crate) struct Labels {
    pub weights: Window<f32>,
    pub ids: Window<i32>,
    pub expert_counts: Buffer<u32>,
    /// The rows from each member.
    pub sources: Segments,
}

/// The slots and the table of the tokens that a stage sends.
#[derive(Clone, Copy)]
pub(crate) struct Choices {
    pub slots: Ids,
    pub table: Buffer<u32>,
}

impl Choices {
    #[inline(always)]
    fn weight(&self, index: usize) -> Result<f32, Fatal> {
        Ok(f32::from_bits(self.table.load(index * entry::WORDS + entry::WEIGHT)?))
    }
}

impl Labels {
    /// By expert, gives the row of choice `index` the sum of the weights with which its token names the expert.
    /// No earlier choice does.
    #[inline(always)]
    pub fn store_weight(
        &self,
        plan: &KernelPlan,
        choices: Choices,
        index: usize,
        route: Route,
    ) -> Result<(), Fatal> {
        let shape = &plan.shape;
        let slot = choices.slots.load(index)?;
        let mut weight = 0.0;
        for other in every(index, 1, index - shape.by_topk.divide(index).1 + shape.topk) {
            if choices.slots.load(other)? == slot {
                weight += choices.weight(other)?;
            }
        }
        Ok(plan.view(route.rank, self.weights)?.store(route.row as usize, weight)?)
    }

    /// By rank, gives the row of a `route` the id and the weight of its token's choice `index`, and counts the id.
    #[inline(always)]
    pub fn store_choice(
        &self,
        plan: &KernelPlan,
        choices: Choices,
        index: usize,
        route: Route,
    ) -> Result<(), Fatal> {
        let shape = &plan.shape;
        let partition = &shape.slots.partition;
        let member = route.member as usize;
        let expert = (choices.slots.load(index)? as usize).wrapping_sub(partition.first(member));
        let weight = choices.weight(index)?;
        let is_there = expert < partition.count(member);
        let at = row_start(route.row, shape.topk) + shape.by_topk.divide(index).1;
        let id = if is_there { expert as i32 } else { NO_EXPERT };
        if is_there {
            let counts = shape.id_counts.of::<u32>(plan.view(route.rank, plan.staging)?)?;
            counts.atomic(expert, Scope::System)?.fetch_add(1, Ordering::Relaxed);
        }
        plan.view(route.rank, self.ids)?.store(at, id)?;
        Ok(plan.view(route.rank, self.weights)?.store(at, if is_there { weight } else { 0.0 })?)
    }

    /// By rank, the block ends a dispatch that has that many `rows`. It takes the counts of their ids, and erases the
    /// ids of the rows that hold no token any more.
    #[inline(always)]
    pub fn close(&self, plan: &KernelPlan, rows: usize) -> Result<(), Fatal> {
        let block = plan.gin.block();
        let topk = plan.shape.topk;
        let stale_rows = plan.notes()?.load(note::STALE_ROWS)? as usize;
        for at in every(rows * topk + block.member(), block.size(), stale_rows * topk) {
            self.erase(at)?;
        }
        let id_counts = plan.area(plan.shape.id_counts)?;
        for expert in plan.share_from_end(self.expert_counts.len()) {
            self.expert_counts.store(expert, id_counts.load(expert)?)?;
            id_counts.store(expert, 0)?;
        }
        Ok(())
    }

    /// After `close`, the block erases the ids of those `rows` that a failed member left incomplete. It may or may not have
    /// counted them, so the others are counted again.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub fn erase_holes(
        &self,
        plan: &KernelPlan,
        rows: usize,
        origins: Buffer<[u32; 2]>,
    ) -> Result<(), Fatal> {
        let block = plan.gin.block();
        let topk = plan.shape.topk;
        let mut holes = 0u32;
        for row in every(block.member(), block.size(), rows) {
            if !plan.is_whole(row, plan.round()?)? {
                holes += 1;
                let owner = self.source_of(row)?;
                origins.store(row, [owner, NONE])?;
                // If outputs are pushed, that member is masked here, and so gets none.
                chunk::store(
                    plan.destinations(*plan.staging)?,
                    row,
                    Destination { owner, row: 0 },
                )?;
                for at in every(row * topk, 1, (row + 1) * topk) {
                    self.erase(at)?;
                }
            }
        }
        if block.sum(holes)? == 0 {
            return Ok(());
        }
        for expert in plan.share_from_end(self.expert_counts.len()) {
            self.expert_counts.store(expert, 0)?;
        }
        block.sync()?;
        for at in every(block.member(), block.size(), rows * topk) {
            if let Ok(expert) = usize::try_from(self.ids.load(at)?) {
                self.expert_counts.atomic(expert, Scope::Block)?.fetch_add(1, Ordering::Relaxed);
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn erase(&self, at: usize) -> Result<(), Fatal> {
        self.ids.store(at, NO_EXPERT)?;
        Ok(self.weights.store(at, 0.0)?)
    }

    /// The member that a `row` was set aside for.
    #[inline(always)]
    fn source_of(&self, row: usize) -> Result<u32, Fatal> {
        let mut source = 0;
        for member in every(1, 1, self.sources.offsets.len()) {
            source += u32::from(self.sources.offsets.load(member)? as usize <= row);
        }
        Ok(source)
    }
}
