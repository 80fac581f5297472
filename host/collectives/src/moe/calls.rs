//! The calls of a MoE plan, and the handles that keep them in order.

use super::launches::LaunchBuilder;
use super::{Moe, TokenFormat};
use crate::plan::invalid;
use gin_device::Bf16;
use gin_host::{Buffer, Result, Stream};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

/// A dispatch that has been sent. [`Moe::dispatch_receive`] finishes it. If it is dropped, the next
/// dispatch does that and discards the result.
#[derive(Debug)]
#[must_use = "a dispatch that is sent must be received"]
pub struct Dispatching(Arc<usize>);

/// A dispatch that has been received, which [`Moe::combine`] sends back. It may be dropped instead.
#[derive(Debug)]
pub struct Dispatched(Arc<usize>);

/// A combine that has been sent. [`Moe::combine_receive`] finishes it. If it is dropped, the next
/// dispatch does that and discards the result.
#[derive(Debug)]
#[must_use = "a combine that is sent must be received"]
pub struct Combining(Arc<usize>);

/// The second half of a call whose first has been queued.
#[derive(Clone, Copy)]
enum Half {
    DispatchReceive,
    CombineReceive,
}

/// The only handle that may be used, and the half that is due. The device checks the order too, since
/// graphs are replayed without the host. A handle holds its dispatch's number of tokens.
#[derive(Default)]
pub(super) struct CallOrder(Mutex<(Weak<usize>, Option<Half>)>);

impl CallOrder {
    fn lock(&self) -> MutexGuard<'_, (Weak<usize>, Option<Half>)> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn issue(&self, tokens: usize, due: Option<Half>) -> Arc<usize> {
        let handle = Arc::new(tokens);
        *self.lock() = (Arc::downgrade(&handle), due);
        handle
    }

    /// The tokens of the handle's dispatch.
    fn check(&self, handle: &Arc<usize>) -> Result<usize> {
        match self.lock().0.as_ptr() == Arc::as_ptr(handle) {
            true => Ok(**handle),
            false => Err(invalid(
                "the handle has been used, or is not of this MoE plan's latest dispatch",
            )),
        }
    }

    /// The half that is due but whose handle was dropped. One whose handle lives is an error.
    fn abandoned(&self) -> Result<Option<Half>> {
        let call = match &*self.lock() {
            (handle, due) if handle.strong_count() == 0 || due.is_none() => return Ok(*due),
            (_, Some(Half::DispatchReceive)) => "dispatch_receive",
            _ => "combine_receive",
        };
        Err(invalid(format_args!("a dispatch cannot start before `{call}`; use two plans")))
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
        let mut launches = self.start_dispatch(stream, tokens, topk_ids, count)?;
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
        let mut launches = self.start_dispatch(stream, tokens, topk_ids, count)?;
        launches
            .finish()
            .map(|()| Dispatching(self.latest.issue(count, Some(Half::DispatchReceive))))
    }

    /// The second half of a [`dispatch`](Self::dispatch).
    pub fn dispatch_receive(&self, stream: &Stream, sent: &Dispatching) -> Result<Dispatched> {
        let count = self.latest.check(&sent.0)?;
        let mut launches = self.launches(stream);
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
        self.check_sums(sums, count)?;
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
        launches.finish().map(|()| Combining(self.latest.issue(count, Some(Half::CombineReceive))))
    }

    /// The second half of a [`combine`](Self::combine).
    pub fn combine_receive(
        &self,
        stream: &Stream,
        sent: &Combining,
        sums: &Buffer<Bf16>,
    ) -> Result<()> {
        let count = self.latest.check(&sent.0)?;
        self.check_sums(sums, count)?;
        let mut launches = self.launches(stream);
        launches.combine_receive(None, sums, count)?;
        launches.finish().map(|()| drop(self.latest.issue(count, None)))
    }

    fn start_dispatch<'a>(
        &'a self,
        stream: &'a Stream,
        tokens: &Buffer<Bf16>,
        ids: &Buffer<i32>,
        count: usize,
    ) -> Result<LaunchBuilder<'a, T>> {
        let abandoned = self.latest.abandoned()?;
        let most = self.shape.tokens;
        if count > most {
            return Err(invalid(format_args!(
                "{count} tokens were given, but the plan was made for {most}"
            )));
        } else if tokens.as_ptr() == self.received.as_ptr().cast() {
            return Err(invalid("`tokens` cannot be the rows that the same plan receives into"));
        }
        check_len("tokens", tokens.len(), count, self.shape.hidden)?;
        check_len("topk_ids", ids.len(), count, self.shape.topk)?;
        let mut launches = self.launches(stream);
        match abandoned {
            Some(Half::DispatchReceive) => launches.dispatch_receive()?,
            Some(Half::CombineReceive) => launches.combine_receive(None, &self.outputs, 0)?,
            None => {}
        }
        launches.finish()?;
        launches.dispatch_send(tokens, ids, count).map(|()| launches)
    }

    fn check_sums(&self, sums: &Buffer<Bf16>, count: usize) -> Result<()> {
        if [self.outputs.as_ptr(), self.received.as_ptr().cast()].contains(&sums.as_ptr()) {
            return Err(invalid("`sums` cannot be the plan's own rows, which peers may be using"));
        }
        check_len("sums", sums.len(), count, self.shape.hidden)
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
