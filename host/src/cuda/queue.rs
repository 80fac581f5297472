//! Launching on a CUDA stream, ours or the application's, and capturing it in a graph.

use super::application_graph;
use super::card::Card;
use super::driver::{Context, Stream, call, log_failure, newer};
use super::event::Event;
use super::release::{Outstanding, release_due};
use cust::sys::{self, CUstream};
use gin_base::backend::{Keepsake, Queue, Recording, Request, Running, Shape};
use gin_base::error::{Result, fail};
use std::ffi::c_void;
use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub struct CudaQueue {
    card: Arc<Card>,
    raw: CUstream,
    _owned: Option<Stream>,
    own_capture: Mutex<Option<OwnCapture>>,
}

/// A capture that we began, and that is under way.
struct OwnCapture {
    /// What the graph will keep.
    keepsakes: Vec<Keepsake>,
    /// Synchronising the context would invalidate the capture.
    _outstanding: Outstanding,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for CudaQueue {}
// SAFETY: the driver is thread-safe.
unsafe impl Sync for CudaQueue {}

impl CudaQueue {
    pub fn open(card: &Arc<Card>) -> Result<Self> {
        let stream = Stream::new(card.context, false)?;
        Ok(Self {
            card: card.clone(),
            raw: stream.raw,
            _owned: Some(stream),
            own_capture: Mutex::default(),
        })
    }

    /// # Safety
    /// The stream outlives the queue.
    pub unsafe fn adopt(card: &Arc<Card>, raw: CUstream) -> Result<Self> {
        let mut context = ptr::null_mut();
        // SAFETY: a live stream, and room for the answer.
        card.context.with(|| unsafe { call!(sys::cuStreamGetCtx(raw, &mut context)) })?;
        if context != card.context.0 {
            fail!(
                InvalidInput,
                "the stream does not belong to the primary context of {}",
                card.name
            );
        }
        Ok(Self { card: card.clone(), raw, _owned: None, own_capture: Mutex::default() })
    }

    fn in_context<T>(&self, body: impl FnOnce() -> Result<T>) -> Result<T> {
        self.card.context.with(body)
    }

    fn own_capture(&self) -> MutexGuard<'_, Option<OwnCapture>> {
        self.own_capture.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// # Safety
    /// As for `Queue::launch`, and the context is current.
    unsafe fn enqueue(&self, Request { entry, shape, addresses, .. }: Request) -> Result<()> {
        let function = self.card.function(entry)?.raw;
        let parameters = addresses.as_ptr().cast_mut().cast();
        let Shape { blocks: [bx, by, bz], threads: [tx, ty, tz], shared_bytes, .. } = shape;
        // SAFETY: the caller's contract. The driver copies the parameters before it returns.
        unsafe {
            call!(sys::cuLaunchKernel(
                function,
                bx,
                by,
                bz,
                tx,
                ty,
                tz,
                shared_bytes as u32,
                self.raw,
                parameters,
                ptr::null_mut()
            ))
        }
    }

    /// Queues what `work` does, and an event behind it.
    fn watched(&self, work: impl FnOnce() -> Result<()>) -> Result<Arc<dyn Running>> {
        let ended = Arc::new(Event::new(self.card.context)?);
        let outstanding = Outstanding::starting();
        self.in_context(|| {
            work()?;
            // SAFETY: a live event and stream. Without the event, the work would outlive its memory.
            unsafe { call!(sys::cuEventRecord(ended.raw, self.raw)) }
                .inspect_err(|_| log_failure(self.synchronize()))
        })?;
        outstanding.until(ended.clone());
        Ok(Arc::new(Watched { ended, _outstanding: outstanding }))
    }
}

impl Queue for CudaQueue {
    fn raw(&self) -> *mut c_void {
        self.raw.cast()
    }

