//! A verbs completion queue.

use super::handle::Handle;
use super::nic::Nic;
use super::sys;
use crate::error::SetupError;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

/// Owns an `ibv_cq`.
pub struct CompletionQueue {
    pub handle: Handle<sys::ibv_cq>,
    /// The provider's function, looked up once.
    poll_cq: sys::PollCq,
    nic: Arc<Nic>,
    /// Keeps a queue that fails every poll from flooding the log.
    has_logged_error: AtomicBool,
}

impl CompletionQueue {
    /// Creates a queue that reports its events to `channel`, if there is one. The caller keeps the
    /// channel alive for longer than the queue.
    pub fn new(
        nic: &Arc<Nic>,
        entries: u32,
        channel: Option<&Handle<sys::ibv_comp_channel>>,
    ) -> Result<Self, SetupError> {
        let context = nic.context.get();
        let channel = channel.map_or(ptr::null_mut(), Handle::get);
        // SAFETY: an open device, a live channel or none, and the verbs are counterparts.
        let handle = unsafe {
            let queue =
                (nic.library.ibv_create_cq)(context, entries as i32, ptr::null_mut(), channel, 0);
            Handle::new(queue, nic.library.ibv_destroy_cq)
        };
        let handle = handle
            .map_err(SetupError::during(format_args!("ibv_create_cq of {entries} on {nic}")))?;
        let poll_cq = nic.library.poll_cq.unwrap_or(nic.provider().poll_cq);
        Ok(Self { handle, poll_cq, nic: nic.clone(), has_logged_error: AtomicBool::new(false) })
    }

    /// Fills the start of `buffer` with completions, and returns that part.
    #[inline]
    pub fn poll<'a>(&self, buffer: &'a mut [sys::ibv_wc]) -> &'a [sys::ibv_wc] {
        let queue = self.handle.get();
        // SAFETY: a live completion queue, and a buffer of the length that is passed.
        let count = unsafe { (self.poll_cq)(queue, buffer.len() as i32, buffer.as_mut_ptr()) };
        if count < 0 && !self.has_logged_error.swap(true, Ordering::Relaxed) {
            // There is no request to blame. An asynchronous event or the engine's stall check will
            // fail the lanes.
            tracing::error!("ibv_poll_cq on {} returned {count}", self.nic);
        }
        &buffer[..(count.max(0) as usize).min(buffer.len())]
    }
}
