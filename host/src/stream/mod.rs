//! Work that runs in the order in which it was queued, while the host carries on.

mod operations;

use crate::device::{Queue, Recording};
use crate::error::{Error, Result, fail};
use crate::kernels::ForeignKernel;
use crate::launch::{Args, Call, Grid, Launch, Submitted, Work, finish_all};
use crate::runtime::Runtime;
use gin_device::{FaultKind, Kernel};
use operations::Batch;
use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};

/// With this many launches outstanding, a stream waits for the older half before it takes another.
const MAX_PENDING: usize = 512;
/// Launches that have ended are put away this many at a time, which frees their memory.
const RETIRED_TOGETHER: usize = 16;

/// A CUDA stream, or its twin on the CPU backend, on which this communicator queues kernels and the
/// host's puts, gets, signals and waits.
///
/// Calls return once the work is queued, and keep its memory alive. Its errors come back from
/// [`synchronize`](Self::synchronize). Dropping a stream waits for the work, and logs its error.
/// After one of the host's operations has failed, the later ones are cancelled until that has been
/// reported. Later kernels still run.
///
/// While the stream is being captured, by [`capture`](Self::capture) or by the application's own CUDA
/// calls, the work goes into that graph instead.
pub struct Stream {
    runtime: Arc<Runtime>,
    queue: Arc<dyn Queue>,
    /// Held while work is queued, so that a capture begins or ends only between launches.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    pending: Vec<Launch>,
    /// That of a launch that has been put away.
    unreported: Option<Error>,
    /// The operations of each thread's open group.
    groups: HashMap<ThreadId, Batch>,
    /// The slots and names of the kernels in the capture that this stream began.
    captured: Option<Vec<(usize, &'static str)>>,
}

/// Work that was captured from a [`Stream`]. It keeps that work's memory alive.
pub struct Graph {
    work: Arc<(Recording, Vec<(usize, &'static str)>)>,
    communicator: u64,
}

impl Stream {
    pub(crate) fn new(runtime: Arc<Runtime>, queue: Arc<dyn Queue>) -> Self {
        Self { runtime, queue, state: Mutex::default() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The `CUstream`, for other libraries. It is null on the CPU backend.
    pub fn as_raw(&self) -> *mut c_void {
        self.queue.raw()
    }

    /// Queues kernel `K`, with arguments as for [`Communicator::launch`](crate::Communicator::launch).
    pub fn launch<K: Kernel>(&self, grid: Grid, args: impl Args<K::Params>) -> Result<()> {
        drop(self.outside_group("a launch")?);
        self.submit(Call::new::<K>(&self.runtime), grid, args)
    }

    /// Queues a kernel whose PTX was built elsewhere.
    pub fn launch_foreign<P: Copy + 'static>(
        &self,
        kernel: &ForeignKernel<P>,
        grid: Grid,
        args: impl Args<P>,
    ) -> Result<()> {
        drop(self.outside_group("a launch")?);
        self.submit(Call::foreign(&self.runtime, kernel), grid, args)
    }

    /// Runs `body`, and returns all that was queued on this stream meanwhile as a graph, without
    /// running it. Windows and buffers must be made beforehand.
    pub fn capture(&self, body: impl FnOnce() -> Result<()>) -> Result<Graph> {
        /// Leaves the stream usable if `body` fails or panics.
        struct Abandon<'a>(&'a Stream);
        impl Drop for Abandon<'_> {
            fn drop(&mut self) {
                drop(self.0.end_capture());
            }
        }
        {
            let mut state = self.outside_capture("a capture")?;
            self.queue.begin_capture()?;
            state.captured = Some(Vec::new());
        }
        let unfinished = Abandon(self);
        body()?;
        std::mem::forget(unfinished);
        self.end_capture()
    }

    fn end_capture(&self) -> Result<Graph> {
        let mut state = self.state();
        let slots = state.captured.take().unwrap_or_default();
        Ok(Graph {
            work: Arc::new((self.queue.end_capture()?, slots)),
            communicator: self.runtime.serial,
        })
    }

    /// Queues all the work of `graph` again. A graph's replays must not overlap.
    #[track_caller]
    pub fn replay(&self, graph: &Graph) -> Result<()> {
        self.runtime.note_call();
        self.runtime.monitor.check_alive()?;
        let mut state = self.outside_capture("a replay")?;
        if graph.communicator != self.runtime.serial {
            fail!(InvalidInput, "a graph was replayed on a stream of another communicator");
        }
        self.retire(&mut state);
        let mut launch = Launch::pending(&self.runtime, Work::Replay(graph.work.clone()));
        // SAFETY: the launch keeps the recording until the replay has ended.
        launch.started(unsafe { self.queue.replay(&graph.work.0) }?);
        state.pending.push(launch);
        Ok(())
    }

    /// Waits for all the stream's work and for the operations that it issued, and returns the first
    /// error since the last call.
    ///
    /// It also reports a fault in the graphs that the application captured and replayed by itself,
    /// on whichever stream, so none of those may be running on another. Until then, the faulted
    /// kernel's waits fail at once in every replay.
    #[track_caller]
    pub fn synchronize(&self) -> Result<()> {
        self.runtime.note_call();
        let (mut pending, unreported) = {
            let mut state = self.outside_capture("`synchronize`")?;
            (std::mem::take(&mut state.pending), state.unreported.take())
        };
        let (runtime, ended) = (&self.runtime, self.queue.synchronize());
        let outcome = finish_all(runtime, &mut pending, true)
            .and_then(|()| ended.inspect_err(|error| runtime.report_if_of_device(error)));
        graver(unreported, outcome.err())
            .map_or(Ok(()), Err)
            .inspect_err(|error| runtime.acknowledge(error))
    }

    /// Starts a kernel whose launch the caller waits for.
    #[track_caller]
    pub(crate) fn start<K: Kernel>(
        &self,
        grid: Grid,
        args: impl Args<K::Params>,
    ) -> Result<Launch> {
        self.runtime.note_call();
        let _state = self.outside_capture("a launch that is not `Stream::launch`")?;
        match Call::new::<K>(&self.runtime).submit(&self.runtime, &*self.queue, grid, args)? {
            Submitted::Running(launch) => Ok(launch),
            Submitted::Captured(_) => {
                fail!(InvalidInput, "a capture began while `{}` was launched", K::NAME)
            }
        }
    }

    fn submit<P: Copy + 'static>(
        &self,
        call: Call<P>,
        grid: Grid,
        args: impl Args<P>,
    ) -> Result<()> {
        let mut state = self.state();
        // A capture forbids waiting, and adds nothing.
        if state.pending.len() >= RETIRED_TOGETHER && !self.queue.is_capturing()? {
            self.retire(&mut state);
        }
        match (call.submit(&self.runtime, &*self.queue, grid, args)?, &mut state.captured) {
            (Submitted::Running(launch), _) => state.pending.push(launch),
            (Submitted::Captured(kernel), Some(own)) => own.push(kernel),
            (Submitted::Captured(kernel), None) => self.runtime.launches().captured.push(kernel),
        }
        Ok(())
    }

