//! Our kernels in a graph that the application captures, replays and destroys with its own CUDA calls.
//!
//! A CUDA user object ties the kernels' memory to the graph and to all its copies and instances. An
//! event-record node behind the kernels shows whether a replay is queued or running. For each plan in
//! the graph, an event-wait node and another event-record node order the replay among the plan's calls.

use crate::driver::{Context, call};
use crate::event::Event;
use crate::release::Outstanding;
use crate::sys::{self, CUevent, CUgraph, CUgraphNode, CUstream};
use gin_base::backend::{GraphEvent, KeepAlive, Queue, Running};
use gin_base::error::{Result, fail};
use gin_proxy::SetupError;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ffi::c_void;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::{ptr, thread};

/// What we keep for one of the application's graphs.
struct ApplicationGraph {
    /// Dropped before the memory, so that a destroyed graph does not hold back its release.
    _outstanding: Outstanding,
    keep_alives: Vec<KeepAlive>,
    /// Is recorded behind all our kernels.
    replays: RecordNode,
    /// Each plan's event is recorded behind the plan's kernels.
    plans: BTreeMap<CUevent, RecordNode>,
}

/// A node that records an event. Nothing depends on it, so it delays none of the graph's work.
struct RecordNode {
    event: Arc<Event>,
    node: CUgraphNode,
    /// The last kernel that each stream has put before it. The node depends on just these.
    last_kernels: BTreeMap<CUstream, CUgraphNode>,
}

impl RecordNode {
    /// # Safety
    /// The capture is still under way, and its context is current. The graph does not outlive the result.
    unsafe fn add(capture: &Capture, event: Arc<Event>) -> Result<Self> {
        let mut node = Default::default();
        // SAFETY: the caller's contract, and room for the node.
        unsafe {
            call!(cuGraphAddEventRecordNode(&mut node, capture.graph, ptr::null(), 0, event.raw))
        }?;
        Ok(Self { event, node, last_kernels: BTreeMap::new() })
    }

