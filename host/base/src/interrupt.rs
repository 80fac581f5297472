//! Lets a thread that waits for a launch do something now and then, such as run Python's signal handlers.
//!
//! The hook cannot end the wait by itself. It does so by aborting the communicator.

use std::cell::Cell;
use std::ptr::NonNull;
use std::thread;
use std::time::{Duration, Instant};

/// The time between two calls of a hook, and before the first.
const INTERVAL: Duration = Duration::from_millis(20);
/// `poll_until` yields for this long, and then sleeps for `NAP` at a time.
const SPIN: Duration = Duration::from_millis(2);
const NAP: Duration = Duration::from_micros(50);

/// A thread's hook.
#[derive(Clone, Copy)]
struct Hook {
    run: NonNull<dyn Fn()>,
    /// When it is next due. The first `poll` sets this, so that a short wait reads no clock.
    due: Option<Instant>,
}

thread_local! {
    static HOOK: Cell<Option<Hook>> = const { Cell::new(None) };
}

/// Puts a thread's hook back when dropped.
struct Restore(Option<Hook>);

impl Drop for Restore {
    fn drop(&mut self) {
        HOOK.set(self.0);
    }
}

/// Runs `body`, and calls `hook` about every 20 ms while that waits for a launch. The hook may be called
/// with a stream locked or a kernel half run, so it must not use the communicator, except to abort it.
pub fn with_hook<R>(hook: &dyn Fn(), body: impl FnOnce() -> R) -> R {
    // SAFETY: only the lifetime changes, and `Restore` removes the pointer before the borrow ends.
    let run = unsafe { std::mem::transmute::<&dyn Fn(), NonNull<dyn Fn()>>(hook) };
    let _restore = Restore(HOOK.replace(Some(Hook { run, due: None })));
    body()
}

/// Whether the caller is the process's first thread, or in a forked child the one that forked.
pub fn is_main_thread() -> bool {
    rustix::thread::gettid() == rustix::process::getpid()
}

/// Calls this thread's hook, if it has one that is due.
pub fn poll() {
    let Some(mut hook) = HOOK.take() else { return };
    let now = Instant::now();
    if hook.due.is_some_and(|due| now >= due) {
        // SAFETY: `with_hook` is still running, since the hook was in place.
        unsafe { hook.run.as_ref()() };
        hook.due = None;
    }
    hook.due.get_or_insert(now + INTERVAL);
    HOOK.set(Some(hook));
}

/// If this thread has a hook, polls `is_done` until it holds. A backend calls this ahead of a blocking call.
pub fn poll_until(mut is_done: impl FnMut() -> bool) {
    if HOOK.get().is_none() || is_done() {
        return;
    }
    let started = Instant::now();
    while !is_done() {
        if started.elapsed() < SPIN {
            thread::yield_now();
        } else {
            thread::sleep(NAP);
            poll();
        }
    }
}
