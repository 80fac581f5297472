//! The CPU's twin of a CUDA stream.

use super::scheduler;
use gin_base::backend::{Keepsake, Queue, Recording, Request, Running, Shape};
use gin_base::error::{Result, fail};
use gin_device::abi::LaunchView;
use gin_proxy::SetupError;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak, mpsc};
use std::thread;

/// What runs a queue's kernels.
pub trait Runner: Send + Sync {
    /// Runs `kernels` one after another, once the queue's earlier work has ended.
    ///
    /// # Safety
    /// The kernels' memory lives until the outcome has been waited for.
    unsafe fn start(&self, kernels: Vec<Kernel>) -> Result<Arc<dyn Running>>;
}

pub struct CpuQueue<R> {
    runner: R,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Dead once it has been waited for and dropped.
    latest: Option<Weak<dyn Running>>,
    capture: Option<Captured>,
}

#[derive(Default)]
struct Captured {
    kernels: Vec<Kernel>,
    keepsakes: Vec<Keepsake>,
}

#[derive(Clone)]
pub struct Kernel {
    pub name: &'static str,
    pub shape: Shape,
    pub view: LaunchView,
    pub body: Arc<dyn Fn() + Send + Sync>,
}

// SAFETY: the view points to memory that any thread may use while the launch lives.
unsafe impl Send for Kernel {}
// SAFETY: the view is only ever copied.
unsafe impl Sync for Kernel {}

#[derive(Default)]
struct Outcome(OnceLock<Result<()>>);

impl Running for Outcome {
    fn is_finished(&self) -> bool {
        self.0.get().is_some()
    }

    fn wait(&self) -> Result<()> {
        self.0.wait().clone()
    }
}

/// Runs a stream's kernels on one OS thread. The thread starts with the first launch, and ends once the
/// stream has been dropped and its work is done.
#[derive(Default)]
pub struct Worker(Mutex<Option<mpsc::Sender<Job>>>);

/// The kernels of one launch or replay.
struct Job {
    kernels: Vec<Kernel>,
    outcome: Arc<Outcome>,
}

impl Job {
    /// # Safety
    /// The kernels' memory lives until the outcome is set.
    unsafe fn run(self) {
        let Self { kernels, outcome } = self;
        let run_all = || {
            for Kernel { shape, view, body, .. } in kernels {
                // SAFETY: the caller's contract.
                unsafe { scheduler::run(shape, view, Box::new(move || body())) }?;
            }
            Ok(())
        };
        let result = catch_unwind(AssertUnwindSafe(run_all))
            .unwrap_or_else(|_| fail!(Internal, "the CPU backend's scheduler panicked"));
        outcome.0.get_or_init(|| result);
    }
}

impl Runner for Worker {
    unsafe fn start(&self, kernels: Vec<Kernel>) -> Result<Arc<dyn Running>> {
        let mut jobs = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let jobs = match &mut *jobs {
            Some(jobs) => jobs,
            none => {
                let (sender, receiver) = mpsc::channel::<Job>();
                let work = move || {
                    for job in receiver {
                        // SAFETY: promised to the `start` that sent it.
                        unsafe { job.run() };
                    }
                };
                thread::Builder::new()
                    .name("gin-stream".into())
                    .spawn(work)
                    .map_err(SetupError::during("starting a stream's thread"))?;
                none.insert(sender)
            }
        };
        let outcome = Arc::new(Outcome::default());
        if jobs.send(Job { kernels, outcome: outcome.clone() }).is_err() {
            fail!(Internal, "a stream's thread has ended");
        }
        Ok(outcome)
    }
}

impl<R: Runner> CpuQueue<R> {
    pub fn new(runner: R) -> Self {
        Self { runner, state: Mutex::default() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// # Safety
    /// As for `Runner::start`.
    unsafe fn start(&self, kernels: Vec<Kernel>) -> Result<Arc<dyn Running>> {
        let mut state = self.state();
        // SAFETY: the caller's contract.
        let running = unsafe { self.runner.start(kernels) }?;
        state.latest = Some(Arc::downgrade(&running));
        Ok(running)
    }
}

impl<R: Runner> Queue for CpuQueue<R> {
    unsafe fn launch(
        &self,
        Request { entry, shape, view, body, .. }: Request,
    ) -> Result<Arc<dyn Running>> {
        // SAFETY: the caller's contract.
        unsafe { self.start(vec![Kernel { name: entry.name, shape, view, body }]) }
    }

    fn synchronize(&self) -> Result<()> {
        let latest = self.state().latest.as_ref().and_then(Weak::upgrade);
        latest.iter().for_each(|latest| _ = latest.wait());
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
        Request { entry, shape, view, body, .. }: Request,
        keepsake: Keepsake,
    ) -> Result<Option<Arc<dyn Running>>> {
        let Some(capture) = &mut self.state().capture else {
            fail!(InvalidInput, "the capture has ended")
        };
        capture.kernels.push(Kernel { name: entry.name, shape, view, body });
        capture.keepsakes.push(keepsake);
        Ok(None)
    }

    fn end_capture(&self) -> Result<Recording> {
        Ok(Arc::new(self.state().capture.take().unwrap_or_default()))
    }

    unsafe fn replay(&self, recording: &Recording) -> Result<Arc<dyn Running>> {
        let Some(Captured { kernels, .. }) = recording.downcast_ref() else {
            fail!(Internal, "a graph of another backend")
        };
        // SAFETY: the caller keeps the recording, whose keepsakes keep the kernels' memory.
        unsafe { self.start(kernels.clone()) }
    }
}
