//! [`Stream`], which runs work in the order in which it was queued while the host carries on.
//!
//! A stream keeps each launch, and so its arguments' memory, until it has seen the launch end. It then
//! *retires* the launch: it collects any error and drops the memory.

mod graph;
mod operations;

pub use graph::Graph;

use crate::failure::calls::StreamTicket;
use crate::launch::{Args, Call, Grid, Launch, LaunchOrder, OrderState, Submitted, finish_all};
use crate::memory::{Storage, is_any_dropped_memory_kept};
use crate::runtime::Runtime;
use crate::runtime::shared::HALT_WORDS;
use gin_base::backend::{Queue, Running};
use gin_base::error::{Error, Result, fail};
use gin_base::kernels::ForeignKernel;
use gin_device::{FaultKind, Kernel};
use gin_host_kernel::GRAPHS_WORD;
use graph::Capture;
use operations::Batch;
use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

const FIRST_HALT_WORD: usize = GRAPHS_WORD + 1;
const MAX_STREAMS: usize = HALT_WORDS - FIRST_HALT_WORD;
/// With this many launches outstanding, a stream waits for the older half before it takes another.
const MAX_PENDING: usize = 512;
/// Launches that have ended are retired this many at a time, which saves calls to the driver.
const RETIRED_TOGETHER: usize = 16;
/// A launch that keeps this much dropped memory is retired without waiting for a batch.
const RETIRED_EARLY_BYTES: u64 = 16 << 20;
/// A thread that keeps a stream locked for this long is waiting for a kernel, and retires launches afterwards.
const LONGEST_LOCK: Duration = Duration::from_millis(100);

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
    /// A host operation that fails sets this word of the runtime's, and the stream's later host
    /// operations are cancelled while it is set.
    halt_word: usize,
    /// Held while work is queued, so that a capture begins or ends only between launches.
    state: Arc<Mutex<State>>,
}

/// A communicator's streams, through which `deregister` reaches the launches that have not been retired.
#[derive(Default)]
pub(crate) struct StreamList(Mutex<Vec<Weak<Mutex<State>>>>);

impl StreamList {
    fn states(&self) -> MutexGuard<'_, Vec<Weak<Mutex<State>>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn add(&self, stream: &Stream) {
        let mut states = self.states();
        states.retain(|state| state.strong_count() != 0);
        states.push(Arc::downgrade(&stream.state));
    }

    /// Has all launches let go of `storage`. Those that were given it, and their operations, must have ended.
    pub fn release(&self, storage: &Arc<Storage>) {
        let states = Vec::from_iter(self.states().iter().filter_map(Weak::upgrade));
        let deadline = Instant::now() + LONGEST_LOCK;
        for state in states {
            // That kernel may be waiting for a later call, so this must not block.
            let mut locked = state.try_lock();
            while locked.is_err() && Instant::now() < deadline {
                thread::yield_now();
                locked = state.try_lock();
            }
            for launch in locked.iter_mut().flat_map(|state| &mut state.pending) {
                launch.release(storage);
            }
        }
    }
}

/// The part of a stream that changes as work is queued.
#[derive(Default)]
struct State {
    /// The launches that have not been retired, oldest first.
    pending: Vec<Launch>,
    /// The error of a retired launch, which the next `synchronize` returns.
    unreported: Option<Error>,
    /// The operations of each thread's open group.
    groups: HashMap<ThreadId, Batch>,
    /// What `capture` has recorded so far, while it runs.
    captured: Option<Capture>,
}

/// Where a stream has put a kernel.
pub(crate) enum Queued {
    /// It has been launched.
    Running,
    /// It is in a graph. If that is the application's own, this tracks the graph's replays.
    Captured { application_replays: Option<Weak<dyn Running>> },
}

/// The [`LaunchOrder`] that a kernel is part of, with its locked state.
pub(crate) struct Turn<'a> {
    pub order: &'a Arc<LaunchOrder>,
    pub state: &'a mut OrderState,
}

