//! Keeps the compiler from working out a kernel's addresses long before they are used.
//!
//! LLVM moves all that a loop derives from the plan's sizes out of that loop, and shares it between a
//! kernel's stages. There is so much of that here that it would have to be spilled. A *fresh* copy of a
//! size is that size combined with a zero which LLVM cannot see through, so nothing derived from it is
//! computed any earlier. The assembler then removes the zero.

use crate::divisor::Divisor;
use crate::indices::hidden_zero;
use crate::partition::Partition;
use crate::plan::{KernelPlan, Program, Shape};
use crate::scales::ScaleLayout;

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
            scales: ScaleLayout {
                words: old.scales.words ^ zero as u32,
                span: old.scales.span ^ zero as u32,
                matrix_rows: divisor(old.scales.matrix_rows),
                format: old.scales.format ^ zero as u32,
                lane_shift: old.scales.lane_shift ^ zero as u32,
            },
            record: old.record ^ zero,
            row_chunks: old.row_chunks ^ zero as u32,
            first_claim: old.first_claim ^ zero,
            by_topk: divisor(old.by_topk),
            warps: divisor(old.warps),
            dispatch_pieces: divisor(old.dispatch_pieces),
            partition: Partition {
                larger_members: old.partition.larger_members ^ zero,
                more: divisor(old.partition.more),
                fewer: divisor(old.partition.fewer),
            },
            ..*old
        };
        let program = Program {
            input: self.program.input ^ zero as u32,
            scale_stride: self.program.scale_stride ^ zero as u32,
            ..self.program
        };
        Self { shape, program, ..*self }
    }
}
