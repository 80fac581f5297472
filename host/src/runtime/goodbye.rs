//! Leaving the job while something still holds the runtime.
//!
//! A rank normally says goodbye when its runtime is dropped. But a graph keeps the runtime, and many programs
//! never destroy their graphs. Their peers would take the process's exit for a death.

use super::Runtime;
use gin_proxy::fork::Creator;
use std::sync::{Arc, Mutex, MutexGuard, Once, OnceLock, PoisonError, Weak};

/// A handle with which a rank leaves its job, whatever still holds the runtime.
pub struct Goodbye {
    runtime: Weak<Runtime>,
    has_left: Arc<OnceLock<()>>,
    creator: Creator,
}

/// The goodbyes of the dropped communicators whose runtimes were still held.
fn overdue() -> MutexGuard<'static, Vec<Goodbye>> {
    static OVERDUE: Mutex<Vec<Goodbye>> = Mutex::new(Vec::new());
    OVERDUE.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Goodbye {
    pub(crate) fn of(runtime: &Arc<Runtime>) -> Self {
        let has_left = runtime.has_left.clone();
        Self { runtime: Arc::downgrade(runtime), has_left, creator: Creator::default() }
    }

    /// A forked child must leave the goodbye to its parent.
    fn is_due(&self) -> bool {
        !self.creator.is_ancestor() && self.has_left.get().is_none()
    }

    /// Closes the transports and tells the other ranks, unless that has been done. No memory is freed.
    pub fn say(&self) {
        if !self.is_due() {
            return;
        }
        match self.runtime.upgrade() {
            Some(runtime) => {
                runtime.network.close();
                runtime.leave();
            }
            // Another thread is shutting the runtime down.
            None => _ = self.has_left.wait(),
        }
    }

    /// Has it said when the process exits, at the latest.
    pub(crate) fn say_by_exit(self) {
        extern "C" fn at_exit() {
            Goodbye::say_overdue();
        }
        if !self.is_due() {
            return;
        }
        static HOOK: Once = Once::new();
        // SAFETY: the function does not unwind, and uses nothing that an earlier exit handler destroys.
        HOOK.call_once(|| _ = unsafe { libc::atexit(at_exit) });
        let mut overdue = overdue();
        overdue.retain(Self::is_due);
        overdue.push(self);
    }

    /// Says the goodbyes of all dropped communicators now, and not when the process exits.
    pub fn say_overdue() {
        let overdue = std::mem::take(&mut *overdue());
        for goodbye in overdue {
            goodbye.say();
        }
    }
}