impl Stream {
    pub(crate) fn new(runtime: Arc<Runtime>, queue: Arc<dyn Queue>) -> Result<Self> {
        let Some(number) = runtime.launches().halt_words.take(MAX_STREAMS) else {
            fail!(InvalidInput, "the communicator has {MAX_STREAMS} streams, which is the limit");
        };
        let ticket = runtime.failures.calls().open_stream();
        let halt_word = FIRST_HALT_WORD + number;
        Ok(Self { runtime, queue, ticket, halt_word, state: Arc::default() })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The `CUstream`, for other libraries. It is null on the CPU backend.
    pub fn as_raw(&self) -> *mut c_void {
        self.queue.raw()
    }

    /// The deadline of each wait in a kernel that is launched now.
    pub fn kernel_timeout(&self) -> Duration {
        Duration::from_nanos(self.runtime.shared.timeout_ns.load(Ordering::Relaxed))
    }

    /// Queues kernel `K`, with arguments as for [`Communicator::launch`](crate::Communicator::launch).
    pub fn launch<K: Kernel>(&self, grid: Grid, args: impl Args<K::Params>) -> Result<()> {
        let state = self.outside_group("a launch")?;
        self.submit(state, Call::new::<K>(&self.runtime), None, grid, args).map(drop)
    }

    /// [`launch`](Self::launch) for a kernel that runs after the earlier ones of its order, on any stream.
    pub(crate) fn launch_in_turn<K: Kernel>(
        &self,
        turn: Turn,
        grid: Grid,
        args: impl Args<K::Params>,
    ) -> Result<Queued> {
        let state = self.outside_group("a launch")?;
        self.submit(state, Call::new::<K>(&self.runtime), Some(turn), grid, args)
    }

    /// Fails in a forked child, which must neither wait for the parent's work nor take the parent's locks.
    pub(crate) fn check_not_inherited(&self) -> Result<()> {
        self.runtime.monitor.check_not_inherited()
    }

    /// A number that no other stream of the communicator has.
    pub(crate) fn number(&self) -> u64 {
        self.ticket.number
    }

    /// Queues a kernel whose PTX was built elsewhere.
    pub fn launch_foreign<P: Copy + 'static>(
        &self,
        kernel: &ForeignKernel<P>,
        grid: Grid,
        args: impl Args<P>,
    ) -> Result<()> {
        let state = self.outside_group("a launch")?;
        self.submit(state, Call::foreign(&self.runtime, kernel), None, grid, args).map(drop)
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
        let mut state = self.outside_capture("`synchronize`")?;
        let mut pending = std::mem::take(&mut state.pending);
        let unreported = state.unreported.take();
        drop(state);
        let runtime = &self.runtime;
        let ended =
            runtime.failures.calls().while_awaiting(self.number(), || self.queue.synchronize());
        let outcome = finish_all(runtime, &mut pending, true)
            .and_then(|()| ended.inspect_err(|error| runtime.report_if_of_device(error)))
            .and_then(|()| runtime.failures.check_for_mismatch());
        let Some(error) = error_to_report(unreported, outcome.err()) else { return Ok(()) };
        self.resume_host_operations();
        runtime.failures.acknowledge(&error);
        Err(error)
    }

    /// Whether [`synchronize`](Self::synchronize) is known to have an error to return. It waits for no
    /// kernel and makes no call to the driver. A fault in one of the latest 16 launches shows at once, and one in
    /// an earlier launch or in the application's own graph within 50 ms.
    pub fn has_error(&self) -> bool {
        if self.runtime.monitor.is_inherited() {
            return false;
        }
        let state = self.state();
        let poller = &self.runtime.fault_poller;
        // A binding asks before each call, and a host that runs ahead has hundreds of launches.
        let latest = if poller.has_seen_record() { usize::MAX } else { RETIRED_TOGETHER };
        let mut launches = state.pending.iter().rev().take(latest);
        if state.unreported.is_some() || launches.any(Launch::has_faulted) {
            return true;
        }
        poller.has_seen_record()
            && self.runtime.launches().captured.keys().any(|&slot| poller.has_faulted(slot))
    }

    /// Whether the stream is being captured, by [`capture`](Self::capture) or by the application.
    pub fn is_capturing(&self) -> Result<bool> {
        self.check_not_inherited()?;
        self.queue.is_capturing()
    }

    /// Waits for all the stream's work, and leaves its errors for `synchronize`. `what` names the caller.
    pub(crate) fn await_work(&self, what: &str) -> Result<()> {
        drop(self.outside_capture(what)?);
        self.runtime.failures.calls().while_awaiting(self.number(), || self.queue.synchronize())
    }

    /// Clears the halt word once an error has been reported. That fails only if the device has, which the
    /// reported error already says.
    fn resume_host_operations(&self) {
        _ = self.runtime.shared.clear_halt(&*self.runtime.device, self.halt_word);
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
        match Call::new::<K>(&self.runtime).submit(
            &self.runtime,
            &*self.queue,
            false,
            grid,
            args,
        )? {
            Submitted::Running(launch) => Ok(launch),
            Submitted::Captured { .. } => fail!(Internal, "`{}` was captured", K::NAME),
        }
    }