    unsafe fn launch(&self, request: Request) -> Result<Arc<dyn Running>> {
        // SAFETY: the caller's contract.
        self.watched(|| unsafe { self.enqueue(request) })
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: a live stream.
        self.in_context(|| unsafe { call!(sys::cuStreamSynchronize(self.raw)) })?;
        release_due();
        Ok(())
    }

    fn is_capturing(&self) -> Result<bool> {
        let mut status = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: a live stream, and room for the answer.
        self.in_context(|| unsafe { call!(sys::cuStreamIsCapturing(self.raw, &mut status)) })?;
        Ok(status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
    }

    fn begin_capture(&self) -> Result<()> {
        // The stricter modes would make the proxies' and other ranks' calls fail meanwhile.
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        let capture = OwnCapture { keepsakes: Vec::new(), _outstanding: Outstanding::starting() };
        // SAFETY: a live stream.
        self.in_context(|| unsafe { call!(sys::cuStreamBeginCapture_v2(self.raw, mode)) })?;
        *self.own_capture() = Some(capture);
        Ok(())
    }

    unsafe fn capture(
        &self,
        request: Request,
        keepsake: Keepsake,
    ) -> Result<Option<Arc<dyn Running>>> {
        self.in_context(|| {
            // SAFETY: the caller's contract. The graph cannot run before it has been given the keepsake.
            unsafe { self.enqueue(request) }?;
            if let Some(capture) = &mut *self.own_capture() {
                capture.keepsakes.push(keepsake);
                return Ok(None);
            }
            // SAFETY: a live stream, whose context is current.
            unsafe { application_graph::keep(self.card.context, self.raw, keepsake) }.map(Some)
        })
    }

    fn end_capture(&self) -> Result<Recording> {
        let capture = self.own_capture().take();
        let context = self.card.context;
        let mut graph = ptr::null_mut();
        let mut raw = ptr::null_mut();
        // SAFETY: a live stream, and room for the handles. An instance does not need its graph.
        context.with(|| unsafe {
            call!(sys::cuStreamEndCapture(self.raw, &mut graph))?;
            call!(newer::cuGraphInstantiateWithFlags(&mut raw, graph, 0))
                .and(call!(sys::cuGraphDestroy(graph)))
        })?;
        let keepsakes = capture.map(|capture| capture.keepsakes).unwrap_or_default();
        Ok(Arc::new(Instance { raw: Mutex::new(raw), context, _keepsakes: keepsakes }))
    }

    unsafe fn replay(&self, recording: &Recording) -> Result<Arc<dyn Running>> {
        let Some(Instance { raw, .. }) = recording.downcast_ref() else {
            fail!(Internal, "a graph of another backend")
        };
        self.watched(|| {
            let raw = raw.lock().unwrap_or_else(PoisonError::into_inner);
            // SAFETY: the caller keeps the instance, whose keepsakes keep the kernels' memory.
            unsafe { call!(sys::cuGraphLaunch(*raw, self.raw)) }
        })
    }
}

/// A graph that is ready to run.
struct Instance {
    /// The driver lets only one thread at a time use it.
    raw: Mutex<sys::CUgraphExec>,
    context: Context,
    _keepsakes: Vec<Keepsake>,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Instance {}
// SAFETY: the handle is behind a lock.
unsafe impl Sync for Instance {}

impl Drop for Instance {
    fn drop(&mut self) {
        let raw = *self.raw.get_mut().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: a live instance that is not running.
        log_failure(self.context.with(|| unsafe { call!(sys::cuGraphExecDestroy(raw)) }));
    }
}

struct Watched {
    ended: Arc<Event>,
    _outstanding: Outstanding,
}

impl Running for Watched {
    fn is_finished(&self) -> bool {
        self.ended.is_finished()
    }

    fn wait(&self) -> Result<()> {
        self.ended.wait()
    }

    fn precede(&self, queue: &dyn Queue) -> Result<()> {
        self.ended.precede(queue)
    }
}
