//! The calls of a MoE plan, and the checks of their arguments.

use super::handles::{Combining, Dispatched, Dispatching, Half};
use super::launches::LaunchBuilder;
use super::plan::UntypedMoe;
use crate::element::ElementType;
use gin_base::fail;
use gin_host::{DataType, Result, Stream, UntypedBuffer};

/// Fails unless the argument `name` holds `rows` rows of `width` elements of `data_type`.
fn check_rows(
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

impl UntypedMoe {
    /// As [`Moe::dispatch`](crate::Moe::dispatch).
    pub fn dispatch(
        &self,
        stream: &Stream,
        tokens: &UntypedBuffer,
        topk_ids: &UntypedBuffer,
        count: usize,
    ) -> Result<Dispatched> {
        self.start_dispatch(stream, tokens, topk_ids, count)?.dispatch(tokens, topk_ids, count)?;
        Ok(Dispatched(self.order.issue(count, None)))
    }

    /// As [`Moe::dispatch_send`](crate::Moe::dispatch_send).
    pub fn dispatch_send(
        &self,
        stream: &Stream,
        tokens: &UntypedBuffer,
        topk_ids: &UntypedBuffer,
        count: usize,
    ) -> Result<Dispatching> {
        self.start_dispatch(stream, tokens, topk_ids, count)?
            .dispatch_send(tokens, topk_ids, count)?;
        Ok(Dispatching(self.order.issue(count, Some(Half::DispatchReceive))))
    }

    /// As [`Moe::dispatch_receive`](crate::Moe::dispatch_receive).
    pub fn dispatch_receive(&self, stream: &Stream, sent: &Dispatching) -> Result<Dispatched> {
        let count = self.order.check(&sent.0)?;
        LaunchBuilder::new(self, stream).dispatch_receive()?;
        Ok(Dispatched(self.order.issue(count, None)))
    }

    /// As [`Moe::combine`](crate::Moe::combine).
    pub fn combine(
        &self,
        stream: &Stream,
        outputs: &UntypedBuffer,
        topk_weights: &UntypedBuffer,
        dispatched: &Dispatched,
        sums: &UntypedBuffer,
    ) -> Result<()> {
        let count = self.check_combine(outputs, topk_weights, dispatched)?;
        self.check_sums(sums, count)?;
        LaunchBuilder::new(self, stream).combine(outputs, topk_weights, sums, count)?;
        self.order.finish();
        Ok(())
    }

    /// As [`Moe::combine_send`](crate::Moe::combine_send).
    pub fn combine_send(
        &self,
        stream: &Stream,
        outputs: &UntypedBuffer,
        topk_weights: &UntypedBuffer,
        dispatched: &Dispatched,
    ) -> Result<Combining> {
        let count = self.check_combine(outputs, topk_weights, dispatched)?;
        LaunchBuilder::new(self, stream).combine_send(outputs, topk_weights, count)?;
        Ok(Combining(self.order.issue(count, Some(Half::CombineReceive))))
    }

    /// As [`Moe::combine_receive`](crate::Moe::combine_receive).
    pub fn combine_receive(
        &self,
        stream: &Stream,
        sent: &Combining,
        sums: &UntypedBuffer,
    ) -> Result<()> {
        let count = self.order.check(&sent.0)?;
        self.check_sums(sums, count)?;
        LaunchBuilder::new(self, stream).combine_receive(sums, count)?;
        self.order.finish();
        Ok(())
    }

    /// Checks a dispatch's arguments, and finishes a call whose second half was dropped.
    fn start_dispatch<'a>(
        &'a self,
        stream: &'a Stream,
        tokens: &UntypedBuffer,
        ids: &UntypedBuffer,
        count: usize,
    ) -> Result<LaunchBuilder<'a>> {
        let abandoned = self.order.abandoned()?;
        let most = self.shape.tokens;
        if count > most {
            fail!(InvalidInput, "{count} tokens were given, but the plan was made for {most}");
        } else if tokens.as_ptr() == self.received.as_ptr() {
            fail!(InvalidInput, "`tokens` cannot be the rows that the same plan receives into");
        }
        check_rows("tokens", tokens, DataType::Bf16, count, self.shape.hidden)?;
        check_rows("topk_ids", ids, DataType::I32, count, self.shape.topk)?;
        let mut launches = LaunchBuilder::new(self, stream);
        match abandoned {
            Some(Half::DispatchReceive) => launches.dispatch_receive()?,
            Some(Half::CombineReceive) => launches.combine_receive(&self.outputs, 0)?,
            None => {}
        }
        Ok(launches)
    }

    fn check_sums(&self, sums: &UntypedBuffer, count: usize) -> Result<()> {
        if [self.outputs.as_ptr().cast(), self.received.as_ptr()].contains(&sums.as_ptr()) {
            fail!(InvalidInput, "`sums` cannot be the plan's own rows, which peers may be using");
        }
        check_rows("sums", sums, DataType::Bf16, count, self.shape.hidden)
    }

    fn check_combine(
        &self,
        outputs: &UntypedBuffer,
        weights: &UntypedBuffer,
        dispatched: &Dispatched,
    ) -> Result<usize> {
        let count = self.order.check(&dispatched.0)?;
        check_rows("outputs", outputs, DataType::Bf16, self.rows, self.shape.pitch)?;
        check_rows("topk_weights", weights, DataType::F32, count, self.shape.topk)?;
        Ok(count)
    }
}
