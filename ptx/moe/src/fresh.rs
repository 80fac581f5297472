//! Keeps the compiler from working out a kernel's addresses long before they are used.
//!
//! LLVM moves all that a loop derives from the plan's sizes out of that loop, and shares it between a
//! kernel's stages. There is so much of that here that it would have to be spilled. A *fresh* copy of a
//! size is that size combined with a zero which LLVM cannot see through, so nothing derived from it is
//! computed any earlier. The assembler then removes the zero.

use crate::divisor::Divisor;
use crate::indices::hidden_zero;
use crate::partition::{Partition, Slots};
use crate::plan::{KernelPlan, Program, Runs, Shape};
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
        let partition = |it: Partition| Partition {
            larger_members: it.larger_members ^ zero,
            more: divisor(it.more),
            fewer: divisor(it.fewer),
        };
        let runs = |it: Runs| Runs {
            per_token: divisor(it.per_token),
            pieces: it.pieces ^ zero as u32,
            ..it
        };
        let old = &self.shape;
        let shape = Shape {
            members: old.members ^ zero,
            member: old.member ^ zero,
            slots: Slots {
                count: old.slots.count ^ zero as u32,
                partition: partition(old.slots.partition),
                ..old.slots
            },
            segments: old.segments ^ zero,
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
            returns_per_token: old.returns_per_token ^ zero,
            sum_pieces: old.sum_pieces ^ zero,
            record: old.record ^ zero,
            row_chunks: old.row_chunks ^ zero as u32,
            first_claim: old.first_claim ^ zero,
            by_topk: divisor(old.by_topk),
            warps: divisor(old.warps),
            dispatch_pieces: divisor(old.dispatch_pieces),
            partition: partition(old.partition),
            ..*old
        };
        let program = Program {
            input: self.program.input ^ zero as u32,
            work: self.program.work ^ zero as u32,
            scale_stride: self.program.scale_stride ^ zero as u32,
            own_runs: runs(self.program.own_runs),
            forwarded_runs: runs(self.program.forwarded_runs),
            ..self.program
        };
        Self { shape, program, ..*self }
    }
}
