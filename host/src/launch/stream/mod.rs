//! Work that runs in the order in which it was queued, while the host carries on.

mod operations;

use crate::failure::calls::StreamTicket;
use crate::launch::{Args, Call, CapturedGraph, Grid, Launch, Submitted, Work, finish_all};
use crate::memory::Storage;
use crate::runtime::Runtime;
use crate::runtime::shared::HALT_WORDS;
use gin_base::backend::{Queue, Running};
use gin_base::error::{Error, Result, fail};
use gin_base::kernels::ForeignKernel;
use gin_device::{FaultKind, Kernel};
use gin_proxy::fork::LeakOnFork;
use operations::Batch;
use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread::{self, ThreadId};

/// With this many launches outstanding, a stream waits for the older half before it takes another.
const MAX_PENDING: usize = 512;
/// Launches that have ended are put away this many at a time, which frees their memory.
const RETIRED_TOGETHER: usize = 16;
/// A launch that keeps this much dropped memory is put away without waiting for a batch.
const RETIRED_EARLY_BYTES: u64 = 16 << 20;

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
    ticket: StreamTicket,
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
    /// The capture that this stream began.
    captured: Option<Capture>,
}

/// The kernels that a capture has recorded so far: their slots and names, and their memory.
#[derive(Default)]
struct Capture {
    kernels: Vec<(usize, &'static str)>,
    arguments: Vec<Arc<Storage>>,
}

/// Work that was captured from a [`Stream`]. It keeps that work's memory alive.
pub struct Graph {
    work: LeakOnFork<Arc<CapturedGraph>>,
    communicator: u64,
    latest: Mutex<Option<Replay>>,
}

/// A graph's replay, and the queue that it is on.
struct Replay {
    queue: Weak<dyn Queue>,
    running: Weak<dyn Running>,
}

/// Where a stream has put a kernel.
pub(crate) enum Queued {
    /// It has been launched, and this tells when it has ended.
    Running(Option<Weak<dyn Running>>),
    /// It is in a graph. If that is the application's own, this tracks the graph's replays.
    Captured { application_replays: Option<Weak<dyn Running>> },
}

impl Stream {
    pub(crate) fn new(runtime: Arc<Runtime>, queue: Arc<dyn Queue>) -> Self {
        let ticket = runtime.failures.calls().open_stream();
        Self { runtime, queue, ticket, state: Mutex::default() }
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
        self.launch_or_capture::<K>(grid, args).map(drop)
    }

    /// [`launch`](Self::launch), which also says where the kernel went.
    pub(crate) fn launch_or_capture<K: Kernel>(
        &self,
        grid: Grid,
        args: impl Args<K::Params>,
    ) -> Result<Queued> {
        drop(self.outside_group("a launch")?);
        self.submit(Call::new::<K>(&self.runtime), grid, args)
    }

    /// Makes later work wait for another stream's `launch`. A capture cannot record that.
    pub(crate) fn follow(&self, launch: &dyn Running) -> Result<()> {
        if self.queue.is_capturing()? { Ok(()) } else { launch.precede(&*self.queue) }
    }

    /// Tells this stream from the communicator's others.
    pub(crate) fn number(&self) -> u64 {
        self.ticket.number
    }

    /// Which of the runtime's halt words this stream's failed host operation sets.
    fn halt_word(&self) -> usize {
        1 + self.number() as usize % (HALT_WORDS - 1)
    }

