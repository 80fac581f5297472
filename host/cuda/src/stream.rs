//! The CUDA streams that gin-rt creates, and the hardware queues that they share.
//!
//! The driver gives a stream one of the process's hardware queues for as long as the stream has work.
//! When all are taken, a further stream's work goes behind another's. If that other stream's kernel is
//! waiting for this work, the two deadlock.

use crate::driver::{Context, call, code_of, log_failure};
use crate::sys::{self, CUstream};
use gin_base::error::{Result, fail};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// The streams that a pool creates at once. Creating one later can wait for every running kernel.
const STREAMS_CREATED_AHEAD: usize = 16;

/// A stream that does not synchronise with the default one.
pub struct Stream {
    pub raw: CUstream,
    context: Context,
}

impl Stream {
    pub fn new(context: Context) -> Result<Self> {
        Self::with_priority(context, 0)
    }

    /// When blocks wait for room on the GPU, this stream's get it first.
    pub fn high_priority(context: Context) -> Result<Self> {
        Self::with_priority(context, -100) // The driver clamps it to its range.
    }

    fn with_priority(context: Context, priority: i32) -> Result<Self> {
        let mut raw = CUstream::default();
        let flags = sys::CU_STREAM_NON_BLOCKING;
        // SAFETY: room for the handle.
        context.with(|| unsafe { call!(cuStreamCreateWithPriority(&mut raw, flags, priority)) })?;
        Ok(Self { raw, context })
    }

    /// Queues what `enqueue` does, and waits for the stream.
    pub fn finish(&self, enqueue: impl FnOnce(CUstream) -> Result<()>) -> Result<()> {
        self.context.with(|| {
            enqueue(self.raw)?;
            // SAFETY: a live stream.
            unsafe { call!(cuStreamSynchronize(self.raw)) }
        })
    }

    fn is_idle(&self) -> bool {
        // SAFETY: a live stream.
        let code = self.context.with(|| unsafe { code_of!(cuStreamQuery(self.raw)) });
        matches!(code, Ok(0))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: a live stream. This does not wait for its work.
        log_failure(self.context.with(|| unsafe { call!(cuStreamDestroy_v2(self.raw)) }));
    }
}

/// The streams on which one GPU's communicators launch their kernels.
pub struct StreamPool {
    context: Context,
    hardware_queues: usize,
    state: Mutex<PoolState>,
}

/// The part of a pool that changes.
#[derive(Default)]
struct PoolState {
    idle: Vec<Stream>,
    in_use: usize,
    has_warned: bool,
}

/// The number of hardware queues that the driver gives this process on each GPU.
pub fn hardware_queues(is_mps_client: bool) -> usize {
    let default = if is_mps_client { 2 } else { 8 };
    let setting = std::env::var("CUDA_DEVICE_MAX_CONNECTIONS").unwrap_or_default();
    setting.trim().parse().map_or(default, |queues: usize| queues.clamp(1, 32))
}

impl StreamPool {
    pub fn new(context: Context, hardware_queues: usize) -> Result<Self> {
        let mut state = PoolState::default();
        for _ in 0..STREAMS_CREATED_AHEAD {
            state.idle.push(Stream::new(context)?);
        }
        Ok(Self { context, hardware_queues, state: Mutex::new(state) })
    }

    fn state(&self) -> MutexGuard<'_, PoolState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A stream with no work on it. Return it with `give_back`.
    pub fn take(&self) -> Result<Stream> {
        let idle = self.state().idle.pop();
        let stream = match idle {
            Some(stream) => stream,
            None => Stream::new(self.context)?,
        };
        let mut state = self.state();
        state.in_use += 1;
        if state.in_use > self.hardware_queues && !state.has_warned {
            state.has_warned = true;
            gin_base::logging::warn(format_args!(
                "this process has more CUDA streams than its {} hardware queues, so a launch can get stuck behind \
                 a waiting kernel on another stream; raise CUDA_DEVICE_MAX_CONNECTIONS, which can be up to 32",
                self.hardware_queues
            ));
        }
        Ok(stream)
    }

    /// Keeps the stream for its next user, unless the application has left work of its own on it.
    pub fn give_back(&self, stream: Stream) {
        let is_idle = stream.is_idle();
        let mut state = self.state();
        state.in_use -= 1;
        if is_idle {
            state.idle.push(stream);
        }
    }

    /// Fails if that many ranks of one job, all threads of this process, could deadlock for want of
    /// hardware queues. The inbox's service kernel takes one more.
    pub fn check_thread_ranks(&self, ranks: usize, uses_inbox: bool) -> Result<()> {
        let needed = ranks + usize::from(uses_inbox);
        let queues = self.hardware_queues;
        if ranks > 1 && needed > queues {
            fail!(
                Setup,
                "{ranks} ranks in one process on one GPU need {needed} hardware queues, or their kernels deadlock, \
                 but the process has {queues}; start it with CUDA_DEVICE_MAX_CONNECTIONS={}, or run the ranks as processes",
                needed.min(32)
            );
        }
        Ok(())
    }
}