    /// Moves the node behind the kernel that has just been captured.
    ///
    /// # Safety
    /// The capture is of the node's graph and still under way, and its context is current.
    unsafe fn follow(&mut self, capture: &Capture) -> Result<()> {
        let Some(&kernel) = capture.last_nodes.first() else {
            fail!(Device, "the stream's capture has lost a kernel")
        };
        // SAFETY: nodes of a live graph, which may be edited while it is captured.
        unsafe {
            call!(cuGraphAddDependencies(capture.graph, &kernel, &self.node, 1))?;
            if let Some(earlier) = self.last_kernels.insert(capture.stream, kernel) {
                call!(cuGraphRemoveDependencies(capture.graph, &earlier, &self.node, 1))?;
            }
        }
        Ok(())
    }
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

/// The state of a stream's capture.
struct Capture {
    id: u64,
    stream: CUstream,
    graph: CUgraph,
    /// What the stream's next node will depend on. Just after a launch, that is its kernel.
    last_nodes: Vec<CUgraphNode>,
}

impl Capture {
    /// The capture of `stream`, if it has one.
    ///
    /// # Safety
    /// The stream is live, and its context is current.
    unsafe fn of(stream: CUstream) -> Result<Option<Self>> {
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
        match status {
            sys::CU_STREAM_CAPTURE_STATUS_NONE => return Ok(None),
            sys::CU_STREAM_CAPTURE_STATUS_ACTIVE => {}
            _ => fail!(Device, "the stream's capture has been invalidated"),
        }
        // SAFETY: the driver's list has `count` nodes, and lasts until the next call on the stream.
        let last_nodes = Vec::from_iter((0..count).map(|index| unsafe { *last_nodes.add(index) }));
        Ok(Some(Self { id, stream, graph, last_nodes }))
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

    /// What we keep for the captured graph.
    ///
    /// # Safety
    /// The capture is still under way, and `context` is current.
    unsafe fn of(&mut self, context: Context, capture: &Capture) -> Result<&mut ApplicationGraph> {
        let graph = match self.by_capture_id.remove(&capture.id) {
            Some(graph) => graph,
            // SAFETY: the caller's contract.
            None => unsafe { self.add(context, capture) }?,
        };
        Ok(self.by_capture_id.entry(capture.id).or_insert(graph))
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
        // SAFETY: the graph is live. The object owns the box once it exists, and the graph takes a
        // reference of its own. The event lives until the object's destructor has run.
        let replays = unsafe {
            call!(cuUserObjectCreate(&mut object, destructor.cast(), report_destruction, 1, flags))
                .inspect_err(|_| drop(Box::from_raw(destructor)))?;
            call!(cuGraphRetainUserObject(capture.graph, object, 1, 0))
                .and(call!(cuUserObjectRelease(object, 1)))?;
            RecordNode::add(capture, replays)?
        };
        Ok(ApplicationGraph {
            _outstanding: Outstanding::of_graph(context, replays.event.clone()),
            keep_alives: Vec::new(),
            replays,
            plans: BTreeMap::new(),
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
    let Some(capture) = (unsafe { Capture::of(stream) })? else {
        fail!(Device, "the stream's capture has ended")
    };
    let mut graphs = graphs();
    // SAFETY: the capture is active, and the context is current.
    let graph = unsafe { graphs.of(context, &capture) }?;
    graph.keep_alives.push(std::mem::ManuallyDrop::into_inner(keep_alive));
    // SAFETY: the same.
    unsafe { graph.replays.follow(&capture) }?;
    Ok(graph.replays.event.clone())
}

/// The event by which a plan's calls follow each other, once one is in a graph of the application's.
pub struct PlanEvent {
    pub context: Context,
    pub event: Arc<Event>,
}

impl GraphEvent for PlanEvent {
    fn wait(&self, queue: &dyn Queue) -> Result<()> {
        let stream = CUstream(queue.raw());
        // SAFETY: the queue's stream is live, and the context is current.
        self.context.with(|| unsafe {
            let Some(capture) = Capture::of(stream)? else { return self.event.precede(queue) };
            let mut earlier = self.nodes_to_follow(&capture)?;
            // The application may have ordered its streams already, and a graph refuses a second such edge.
            earlier.retain(|node| !capture.last_nodes.contains(node));
            if earlier.is_empty() {
                return Ok(());
            }
            let count = earlier.len();
            let flags = sys::CU_STREAM_ADD_CAPTURE_DEPENDENCIES;
            call!(cuStreamUpdateCaptureDependencies(stream, earlier.as_mut_ptr(), count, flags))
        })
    }

    fn record(&self, queue: &dyn Queue) -> Result<()> {
        let stream = CUstream(queue.raw());
        // SAFETY: the queue's stream is live, and the context is current. The graph's entry lives
        // until the graph has been destroyed.
        self.context.with(|| unsafe {
            let Some(capture) = Capture::of(stream)? else {
                return call!(cuEventRecord(self.event.raw, stream));
            };
            let mut graphs = graphs();
            let plan = match graphs.of(self.context, &capture)?.plans.entry(self.event.raw) {
                Entry::Occupied(plan) => plan.into_mut(),
                Entry::Vacant(plan) => plan.insert(RecordNode::add(&capture, self.event.clone())?),
            };
            plan.follow(&capture)
        })
    }
}

impl PlanEvent {
    /// What the plan's next kernel in a graph must follow. For its first, that is a new node that waits
    /// for the event. For a later one, it is the plan's kernels that other streams have captured.
    ///
    /// # Safety
    /// The capture is still under way, and the context is current.
    unsafe fn nodes_to_follow(&self, capture: &Capture) -> Result<Vec<CUgraphNode>> {
        let mut graphs = graphs();
        // SAFETY: the caller's contract.
        let graph = unsafe { graphs.of(self.context, capture) }?;
        if let Some(plan) = graph.plans.get(&self.event.raw) {
            let elsewhere = plan.last_kernels.iter().filter(|(on, _)| **on != capture.stream);
            return Ok(elsewhere.map(|(_, &kernel)| kernel).collect());
        }
        graph.keep_alives.push(Box::new(self.event.clone()));
        let mut node = Default::default();
        // SAFETY: a live graph, which now keeps the event, and room for the node.
        unsafe {
            call!(cuGraphAddEventWaitNode(&mut node, capture.graph, ptr::null(), 0, self.event.raw))
        }?;
        Ok(vec![node])
    }
}