    fn submit<P: Copy + 'static>(
        &self,
        mut state: MutexGuard<State>,
        call: Call<P>,
        mut turn: Option<Turn>,
        grid: Grid,
        args: impl Args<P>,
    ) -> Result<Queued> {
        let queue = &*self.queue;
        let is_capturing = queue.is_capturing()?;
        let mut event = None;
        if !is_capturing {
            self.retire_ended(&mut state);
        }
        match (&mut turn, &mut state.captured) {
            (None, _) => {}
            (Some(turn), _) if !is_capturing => turn.state.before_launch(queue, self.number())?,
            (Some(turn), Some(capture)) => capture.orders.push(turn.order.clone()),
            (Some(turn), None) => {
                event.insert(turn.state.event(&*self.runtime.device)?).wait(queue)?;
            }
        }
        match call.submit(&self.runtime, queue, is_capturing, grid, args)? {
            Submitted::Running(launch) => {
                let latest = turn.and_then(|turn| Some((turn, launch.running()?)));
                state.pending.push(launch);
                if let Some((turn, running)) = latest {
                    turn.state.after_launch(queue, self.number(), running)?;
                }
                Ok(Queued::Running)
            }
            Submitted::Captured { slot, name, arguments, application_replays } => {
                // With no capture of ours under way, the graph is the application's.
                if let Some(capture) = &mut state.captured {
                    capture.kernels.push((slot, name));
                    capture.arguments.extend(arguments);
                }
                if let Some(event) = event {
                    event.record(queue)?;
                }
                Ok(Queued::Captured { application_replays })
            }
        }
    }

    /// Retires the oldest launches if enough of them have ended. If there are too many, it waits for the
    /// older half, which a capture would forbid.
    fn retire_ended(&self, state: &mut State) {
        let Some(mut count) = retirable(&state.pending) else { return };
        let pending = &mut state.pending;
        if pending.len() >= MAX_PENDING {
            count = MAX_PENDING / 2;
        } else if !pending[count - 1].is_finished() {
            return;
        }
        pending[count - 1].await_end();
        while pending.get(count + RETIRED_TOGETHER - 1).is_some_and(Launch::is_finished) {
            count += RETIRED_TOGETHER;
        }
        // Collecting a fault clears its launch slot, which a later replay of the same graph may be using.
        if pending[..count].iter().any(Launch::has_faulted) {
            if pending.len() < MAX_PENDING {
                return;
            }
            count = pending.len();
        }
        let outcome = finish_all(&self.runtime, &mut Vec::from_iter(pending.drain(..count)), false);
        state.unreported = error_to_report(state.unreported.take(), outcome.err());
    }

    /// Locks the state, or fails if the calling thread has a group open. `what` names the refused call.
    fn outside_group(&self, what: &str) -> Result<MutexGuard<'_, State>> {
        self.check_not_inherited()?;
        let state = self.state();
        if state.groups.contains_key(&thread::current().id()) {
            fail!(
                InvalidInput,
                "{what} cannot be inside a group, which holds only puts, gets and signals"
            );
        }
        Ok(state)
    }

    /// As `outside_group`, and also fails while the stream is being captured.
    fn outside_capture(&self, what: &str) -> Result<MutexGuard<'_, State>> {
        let state = self.outside_group(what)?;
        if self.queue.is_capturing()? {
            fail!(InvalidInput, "{what} cannot be inside a capture");
        }
        Ok(state)
    }
}

/// How many of the oldest launches are worth retiring together, once they have ended.
fn retirable(pending: &[Launch]) -> Option<usize> {
    // While the device lags behind the host, asking at every launch would only slow the host.
    if !pending.is_empty() && pending.len().is_multiple_of(RETIRED_TOGETHER) {
        return Some(RETIRED_TOGETHER);
    }
    if !is_any_dropped_memory_kept() {
        return None;
    }
    let first = pending
        .iter()
        .take(RETIRED_TOGETHER)
        .position(|launch| launch.dropped_bytes() >= RETIRED_EARLY_BYTES)?;
    Some(first + 1)
}

/// The earlier error, unless that is only a kernel's own `Gin::report`, which must not hide a failure.
fn error_to_report(earlier: Option<Error>, later: Option<Error>) -> Option<Error> {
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
        if let Some(error) = error_to_report(unreported, outcome.err()) {
            self.resume_host_operations();
            tracing::error!("a stream was dropped with an error: {error}");
        }
        self.runtime.launches().halt_words.give_back(self.halt_word - FIRST_HALT_WORD);
    }
}

impl std::fmt::Debug for Stream {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Stream({:?})", self.as_raw())
    }
}
