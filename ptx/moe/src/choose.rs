//! Finds the slot of each choice, where ids need more than checking: in a plan that is ordered or has an expert map.

use crate::ids::{Ids, NO_EXPERT, report_bad_id};
use crate::indices::every;
use crate::plan::{KernelPlan, input};
use crate::saved::{self, Header, INVALID_TAG};
use crate::slots::{BAD_SLOT, choose_replica, map};
use crate::tables::{entry, note};
use gin_device::prelude::*;

/// A block takes this many turns over the choices in less time than it takes to share them with other blocks.
const TURNS_ALONE: usize = 2;

impl KernelPlan {
    /// The blocks store the slots of all the program's choices. `ids` may be a saved routing, and `weights` may be
    /// empty. It returns true in one block, which then sees them all.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(crate) fn choose_all(&self, ids: Buffer<i32>, weights: Buffer<f32>) -> Result<bool, Fatal> {
        let block = self.gin.block();
        let choices = self.program.count as usize * self.shape.topk;
        let is_shared = choices > TURNS_ALONE * block.size();
        let shares = if is_shared { block.count() } else { 1 };
        self.share_by_ticket(
            shares,
            #[inline(always)]
            |share| {
                let plan = self.fresh();
                let first = share * block.size() + block.member();
                let ids = plan.read_ids(ids, first == 0)?;
                for index in every(first, shares * block.size(), choices) {
                    plan.choose(ids, weights, index)?;
                }
                Ok(())
            },
        )
    }

    /// The ids in the caller's `words`, unless those are a routing that cannot be followed. One thread also
    /// `takes_notes` of them.
    #[inline(always)]
    fn read_ids(&self, words: Buffer<i32>, takes_notes: bool) -> Result<Option<Ids>, Fatal> {
        let Self { gin, shape, program, .. } = self;
        let expert_map = self.area::<u32>(shape.expert_map)?;
        let map_hash = if expert_map.is_empty() { 0 } else { expert_map.load(map::HASH)? };
        let mut ids = Some(Ids::new(words, program.has(input::WIDE_IDS)));
        let mut tag = 0;
        let mut saved_rows = 0;
        if program.has(input::SAVED_ROUTING) {
            let header = Header::load(words.cast()?)?;
            let is_valid = header.check(*gin, &shape.slots, map_hash, program.count);
            ids = is_valid.then_some(Ids::new(words.slice(saved::HEADER_WORDS..)?, false));
            tag = if is_valid { header.tag(program.has(input::NO_TOKENS)) } else { INVALID_TAG };
            saved_rows = header.rows;
        }
        if takes_notes {
            let notes = self.notes()?;
            notes.store(note::TAG, tag)?;
            notes.store(note::MAP, map_hash)?;
            notes.store(note::SAVED_ROWS, saved_rows)?;
        }
        Ok(ids)
    }

    /// Stores the slot of choice `index`. An ordered plan also marks its token, and keeps its weight. Without `ids`,
    /// the choice is lost.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(crate) fn choose(
        &self,
        ids: Option<Ids>,
        weights: Buffer<f32>,
        index: usize,
    ) -> Result<(), Fatal> {
        let shape = &self.shape;
        let token = shape.by_topk.divide(index).0;
        let weight = if weights.is_empty() { 0.0 } else { weights.load(index)? };
        let slot = match ids {
            Some(ids) => self.slot_for(ids.load(index)?, token)?,
            None => BAD_SLOT,
        };
        self.area(shape.chosen)?.store(index, slot)?;
        if shape.is_ordered != 0 && shape.sends_weights() {
            self.tables(false)?.store(index * entry::WORDS + entry::WEIGHT, weight.to_bits())?;
        }
        if shape.is_ordered != 0 && slot >= 0 {
            self.marks()?.add(shape.segment_of(slot as usize), token)?;
        }
        Ok(())
    }

    /// The slot that gets this rank's `token` for one of its ids.
    #[inline(always)]
    fn slot_for(&self, id: i64, token: usize) -> Result<i32, Fatal> {
        let slots = &self.shape.slots;
        Ok(if id == NO_EXPERT.into() {
            NO_EXPERT
        } else if self.program.has(input::SAVED_ROUTING) {
            if (id as usize) < slots.count as usize { id as i32 } else { BAD_SLOT }
        } else if id as usize >= slots.experts as usize {
            report_bad_id(self.gin, id, slots.experts as usize);
            BAD_SLOT
        } else if self.shape.expert_map.len == 0 {
            id as i32
        } else {
            choose_replica(self, id as usize, token)? as i32
        })
    }
}
