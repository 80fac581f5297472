//! Our kernels in a graph that the application captures, replays and destroys with its own CUDA calls.
//!
//! A CUDA user object ties the kernels' memory to the graph and to all its copies and instances. An
//! event-record node behind the kernels shows whether a replay is queued or running.

use crate::driver::{Context, call};
use crate::event::Event;
use crate::release::Outstanding;
use crate::sys::{self, CUgraph, CUgraphNode, CUstream};
use gin_base::backend::{KeepAlive, Running};
use gin_base::error::{Result, fail};
use gin_proxy::SetupError;
use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::{ptr, thread};

/// What we keep for one of the application's graphs.
struct ApplicationGraph {
    /// Dropped before the memory, so that a destroyed graph does not hold back its release.
    _outstanding: Outstanding,
    keep_alives: Vec<KeepAlive>,
    replays: Arc<Event>,
    /// The node that records `replays`. Nothing depends on it, so it delays none of the graph's work.
    event_node: CUgraphNode,
    /// The last kernel that each stream has captured. The event's node depends on just these.
    last_kernels: BTreeMap<CUstream, CUgraphNode>,
}

/// The application's graphs that hold our kernels, and the channel to the thread that drops their memory.
struct Graphs {
    by_capture_id: BTreeMap<u64, ApplicationGraph>,
    destroyed: Option<mpsc::Sender<u64>>,
}

fn graphs() -> MutexGuard<'static, Graphs> {
    static GRAPHS: Mutex<Graphs> =
        Mutex::new(Graphs { by_capture_id: BTreeMap::new(), destroyed: None });
    GRAPHS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The payload of a graph's user object.
struct DestructionReport {
    capture_id: u64,
    destroyed: mpsc::Sender<u64>,
}

/// The driver forbids CUDA calls on the thread that calls this, and dropping a graph's memory makes some.
unsafe extern "C" fn report_destruction(destructor: *mut c_void) {
    // SAFETY: the box that `Graphs::add` gave to the user object, and the driver calls this once.
    let destructor = unsafe { Box::<DestructionReport>::from_raw(destructor.cast()) };
    _ = destructor.destroyed.send(destructor.capture_id);
}

/// The state of a stream's capture, just after a kernel was added.
struct Capture {
    id: u64,
    graph: CUgraph,
    kernel: CUgraphNode,
}

impl Capture {
    /// # Safety
    /// The stream is live, and its context is current.
    unsafe fn of(stream: CUstream) -> Result<Self> {
        let mut status = sys::CU_STREAM_CAPTURE_STATUS_NONE;
        let mut id = 0;
        let mut graph = Default::default();
        let mut last_nodes = ptr::null();
        let mut count = 0;
        // SAFETY: a live stream, and room for the answers.
        unsafe {
            call!(cuStreamGetCaptureInfo_v2(
                stream,
                &mut status,
                &mut id,
                &mut graph,
                &mut last_nodes,
                &mut count
            ))
        }?;
        if status != sys::CU_STREAM_CAPTURE_STATUS_ACTIVE || count == 0 {
            fail!(Device, "the stream's capture has ended or been invalidated");
        }
        // SAFETY: the driver's list has `count` nodes, and lasts until the next call on the stream.
        Ok(Self { id, graph, kernel: unsafe { *last_nodes } })
    }
}

impl Graphs {
    /// Starts the process's one thread for destroyed graphs, unless it runs already.
    fn destroyed(&mut self) -> Result<mpsc::Sender<u64>> {
        if let Some(sender) = &self.destroyed {
            return Ok(sender.clone());
        }
        let (sender, receiver) = mpsc::channel();
        let drop_graphs = move || {
            for capture_id in receiver {
                let graph = graphs().by_capture_id.remove(&capture_id);
                drop(graph); // Outside the lock, since this runs the application's destructors.
            }
        };
        thread::Builder::new()
            .name("gin-graphs".into())
            .spawn(drop_graphs)
            .map_err(SetupError::during("starting the thread that frees graphs"))?;
        Ok(self.destroyed.insert(sender).clone())
    }

    /// Adds the event's node and the user object to a graph that has had none of our kernels.
    ///
    /// # Safety
    /// The capture is still under way, and `context` is current.
    unsafe fn add(&mut self, context: Context, capture: &Capture) -> Result<ApplicationGraph> {
        let replays = Arc::new(Event::new(context)?);
        let destructor = DestructionReport { capture_id: capture.id, destroyed: self.destroyed()? };
        let destructor = Box::into_raw(Box::new(destructor));
        let flags = sys::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC;
        let mut object = Default::default();
        let mut event_node = Default::default();
        // SAFETY: the graph is live. The object owns the box once it exists, and the graph takes a
        // reference of its own. The event lives until the object's destructor has run.
        unsafe {
            call!(cuUserObjectCreate(&mut object, destructor.cast(), report_destruction, 1, flags))
                .inspect_err(|_| drop(Box::from_raw(destructor)))?;
            call!(cuGraphRetainUserObject(capture.graph, object, 1, 0))
                .and(call!(cuUserObjectRelease(object, 1)))?;
            call!(cuGraphAddEventRecordNode(
                &mut event_node,
                capture.graph,
                ptr::null(),
                0,
                replays.raw
            ))?;
        }
        Ok(ApplicationGraph {
            _outstanding: Outstanding::of_graph(replays.clone()),
            keep_alives: Vec::new(),
            replays,
            event_node,
            last_kernels: BTreeMap::new(),
        })
    }
}

/// Has the graph that `stream` is being captured into keep `keep_alive`, which belongs to the kernel that
/// was captured last. Returns what is finished whenever no replay of that graph is queued or running.
///
/// # Safety
/// The stream is live, and `context` is current.
pub unsafe fn keep(
    context: Context,
    stream: CUstream,
    keep_alive: KeepAlive,
) -> Result<Arc<dyn Running>> {
    // The kernel is in the graph already. If this fails, its memory is leaked and not freed under it.
    let keep_alive = std::mem::ManuallyDrop::new(keep_alive);
    // SAFETY: the caller's contract.
    let capture = unsafe { Capture::of(stream) }?;
    let mut graphs = graphs();
    let graph = match graphs.by_capture_id.remove(&capture.id) {
        Some(graph) => graph,
        // SAFETY: the capture is active, and the context is current.
        None => unsafe { graphs.add(context, &capture) }?,
    };
    let graph = graphs.by_capture_id.entry(capture.id).or_insert(graph);
    graph.keep_alives.push(std::mem::ManuallyDrop::into_inner(keep_alive));
    // SAFETY: nodes of a live graph, which may be edited while it is captured.
    unsafe {
        call!(cuGraphAddDependencies(capture.graph, &capture.kernel, &graph.event_node, 1))?;
        if let Some(earlier) = graph.last_kernels.insert(stream, capture.kernel) {
            call!(cuGraphRemoveDependencies(capture.graph, &earlier, &graph.event_node, 1))?;
        }
    }
    Ok(graph.replays.clone())
}
