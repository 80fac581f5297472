//! The kernel that comes before a dispatch whose ids need more than checking: in a plan that has an expert
//! map or exchanges counts.

use crate::ids::{Ids, NO_EXPERT, report_bad_id};
use crate::indices::every;
use crate::order::Marks;
use crate::plan::{KernelPlan, Peer, Program, Shape, input, work};
use crate::saved::{self, Header, INVALID_TAG, note};
use crate::slots::{BAD_SLOT, Slots, choose_replica, map};
use crate::tables::entry;
use gin_device::prelude::*;

/// The first stage finds the slot of each choice of the program's tokens, and counts them if the plan
/// exchanges counts. In an ordered plan, the second finds their places. Only a launch of one block does both.
///
/// `ids` may be a saved routing, and `expert_map` and `weights` may be empty. `chosen` gets the ids for the
/// dispatch kernel. By rank, where those are not the slots, the slots follow them.
#[kernel(max_threads = 512)]
pub fn moe_choose(
    gin: Gin,
    shape: Shape,
    program: Program,
    peers: Buffer<Peer>,
    staging: Window<u8>,
    state: Window<u64>,
    stall_record: Buffer<u64>,
    signals: Signal,
    slots: Slots,
    expert_map: Buffer<u32>,
    ids: Buffer<i32>,
    weights: Buffer<f32>,
    chosen: Buffer<i32>,
    marks: Buffer<u32>,
    send_counts: Buffer<u32>,
    notes: Buffer<u32>,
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
    let round = plan.rounds_begun()?.wrapping_add(1);
    let choose = Choose {
        plan,
        slots,
        expert_map,
        segment_ids: chosen,
        slot_ids: chosen.slice(shape.is_by_rank * shape.choices()..)?,
        marks: Marks::of_round(&shape, marks, round)?,
        table: *plan.table(round, 0)?,
        send_counts,
    };
    if program.does(work::FIRST_STAGE) {
        let ids = choose.read_ids(ids, notes)?;
        choose.find_slots(ids, weights)?;
    }
    if program.does(work::SECOND_STAGE) {
        gin.block().sync()?;
        choose.find_places()?;
        clear(gin, Marks::set_of_round(marks, round.wrapping_add(1))?)?;
        clear(gin, expert_counts)?;
    }
    Ok(())
}

#[inline(always)]
fn clear(gin: Gin, words: Buffer<u32>) -> Result<(), Fatal> {
    for word in gin.thread().grid_stride(words.len()) {
        words.store(word, 0)?;
    }
    Ok(())
}

/// The arguments of the kernel.
#[derive(Clone, Copy)]
struct Choose {
    plan: KernelPlan,
    slots: Slots,
    expert_map: Buffer<u32>,
    segment_ids: Buffer<i32>,
    slot_ids: Buffer<i32>,
    marks: Marks,
    /// This rank's own table.
    table: Buffer<u32>,
    send_counts: Buffer<u32>,
}

impl Choose {
    /// The ids in the caller's `words`, unless those are a routing that cannot be followed. It also stores the
    /// dispatch's tag and its `notes`.
    #[inline(always)]
    fn read_ids(&self, words: Buffer<i32>, notes: Buffer<u32>) -> Result<Option<Ids>, Fatal> {
        let KernelPlan { gin, shape, program, .. } = &self.plan;
        let map_hash =
            if self.expert_map.is_empty() { 0 } else { self.expert_map.load(map::HASH)? };
        let mut ids = Some(Ids::new(words, program.has(input::WIDE_IDS)));
        let mut tag = 0;
        let mut saved_rows = 0;
        if program.has(input::SAVED_ROUTING) {
            let header = Header::load(words.cast()?)?;
            let is_valid = header.check(*gin, &self.slots, map_hash, program.count);
            ids = is_valid.then_some(Ids::new(words.slice(saved::HEADER_WORDS..)?, false));
            tag = if is_valid { header.tag(program.has(input::NO_TOKENS)) } else { INVALID_TAG };
            saved_rows = header.rows;
        }
        if shape.exchanges_counts() && gin.thread().index() == 0 {
            self.send_counts.store(shape.experts, tag)?;
            notes.store(note::MAP, map_hash)?;
            notes.store(note::ROWS, saved_rows)?;
        }
        Ok(ids)
    }

