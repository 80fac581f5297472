//! Decides which OS thread runs a stream's kernels.
//!
//! Each stream has a thread of its own, so its kernels run while the host carries on. But to wake that
//! thread, and to be woken by it, takes far longer than a small kernel runs. So a host thread that waits for
//! a launch which has not started runs it by itself.
//!
//! While the host keeps waiting right after it launches, a launch does not wake the stream's thread at all.
//! That thread then looks at the queue every [`GRACE`], so a launch that nobody waits for still starts.

use crate::kernel::Kernel;
use crate::queue::Runner;
use crate::scheduler;
use gin_base::backend::Running;
use gin_base::error::{Result, fail};
use gin_proxy::SetupError;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

/// A wait that begins this soon after a launch shows that the host had nothing else to do.
const PROMPT_WAIT: Duration = Duration::from_micros(50);
/// The longest that a launch is left for a host thread to run.
const GRACE: Duration = Duration::from_millis(1);

/// Runs a stream's kernels, one after another. Its thread starts with the first launch, and ends once the
/// stream has been dropped and its work is done.
#[derive(Default)]
pub struct Worker(Arc<WorkQueue>);

/// What the stream's thread shares with the host's threads.
#[derive(Default)]
struct WorkQueue(Mutex<QueueState>);

/// The contents of a [`WorkQueue`].
///
/// No launch is forgotten. Whoever leaves work in `waiting` while nothing runs unparks the stream's thread,
/// unless that `is_napping` and so comes by itself.
#[derive(Default)]
struct QueueState {
    /// The submissions that have not started, oldest first.
    waiting: VecDeque<Submission>,
    /// Whether some thread is running a submission.
    is_running: bool,
    /// The stream's thread, once it has started.
    thread: Option<Thread>,
    /// Whether that thread will look at the queue again within `GRACE`.
    is_napping: bool,
    /// Whether anything was submitted since it last looked.
    has_new_work: bool,
    /// When the first submission since the host's last wait was made.
    unawaited_since: Option<Instant>,
    /// Whether the host's last wait was prompt, so that submissions are left for the next.
    expects_wait: bool,
    /// Whether the stream has been dropped.
    is_closed: bool,
}

/// The kernels of one launch or replay.
struct Submission {
    kernels: Vec<Kernel>,
    outcome: Arc<Outcome>,
    made_at: Instant,
}

/// How a [`Submission`] has ended, once it has. A kernel's own fault is in its record, and not here.
struct Outcome {
    result: OnceLock<Result<()>>,
    queue: Arc<WorkQueue>,
}

impl QueueState {
    /// Has the stream's thread take the waiting submissions now.
    fn hand_to_thread(&mut self) {
        self.expects_wait = false;
        if let Some(thread) = &self.thread {
            thread.unpark();
        }
    }

    fn can_start_next(&self) -> bool {
        !self.is_running && !self.waiting.is_empty()
    }

    /// How much longer the waiting submissions are left for a host thread.
    fn grace_left(&self) -> Duration {
        if !self.expects_wait {
            return Duration::ZERO;
        }
        let oldest = self.waiting.front();
        oldest.map_or(Duration::ZERO, |oldest| GRACE.saturating_sub(oldest.made_at.elapsed()))
    }
}

impl WorkQueue {
    fn lock(&self) -> MutexGuard<'_, QueueState> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs the oldest submission on the calling thread, without the lock. None may be running.
    fn run_next<'a>(&'a self, mut state: MutexGuard<'a, QueueState>) -> MutexGuard<'a, QueueState> {
        let Some(Submission { kernels, outcome, .. }) = state.waiting.pop_front() else {
            return state;
        };
        state.is_running = true;
        drop(state);
        let run_all = || {
            for kernel in kernels {
                // SAFETY: the caller of `start` keeps the kernels' memory until the outcome is set.
                unsafe { scheduler::run(kernel) }?;
            }
            Ok(())
        };
        let result = catch_unwind(AssertUnwindSafe(run_all))
            .unwrap_or_else(|_| fail!(Internal, "the CPU backend's scheduler panicked"));
        outcome.result.get_or_init(|| result);
        let mut state = self.lock();
        state.is_running = false;
        state
    }

    /// The body of the stream's thread.
    fn serve(&self) {
        let mut state = self.lock();
        loop {
            let mut nap = None;
            if state.can_start_next() {
                let grace_left = state.grace_left();
                if grace_left.is_zero() {
                    state.expects_wait = false;
                    state = self.run_next(state);
                    continue;
                }
                nap = Some(grace_left);
            } else if state.is_closed && state.waiting.is_empty() {
                return;
            } else if state.has_new_work && state.expects_wait {
                nap = Some(GRACE);
            }
            state.has_new_work = false;
            state.is_napping = nap.is_some();
            drop(state);
            match nap {
                Some(nap) => thread::park_timeout(nap),
                None => thread::park(),
            }
            state = self.lock();
        }
    }
}