    /// Queues a kernel whose PTX was built elsewhere.
    pub fn launch_foreign<P: Copy + 'static>(
        &self,
        kernel: &ForeignKernel<P>,
        grid: Grid,
        args: impl Args<P>,
    ) -> Result<()> {
        drop(self.outside_group("a launch")?);
        self.submit(Call::foreign(&self.runtime, kernel), grid, args).map(drop)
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
            state.captured = Some(Capture::default());
        }
        let unfinished = Abandon(self);
        body()?;
        std::mem::forget(unfinished);
        self.end_capture()
    }

    fn end_capture(&self) -> Result<Graph> {
        let mut state = self.state();
        let Capture { kernels, mut arguments } = state.captured.take().unwrap_or_default();
        arguments.sort_unstable_by_key(Arc::as_ptr);
        arguments.dedup_by_key(|storage| Arc::as_ptr(storage));
        let recording = self.queue.end_capture()?;
        Ok(Graph {
            work: LeakOnFork::new(Arc::new(CapturedGraph { recording, kernels, arguments })),
            communicator: self.runtime.serial,
            latest: Mutex::default(),
        })
    }

    /// Queues all the work of `graph` again. If its last replay was on another stream, this call first
    /// waits for that to end.
    #[track_caller]
    pub fn replay(&self, graph: &Graph) -> Result<()> {
        self.runtime.note_call();
        self.runtime.monitor.check_alive()?;
        let mut state = self.outside_capture("a replay")?;
        if graph.communicator != self.runtime.serial {
            fail!(InvalidInput, "a graph was replayed on a stream of another communicator");
        }
        if let Some(count) = retirable(&state.pending) {
            self.retire(&mut state, count);
        }
        // Replays share their kernels' slots, so they must not overlap.
        let queue = Arc::downgrade(&self.queue);
        let mut latest = graph.latest.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(replay) = &*latest
            && !replay.queue.ptr_eq(&queue)
            && let Some(running) = replay.running.upgrade()
        {
            _ = running.wait(); // Its own stream reports its error.
        }
        let arguments = &graph.work.arguments;
        self.runtime.failures.calls().note_replay(self.number(), |memory| {
            arguments.iter().any(|storage| Arc::as_ptr(&storage.allocation) == memory)
        });
        let mut launch = Launch::pending(&self.runtime, Work::Replay(graph.work.clone()));
        // SAFETY: the launch keeps the recording until the replay has ended.
        let running = unsafe { self.queue.replay(&graph.work.recording) }?;
        *latest = Some(Replay { queue, running: Arc::downgrade(&running) });
        launch.started(running);
        state.pending.push(launch);
        Ok(())
    }

    /// Waits for all the stream's work and for the operations that it issued, and returns the first
    /// error since the last call.
    ///
    /// It also reports a fault in the graphs that the application captured and replayed by itself,
    /// on whichever stream, unless that graph is still running. Until then, the faulted kernel's waits
    /// fail at once in every replay.
    #[track_caller]
    pub fn synchronize(&self) -> Result<()> {
        self.runtime.note_call();
        self.runtime.monitor.check_not_inherited()?;
        let (mut pending, unreported) = {
            let mut state = self.outside_capture("`synchronize`")?;
            (std::mem::take(&mut state.pending), state.unreported.take())
        };
        let runtime = &self.runtime;
        let ended =
            runtime.failures.calls().while_awaiting(self.number(), || self.queue.synchronize());
        let outcome = finish_all(runtime, &mut pending, true)
            .and_then(|()| ended.inspect_err(|error| runtime.report_if_of_device(error)))
            .and_then(|()| runtime.failures.check_for_mismatch());
        let Some(error) = graver(unreported, outcome.err()) else { return Ok(()) };
        self.resume_host_operations();
        runtime.failures.acknowledge(&error);
        Err(error)
    }

    /// Called when an error is reported. If the device fails here too, that error says enough.
    fn resume_host_operations(&self) {
        _ = self.runtime.shared.clear_halt(&*self.runtime.device, self.halt_word());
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
            Submitted::Captured { .. } => {
                fail!(InvalidInput, "a capture began while `{}` was launched", K::NAME)
            }
        }
    }

    fn submit<P: Copy + 'static>(
        &self,
        call: Call<P>,
        grid: Grid,
        args: impl Args<P>,
    ) -> Result<Queued> {
        let mut state = self.state();
        // A capture forbids waiting, and adds nothing.
        if let Some(count) = retirable(&state.pending)
            && !self.queue.is_capturing()?
        {
            self.retire(&mut state, count);
        }
        match call.submit(&self.runtime, &*self.queue, grid, args)? {
            Submitted::Running(launch) => {
                let running = launch.running();
                state.pending.push(launch);
                Ok(Queued::Running(running))
            }
            Submitted::Captured { slot, name, arguments, application_replays } => {
                // Otherwise the graph is the application's.
                if let Some(capture) = &mut state.captured {
                    capture.kernels.push((slot, name));
                    capture.arguments.extend(arguments);
                }
                Ok(Queued::Captured { application_replays })
            }
        }
    }

    /// Puts away the oldest `count` launches if they have ended, or more if there are too many.
    fn retire(&self, state: &mut State, mut count: usize) {
        let pending = &mut state.pending;
        if pending.len() >= MAX_PENDING {
            count = MAX_PENDING / 2;
        } else if !pending[count - 1].is_finished() {
            return;
        }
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

/// How many of the oldest launches are worth putting away together, once they have ended.
fn retirable(pending: &[Launch]) -> Option<usize> {
    if pending.len() >= RETIRED_TOGETHER {
        return Some(RETIRED_TOGETHER);
    }
    let first = pending.iter().position(|launch| launch.dropped_bytes() >= RETIRED_EARLY_BYTES)?;
    Some(first + 1)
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
        if self.runtime.monitor.is_inherited() {
            // The work is the parent's, and a forked child must neither wait for it nor free anything.
            let state = std::mem::take(&mut self.state);
            return std::mem::forget((state, self.queue.clone()));
        }
        let State { mut pending, unreported, .. } = std::mem::take(&mut *self.state());
        let outcome = if pending.is_empty() {
            Ok(())
        } else {
            finish_all(&self.runtime, &mut pending, false)
        };
        if let Some(error) = graver(unreported, outcome.err()) {
            self.resume_host_operations();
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
