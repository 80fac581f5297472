//! Completion queues.

use super::handle::Handle;
use super::nic::Nic;
use super::sys;
use crate::error::SetupError;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

pub struct CompletionQueue {
    pub handle: Handle<sys::ibv_cq>,
    poll_cq: sys::PollCq,
    nic: Arc<Nic>,
    has_logged_error: AtomicBool,
}

impl CompletionQueue {
    /// The caller keeps `channel` for longer than the queue.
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

    /// Only the id, the status and the vendor's code of a failed completion are defined.
    #[inline]
    pub fn poll<'a>(&self, room: &'a mut [sys::ibv_wc]) -> &'a [sys::ibv_wc] {
        let queue = self.handle.get();
        // SAFETY: a live completion queue, and room for the batch.
        let count = unsafe { (self.poll_cq)(queue, room.len() as i32, room.as_mut_ptr()) };
        if count < 0 && !self.has_logged_error.swap(true, Ordering::Relaxed) {
            // There is no request to blame. An event or the engine's stall check fails the lanes.
            tracing::error!("ibv_poll_cq on {} returned {count}", self.nic);
        }
        &room[..(count.max(0) as usize).min(room.len())]
    }
}