impl Running for Outcome {
    fn is_finished(&self) -> bool {
        if self.result.get().is_some() {
            return true;
        }
        // A host that polls is not about to run the kernel.
        let mut state = self.queue.lock();
        if state.can_start_next() {
            state.hand_to_thread();
        }
        false
    }

    fn wait(&self) -> Result<()> {
        let mut state = self.queue.lock();
        if let Some(since) = state.unawaited_since.take() {
            state.expects_wait = since.elapsed() < PROMPT_WAIT;
        }
        // A thread that is unwinding runs no kernel, since locks in the kernel's code would be poisoned.
        while state.can_start_next() && self.result.get().is_none() && !thread::panicking() {
            state = self.queue.run_next(state);
        }
        if state.can_start_next() {
            state.hand_to_thread();
        }
        drop(state);
        gin_base::interrupt::poll_until(|| self.result.get().is_some());
        self.result.wait().clone()
    }
}

impl Runner for Worker {
    unsafe fn start(&self, kernels: Vec<Kernel>) -> Result<Arc<dyn Running>> {
        let outcome = Arc::new(Outcome { result: OnceLock::new(), queue: self.0.clone() });
        let mut state = self.0.lock();
        if state.thread.is_none() {
            state.thread = Some(spawn_thread(self.0.clone())?);
        }
        let mut now = Instant::now();
        state.waiting.push_back(Submission { kernels, outcome: outcome.clone(), made_at: now });
        state.has_new_work = true;
        if !(state.expects_wait && state.is_napping)
            && let Some(thread) = state.thread.clone()
        {
            // The woken thread may take this core, and needs the lock.
            drop(state);
            thread.unpark();
            now = Instant::now(); // The time of the wake-up is not the host's own.
            state = self.0.lock();
        }
        state.unawaited_since.get_or_insert(now);
        Ok(outcome)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let mut state = self.0.lock();
        state.is_closed = true;
        state.hand_to_thread();
    }
}

fn spawn_thread(queue: Arc<WorkQueue>) -> Result<Thread> {
    let spawned = thread::Builder::new().name("gin-stream".into()).spawn(move || queue.serve());
    Ok(spawned.map_err(SetupError::during("starting a stream's thread"))?.thread().clone())
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::mpsc;

    fn launch(worker: &Worker, body: impl Fn() + Send + Sync + 'static) -> Arc<dyn Running> {
        // SAFETY: the kernel has no memory.
        unsafe { worker.start(vec![Kernel::of_one_thread(body)]) }.unwrap()
    }

    /// Launches and waits at once, until a launch would not wake the stream's thread.
    fn make_it_expect_a_wait(worker: &Worker) {
        let end = Instant::now() + Duration::from_secs(60);
        loop {
            launch(worker, || {}).wait().unwrap();
            let state = worker.0.lock();
            if state.expects_wait && state.is_napping {
                return;
            }
            assert!(Instant::now() < end, "prompt waits are not noticed");
        }
    }

    #[test]
    fn a_launch_that_nobody_waits_for_starts_even_when_a_wait_is_expected() {
        let worker = Worker::default();
        for step in 0..20 {
            make_it_expect_a_wait(&worker);
            thread::sleep(GRACE * step / 8);
            let (sender, receiver) = mpsc::channel();
            let _running = launch(&worker, move || _ = sender.send(()));
            receiver.recv_timeout(Duration::from_secs(60)).unwrap();
        }
    }

    #[test]
    fn kernels_run_in_order_and_one_at_a_time_whichever_threads_wait_for_them() {
        let worker = Worker::default();
        let order = Arc::new(Mutex::new(Vec::new()));
        let next_number = Mutex::new(0);
        let launch_and_wait = || {
            for turn in 0..60 {
                let mut next = next_number.lock().unwrap();
                let number = *next;
                *next += 1;
                let order = order.clone();
                let running = launch(&worker, move || {
                    // A kernel that overlaps another leaves its number out.
                    if let Ok(mut order) = order.try_lock() {
                        thread::yield_now();
                        order.push(number);
                    }
                });
                drop(next);
                if turn % 3 != 0 {
                    running.wait().unwrap();
                }
            }
        };
        thread::scope(|scope| {
            scope.spawn(launch_and_wait);
            scope.spawn(launch_and_wait);
        });
        assert_eq!(*order.lock().unwrap(), Vec::from_iter(0..120));
    }

    #[test]
    fn work_that_is_queued_when_the_stream_is_dropped_still_runs() {
        let worker = Worker::default();
        make_it_expect_a_wait(&worker);
        let (sender, receiver) = mpsc::channel();
        let _running = launch(&worker, move || _ = sender.send(()));
        drop(worker);
        receiver.recv_timeout(Duration::from_secs(60)).unwrap();
    }
}