    /// The first stage. Without `ids`, every choice is lost.
    #[inline(always)]
    fn find_slots(&self, ids: Option<Ids>, weights: Buffer<f32>) -> Result<(), Fatal> {
        let KernelPlan { gin, shape, program, .. } = &self.plan;
        for index in gin.thread().grid_stride(program.count as usize * shape.topk) {
            let (token, choice) = shape.by_topk.divide(index);
            let mut slot = BAD_SLOT;
            if let Some(ids) = ids {
                let id = ids.load(index)?;
                slot = self.slot_for(id, token)?;
                if slot >= 0 && shape.is_ordered != 0 {
                    self.marks.add(self.slots.segment(shape, slot) as usize, token)?;
                } else if slot >= 0
                    && shape.is_prefill != 0
                    && ids.of_token(index - choice, shape.topk)?.find_before(choice, id)?.is_none()
                {
                    let count = self.send_counts.atomic(slot as usize, Scope::Device)?;
                    count.fetch_add(1, Ordering::Relaxed);
                }
            }
            self.slot_ids.store(index, slot)?;
            if shape.entry_words == entry::WORDS {
                let weight = if weights.is_empty() { 0.0 } else { weights.load(index)? };
                self.table.store(index * entry::WORDS + entry::SLOT, slot as u32)?;
                self.table.store(index * entry::WORDS + entry::WEIGHT, weight.to_bits())?;
            }
        }
        Ok(())
    }

    /// The slot that gets this rank's `token` for one of its ids.
    #[inline(always)]
    fn slot_for(&self, id: i64, token: usize) -> Result<i32, Fatal> {
        let plan = &self.plan;
        let slots = &self.slots;
        Ok(if id == NO_EXPERT.into() {
            NO_EXPERT
        } else if plan.program.has(input::SAVED_ROUTING) {
            if (id as usize) < slots.count as usize { id as i32 } else { BAD_SLOT }
        } else if id as usize >= slots.experts as usize {
            report_bad_id(plan.gin, id, slots.experts as usize);
            BAD_SLOT
        } else if self.expert_map.is_empty() {
            id as i32
        } else {
            choose_replica(plan, slots, self.expert_map, id as usize, token)? as i32
        })
    }

    /// The second stage. It stores each choice's place, and each segment's count. By rank, it also stores the
    /// member that each choice sends its token to, unless an earlier choice does that.
    #[inline(always)]
    fn find_places(&self) -> Result<(), Fatal> {
        let KernelPlan { gin, shape, program, .. } = &self.plan;
        let tokens = program.count as usize;
        let segment_of = |index: usize| -> Result<i32, Fatal> {
            Ok(self.slots.segment(shape, self.slot_ids.load(index)?))
        };
        for index in gin.thread().grid_stride(tokens * shape.topk) {
            let (token, choice) = shape.by_topk.divide(index);
            let mut segment = segment_of(index)?;
            if shape.is_by_rank != 0 {
                for earlier in every(index - choice, 1, index) {
                    if segment >= 0 && segment_of(earlier)? == segment {
                        segment = NO_EXPERT;
                    }
                }
                self.segment_ids.store(index, segment)?;
            }
            if segment >= 0 {
                let place = self.marks.count_before(segment as usize, token)?;
                self.table.store(index * shape.entry_words + entry::PLACE, place)?;
            }
        }
        for segment in gin.thread().grid_stride(shape.experts) {
            self.send_counts.store(segment, self.marks.count_all(segment, tokens)?)?;
        }
        Ok(())
    }
}
