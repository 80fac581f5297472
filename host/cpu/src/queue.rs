//! The CPU's twin of a CUDA stream, with capture into graphs.

use crate::kernel::Kernel;
use gin_base::backend::{KeepAlive, Queue, Recording, Request, Running};
use gin_base::error::{Result, fail};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

/// What runs the kernels of a [`CpuQueue`]: an OS thread, or the simulator.
pub trait Runner: Send + Sync {
    /// Runs `kernels` one after another, once the queue's earlier work has ended.
    ///
    /// # Safety
    /// The kernels' memory lives until the outcome has been waited for.
    unsafe fn start(&self, kernels: Vec<Kernel>) -> Result<Arc<dyn Running>>;
}

/// A stream whose kernels run on the CPU. It hands them to its runner, or captures them in a graph.
pub struct CpuQueue<R> {
    runner: R,
    state: Mutex<QueueState>,
}

/// The part of a [`CpuQueue`] that its calls change.
#[derive(Default)]
struct QueueState {
    /// The last launch or replay. It is gone once it has been waited for and dropped.
    latest: Option<Weak<dyn Running>>,
    /// The graph that is being captured.
    capture: Option<CpuGraph>,
}

/// A graph: kernels that run one after another, and the owners of their memory.
#[derive(Default)]
struct CpuGraph {
    kernels: Vec<Kernel>,
    owners: Vec<KeepAlive>,
}

impl<R: Runner> CpuQueue<R> {
    /// A stream with no work yet.
    pub fn new(runner: R) -> Self {
        Self { runner, state: Mutex::default() }
    }

    fn state(&self) -> MutexGuard<'_, QueueState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// # Safety
    /// As for [`Runner::start`].
    unsafe fn start(&self, kernels: Vec<Kernel>) -> Result<Arc<dyn Running>> {
        let mut state = self.state();
        // SAFETY: the caller's contract.
        let running = unsafe { self.runner.start(kernels) }?;
        state.latest = Some(Arc::downgrade(&running));
        Ok(running)
    }
}

impl<R: Runner> Queue for CpuQueue<R> {
    unsafe fn launch(&self, request: Request) -> Result<Arc<dyn Running>> {
        // SAFETY: the caller's contract.
        unsafe { self.start(vec![Kernel::new(request)]) }
    }

    fn synchronize(&self) -> Result<()> {
        let latest = self.state().latest.as_ref().and_then(Weak::upgrade);
        if let Some(latest) = latest {
            _ = latest.wait(); // Whoever owns that launch reports its error.
        }
        Ok(())
    }

    fn is_capturing(&self) -> Result<bool> {
        Ok(self.state().capture.is_some())
    }

    fn begin_capture(&self) -> Result<()> {
        self.state().capture.get_or_insert_default();
        Ok(())
    }

    unsafe fn capture(
        &self,
        request: Request,
        owner: KeepAlive,
    ) -> Result<Option<Arc<dyn Running>>> {
        let Some(graph) = &mut self.state().capture else {
            fail!(InvalidInput, "the capture has ended")
        };
        graph.kernels.push(Kernel::new(request));
        graph.owners.push(owner);
        Ok(None)
    }

    fn end_capture(&self) -> Result<Recording> {
        Ok(Arc::new(self.state().capture.take().unwrap_or_default()))
    }

    unsafe fn replay(&self, recording: &Recording) -> Result<Arc<dyn Running>> {
        let Some(CpuGraph { kernels, .. }) = recording.downcast_ref() else {
            fail!(Internal, "a graph of another backend")
        };
        // SAFETY: the caller keeps the graph, which keeps the kernels' memory.
        unsafe { self.start(kernels.clone()) }
    }
}
