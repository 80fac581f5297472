//! The calls of a MoE plan, and the handles that keep them in order.

use super::{Moe, TokenFormat};
use crate::collectives::plan::invalid;
use crate::{Buffer, Result, Stream};
use gin_device::Bf16;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

/// A dispatch that has been sent. [`Moe::dispatch_receive`] finishes it.
#[derive(Debug)]
#[must_use = "a dispatch that is sent must be received"]
pub struct Dispatching(Arc<Step>);

/// A dispatch that has been received, which [`Moe::combine`] sends back. It may be dropped instead.
#[derive(Debug)]
pub struct Dispatched(Arc<Step>);

/// A combine that has been sent. [`Moe::combine_receive`] finishes it.
#[derive(Debug)]
#[must_use = "a combine that is sent must be received"]
pub struct Combining(Arc<Step>);

#[derive(Debug)]
struct Step {
    tokens: usize,
    /// The call that has to come next, if one does.
    awaits: Option<&'static str>,
}

/// The only handle that may be used. The device checks the order too, since graphs are replayed without the host.
#[derive(Default)]
pub(super) struct Latest(Mutex<Weak<Step>>);

impl Latest {
    fn lock(&self) -> MutexGuard<'_, Weak<Step>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn issue(&self, tokens: usize, awaits: Option<&'static str>) -> Arc<Step> {
        let step = Arc::new(Step { tokens, awaits });
        *self.lock() = Arc::downgrade(&step);
        step
    }

    /// The tokens of the handle's dispatch.
    fn check(&self, step: &Arc<Step>) -> Result<usize> {
        match self.lock().as_ptr() == Arc::as_ptr(step) {
            true => Ok(step.tokens),
            false => Err(invalid(
                "the handle has been used, or is not of this MoE plan's latest dispatch",
            )),
        }
    }

    fn check_idle(&self) -> Result<()> {
        match self.lock().upgrade().and_then(|step| step.awaits) {
            Some(call) => {
                Err(invalid(format_args!("a dispatch cannot start before `{call}`; use two plans")))
            }
            None => Ok(()),
        }
    }
}

fn check_len(what: &str, len: usize, rows: usize, width: usize) -> Result<()> {
    if len < rows * width {
        return Err(invalid(format_args!(
            "`{what}` has {len} elements, but needs {rows} rows of {width}"
        )));
    }
    Ok(())
}

impl<T: TokenFormat> Moe<T> {
    /// Queues the dispatch of this rank's `count` tokens. `tokens` has a row of `hidden` for each, and
    /// `topk_ids` a row of `topk` experts, where -1 is none.
    ///
    /// An id that is out of range, or more tokens than the capacity, is an error of the stream on the
    /// rank that finds it. Those tokens are left out, and the plan stays usable.
    pub fn dispatch(
        &self,
        stream: &Stream,
        tokens: &Buffer<Bf16>,
        topk_ids: &Buffer<i32>,
        count: usize,
    ) -> Result<Dispatched> {
        self.check_dispatch(tokens, topk_ids, count)?;
        let mut launches = self.launches(stream);
        launches.dispatch_send(tokens, topk_ids, count)?;
        launches.dispatch_receive()?;
        launches.finish().map(|()| Dispatched(self.latest.issue(count, None)))
    }

    /// The first half of a [`dispatch`](Self::dispatch), after which its arguments may be changed and
    /// the network works with no SM. In decode, after a combine, it waits for no other member.
    pub fn dispatch_send(
        &self,
        stream: &Stream,
        tokens: &Buffer<Bf16>,
        topk_ids: &Buffer<i32>,
        count: usize,
    ) -> Result<Dispatching> {
        self.check_dispatch(tokens, topk_ids, count)?;
        let mut launches = self.launches(stream);
        launches.dispatch_send(tokens, topk_ids, count)?;
        launches.finish().map(|()| Dispatching(self.latest.issue(count, Some("dispatch_receive"))))
    }

    /// The second half of a [`dispatch`](Self::dispatch).
    pub fn dispatch_receive(&self, stream: &Stream, sent: &Dispatching) -> Result<Dispatched> {
        let (count, mut launches) = (self.latest.check(&sent.0)?, self.launches(stream));
        launches.dispatch_receive()?;
        launches.finish().map(|()| Dispatched(self.latest.issue(count, None)))
    }

    /// Queues the combine of a dispatch. `outputs` has the experts' rows, laid out as they were
    /// received, and `topk_weights` a weight for each id. `sums` gets a row of `hidden` for each token.
    ///
    /// Each sum is accumulated in `f32`, in the order of the token's ids. In prefill, another node's part
    /// of it is summed there in the same way, rounded to BF16, and added at its first id.
    pub fn combine(
        &self,
        stream: &Stream,
        outputs: &Buffer<Bf16>,
        topk_weights: &Buffer<f32>,
        dispatched: &Dispatched,
        sums: &Buffer<Bf16>,
    ) -> Result<()> {
        let count = self.check_combine(outputs, topk_weights, dispatched)?;
        check_len("sums", sums.len(), count, self.shape.hidden)?;
        let mut launches = self.launches(stream);
        launches.combine_send(outputs, topk_weights, count, false)?;
        launches.combine_receive(Some(topk_weights), sums, count)?;
        launches.finish().map(|()| drop(self.latest.issue(count, None)))
    }

    /// The first half of a [`combine`](Self::combine), after which its arguments may be changed, but for the
    /// plan's own [`outputs`](Self::outputs). It waits for other members only in prefill across nodes.
    pub fn combine_send(
        &self,
        stream: &Stream,
        outputs: &Buffer<Bf16>,
        topk_weights: &Buffer<f32>,
        dispatched: &Dispatched,
    ) -> Result<Combining> {
        let count = self.check_combine(outputs, topk_weights, dispatched)?;
        let mut launches = self.launches(stream);
        launches.combine_send(outputs, topk_weights, count, true)?;
        launches.finish().map(|()| Combining(self.latest.issue(count, Some("combine_receive"))))
    }

    /// The second half of a [`combine`](Self::combine).
    pub fn combine_receive(
        &self,
        stream: &Stream,
        sent: &Combining,
        sums: &Buffer<Bf16>,
    ) -> Result<()> {
        let count = self.latest.check(&sent.0)?;
        check_len("sums", sums.len(), count, self.shape.hidden)?;
        let mut launches = self.launches(stream);
        launches.combine_receive(None, sums, count)?;
        launches.finish().map(|()| drop(self.latest.issue(count, None)))
    }

    fn check_dispatch(&self, tokens: &Buffer<Bf16>, ids: &Buffer<i32>, count: usize) -> Result<()> {
        self.latest.check_idle()?;
        if count > self.shape.tokens {
            let most = self.shape.tokens;
            return Err(invalid(format_args!(
                "{count} tokens were given, but the plan was made for {most}"
            )));
        }
        check_len("tokens", tokens.len(), count, self.shape.hidden)?;
        check_len("topk_ids", ids.len(), count, self.shape.topk)
    }

    fn check_combine(
        &self,
        outputs: &Buffer<Bf16>,
        weights: &Buffer<f32>,
        dispatched: &Dispatched,
    ) -> Result<usize> {
        let count = self.latest.check(&dispatched.0)?;
        check_len("outputs", outputs.len(), self.rows, self.shape.pitch)?;
        check_len("topk_weights", weights.len(), count, self.shape.topk).map(|()| count)
    }
}
