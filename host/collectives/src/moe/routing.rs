//! The launches around those that move rows: choosing slots and places before a dispatch, labelling its
//! rows after it, and saving its routing. None of them waits for another member.

use super::inputs::DispatchInput;
use super::plan::UntypedMoe;
use gin_host::{Grid, Result, Stream, UntypedBuffer};
use gin_moe_kernels::choose::moe_choose;
use gin_moe_kernels::plan::work::{FIRST_STAGE, SECOND_STAGE};
use gin_moe_kernels::plan::{Program, input};
use gin_moe_kernels::saved::{moe_check_rows, moe_save_routing};
use gin_moe_kernels::scales::moe_transpose_scales;
use gin_moe_kernels::tables::entry;
use gin_moe_kernels::weights::{moe_label_rows, moe_unit_weights};
use std::sync::atomic::Ordering;

/// The words of marks that a thread clears in about the time that it takes for a choice.
const WORDS_PER_CHOICE: usize = 16;
/// A second launch takes about as long as this many turns of a block over its choices.
const TURNS_PER_LAUNCH: usize = 2;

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
