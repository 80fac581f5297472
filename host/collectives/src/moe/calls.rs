//! The calls of a MoE plan, and the checks of their arguments.

use super::halves::Halves;
use super::handles::{Combining, Dispatched, Dispatching, Half};
use super::inputs::{Tokens, TopK, check_rows, overlap};
use super::launches::{CombineInput, Launcher};
use super::plan::UntypedMoe;
use gin_base::fail;
use gin_host::{DataType, Result, Stream, UntypedBuffer, UntypedWindow};

impl UntypedMoe {
    /// As [`Moe::dispatch`](crate::Moe::dispatch).
    pub fn dispatch(
        &self,
        stream: &Stream,
        tokens: &UntypedBuffer,
        topk_ids: &UntypedBuffer,
        count: usize,
    ) -> Result<Dispatched> {
        self.dispatch_with(stream, Tokens::bf16(tokens), TopK::i32(topk_ids, count))
    }

    /// As [`Moe::dispatch_with`](crate::Moe::dispatch_with).
    pub fn dispatch_with(&self, stream: &Stream, tokens: Tokens, topk: TopK) -> Result<Dispatched> {
        let input = self.check_input(Some(tokens), topk)?;
        self.start_dispatch(stream)?.dispatch(Halves::Both, input)?;
        Ok(Dispatched(self.order.issue(input.count, None)))
    }

    /// As [`Moe::dispatch_send`](crate::Moe::dispatch_send).
    pub fn dispatch_send(
        &self,
        stream: &Stream,
        tokens: &UntypedBuffer,
        topk_ids: &UntypedBuffer,
        count: usize,
    ) -> Result<Dispatching> {
        self.dispatch_send_with(stream, Tokens::bf16(tokens), TopK::i32(topk_ids, count))
    }

    /// As [`Moe::dispatch_send_with`](crate::Moe::dispatch_send_with).
    pub fn dispatch_send_with(
        &self,
        stream: &Stream,
        tokens: Tokens,
        topk: TopK,
    ) -> Result<Dispatching> {
        let input = self.check_input(Some(tokens), topk)?;
        self.start_dispatch(stream)?.dispatch(Halves::First, input)?;
        Ok(Dispatching(self.order.issue(input.count, Some(Half::DispatchReceive))))
    }

    /// As [`Moe::dispatch_receive`](crate::Moe::dispatch_receive).
    pub fn dispatch_receive(&self, stream: &Stream, sent: &Dispatching) -> Result<Dispatched> {
        let count = self.order.check(&sent.0)?;
        Launcher { moe: self, stream }.dispatch(Halves::Second, self.no_input(count))?;
        Ok(Dispatched(self.order.issue(count, None)))
    }

    /// As [`Moe::save_routing`](crate::Moe::save_routing).
    pub fn save_routing(
        &self,
        stream: &Stream,
        dispatched: &Dispatched,
        routing: &UntypedBuffer,
    ) -> Result<()> {
        let count = self.order.check(&dispatched.0)?;
        self.check_routing(routing, count)?;
        Launcher { moe: self, stream }.save_routing(count, routing)
    }

    /// As [`Moe::resume`](crate::Moe::resume).
    pub fn resume(
        &self,
        stream: &Stream,
        routing: &UntypedBuffer,
        count: usize,
    ) -> Result<Dispatched> {
        let input = self.check_input(None, TopK::saved(routing, count))?;
        self.start_dispatch(stream)?.dispatch(Halves::Both, input)?;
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
        self.queue_combine(stream, outputs, Some(topk_weights), dispatched, sums)
    }

    /// As [`Moe::combine_unweighted`](crate::Moe::combine_unweighted).
    pub fn combine_unweighted(
        &self,
        stream: &Stream,
        outputs: &UntypedBuffer,
        dispatched: &Dispatched,
        sums: &UntypedBuffer,
    ) -> Result<()> {
        self.queue_combine(stream, outputs, None, dispatched, sums)
    }

    /// As [`Moe::combine_in_place`](crate::Moe::combine_in_place).
    pub fn combine_in_place(
        &self,
        stream: &Stream,
        outputs: &UntypedWindow,
        topk_weights: Option<&UntypedBuffer>,
        dispatched: &Dispatched,
        sums: &UntypedBuffer,
    ) -> Result<()> {
        self.check_window(outputs)?;
        let input = self.check_combine(outputs, topk_weights, dispatched)?;
        self.check_sums(sums, input.count)?;
        if overlap(outputs, sums) || overlap(outputs, &self.received) {
            fail!(
                InvalidInput,
                "peers read `outputs`, so it cannot hold `sums` or the plan's rows"
            );
        }
        let private = &self.own.nothing;
        let input = CombineInput { window: Some(outputs), private, sums, ..input };
        Launcher { moe: self, stream }.combine(Halves::Both, input)?;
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
        self.queue_combine_send(stream, outputs, Some(topk_weights), dispatched)
    }

