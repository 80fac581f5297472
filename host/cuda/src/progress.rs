//! Finding out how far a stream has got, with as few driver calls as possible.
//!
//! Each launch is numbered, and has an event behind it. A stream runs its work in order, so once the
//! driver has said that one launch has ended, the earlier ones need no call.

use crate::driver::{Context, call, code_of, log_failure};
use crate::event::Event;
use crate::release;
use crate::sys::{CUDA_ERROR_NOT_READY, CUstream};
use gin_base::backend::{Queue, Running};
use gin_base::error::Result;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

const UNQUEUED: u64 = u64::MAX;

/// The launches of one stream, which are numbered from 1.
pub struct StreamProgress {
    stream: CUstream,
    context: Context,
    /// The number of the latest launch. It is locked while one is queued, so numbers are in stream order.
    queued: Mutex<u64>,
    /// All launches up to this number are known to have ended.
    ended: AtomicU64,
    /// The events of launches that are gone, which saves creating and destroying one for each.
    spare_events: Mutex<Vec<Event>>,
}

/// One launch or replay on a stream.
pub struct Launched {
    /// It is `UNQUEUED` until the launch and its event are on the stream.
    number: AtomicU64,
    /// Only `drop` takes it.
    event: Option<Event>,
    progress: Arc<StreamProgress>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl StreamProgress {
    pub fn new(context: Context, stream: CUstream) -> Arc<Self> {
        Arc::new(Self {
            stream,
            context,
            queued: Mutex::new(0),
            ended: AtomicU64::new(0),
            spare_events: Mutex::default(),
        })
    }

    /// Runs `enqueue` with the context current, and records an event behind what it has queued.
    ///
    /// # Safety
    /// The stream is live.
    pub unsafe fn launch(
        self: &Arc<Self>,
        enqueue: impl FnOnce() -> Result<()>,
    ) -> Result<Arc<dyn Running>> {
        let spare = lock(&self.spare_events).pop();
        let event = match spare {
            Some(event) => event,
            None => Event::new(self.context)?,
        };
        let raw_event = event.raw;
        let number = AtomicU64::new(UNQUEUED);
        let launch = Arc::new(Launched { number, event: Some(event), progress: self.clone() });
        release::note_launch(self.context, Arc::<Launched>::downgrade(&launch));
        let mut queued = lock(&self.queued);
        self.context.with_for_launch(|| {
            enqueue()?;
            // SAFETY: a live event and stream. Without the event, the work would outlive its memory.
            unsafe {
                call!(cuEventRecord(raw_event, self.stream))
                    .inspect_err(|_| log_failure(self.wait()))
            }
        })?;
        *queued += 1;
        // Partner: the acquiring load in `Launched::number`.
        launch.number.store(*queued, Ordering::Release);
        Ok(launch)
    }

    /// Waits for all the stream's work.
    ///
    /// # Safety
    /// The stream is live.
    pub unsafe fn synchronize(&self) -> Result<()> {
        let latest = *lock(&self.queued);
        gin_base::interrupt::poll_until(|| {
            // SAFETY: the caller's contract.
            let code = self.context.with(|| unsafe { code_of!(cuStreamQuery(self.stream)) });
            !matches!(code, Ok(CUDA_ERROR_NOT_READY))
        });
        // SAFETY: the caller's contract.
        unsafe { self.wait() }?;
        self.note_ended(latest);
        Ok(())
    }

    /// # Safety
    /// The stream is live.
    unsafe fn wait(&self) -> Result<()> {
        // SAFETY: the caller's contract.
        self.context.with(|| unsafe { call!(cuStreamSynchronize(self.stream)) })
    }

    fn note_ended(&self, number: u64) {
        // Partner: the acquiring load in `Launched::pending_event`.
        self.ended.fetch_max(number, Ordering::Release);
    }
}

impl Launched {
    fn number(&self) -> u64 {
        // Partner: the releasing store in `StreamProgress::launch`.
        self.number.load(Ordering::Acquire)
    }

    /// Its event, unless it is known to have ended.
    fn pending_event(&self) -> Option<&Event> {
        // Partner: the releasing update in `StreamProgress::note_ended`.
        let ended = self.progress.ended.load(Ordering::Acquire);
        self.event.as_ref().filter(|_| ended < self.number())
    }
}

impl Running for Launched {
    fn is_finished(&self) -> bool {
        // Only `release` knows of a launch this early.
        if self.number() == UNQUEUED {
            return false;
        }
        let Some(event) = self.pending_event() else { return true };
        match event.query() {
            Ok(false) => return false,
            Ok(true) => self.progress.note_ended(self.number()),
            Err(_) => {} // The context has failed, which `wait` will say.
        }
        true
    }

    fn wait(&self) -> Result<()> {
        if let Some(event) = self.pending_event() {
            event.wait()?;
            self.progress.note_ended(self.number());
        }
        Ok(())
    }

    fn precede(&self, queue: &dyn Queue) -> Result<()> {
        self.pending_event().map_or(Ok(()), |event| event.precede(queue))
    }
}

impl Drop for Launched {
    fn drop(&mut self) {
        lock(&self.progress.spare_events).extend(self.event.take());
    }
}
