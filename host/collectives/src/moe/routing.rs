//! The launches around those that move rows: choosing slots and places before a dispatch, labelling its
//! rows after it, and saving its routing. None of them waits for another member.

use super::inputs::DispatchInput;
use super::layout::Layout;
use super::plan::UntypedMoe;
use gin_host::{Buffer, Communicator, Grid, Result, Stream, UntypedBuffer};
use gin_moe_kernels::choose::moe_choose;
use gin_moe_kernels::order::Marks;
use gin_moe_kernels::plan::work::{FIRST_STAGE, SECOND_STAGE};
use gin_moe_kernels::plan::{Program, input};
use gin_moe_kernels::saved::{moe_check_rows, moe_save_routing, note};
use gin_moe_kernels::scales::moe_transpose_scales;
use gin_moe_kernels::tables::entry;
use gin_moe_kernels::weights::{TableHolder, moe_label_rows, moe_unit_weights};
use std::sync::atomic::{AtomicBool, Ordering};

/// The words of marks that a thread clears in about the time that it takes for a choice.
const WORDS_PER_CHOICE: usize = 16;
/// A second launch takes about as long as this many turns of a block over its choices.
const TURNS_PER_LAUNCH: usize = 2;

/// The memory of those launches. What a plan's options do not call for is empty.
pub(super) struct RoutingBuffers {
    /// See `gin_moe_kernels::slots::map`.
    pub expert_map: Buffer<u32>,
    /// The segment of each choice of this rank's tokens. By rank, where that is not its slot, the slots follow.
    chosen: Buffer<i32>,
    marks: Buffer<u32>,
    notes: Buffer<u32>,
    /// By member.
    pub holders: Buffer<TableHolder>,
    /// The weights of an unweighted combine.
    unit_weights: Buffer<f32>,
    pub row_weights: Buffer<f32>,
    pub row_ids: Buffer<i32>,
    pub expert_counts: Buffer<u32>,
    pub source_counts: Buffer<u32>,
    pub source_offsets: Buffer<u32>,
    /// The scales by column, if senders write them by row.
    pub scale_columns: Buffer<f32>,
    pub scale_stride: usize,
    /// Whether the latest dispatch to be queued follows a saved routing.
    follows_saved: AtomicBool,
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

impl UntypedMoe {
    pub(super) fn sends_weights(&self) -> bool {
        self.shape.entry_words == entry::WORDS
    }

    /// A grid with about a thread for each of that many `items`.
    fn grid_for(&self, items: usize) -> Grid {
        Grid::new(self.blocks_for(items.div_ceil(self.threads)), self.threads).independent_blocks()
    }

    /// Queues what comes before a dispatch of the `given` input, and returns the input for the kernel that
    /// moves its rows.
    pub(super) fn choose<'a>(
        &'a self,
        stream: &Stream,
        given: DispatchInput<'a>,
    ) -> Result<DispatchInput<'a>> {
        let own = &self.routing;
        if own.chosen.is_empty() {
            return Ok(given);
        }
        let choices = given.count * self.shape.topk;
        let launch = |work, grid| {
            let args = arguments!(
                self,
                Program {
                    work,
                    count: given.count as u32,
                    input: given.form,
                    ..Program::default()
                },
                self.slots,
                &own.expert_map,
                given.ids,
                given.weights,
                &own.chosen,
                &own.marks,
                &self.own.send_counts,
                &own.notes,
                &own.expert_counts,
            );
            self.calls.launch_without_waits::<moe_choose>(stream, grid, args)
        };
        let items = choices.max(own.marks.len() / WORDS_PER_CHOICE);
        if self.shape.is_ordered == 0 {
            launch(FIRST_STAGE, self.grid_for(choices))?;
        } else if items <= TURNS_PER_LAUNCH * self.threads {
            launch(FIRST_STAGE | SECOND_STAGE, self.grid_for(1))?;
        } else {
            launch(FIRST_STAGE, self.grid_for(choices))?;
            launch(SECOND_STAGE, self.grid_for(items))?;
        }
        own.follows_saved.store(given.form & input::SAVED_ROUTING != 0, Ordering::Relaxed);
        let form = given.form & !input::WIDE_IDS | input::CHOSEN_IDS;
        Ok(DispatchInput { ids: &own.chosen, form, ..given })
    }

    /// Queues what comes after a dispatch has been received.
    pub(super) fn label_rows(&self, stream: &Stream) -> Result<()> {
        let own = &self.routing;
        if !own.scale_columns.is_empty() {
            let args = (
                self.shape.scales.words(),
                own.scale_stride,
                &self.own.counts,
                &self.own.offsets,
                &self.scales,
                &own.scale_columns,
            );
            let grid = self.grid_for(own.scale_columns.len());
            self.calls.launch_without_waits::<moe_transpose_scales>(stream, grid, args)?;
        }
        if self.sends_weights() {
            let args = arguments!(
                self,
                Program::default(),
                self.slots,
                &own.holders,
                self.counts(),
                self.offsets(),
                &self.origins,
                &own.row_weights,
                &own.row_ids,
                &own.expert_counts,
            );
            let grid = self.grid_for(self.rows);
            self.calls.launch_without_waits::<moe_label_rows>(stream, grid, args)?;
        }
        if own.follows_saved.load(Ordering::Relaxed) {
            let args = (&own.notes, &self.own.counts, &self.own.offsets, &self.origins);
            self.calls.launch_without_waits::<moe_check_rows>(stream, self.grid_for(1), args)?;
        }
        Ok(())
    }

    /// Queues the saving of the latest dispatch, which had `count` tokens.
    pub(super) fn launch_save(
        &self,
        stream: &Stream,
        count: usize,
        routing: &UntypedBuffer,
    ) -> Result<()> {
        let choices = count * self.shape.topk;
        let args = (
            self.slots,
            count,
            choices,
            self.shape.is_by_rank * self.shape.choices(),
            &self.state,
            &self.routing.notes,
            &self.routing.chosen,
            &self.own.counts,
            &self.own.offsets,
            &self.origins,
            routing,
        );
        self.calls.launch_without_waits::<moe_save_routing>(stream, self.grid_for(choices), args)
    }

    /// The weights with which a combine of `count` tokens adds each row once.
    pub(super) fn unit_weights(&self, stream: &Stream, count: usize) -> Result<&UntypedBuffer> {
        let weights = &self.routing.unit_weights;
        // By rank no two choices share a row, so the weights stay ones.
        if self.shape.is_by_rank == 0 {
            let choices = count * self.shape.topk;
            let args = (choices, &self.own.routes, weights);
            let grid = self.grid_for(choices);
            self.calls.launch_without_waits::<moe_unit_weights>(stream, grid, args)?;
        }
        Ok(weights)
    }
}