    /// Puts away the oldest launches if they have ended, or if there are too many.
    fn retire(&self, state: &mut State) {
        let pending = &mut state.pending;
        let mut count = match pending.get(RETIRED_TOGETHER - 1) {
            _ if pending.len() >= MAX_PENDING => MAX_PENDING / 2,
            Some(launch) if launch.is_finished() => RETIRED_TOGETHER,
            _ => return,
        };
        pending[count - 1].await_end();
        // A fault's slot must not be cleared under a later replay of the same graph.
        if pending[..count].iter().any(Launch::has_faulted) {
            if pending.len() < MAX_PENDING {
                return;
            }
            count = pending.len();
        }
        let outcome = finish_all(&self.runtime, &mut Vec::from_iter(pending.drain(..count)), false);
        state.unreported = graver(state.unreported.take(), outcome.err());
    }

    fn outside_group(&self, what: &str) -> Result<MutexGuard<'_, State>> {
        let state = self.state();
        if state.groups.contains_key(&thread::current().id()) {
            fail!(
                InvalidInput,
                "{what} cannot be inside a group, which holds only puts, gets and signals"
            );
        }
        Ok(state)
    }

    fn outside_capture(&self, what: &str) -> Result<MutexGuard<'_, State>> {
        let state = self.outside_group(what)?;
        if self.queue.is_capturing()? {
            fail!(InvalidInput, "{what} cannot be inside a capture");
        }
        Ok(state)
    }
}

/// The earlier error, unless it is a kernel's report, which must not hide a failure.
fn graver(earlier: Option<Error>, later: Option<Error>) -> Option<Error> {
    let is_report = |error: &Error| {
        error.kernel_fault().is_some_and(|it| it.fault.kind() == FaultKind::Reported)
    };
    earlier.into_iter().chain(later).min_by_key(is_report)
}

impl Drop for Stream {
    fn drop(&mut self) {
        let State { mut pending, unreported, .. } = std::mem::take(&mut *self.state());
        let outcome = if pending.is_empty() {
            Ok(())
        } else {
            finish_all(&self.runtime, &mut pending, false)
        };
        if let Some(error) = graver(unreported, outcome.err()) {
            tracing::error!("a stream was dropped with an error: {error}");
        }
    }
}

impl std::fmt::Debug for Stream {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Stream({:?})", self.as_raw())
    }
}

impl std::fmt::Debug for Graph {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Graph")
    }
}
