//! Keeps the proxy threads awake for as long as any of a communicator's launches is running.
//!
//! The host may never wait for a launch, as when the application synchronises the GPU by its own call. And a
//! proxy must not ask the driver, which can block behind a kernel. So a thread of its own asks now and then.

use gin_base::backend::Running;
use gin_base::error::Result;
use gin_proxy::{Activity, SetupError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread::{self, JoinHandle};
use std::time::Duration;

/// The time between checks. The proxies spin for up to this long after the last kernel has ended.
const CHECK_INTERVAL: Duration = Duration::from_millis(5);

/// Reports a communicator's launches to its [`Activity`]. It does nothing while kernels need no proxy.
/// Dropping it stops its thread.
pub struct LaunchTracker(Arc<Shared>);

/// What the launching threads share with the tracker's thread.
struct Shared {
    activity: Arc<Activity>,
    state: Mutex<State>,
}

/// The launches that may be running. `Activity::set_running` is called only under its lock.
#[derive(Default)]
struct State {
    /// How many [`StartingLaunch`]es exist.
    starting: usize,
    /// The queued launches that have not been seen to end, oldest first.
    queued: Vec<Weak<dyn Running>>,
    /// Whether the proxies have been told that a launch is running.
    is_running: bool,
    /// The tracker's thread, from the first launch on.
    thread: Option<JoinHandle<()>>,
    is_closed: bool,
}

/// A launch that is being queued. Its kernel may be running already.
pub struct StartingLaunch<'a> {
    shared: &'a Shared,
    queued: Option<Weak<dyn Running>>,
}

impl LaunchTracker {
    pub fn new(activity: Arc<Activity>) -> Self {
        Self(Arc::new(Shared { activity, state: Mutex::default() }))
    }

    /// Calls `queue`, which queues a launch or a replay. The proxies are woken first, since that call may
    /// not return before the kernel has ended.
    pub fn track(
        &self,
        queue: impl FnOnce() -> Result<Arc<dyn Running>>,
    ) -> Result<Arc<dyn Running>> {
        if !self.0.activity.uses_rings() {
            return queue();
        }
        let mut launch = self.start()?;
        let running = queue()?;
        launch.queued = Some(Arc::downgrade(&running));
        Ok(running)
    }

    fn start(&self) -> Result<StartingLaunch<'_>> {
        let mut state = self.0.state();
        if !state.is_running {
            match &state.thread {
                Some(handle) => handle.thread().unpark(),
                None => state.thread = Some(spawn_thread(self.0.clone())?),
            }
            state.is_running = true;
            self.0.activity.set_running(true);
        }
        state.starting += 1;
        Ok(StartingLaunch { shared: &self.0, queued: None })
    }
}

impl Drop for LaunchTracker {
    fn drop(&mut self) {
        let mut state = self.0.state();
        state.is_closed = true;
        let Some(handle) = state.thread.take() else { return };
        drop(state);
        handle.thread().unpark();
        // That thread may have dropped a launch last, and with it the communicator.
        if handle.thread().id() != thread::current().id() {
            _ = handle.join();
        }
    }
}

impl Drop for StartingLaunch<'_> {
    fn drop(&mut self) {
        let mut state = self.shared.state();
        state.starting -= 1;
        state.queued.extend(self.queued.take());
    }
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The body of the tracker's thread.
    fn watch(&self) {
        // The launches that it has taken from `State::queued`, so as to ask the driver without the lock.
        let mut unfinished: Vec<Weak<dyn Running>> = Vec::new();
        loop {
            thread::park_timeout(CHECK_INTERVAL);
            unfinished.append(&mut self.state().queued);
            // A launch is dropped only after it has ended.
            unfinished.retain(|launch| launch.strong_count() != 0);
            // The newest is the likeliest to be running, and one that is settles the question.
            while let Some(newest) = unfinished.last()
                && newest.upgrade().is_none_or(|launch| launch.is_finished())
            {
                unfinished.pop();
            }
            let mut state = self.state();
            if unfinished.is_empty() && state.queued.is_empty() && state.starting == 0 {
                state.is_running = false;
                self.activity.set_running(false);
            }
            while !state.is_running && !state.is_closed {
                drop(state);
                thread::park();
                state = self.state();
            }
            if state.is_closed {
                return;
            }
        }
    }
}

fn spawn_thread(shared: Arc<Shared>) -> Result<JoinHandle<()>> {
    let spawned = thread::Builder::new().name("gin-launches".into()).spawn(move || shared.watch());
    Ok(spawned.map_err(SetupError::during("starting the thread that tracks launches"))?)
}
