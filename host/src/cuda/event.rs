//! A CUDA event that marks the end of a launch.

use super::driver::{Context, call, code_of, log_failure};
use cust::sys;
use gin_base::backend::{Queue, Running};
use gin_base::error::Result;
use std::ptr;

/// An event without timing. One that has never been recorded counts as finished.
pub struct Event {
    pub raw: sys::CUevent,
    context: Context,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Event {}
// SAFETY: the driver is thread-safe.
unsafe impl Sync for Event {}

impl Event {
    pub fn new(context: Context) -> Result<Self> {
        let mut raw = ptr::null_mut();
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: room for the handle.
        context.with(|| unsafe { call!(sys::cuEventCreate(&mut raw, flags)) })?;
        Ok(Self { raw, context })
    }
}

impl Running for Event {
    fn is_finished(&self) -> bool {
        // SAFETY: a live event.
        let code = self.context.with(|| Ok(unsafe { code_of!(sys::cuEventQuery(self.raw)) }));
        !code.is_ok_and(|code| code == sys::CUresult::CUDA_ERROR_NOT_READY as u32)
    }

    fn wait(&self) -> Result<()> {
        // SAFETY: a live event.
        self.context.with(|| unsafe { call!(sys::cuEventSynchronize(self.raw)) })
    }

    fn precede(&self, queue: &dyn Queue) -> Result<()> {
        let stream = queue.raw().cast();
        // SAFETY: a live event, and the queue's live stream.
        self.context.with(|| unsafe { call!(sys::cuStreamWaitEvent(stream, self.raw, 0)) })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: a live event.
        log_failure(self.context.with(|| unsafe { call!(sys::cuEventDestroy_v2(self.raw)) }));
    }
}
