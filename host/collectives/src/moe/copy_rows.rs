//! Copying what a dispatch has delivered to the caller's own buffers, where it outlasts the plan's next call.

use super::inputs::check_rows;
use super::options::MAX_COUNT;
use super::plan::UntypedMoe;
use crate::element::ElementType;
use gin_base::fail;
use gin_host::{DataType, Grid, Result, Stream, UntypedBuffer};
use gin_moe_kernels::copy_rows::{CopyShape, moe_copy_rows};

/// The buffers that [`copy_rows`](crate::Moe::copy_rows) fills. Each has been made with elements of the right
/// size, or with bytes.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct RowCopies<'a> {
    tokens: &'a UntypedBuffer,
    rows: usize,
    scales: Option<&'a UntypedBuffer>,
    scale_stride: Option<usize>,
    ids: Option<&'a UntypedBuffer>,
    weights: Option<&'a UntypedBuffer>,
    origins: Option<&'a UntypedBuffer>,
    ends: Option<&'a UntypedBuffer>,
    expert_counts: Option<&'a UntypedBuffer>,
    zero_unused: bool,
}

impl<'a> RowCopies<'a> {
    /// Room for that many `rows` of `hidden` elements, with no padding.
    pub fn new(tokens: &'a UntypedBuffer, rows: usize) -> Self {
        Self {
            tokens,
            rows,
            scales: None,
            scale_stride: None,
            ids: None,
            weights: None,
            origins: None,
            ends: None,
            expert_counts: None,
            zero_unused: false,
        }
    }

    /// Gets each row's words of scales, row after row.
    pub fn scales(self, scales: &'a UntypedBuffer) -> Self {
        Self { scales: Some(scales), scale_stride: None, ..self }
    }

    /// Gets word `w` of the scales of row `r` at `w * stride + r`.
    pub fn scales_by_column(self, scales: &'a UntypedBuffer, stride: usize) -> Self {
        Self { scales: Some(scales), scale_stride: Some(stride), ..self }
    }

    /// Gets the [`row_ids`](crate::Moe::row_ids) as `i64`. They are -1 in unused rows.
    pub fn ids(self, ids: &'a UntypedBuffer) -> Self {
        Self { ids: Some(ids), ..self }
    }

    /// Gets the [`row_weights`](crate::Moe::row_weights). They are zero in unused rows.
    pub fn weights(self, weights: &'a UntypedBuffer) -> Self {
        Self { weights: Some(weights), ..self }
    }

    /// Gets the [`origins`](crate::Moe::origins). Both words are `u32::MAX` in unused rows.
    pub fn origins(self, origins: &'a UntypedBuffer) -> Self {
        Self { origins: Some(origins), ..self }
    }

    /// Gets each of the [`offsets`](crate::Moe::offsets) plus its count, as a `u32`.
    pub fn ends(self, ends: &'a UntypedBuffer) -> Self {
        Self { ends: Some(ends), ..self }
    }

    /// Gets the [`expert_counts`](crate::Moe::expert_counts).
    pub fn expert_counts(self, expert_counts: &'a UntypedBuffer) -> Self {
        Self { expert_counts: Some(expert_counts), ..self }
    }

    /// Fills the tokens and scales of unused rows with zeros. By default they are left as they are.
    pub fn zero_unused(self, zero_unused: bool) -> Self {
        Self { zero_unused, ..self }
    }
}

impl UntypedMoe {
    /// As [`Moe::copy_rows`](crate::Moe::copy_rows).
    pub fn copy_rows(&self, stream: &Stream, to: RowCopies) -> Result<()> {
        let shape = self.check_copies(&to)?;
        let nothing: &UntypedBuffer = &self.own.nothing;
        let args = (
            shape,
            self.counts(),
            self.offsets(),
            self.expert_counts(),
            &self.received,
            &self.scales,
            self.row_ids(),
            self.row_weights(),
            self.origins(),
            to.tokens,
            to.scales.unwrap_or(nothing),
            to.ids.unwrap_or(nothing),
            to.weights.unwrap_or(nothing),
            to.origins.unwrap_or(nothing),
            to.ends.unwrap_or(nothing),
            to.expert_counts.unwrap_or(nothing),
        );
        // Few rows are spread thinly, so that many SMs share their bytes.
        let grid = Grid::new(self.blocks_for(to.rows.div_ceil(4)), self.threads);
        self.calls.launch_without_waits::<moe_copy_rows>(stream, grid.independent_blocks(), args)
    }

    fn check_copies(&self, to: &RowCopies) -> Result<CopyShape> {
        let rows = to.rows;
        let is_by_rank = self.shape.is_by_rank != 0;
        if self.order.due().is_some() {
            fail!(InvalidInput, "rows cannot be copied between the halves of a call");
        } else if rows > MAX_COUNT {
            fail!(InvalidInput, "a copy cannot have {rows} rows, but at most {MAX_COUNT}");
        } else if to.scales.is_some() && !self.is_fp8 {
            fail!(InvalidInput, "the plan's experts get BF16, which has no `scales`");
        } else if to.ids.is_some() && !is_by_rank {
            fail!(InvalidInput, "rows have `ids` only in the layout by rank");
        } else if to.weights.is_some() && !self.shape.sends_weights() {
            fail!(InvalidInput, "rows have `weights` only in a plan with `send_weights`");
        }

        let words = self.shape.scales.words();
        let (scale_row_stride, scale_word_stride) = match to.scale_stride {
            Some(stride) if (rows..=MAX_COUNT).contains(&stride) => (1, stride),
            Some(stride) => {
                fail!(InvalidInput, "columns of scales for {rows} rows cannot be {stride} apart")
            }
            None => (words, 1),
        };
        let scale_span = match rows.min(words) {
            0 => 0,
            _ => (rows - 1) * scale_row_stride + (words - 1) * scale_word_stride + 1,
        };
        let format = if self.is_fp8 { DataType::F8E4M3 } else { DataType::Bf16 };
        let labels = if is_by_rank { self.shape.topk } else { 1 };
        let needed = [
            ("tokens", Some(to.tokens), format, rows, self.shape.hidden),
            ("scales", to.scales, DataType::F32, 1, scale_span),
            ("ids", to.ids, DataType::I64, rows, labels),
            ("weights", to.weights, DataType::F32, rows, labels),
            ("ends", to.ends, DataType::U32, 1, self.counts().len()),
            ("expert_counts", to.expert_counts, DataType::U32, 1, self.expert_counts().len()),
        ];
        for (name, buffer, data_type, rows, width) in needed {
            if let Some(buffer) = buffer {
                check_rows(name, buffer, data_type, rows, width)?;
            }
        }
        if let Some(origins) = to.origins {
            let len = ElementType::array(DataType::U32, 2).len_of(origins, "`origins`")?;
            if len < rows {
                fail!(InvalidInput, "`origins` has {len} pairs, but needs {rows}");
            }
        }
        let element_bytes = format.layout().size();
        Ok(CopyShape {
            rows,
            row_bytes: self.shape.hidden * element_bytes,
            pitch_bytes: self.shape.pitch * element_bytes,
            labels,
            scale_row_stride,
            scale_word_stride,
            zeroes_unused: to.zero_unused.into(),
            scales: self.shape.scales,
        })
    }
}
