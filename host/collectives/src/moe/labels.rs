//! The buffers for what the experts get beside their rows, their scales by row and their origins.

use super::layout::Layout;
use crate::plan;
use gin_host::{Buffer, Communicator, Result, Window};

/// What a plan's options do not call for is empty.
pub(super) struct LabelBuffers {
    pub row_weights: Window<f32>,
    pub row_ids: Window<i32>,
    pub expert_counts: Buffer<u32>,
    pub source_counts: Buffer<u32>,
    pub source_offsets: Buffer<u32>,
    /// The scales by column, if senders write them by row.
    pub scale_columns: Buffer<f32>,
    pub scale_stride: usize,
}

impl LabelBuffers {
    /// Collective.
    pub fn new(comm: &Communicator, layout: &Layout) -> Result<Self> {
        let Layout { shape, rows, scale_stride, .. } = layout;
        let by_rank = shape.is_by_rank;
        let labels = if by_rank != 0 { rows * shape.topk } else { *rows };
        let row_weights = comm.window(usize::from(shape.sends_weights()) * labels)?;
        let row_ids = comm.window(by_rank * labels)?;
        let with_local_buffers = || {
            // A dispatch erases only the ids of the one before it.
            row_ids.write(0, &vec![-1; row_ids.len()])?;
            Ok(Self {
                row_weights,
                row_ids,
                expert_counts: comm.buffer(by_rank * shape.slots.partition.count(shape.member))?,
                source_counts: comm.buffer(by_rank * shape.members)?,
                source_offsets: comm.buffer(by_rank * shape.members)?,
                scale_columns: comm
                    .buffer(shape.column_stride.min(1) * rows * shape.scales.words())?,
                scale_stride: *scale_stride,
            })
        };
        plan::share_outcome(comm, with_local_buffers())
    }

    /// The bytes of all but the small tables.
    pub fn bytes(&self) -> usize {
        4 * (self.row_weights.len() + self.row_ids.len() + self.scale_columns.len())
    }
}
