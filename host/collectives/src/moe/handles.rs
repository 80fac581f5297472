//! The handles that keep the halves of MoE calls in order.
//!
//! Each call returns a handle that only the next call accepts. The kernels check the order too, since a
//! graph is replayed without the host.

use gin_base::fail;
use gin_host::Result;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// In a [`CallOrder`], the bits that say which [`Half`] must come next, if one must.
const DUE: u64 = 3;
/// The latest call's handle still exists.
const HELD: u64 = 4;
/// One in the count of calls.
const CALL: u64 = 8;

/// What is inside every handle.
#[derive(Debug)]
pub(super) struct Handle {
    order: Arc<AtomicU64>,
    /// What `order` holds until the plan's next call.
    state: u64,
    /// The number of tokens in its dispatch.
    tokens: usize,
}

impl Drop for Handle {
    fn drop(&mut self) {
        if self.state & DUE != 0 {
            _ = self.order.compare_exchange(self.state, self.state - HELD, Relaxed, Relaxed);
        }
    }
}

/// A dispatch that has been sent. [`Moe::dispatch_receive`](crate::Moe::dispatch_receive) finishes it. If it is dropped, the next
/// dispatch does that and discards the result.
#[derive(Debug)]
#[must_use = "a dispatch that is sent must be received"]
pub struct Dispatching(pub(super) Handle);

/// A dispatch that has been received, which [`Moe::combine`](crate::Moe::combine) sends back. It may be dropped instead.
#[derive(Debug)]
pub struct Dispatched(pub(super) Handle);

/// A combine that has been sent. [`Moe::combine_receive`](crate::Moe::combine_receive) finishes it. If it is dropped, the next
/// dispatch does that and discards the result.
#[derive(Debug)]
#[must_use = "a combine that is sent must be received"]
pub struct Combining(pub(super) Handle);

/// The second half of a call whose first half has been queued.
#[derive(Clone, Copy)]
pub(super) enum Half {
    DispatchReceive = 1,
    CombineReceive = 2,
}

/// The state of a plan's sequence of calls on the host.
#[derive(Default)]
pub(super) struct CallOrder(Arc<AtomicU64>);

impl CallOrder {
    /// Counts a call, after which all earlier handles are refused.
    fn advance(&self, bits: u64) -> u64 {
        let state = (self.0.load(Relaxed) / CALL + 1) * CALL + bits;
        self.0.store(state, Relaxed);
        state
    }

    /// Makes the handle of a call with that many `tokens`.
    pub fn issue(&self, tokens: usize, due: Option<Half>) -> Handle {
        let state = self.advance(HELD + due.map_or(0, |half| half as u64));
        Handle { order: self.0.clone(), state, tokens }
    }

    /// Ends the sequence, so that no handle is accepted.
    pub fn finish(&self) {
        self.advance(0);
    }

    /// The number of tokens in the dispatch of `handle`, if that is the latest handle.
    pub fn check(&self, handle: &Handle) -> Result<usize> {
        if !Arc::ptr_eq(&self.0, &handle.order) || self.0.load(Relaxed) != handle.state {
            fail!(
                InvalidInput,
                "the handle has been used, or is not of this MoE plan's latest dispatch"
            );
        }
        Ok(handle.tokens)
    }

    /// The half that must come next, if one must.
    pub fn due(&self) -> Option<Half> {
        let due = self.0.load(Relaxed) & DUE;
        [Half::DispatchReceive, Half::CombineReceive].into_iter().find(|&half| half as u64 == due)
    }

    /// The half that is due, but whose handle was dropped. If that handle still exists, it is an error.
    pub fn abandoned(&self) -> Result<Option<Half>> {
        let call = match self.due() {
            Some(Half::DispatchReceive) => "dispatch_receive",
            Some(Half::CombineReceive) => "combine_receive",
            None => return Ok(None),
        };
        if self.0.load(Relaxed) & HELD != 0 {
            fail!(InvalidInput, "a dispatch cannot start before `{call}`; use two plans");
        }
        Ok(self.due())
    }
}
