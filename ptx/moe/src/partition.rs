//! How experts are divided among the members: in order, and evenly.

use crate::divisor::Divisor;
use bytemuck::{Pod, Zeroable};

/// A division of experts in which the first `larger_members` have `more` each, and the others `fewer`.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Partition {
    pub(crate) larger_members: usize,
    pub(crate) more: Divisor,
    pub(crate) fewer: Divisor,
}

impl Partition {
    pub fn new(experts: usize, members: usize) -> Self {
        Self {
            larger_members: experts % members,
            more: Divisor::new(experts / members + 1),
            fewer: Divisor::new(experts / members),
        }
    }

    /// The first expert of `member`.
    #[inline(always)]
    pub fn first(&self, member: usize) -> usize {
        member * self.fewer.get() + member.min(self.larger_members)
    }

    /// The number of experts that `member` has.
    #[inline(always)]
    pub fn count(&self, member: usize) -> usize {
        self.first(member + 1) - self.first(member)
    }

    /// The member that has `expert`, and the expert's number there.
    #[inline(always)]
    pub fn owner(&self, expert: usize) -> (usize, usize) {
        // It has no branch, and takes 32 bits.
        let larger_members = self.larger_members as u32;
        let (rest, is_on_larger) =
            (expert as u32).overflowing_sub(larger_members * self.more.value);
        let on_larger = self.more.divide(expert);
        let (member, local) = self.fewer.divide(rest as usize % (1 << 31));
        if is_on_larger { on_larger } else { ((larger_members + member as u32) as usize, local) }
    }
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
