//! Which expert is in which slot, and the table from which the kernels find an expert's slots.

use gin_base::fail;
use gin_host::Result;
use gin_moe_kernels::partition::Partition;
use gin_moe_kernels::slots::map;

/// In a map, a slot that holds no expert.
const EMPTY: i32 = -1;

/// The expert of each slot. It is empty in a plan that has no slots.
#[derive(Default)]
pub(super) struct ExpertMap {
    pub by_slot: Vec<i32>,
    /// How often it has been changed.
    pub changes: usize,
}

impl ExpertMap {
    /// Each member has the experts that it would have without a map, in its first slots.
    pub fn even(experts: usize, slots: usize, members: usize) -> Self {
        let of_experts = Partition::new(experts, members);
        let of_slots = Partition::new(slots, members);
        let mut by_slot = vec![EMPTY; slots];
        for expert in 0..experts {
            let (member, local) = of_experts.owner(expert);
            by_slot[of_slots.first(member) + local] = expert as i32;
        }
        Self { by_slot, changes: 0 }
    }

    /// The words of the table for that many `experts` and `slots`.
    pub fn table_len(experts: usize, slots: usize) -> usize {
        map::LISTS + experts + 1 + slots
    }

    /// Checks a map, and returns its table with that `hash`. See `gin_moe_kernels::slots::map`.
    pub fn table(by_slot: &[i32], experts: usize, hash: u32) -> Result<Vec<u32>> {
        let mut replicas = vec![Vec::new(); experts];
        for (slot, &expert) in by_slot.iter().enumerate() {
            match replicas.get_mut(expert as usize) {
                Some(slots) => slots.push(slot as u32),
                None if expert == EMPTY => {}
                None => fail!(
                    InvalidInput,
                    "slot {slot} of the expert map is {expert}, but there are {experts} experts, and only -1 stands for none"
                ),
            }
        }
        let mut table = vec![0; map::LISTS + experts + 1];
        table[map::HASH] = hash;
        for (expert, slots) in replicas.iter().enumerate() {
            if slots.is_empty() {
                fail!(InvalidInput, "expert {expert} has no slot in the expert map");
            }
            table[map::LISTS + expert] = table.len() as u32;
            table.extend(slots);
        }
        table[map::LISTS + experts] = table.len() as u32;
        Ok(table)
    }
}
