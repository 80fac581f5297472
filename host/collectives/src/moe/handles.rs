//! The handles that keep the halves of MoE calls in order.
//!
//! Each call returns a handle that only the next call accepts. The kernels check the order too, since a
//! graph is replayed without the host.

use gin_base::fail;
use gin_host::Result;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

/// What is inside every handle: the number of tokens in its dispatch. Its address is its identity.
pub(super) type Handle = Arc<usize>;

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
    DispatchReceive,
    CombineReceive,
}

/// The state of a plan's sequence of calls on the host.
#[derive(Default)]
pub(super) struct CallOrder(Mutex<LatestCall>);

/// The call that a plan has queued last.
#[derive(Default)]
struct LatestCall {
    /// Its handle, which is the only one that may be used.
    handle: Weak<usize>,
    /// The half that must come next, if one must.
    due: Option<Half>,
}

impl CallOrder {
    fn latest(&self) -> MutexGuard<'_, LatestCall> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes the handle of a call with that many `tokens`. All earlier handles are then refused.
    pub fn issue(&self, tokens: usize, due: Option<Half>) -> Handle {
        let handle = Arc::new(tokens);
        *self.latest() = LatestCall { handle: Arc::downgrade(&handle), due };
        handle
    }

    /// Ends the sequence, so that no handle is accepted.
    pub fn finish(&self) {
        *self.latest() = LatestCall::default();
    }

    /// The number of tokens in the dispatch of `handle`, if that is the latest handle.
    pub fn check(&self, handle: &Handle) -> Result<usize> {
        if self.latest().handle.as_ptr() != Arc::as_ptr(handle) {
            fail!(
                InvalidInput,
                "the handle has been used, or is not of this MoE plan's latest dispatch"
            );
        }
        Ok(**handle)
    }

    /// The half that is due, but whose handle was dropped. If that handle still exists, it is an error.
    pub fn abandoned(&self) -> Result<Option<Half>> {
        let latest = self.latest();
        let call = match latest.due {
            _ if latest.handle.strong_count() == 0 => return Ok(latest.due),
            None => return Ok(None),
            Some(Half::DispatchReceive) => "dispatch_receive",
            Some(Half::CombineReceive) => "combine_receive",
        };
        fail!(InvalidInput, "a dispatch cannot start before `{call}`; use two plans")
    }
}
