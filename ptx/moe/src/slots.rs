//! Slots, and the map that says which of them an expert has.
//!
//! A *slot* is a place for an expert on some member. Without a map, an expert's slot is its id. The kernels
//! that move rows get ids that name *segments* of rows: the slots themselves, or in the layout by rank the
//! members. Those kernels call every segment an expert.

use crate::divisor::divide;
use crate::indices::every;
use crate::partition::Partition;
use crate::plan::{KernelPlan, NONE, Shape};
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
pub(crate) fn choose_replica(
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