    /// As [`Moe::combine_send_unweighted`](crate::Moe::combine_send_unweighted).
    pub fn combine_send_unweighted(
        &self,
        stream: &Stream,
        outputs: &UntypedBuffer,
        dispatched: &Dispatched,
    ) -> Result<Combining> {
        self.queue_combine_send(stream, outputs, None, dispatched)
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
        Launcher { moe: self, stream }
            .combine(Halves::Second, CombineInput { sums, ..self.no_outputs(count) })?;
        self.order.finish();
        Ok(())
    }

    fn queue_combine(
        &self,
        stream: &Stream,
        outputs: &UntypedBuffer,
        weights: Option<&UntypedBuffer>,
        dispatched: &Dispatched,
        sums: &UntypedBuffer,
    ) -> Result<()> {
        let input = self.check_combine(outputs, weights, dispatched)?;
        self.check_sums(sums, input.count)?;
        Launcher { moe: self, stream }.combine(Halves::Both, CombineInput { sums, ..input })?;
        self.order.finish();
        Ok(())
    }

    fn queue_combine_send(
        &self,
        stream: &Stream,
        outputs: &UntypedBuffer,
        weights: Option<&UntypedBuffer>,
        dispatched: &Dispatched,
    ) -> Result<Combining> {
        let input = self.check_combine(outputs, weights, dispatched)?;
        Launcher { moe: self, stream }.combine(Halves::First, input)?;
        Ok(Combining(self.order.issue(input.count, Some(Half::CombineReceive))))
    }

    /// Finishes a call whose second half was dropped, so that a dispatch can follow.
    fn start_dispatch<'a>(&'a self, stream: &'a Stream) -> Result<Launcher<'a>> {
        let abandoned = self.order.abandoned()?;
        let launches = Launcher { moe: self, stream };
        match abandoned {
            Some(Half::DispatchReceive) => {
                launches.dispatch(Halves::Second, self.no_input(self.first_half.count()))?
            }
            Some(Half::CombineReceive) => {
                // The rows that were pushed must be taken, though their sums are discarded.
                launches.combine(Halves::Second, self.no_outputs(self.first_half.count()))?
            }
            None => {}
        }
        Ok(launches)
    }

    /// The input of a combine of `count` tokens that has none of the caller's buffers.
    fn no_outputs(&self, count: usize) -> CombineInput<'_> {
        let nothing = &self.own.nothing;
        CombineInput {
            window: None,
            private: nothing,
            weights: Some(nothing),
            sums: nothing,
            count,
        }
    }

    fn check_sums(&self, sums: &UntypedBuffer, count: usize) -> Result<()> {
        if overlap(sums, self.outputs.untyped()) || overlap(sums, &self.received) {
            fail!(InvalidInput, "`sums` cannot be the plan's own rows, which peers may be using");
        }
        check_rows("sums", sums, DataType::Bf16, count, self.shape.hidden)
    }

    /// The input of a combine's first half.
    fn check_combine<'a>(
        &'a self,
        outputs: &'a UntypedBuffer,
        weights: Option<&'a UntypedBuffer>,
        dispatched: &Dispatched,
    ) -> Result<CombineInput<'a>> {
        let count = self.order.check(&dispatched.0)?;
        // Only the kernel knows how many packed rows are used. It would take no rows to mean the plan's own.
        let is_packed = self.shape.is_prefill | self.shape.is_by_rank != 0;
        let rows = if is_packed { self.rows.min(1) } else { self.rows };
        check_rows("outputs", outputs, DataType::Bf16, rows, self.shape.pitch)?;
        if let Some(weights) = weights {
            if self.shape.is_by_rank != 0 {
                fail!(
                    InvalidInput,
                    "in the layout by rank, the experts' rank applies the weights; call `combine_unweighted`"
                );
            }
            check_rows("topk_weights", weights, DataType::F32, count, self.shape.topk)?;
        }
        let is_in_place = outputs.as_ptr() == self.outputs.as_ptr().cast();
        if !is_in_place && overlap(outputs, self.outputs.untyped()) {
            fail!(
                InvalidInput,
                "`outputs` is part of the plan's own, but not from their first row"
            );
        }
        let private = if is_in_place { &self.own.nothing } else { outputs };
        Ok(CombineInput { private, weights, ..self.no_outputs(count) })
    }
}
