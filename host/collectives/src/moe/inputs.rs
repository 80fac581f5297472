//! The arguments of a dispatch in all their forms, and their checks.

use super::plan::UntypedMoe;
use crate::element::ElementType;
use gin_base::fail;
use gin_host::{DataType, Result, UntypedBuffer};
use gin_moe_kernels::plan::input;

/// The tokens of a dispatch. Each buffer has been made with elements of the right size, or with bytes.
#[derive(Clone, Copy, Debug)]
pub struct Tokens<'a> {
    rows: &'a UntypedBuffer,
    scales: Option<&'a UntypedBuffer>,
    scale_stride: Option<usize>,
}

impl<'a> Tokens<'a> {
    /// A row of `hidden` BF16 values for each token. An FP8 plan converts them.
    pub fn bf16(rows: &'a UntypedBuffer) -> Self {
        Self { rows, scales: None, scale_stride: None }
    }

    /// A row of `hidden` FP8 values for each token, and a row of 32-bit words of `scales` in the plan's
    /// [`ScaleFormat`](super::ScaleFormat). An FP8 plan delivers both bit for bit.
    pub fn fp8(rows: &'a UntypedBuffer, scales: &'a UntypedBuffer) -> Self {
        Self { rows, scales: Some(scales), scale_stride: None }
    }

    /// As [`fp8`](Self::fp8), but the scales are stored by column: word `w` of token `t` is at `w * stride + t`.
    pub fn fp8_by_column(
        rows: &'a UntypedBuffer,
        scales: &'a UntypedBuffer,
        stride: usize,
    ) -> Self {
        Self { rows, scales: Some(scales), scale_stride: Some(stride) }
    }
}

/// The experts that the tokens of a dispatch go to. Buffers are as for [`Tokens`].
#[derive(Clone, Copy, Debug)]
pub struct TopK<'a> {
    ids: &'a UntypedBuffer,
    form: IdForm,
    count: usize,
    weights: Option<&'a UntypedBuffer>,
}

/// What the buffer of a [`TopK`] holds.
#[derive(Clone, Copy, Debug)]
enum IdForm {
    I32,
    I64,
    SavedRouting,
}

impl<'a> TopK<'a> {
    /// A row of `topk` experts for each of `count` tokens, as `i32`. An id of -1 is no expert.
    pub fn i32(ids: &'a UntypedBuffer, count: usize) -> Self {
        Self { ids, form: IdForm::I32, count, weights: None }
    }

    /// The same as `i64`.
    pub fn i64(ids: &'a UntypedBuffer, count: usize) -> Self {
        Self { ids, form: IdForm::I64, count, weights: None }
    }

    /// The `routing` that [`save_routing`](crate::Moe::save_routing) stored for a dispatch of `count` tokens.
    /// Each token goes to the same rows as it did then.
    pub fn saved(routing: &'a UntypedBuffer, count: usize) -> Self {
        Self { ids: routing, form: IdForm::SavedRouting, count, weights: None }
    }

    /// Adds an `f32` weight for each id, which the experts get as [`row_weights`](crate::Moe::row_weights).
    /// Without this, those are zero.
    #[must_use]
    pub fn weights(self, weights: &'a UntypedBuffer) -> Self {
        Self { weights: Some(weights), ..self }
    }
}

/// The checked arguments of a dispatch, as the kernels take them. Those that it lacks are empty.
#[derive(Clone, Copy)]
pub(super) struct DispatchInput<'a> {
    pub tokens: &'a UntypedBuffer,
    pub scales: &'a UntypedBuffer,
    pub ids: &'a UntypedBuffer,
    pub weights: &'a UntypedBuffer,
    pub count: usize,
    /// Bits of `gin_moe_kernels::plan::input`.
    pub form: u32,
    pub scale_stride: u32,
}

/// Fails unless the argument `name` holds `rows` rows of `width` elements of `data_type`.
pub(super) fn check_rows(
    name: &str,
    buffer: &UntypedBuffer,
    data_type: DataType,
    rows: usize,
    width: usize,
) -> Result<()> {
    let len = ElementType::from(data_type).len_of(buffer, format_args!("`{name}`"))?;
    if len < rows * width {
        fail!(InvalidInput, "`{name}` has {len} elements, but needs {rows} rows of {width}");
    }
    Ok(())
}

