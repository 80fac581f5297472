//! Calls that may block. They release the GIL, and still let Python's signal handlers run. If a handler
//! raises, as on Ctrl-C, the communicator is aborted and the call raises that exception.

use crate::errors::{invalid, raise};
use crate::owners;
use gin_base::interrupt;
use gin_rt::{Monitor, Result};
use pyo3::prelude::*;
use std::cell::{Cell, OnceCell};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread;
use std::time::{Duration, Instant};

/// How often a thread that waits for a helper thread looks for signals.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(10);
/// A wait that outlasts an abort by this much is behind another communicator's kernel.
const ABORT_GRACE: Duration = Duration::from_millis(500);

thread_local! {
    /// Whether this thread is running signal handlers in the middle of a wait.
    static IS_IN_HANDLER: Cell<bool> = const { Cell::new(false) };
}

/// The monitor of every open communicator.
static MONITORS: Mutex<Vec<Weak<Monitor>>> = Mutex::new(Vec::new());

/// Has `abort_all` abort that communicator, for as long as the result lives.
pub fn listed(monitor: Monitor) -> Arc<Monitor> {
    let monitor = Arc::new(monitor);
    let mut monitors = lock(&MONITORS);
    monitors.retain(|known| known.strong_count() != 0);
    monitors.push(Arc::downgrade(&monitor));
    monitor
}

/// Ends the waits of every communicator, but for those that a forked child has inherited.
pub fn abort_all() {
    for monitor in lock(&MONITORS).iter().filter_map(Weak::upgrade) {
        monitor.abort();
    }
}

/// Locks a mutex whose contents no panic can leave half changed.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Whether the caller is a signal handler that has interrupted a wait, and so must not use a stream.
pub fn is_in_handler() -> bool {
    IS_IN_HANDLER.get()
}

/// Runs `body`, which may queue launches and wait for them, on this thread.
pub fn launches<R: Send>(
    py: Python,
    monitor: &Monitor,
    body: impl FnOnce() -> Result<R> + Send,
) -> PyResult<R> {
    if is_in_handler() {
        invalid!("a signal handler that interrupts a wait can only abort or close a communicator");
    }
    let (outcome, interruption) = py.detach(|| {
        let interruption = OnceCell::<(PyErr, Instant)>::new();
        let hook = || match interruption.get() {
            Some((_, since)) if since.elapsed() > ABORT_GRACE => abort_all(),
            Some(_) => {}
            None => {
                if let Err(exception) = run_signal_handlers() {
                    _ = interruption.set((exception, Instant::now()));
                    monitor.abort();
                }
            }
        };
        let outcome = interrupt::with_hook(&hook, body);
        (outcome, interruption.into_inner())
    });
    owners::drop_released(py);
    match interruption {
        Some((exception, _)) => Err(exception),
        None => outcome.map_err(raise),
    }
}

/// Runs `body`, which may make collective host calls, on a helper thread.
pub fn host_calls<R: Send>(
    py: Python,
    monitor: &Monitor,
    body: impl FnOnce() -> Result<R> + Send,
) -> PyResult<R> {
    launches(py, monitor, || {
        thread::scope(|scope| {
            let (running, ended) = mpsc::channel::<()>();
            let helper = scope.spawn(move || {
                let _running = running;
                body()
            });
            while ended.recv_timeout(SIGNAL_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                interrupt::poll();
            }
            helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    })
}

fn run_signal_handlers() -> PyResult<()> {
    // No other thread runs handlers, and its kernel would stand still while it waited for the GIL.
    if !interrupt::is_main_thread() {
        return Ok(());
    }
    IS_IN_HANDLER.set(true);
    let outcome = Python::try_attach(|py| py.check_signals());
    IS_IN_HANDLER.set(false);
    outcome.unwrap_or(Ok(()))
}
