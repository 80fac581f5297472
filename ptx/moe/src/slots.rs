//! Slots, and the map that says which of them an expert has.
//!
//! A *slot* is a place for an expert on some member. Without a map, an expert's slot is its id. Each slot has a
//! *segment* of its member's rows, except in the layout by rank, where a member's slots share one.

use crate::divisor::divide;
use crate::indices::every;
use crate::plan::{KernelPlan, NONE};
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

/// The slot of `expert` that gets this rank's `token`. Tokens take turns among the replicas that can be
/// reached. If there is none, the token goes to one that cannot, and is lost.
#[inline(always)]
pub(crate) fn choose_replica(plan: &KernelPlan, expert: usize, token: usize) -> Result<u32, Fatal> {
    let slots = &plan.shape.slots;
    let expert_map = *plan.area::<u32>(plan.shape.expert_map)?;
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
