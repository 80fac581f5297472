//! The buffers in which a plan keeps its choices, its expert map and the labels of its rows.

use super::layout::Layout;
use gin_host::{Buffer, Communicator, Result};
use gin_moe_kernels::order::Marks;
use gin_moe_kernels::saved::note;
use gin_moe_kernels::tables::entry;
use gin_moe_kernels::weights::TableHolder;
use std::sync::atomic::AtomicBool;

/// The memory of the launches in `routing`. What a plan's options do not call for is empty.
pub(super) struct RoutingBuffers {
    /// See `gin_moe_kernels::slots::map`.
    pub expert_map: Buffer<u32>,
    /// The segment of each choice of this rank's tokens. By rank, where that is not its slot, the slots follow.
    pub chosen: Buffer<i32>,
    pub marks: Buffer<u32>,
    pub notes: Buffer<u32>,
    /// By member.
    pub holders: Buffer<TableHolder>,
    /// The weights of an unweighted combine.
    pub unit_weights: Buffer<f32>,
    pub row_weights: Buffer<f32>,
    pub row_ids: Buffer<i32>,
    pub expert_counts: Buffer<u32>,
    pub source_counts: Buffer<u32>,
    pub source_offsets: Buffer<u32>,
    /// The scales by column, if senders write them by row.
    pub scale_columns: Buffer<f32>,
    pub scale_stride: usize,
    /// Whether the latest dispatch to be queued follows a saved routing.
    pub follows_saved: AtomicBool,
}

impl RoutingBuffers {
    pub fn new(comm: &Communicator, layout: &Layout) -> Result<Self> {
        let Layout { shape, slots, rows, map_words, scale_stride, .. } = layout;
        let by_rank = shape.is_by_rank;
        let transposes = usize::from(*scale_stride != shape.scales.stride());
        let chooses = usize::from(shape.exchanges_counts() || *map_words != 0);
        let sends_weights = usize::from(shape.entry_words == entry::WORDS);
        let labels = if by_rank != 0 { rows * shape.topk } else { *rows };
        Ok(Self {
            expert_map: comm.buffer(*map_words)?,
            chosen: comm.buffer((chooses + by_rank) * shape.choices())?,
            marks: comm.buffer(Marks::words(shape))?,
            notes: comm.buffer(chooses * note::WORDS)?,
            holders: comm.buffer(sends_weights * shape.members)?,
            unit_weights: comm.buffer_from(&vec![1.0; shape.choices()])?,
            row_weights: comm.buffer(sends_weights * labels)?,
            row_ids: comm.buffer(by_rank * labels)?,
            expert_counts: comm.buffer(by_rank * slots.partition.count(shape.member))?,
            source_counts: comm.buffer(by_rank * shape.members)?,
            source_offsets: comm.buffer(by_rank * shape.members)?,
            scale_columns: comm.buffer(transposes * rows * shape.scales.words())?,
            scale_stride: *scale_stride,
            follows_saved: AtomicBool::new(false),
        })
    }

    /// The bytes of all but the small tables.
    pub fn bytes(&self) -> usize {
        let of_choices = self.chosen.len() + self.unit_weights.len();
        let of_rows = self.row_weights.len() + self.row_ids.len() + self.scale_columns.len();
        4 * (of_choices + self.marks.len() + of_rows)
    }
}
