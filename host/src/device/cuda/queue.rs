//! Launching on a CUDA stream, ours or the application's, and capturing it in a graph.

use super::card::Card;
use super::driver::{Context, Stream, call, code_of, log_failure, newer};
use super::release::{Outstanding, Owner, release_after_synchronising};
use crate::device::{Keepsake, Queue, Recording, Request, Running, Shape};
use crate::error::{Result, fail};
use cust::sys::{self, CUstream};
use std::ffi::c_void;
use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub struct CudaQueue {
    card: Arc<Card>,
    owner: Owner,
    raw: CUstream,
    _owned: Option<Stream>,
    /// What the graph will keep, while a capture that we began is under way.
    own_capture: Mutex<Option<Vec<Keepsake>>>,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for CudaQueue {}
// SAFETY: the driver is thread-safe.
unsafe impl Sync for CudaQueue {}

impl CudaQueue {
    pub fn open(card: &Arc<Card>, owner: Owner) -> Result<Self> {
        let stream = Stream::new(card.context, false)?;
        Ok(Self {
            card: card.clone(),
            owner,
            raw: stream.raw,
            _owned: Some(stream),
            own_capture: Mutex::default(),
        })
    }

    /// # Safety
    /// The stream outlives the queue.
    pub unsafe fn adopt(card: &Arc<Card>, owner: Owner, raw: CUstream) -> Result<Self> {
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
        Ok(Self { card: card.clone(), owner, raw, _owned: None, own_capture: Mutex::default() })
    }

    fn in_context<T>(&self, body: impl FnOnce() -> Result<T>) -> Result<T> {
        self.card.context.with(body)
    }

    fn own_capture(&self) -> MutexGuard<'_, Option<Vec<Keepsake>>> {
        self.own_capture.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// # Safety
    /// As for `Queue::launch`, and the context is current.
    unsafe fn enqueue(&self, Request { entry, shape, addresses, .. }: Request) -> Result<()> {
        let (function, parameters) =
            (self.card.function(entry)?.raw, addresses.as_ptr().cast_mut().cast());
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
        let (ended, outstanding) =
            (Arc::new(Ended::new(self.card.context)?), Outstanding::of_launch());
        self.in_context(|| {
            work()?;
            // SAFETY: a live event and stream. Without the event, the work would outlive its memory.
            unsafe { call!(sys::cuEventRecord(ended.event, self.raw)) }
                .inspect_err(|_| log_failure(self.synchronize()))
        })?;
        outstanding.until(ended.clone());
        Ok(Arc::new(Watched { ended, _outstanding: outstanding }))
    }

    /// The graph that the stream is being captured into, by anyone. The context is current.
    fn graph_in_capture(&self) -> Result<sys::CUgraph> {
        let (mut status, mut graph) =
            (sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE, ptr::null_mut());
        // SAFETY: a live stream, and room for the answers that are asked for.
        unsafe {
            call!(sys::cuStreamGetCaptureInfo_v2(
                self.raw,
                &mut status,
                ptr::null_mut(),
                &mut graph,
                ptr::null_mut(),
                ptr::null_mut()
            ))
        }?;
        if status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE {
            fail!(Device, "the stream's capture has ended or been invalidated");
        }
        Ok(graph)
    }
}

/// Has the application's `graph`, and every copy and instance of it, keep `keepsake`.
///
/// # Safety
/// The graph is live, and its context is current.
unsafe fn entrust(graph: sys::CUgraph, keepsake: Keepsake) -> Result<()> {
    /// The driver forbids CUDA calls on the thread that calls this, and the keepsake makes some.
    unsafe extern "C" fn release(keepsake: *mut c_void) {
        // SAFETY: the box below, and this runs once.
        let keepsake =
            std::mem::ManuallyDrop::new(unsafe { Box::<Keepsake>::from_raw(keepsake.cast()) });
        let _ = std::thread::Builder::new()
            .spawn(move || drop(std::mem::ManuallyDrop::into_inner(keepsake)));
    }
    let (keepsake, mut object) = (Box::into_raw(Box::new(keepsake)), ptr::null_mut());
    let unsynchronised = sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
    // SAFETY: the object owns the box once it exists, and the graph takes a reference of its own.
    unsafe {
        call!(sys::cuUserObjectCreate(
            &mut object,
            keepsake.cast(),
            Some(release),
            1,
            unsynchronised
        ))
        .inspect_err(|_| drop(Box::from_raw(keepsake)))?;
        call!(sys::cuGraphRetainUserObject(graph, object, 1, 0))
            .and(call!(sys::cuUserObjectRelease(object, 1)))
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
        release_after_synchronising(self.owner);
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
        // SAFETY: a live stream.
        self.in_context(|| unsafe { call!(sys::cuStreamBeginCapture_v2(self.raw, mode)) })?;
        *self.own_capture() = Some(Vec::new());
        Ok(())
    }

    unsafe fn capture(&self, request: Request, keepsake: Keepsake) -> Result<()> {
        self.in_context(|| {
            match &mut *self.own_capture() {
                Some(keepsakes) => keepsakes.push(keepsake),
                // SAFETY: the graph lives at least until its capture ends.
                None => unsafe {
                    entrust(
                        self.graph_in_capture()?,
                        // The keepsake may be the last of its rank, whose releases cannot then wait.
                        Box::new((Outstanding::of_graph(self.owner), keepsake)),
                    )
                }?,
            }
            // SAFETY: the caller's contract, and the graph now keeps the kernel's memory.
            unsafe { self.enqueue(request) }
        })
    }

    fn end_capture(&self) -> Result<Recording> {
        let (keepsakes, context) =
            (self.own_capture().take().unwrap_or_default(), self.card.context);
        let (mut graph, mut raw) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: a live stream, and room for the handles. An instance does not need its graph.
        context.with(|| unsafe {
            call!(sys::cuStreamEndCapture(self.raw, &mut graph))?;
            call!(newer::cuGraphInstantiateWithFlags(&mut raw, graph, 0))
                .and(call!(sys::cuGraphDestroy(graph)))
        })?;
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
    ended: Arc<Ended>,
    _outstanding: Outstanding,
}

impl Running for Watched {
    fn is_finished(&self) -> bool {
        self.ended.is_finished()
    }

    fn wait(&self) -> Result<()> {
        self.ended.wait()
    }
}

/// The event that follows a launch.
struct Ended {
    event: sys::CUevent,
    context: Context,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Ended {}
// SAFETY: the driver is thread-safe.
unsafe impl Sync for Ended {}

impl Ended {
    fn new(context: Context) -> Result<Self> {
        let (mut event, flags) =
            (ptr::null_mut(), sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32);
        // SAFETY: room for the handle.
        context.with(|| unsafe { call!(sys::cuEventCreate(&mut event, flags)) })?;
        Ok(Self { event, context })
    }
}

impl Running for Ended {
    fn is_finished(&self) -> bool {
        // SAFETY: a live event.
        let code = self.context.with(|| Ok(unsafe { code_of!(sys::cuEventQuery(self.event)) }));
        !code.is_ok_and(|code| code == sys::CUresult::CUDA_ERROR_NOT_READY as u32)
    }

    fn wait(&self) -> Result<()> {
        // SAFETY: a live event.
        self.context.with(|| unsafe { call!(sys::cuEventSynchronize(self.event)) })
    }
}

impl Drop for Ended {
    fn drop(&mut self) {
        // SAFETY: a live event.
        log_failure(self.context.with(|| unsafe { call!(sys::cuEventDestroy_v2(self.event)) }));
    }
}
