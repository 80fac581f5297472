//! Keeps the compiler from working out a kernel's addresses long before they are used.
//!
//! LLVM moves all that a loop derives from the plan's sizes out of that loop, and shares it between a
//! kernel's stages. There is so much of that here that it would have to be spilled. A *fresh* copy of a
//! size is that size combined with a zero which LLVM cannot see through, so nothing derived from it is
//! computed any earlier. The assembler then removes the zero.

use crate::divisor::Divisor;
use crate::plan::{KernelPlan, Shape};
use gin_device::collective::opaque;

/// A zero whose value the compiler does not know.
#[inline(always)]
pub(crate) fn hidden_zero() -> usize {
    opaque(0) as usize
}

impl KernelPlan {
    /// The same plan, with fresh sizes.
    #[inline(always)]
    pub(crate) fn fresh(&self) -> Self {
        let zero = hidden_zero();
        let divisor = |it: Divisor| Divisor {
            value: it.value ^ zero as u32,
            reciprocal: it.reciprocal ^ zero as u32,
            shift: it.shift ^ zero as u32,
            ..it
        };
        let old = &self.shape;
        let shape = Shape {
            members: old.members ^ zero,
            member: old.member ^ zero,
            experts: old.experts ^ zero,
            tokens: old.tokens ^ zero,
            hidden: old.hidden ^ zero,
            pitch: old.pitch ^ zero,
            topk: old.topk ^ zero,
            scales: old.scales ^ zero,
            record: old.record ^ zero,
            batch: old.batch ^ zero,
            larger_members: old.larger_members ^ zero,
            first_claim: old.first_claim ^ zero,
            by_topk: divisor(old.by_topk),
            warps: divisor(old.warps),
            dispatch_pieces: divisor(old.dispatch_pieces),
            sum_pieces: divisor(old.sum_pieces),
            more_experts: divisor(old.more_experts),
            fewer_experts: divisor(old.fewer_experts),
            ..*old
        };
        Self { shape, ..*self }
    }
}
