//! Launching on a CUDA stream, ours or the application's, and capturing it in a graph.

use crate::application_graph;
use crate::driver::{Context, call, log_failure};
use crate::gpu::CudaGpu;
use crate::progress::StreamProgress;
use crate::release::{Outstanding, release_due};
use crate::stream::Stream;
use crate::sys::{self, CUstream};
use gin_base::backend::{KeepAlive, Queue, Recording, Request, Running};
use gin_base::error::{Result, fail};
use std::ffi::c_void;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// A CUDA stream that a communicator launches on.
pub struct CudaQueue {
    gpu: Arc<CudaGpu>,
    raw: CUstream,
    /// The stream, unless it is the application's.
    pooled: Option<Stream>,
    progress: Arc<StreamProgress>,
    own_capture: Mutex<Option<OwnCapture>>,
}

/// A capture that we began, and that is under way.
struct OwnCapture {
    /// The kernels' memory, which the graph will own.
    keep_alives: Vec<KeepAlive>,
    /// Holds back the calls that synchronise the context, which would invalidate the capture.
    _outstanding: Outstanding,
}

impl CudaQueue {
    pub fn open(gpu: &Arc<CudaGpu>) -> Result<Self> {
        let stream = gpu.streams.take()?;
        Ok(Self::new(gpu, stream.raw, Some(stream)))
    }

    fn new(gpu: &Arc<CudaGpu>, raw: CUstream, pooled: Option<Stream>) -> Self {
        let progress = StreamProgress::new(gpu.context, raw);
        Self { gpu: gpu.clone(), raw, pooled, progress, own_capture: Mutex::default() }
    }

    /// # Safety
    /// The stream outlives the queue.
    pub unsafe fn adopt(gpu: &Arc<CudaGpu>, raw: CUstream) -> Result<Self> {
        let mut context = Default::default();
        // SAFETY: a live stream, and room for the answer.
        gpu.context.with(|| unsafe { call!(cuStreamGetCtx(raw, &mut context)) })?;
        if context != gpu.context.0 {
            fail!(
                InvalidInput,
                "the stream does not belong to the primary context of {}",
                gpu.name
            );
        }
        Ok(Self::new(gpu, raw, None))
    }

    fn in_context<T>(&self, body: impl FnOnce() -> Result<T>) -> Result<T> {
        self.gpu.context.with(body)
    }

    fn own_capture(&self) -> MutexGuard<'_, Option<OwnCapture>> {
        self.own_capture.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// # Safety
    /// As for `Queue::launch`, and the context is current.
    unsafe fn enqueue(&self, Request { entry, shape, addresses, .. }: Request) -> Result<()> {
        let function = self.gpu.modules.function(entry)?.starting_early(shape.may_start_early);
        let shared_bytes = shape.dynamic_shared_bytes() as u32;
        // SAFETY: the caller's contract.
        unsafe { function.launch(self.raw, [shape.blocks, shape.threads], shared_bytes, addresses) }
    }
}

impl Drop for CudaQueue {
    fn drop(&mut self) {
        if let Some(stream) = self.pooled.take() {
            self.gpu.streams.give_back(stream);
        }
    }
}

impl Queue for CudaQueue {
    fn raw(&self) -> *mut c_void {
        self.raw.0
    }

    unsafe fn launch(&self, request: Request) -> Result<Arc<dyn Running>> {
        // SAFETY: the caller's contract, and the stream outlives its queue.
        unsafe { self.progress.launch(|| self.enqueue(request)) }
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream outlives its queue.
        unsafe { self.progress.synchronize() }?;
        release_due();
        Ok(())
    }

    fn is_capturing(&self) -> Result<bool> {
        let mut status = sys::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: a live stream, and room for the answer.
        let ask = || unsafe { call!(cuStreamIsCapturing(self.raw, &mut status)) };
        self.gpu.context.with_for_launch(ask)?;
        Ok(status != sys::CU_STREAM_CAPTURE_STATUS_NONE)
    }

    fn begin_capture(&self) -> Result<()> {
        // The stricter modes would make the proxies' and other ranks' calls fail meanwhile.
        let mode = sys::CU_STREAM_CAPTURE_MODE_RELAXED;
        let capture = OwnCapture {
            keep_alives: Vec::new(),
            _outstanding: Outstanding::of_capture(self.gpu.context),
        };
        // SAFETY: a live stream.
        self.in_context(|| unsafe { call!(cuStreamBeginCapture_v2(self.raw, mode)) })?;
        *self.own_capture() = Some(capture);
        Ok(())
    }

    unsafe fn capture(
        &self,
        request: Request,
        keep_alive: KeepAlive,
    ) -> Result<Option<Arc<dyn Running>>> {
        self.in_context(|| {
            // SAFETY: the caller's contract. The graph cannot run before it has been given `keep_alive`.
            unsafe { self.enqueue(request) }?;
            if let Some(capture) = &mut *self.own_capture() {
                capture.keep_alives.push(keep_alive);
                return Ok(None);
            }
            // SAFETY: a live stream, whose context is current.
            unsafe { application_graph::keep(self.gpu.context, self.raw, keep_alive) }.map(Some)
        })
    }

    fn end_capture(&self) -> Result<Recording> {
        let capture = self.own_capture().take();
        let context = self.gpu.context;
        let mut graph = Default::default();
        let mut raw = Default::default();
        // SAFETY: a live stream, and room for the handles. An instance does not need its graph.
        context.with(|| unsafe {
            call!(cuStreamEndCapture(self.raw, &mut graph))?;
            call!(cuGraphInstantiateWithFlags(&mut raw, graph, 0)).and(call!(cuGraphDestroy(graph)))
        })?;
        let keep_alives = capture.map(|capture| capture.keep_alives).unwrap_or_default();
        let instance = Instance { raw: Mutex::new(raw), context, _keep_alives: keep_alives };
        // Left to the first replay, the upload could wait for a kernel that is waiting for that replay.
        // SAFETY: a live instance and stream.
        context.with(|| unsafe { call!(cuGraphUpload(raw, self.raw)) })?;
        Ok(Arc::new(instance))
    }

    unsafe fn replay(&self, recording: &Recording) -> Result<Arc<dyn Running>> {
        let Some(Instance { raw, .. }) = recording.downcast_ref() else {
            fail!(Internal, "a graph of another backend")
        };
        let launch_graph = || {
            let raw = raw.lock().unwrap_or_else(PoisonError::into_inner);
            // SAFETY: the caller keeps the instance, whose `KeepAlive`s hold the kernels' memory.
            unsafe { call!(cuGraphLaunch(*raw, self.raw)) }
        };
        // SAFETY: the stream outlives its queue.
        unsafe { self.progress.launch(launch_graph) }
    }
}

/// An instantiated graph, and the memory that its kernels use.
struct Instance {
    /// The driver lets only one thread at a time use it.
    raw: Mutex<sys::CUgraphExec>,
    context: Context,
    _keep_alives: Vec<KeepAlive>,
}

impl Drop for Instance {
    fn drop(&mut self) {
        let raw = *self.raw.get_mut().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: a live instance that is not running.
        log_failure(self.context.with(|| unsafe { call!(cuGraphExecDestroy(raw)) }));
    }
}