/// Whether two buffers share any byte. Those on the application's memory can do so at an offset.
pub(super) fn overlap(a: &UntypedBuffer, b: &UntypedBuffer) -> bool {
    let [a_start, b_start] = [a, b].map(|buffer| buffer.as_ptr().addr());
    a_start < b_start + b.byte_len() && b_start < a_start + a.byte_len()
}

impl UntypedMoe {
    /// The input of a launch that takes nothing from the caller, and has that `count`.
    pub(super) fn no_input(&self, count: usize) -> DispatchInput<'_> {
        let nothing = &self.own.nothing;
        DispatchInput {
            tokens: nothing,
            scales: nothing,
            ids: nothing,
            weights: nothing,
            count,
            form: 0,
            scale_stride: 0,
        }
    }

    /// Checks the arguments of a dispatch. Without `tokens`, it only sets up the routes.
    pub(super) fn check_input<'a>(
        &'a self,
        tokens: Option<Tokens<'a>>,
        topk: TopK<'a>,
    ) -> Result<DispatchInput<'a>> {
        let count = topk.count;
        let most = self.shape.tokens;
        if count > most {
            fail!(InvalidInput, "{count} tokens were given, but the plan was made for {most}");
        }
        let mut checked = self.no_input(count);
        match tokens {
            Some(tokens) => self.check_tokens(tokens, &mut checked)?,
            None => checked.form |= input::NO_TOKENS,
        }
        self.check_topk(topk, &mut checked)?;
        Ok(checked)
    }

    fn check_tokens<'a>(&self, tokens: Tokens<'a>, checked: &mut DispatchInput<'a>) -> Result<()> {
        let count = checked.count;
        if overlap(tokens.rows, &self.received) {
            fail!(InvalidInput, "`tokens` cannot be the rows that the same plan receives into");
        }
        checked.tokens = tokens.rows;
        let Some(scales) = tokens.scales else {
            return check_rows("tokens", tokens.rows, DataType::Bf16, count, self.shape.hidden);
        };
        if !self.is_fp8 {
            fail!(InvalidInput, "the tokens are FP8, but the plan's experts get BF16");
        } else if overlap(scales, self.scales.untyped()) {
            fail!(InvalidInput, "`scales` cannot be those that the same plan receives into");
        }
        check_rows("tokens", tokens.rows, DataType::F8E4M3, count, self.shape.hidden)?;
        checked.scales = scales;
        checked.form |= input::FP8_TOKENS;

        let words = self.shape.scales.words();
        let Some(stride) = tokens.scale_stride else {
            return check_rows("scales", scales, DataType::F32, count, words);
        };
        checked.scale_stride = match u32::try_from(stride) {
            Ok(narrow) if stride >= count => narrow,
            _ => {
                fail!(InvalidInput, "columns of scales for {count} tokens cannot be {stride} apart")
            }
        };
        let needed = if count == 0 { 0 } else { (words - 1) * stride + count };
        check_rows("scales", scales, DataType::F32, 1, needed)
    }

    fn check_topk<'a>(&self, topk: TopK<'a>, checked: &mut DispatchInput<'a>) -> Result<()> {
        let TopK { ids, form, count, weights } = topk;
        let width = self.shape.topk;
        checked.ids = ids;
        match form {
            IdForm::I32 => check_rows("topk_ids", ids, DataType::I32, count, width)?,
            IdForm::I64 => {
                check_rows("topk_ids", ids, DataType::I64, count, width)?;
                checked.form |= input::WIDE_IDS;
            }
            IdForm::SavedRouting => {
                self.check_routing(ids, count)?;
                checked.form |= input::SAVED_ROUTING;
            }
        }
        if let Some(weights) = weights {
            if !self.shape.sends_weights() {
                fail!(
                    InvalidInput,
                    "weights were given, but the plan was made without `send_weights`"
                );
            }
            check_rows("topk_weights", weights, DataType::F32, count, width)?;
            checked.weights = weights;
        }
        Ok(())
    }

    /// Fails unless `routing` can be that of a dispatch of `count` tokens.
    pub(super) fn check_routing(&self, routing: &UntypedBuffer, count: usize) -> Result<()> {
        if self.shape.is_ordered == 0 {
            fail!(
                InvalidInput,
                "a saved routing needs a MoE plan that was made with `ordered(true)`"
            );
        }
        check_rows("routing", routing, DataType::U32, 1, self.routing_len(count))
    }
}
