//! A CUDA event that marks the end of a launch.

use crate::driver::{Context, call, check, code_of, log_failure};
use crate::sys;
use gin_base::backend::{Queue, Running};
use gin_base::error::Result;

/// An event without timing. One that has never been recorded counts as finished.
pub struct Event {
    pub raw: sys::CUevent,
    context: Context,
}

impl Event {
    pub fn new(context: Context) -> Result<Self> {
        let mut raw = Default::default();
        let flags = sys::CU_EVENT_DISABLE_TIMING;
        // SAFETY: room for the handle.
        context.with(|| unsafe { call!(cuEventCreate(&mut raw, flags)) })?;
        Ok(Self { raw, context })
    }

    /// Whether the work before its latest record has ended. It fails if the context has.
    pub fn query(&self) -> Result<bool> {
        // SAFETY: a live event.
        match self.context.with(|| unsafe { code_of!(cuEventQuery(self.raw)) })? {
            sys::CUDA_ERROR_NOT_READY => Ok(false),
            code => check(code, "cuEventQuery").map(|()| true),
        }
    }
}

impl Running for Event {
    fn is_finished(&self) -> bool {
        self.query().unwrap_or(true)
    }

    fn wait(&self) -> Result<()> {
        gin_base::interrupt::poll_until(|| self.is_finished());
        // SAFETY: a live event.
        self.context.with(|| unsafe { call!(cuEventSynchronize(self.raw)) })
    }

    fn precede(&self, queue: &dyn Queue) -> Result<()> {
        let stream = sys::CUstream(queue.raw());
        // SAFETY: a live event, and the queue's live stream.
        self.context.with(|| unsafe { call!(cuStreamWaitEvent(stream, self.raw, 0)) })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: a live event.
        log_failure(self.context.with(|| unsafe { call!(cuEventDestroy_v2(self.raw)) }));
    }
}
