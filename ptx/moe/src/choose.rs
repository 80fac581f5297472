//! The kernel that comes before a dispatch whose ids need more than checking: in a plan that has an expert
//! map or exchanges counts.
//!
//! It turns each id into a *slot*, which is a place for an expert on some member. Without a map, an
//! expert's slot is its id. The kernels that move rows then get ids that name *segments* of rows: the slots
//! themselves, or in the layout by rank the members. Those kernels call every segment an expert.

use crate::divisor::divide;
use crate::ids::{Ids, NO_EXPERT, report_bad_id};
use crate::order::Marks;
use crate::partition::Partition;
use crate::plan::{KernelPlan, NONE, Peer, Program, Shape, every, input};
use crate::saved::{self, Header, INVALID_TAG, note};
use crate::tables::entry;
use bytemuck::{Pod, Zeroable};
use gin_device::prelude::*;

/// The slot of a choice whose id is out of range. It has been reported, and counts as lost.
pub(crate) const BAD_SLOT: i32 = i32::MIN;

/// The words of an expert map on the device.
pub mod map {
    /// A hash of the map.
    pub const HASH: usize = 0;
    /// From here on, each expert has the word at which its list of slots starts. The next one's start is
    /// its end.
    pub const LISTS: usize = 1;
}

/// A plan's experts and their slots.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Slots {
    pub experts: u32,
    pub count: u32,
    pub partition: Partition,
    /// A hash of all that two plans must have in common for one to follow the other's routing.
    pub routing_kind: u32,
    /// Tells this plan's routings from those of other plans.
    pub plan_id: u32,
}

/// Stores the slot of each choice of the program's tokens, and in a plan that exchanges counts it counts
/// them. `ids` may be a saved routing. `expert_map` and `weights` may be empty.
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
    let thread = gin.thread();
    let round = plan.rounds_begun()?.wrapping_add(1);
    let marks = Marks::of_round(&shape, marks, round)?;
    let table = plan.table(round, 0)?;
    let is_saved = program.has(input::SAVED_ROUTING);
    let choices = program.count as usize * shape.topk;
    let mut is_valid = true;
    let mut tag = 0;
    let mut saved_rows = 0;
    let mut ids = ids;
    let map_hash = if expert_map.is_empty() { 0 } else { expert_map.load(map::HASH)? };
    if is_saved {
        let header = Header::load(ids.cast()?)?;
        is_valid = header.check(gin, &slots, map_hash, program.count);
        tag = if is_valid { header.tag(program.has(input::NO_TOKENS)) } else { INVALID_TAG };
        saved_rows = header.rows;
        ids = ids.slice(saved::HEADER_WORDS..)?;
    }
    let ids = Ids::new(ids, program.has(input::WIDE_IDS));
    if shape.exchanges_counts() && thread.index() == 0 {
        send_counts.store(shape.experts, tag)?;
        notes.store(note::MAP, map_hash)?;
        notes.store(note::ROWS, saved_rows)?;
    }

    for index in thread.grid_stride(choices) {
        let (token, choice) = shape.by_topk.divide(index);
        let id = ids.load(index)?;
        let slot = if !is_valid {
            BAD_SLOT
        } else if id == NO_EXPERT.into() {
            NO_EXPERT
        } else if is_saved {
            if (id as usize) < slots.count as usize { id as i32 } else { BAD_SLOT }
        } else if id as usize >= slots.experts as usize {
            report_bad_id(gin, id, slots.experts as usize);
            BAD_SLOT
        } else if expert_map.is_empty() {
            id as i32
        } else {
            choose_replica(&plan, &slots, expert_map, id as usize, token)? as i32
        };
        chosen.store(index, slot)?;
        if shape.entry_words > entry::WEIGHT {
            let weight = if weights.is_empty() { 0.0 } else { weights.load(index)? };
            table.store(index * shape.entry_words + entry::SLOT, slot as u32)?;
            table.store(index * shape.entry_words + entry::WEIGHT, weight.to_bits())?;
        }
        if slot < 0 {
            continue;
        } else if shape.is_ordered != 0 {
            marks.add(slots.segment(&shape, slot) as usize, token)?;
        } else if shape.is_prefill != 0
            && ids.of_token(index - choice, shape.topk)?.find_before(choice, id)?.is_none()
        {
            send_counts.atomic(slot as usize, Scope::Device)?.fetch_add(1, Ordering::Relaxed);
        }
    }
    Ok(())
}

impl Slots {
    /// The segment of rows that a token for `slot` goes to. A negative slot stays as it is.
    #[inline(always)]
    pub(crate) fn segment(&self, shape: &Shape, slot: i32) -> i32 {
        if slot < 0 || shape.is_by_rank == 0 {
            return slot;
        }
        self.partition.owner(slot as usize).0 as i32
    }
}

/// The slot of `expert` that gets this rank's `token`. Tokens take turns among the replicas that can be
/// reached. If there is none, the token goes to one that cannot, and is lost.
#[inline(always)]
fn choose_replica(
    plan: &KernelPlan,
    slots: &Slots,
    expert_map: Buffer<u32>,
    expert: usize,
    token: usize,
) -> Result<u32, Fatal> {
    let start = expert_map.load(map::LISTS + expert)? as usize;
    let end = expert_map.load(map::LISTS + expert + 1)? as usize;
    let replicas = expert_map.slice(start..end)?;
    let mut chosen = replicas.load(0)?;
    if replicas.len() == 1 {
        return Ok(chosen);
    }
    let is_reached = |slot: u32| -> Result<bool, Fatal> {
        let peer = plan.peers.load(slots.partition.owner(slot as usize).0)?;
        Ok(plan.forwarder_to(peer)? != NONE)
    };
    let mut reached = 0;
    for replica in every(0, 1, replicas.len()) {
        reached += usize::from(is_reached(replicas.load(replica)?)?);
    }
    let turn = divide(plan.shape.member + token, reached).1;
    let mut passed = 0;
    for replica in every(0, 1, replicas.len()) {
        let slot = replicas.load(replica)?;
        if is_reached(slot)? {
            chosen = if passed == turn { slot } else { chosen };
            passed += 1;
        }
    }
    Ok(chosen)
}
