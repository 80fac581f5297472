//! [`Launch`]: a kernel or a graph replay that has been queued, and waiting for it.

use super::outcome::{self, Ended};
use super::slot::LaunchSlot;
use crate::memory::{Storage, users};
use crate::runtime::Runtime;
use gin_base::backend::{Recording, Running};
use gin_base::error::Result;
use gin_proxy::fork::LeakOnFork;
use std::sync::{Arc, Weak};

/// A kernel that has been started. Dropping it waits for the kernel, and logs its error.
#[must_use = "dropping a launch waits for it and only logs its error; call `wait`"]
pub struct Launch {
    /// The backend's handle to the work. It is `None` until that has been queued.
    running: Option<Arc<dyn Running>>,
    /// Whether it counts as outstanding, which it does until it has been waited for.
    counted: bool,
    work: LeakOnFork<Work>,
    runtime: Arc<Runtime>,
}

/// What a launch runs, and keeps alive until it has ended.
pub(crate) enum Work {
    Kernel(LaunchSlot),
    Replay(Arc<CapturedGraph>),
}

/// A graph that a stream has captured.
pub(crate) struct CapturedGraph {
    /// The backend's graph, which owns the kernels' slots.
    pub recording: Recording,
    /// Each kernel's slot and name.
    pub kernels: Vec<(usize, &'static str)>,
    /// The kernels' memory, without repeats.
    pub arguments: Vec<Arc<Storage>>,
}

impl Launch {
    /// A launch that is about to be queued. It counts as outstanding from now on, so that no ring
    /// is restarted under it.
    pub(crate) fn pending(runtime: &Arc<Runtime>, work: Work) -> Self {
        runtime.launches().outstanding += 1;
        Self { running: None, counted: true, work: LeakOnFork::new(work), runtime: runtime.clone() }
    }

    /// Records that the work has been queued, so that the host's accesses to its memory wait for
    /// it.
    pub(crate) fn started(&mut self, running: Arc<dyn Running>) {
        users::note_launch(&running, self.arguments());
        self.running = Some(running);
    }

    /// The backend's handle to the work, which lives until the launch has been waited for.
    pub(crate) fn running(&self) -> Option<Weak<dyn Running>> {
        self.running.as_ref().map(Arc::downgrade)
    }

    fn arguments(&self) -> &[Arc<Storage>] {
        match &*self.work {
            Work::Kernel(slot) => &slot.arguments,
            Work::Replay(graph) => &graph.arguments,
        }
    }

    /// Lets go of `storage`. If the kernel was given that, it and its operations must have ended.
    pub(crate) fn release(&mut self, storage: &Arc<Storage>) {
        if let Work::Kernel(slot) = &mut *self.work {
            slot.arguments.retain(|argument| !Arc::ptr_eq(argument, storage));
        }
    }

    /// An upper bound on the memory that the application has dropped and that only this launch
    /// keeps alive.
    pub(crate) fn dropped_bytes(&self) -> u64 {
        match &*self.work {
            Work::Replay(graph) if Arc::strong_count(graph) > 1 => 0,
            _ => self.arguments().iter().map(|storage| storage.dropped_bytes()).sum(),
        }
    }

    fn name(&self) -> &'static str {
        match &*self.work {
            Work::Kernel(slot) => slot.kernel,
            Work::Replay(_) => "graph",
        }
    }

    /// The slot and the name of each of its kernels.
    fn slots(&self) -> impl Iterator<Item = (usize, &'static str)> {
        let (single, of_graph) = match &*self.work {
            Work::Kernel(slot) => (Some((slot.index, slot.kernel)), &[][..]),
            Work::Replay(graph) => (None, &graph.kernels[..]),
        };
        single.into_iter().chain(of_graph.iter().copied())
    }

    /// Waits for the kernel, but not for its operations. An error is left for `finish_all` to find.
    pub(crate) fn await_end(&self) {
        if let Some(running) = &self.running {
            _ = running.wait();
        }
    }

    pub(crate) fn has_faulted(&self) -> bool {
        self.slots().any(|(slot, _)| self.runtime.fault_poller.has_faulted(slot))
    }

    /// Whether the kernel has ended.
    pub fn is_finished(&self) -> bool {
        self.running.as_ref().is_none_or(|running| running.is_finished())
    }

    /// Waits for the kernel to end and for the operations that it issued to complete, as a flush
    /// would. Fails with its first fault, or if any of those operations was refused or lost.
    ///
    /// A loss on a context fails every launch that was outstanding with it. After a fault, operations
    /// get half a second to complete, and the error says so if some are still under way.
    pub fn wait(mut self) -> Result<()> {
        self.runtime.monitor.check_not_inherited()?;
        self.finish().inspect_err(|error| self.runtime.failures.acknowledge(error))
    }

    fn finish(&mut self) -> Result<()> {
        finish_all(&self.runtime.clone(), std::slice::from_mut(self), false)
    }
}

/// Waits for `launches`, and returns the first error. With `graphs`, it also reports the faults in
/// the application's own graphs that are not running, and a launch with a released device handle.
pub(crate) fn finish_all(runtime: &Runtime, launches: &mut [Launch], graphs: bool) -> Result<()> {
    let mut ended = Ok(());
    let mut slots = Vec::with_capacity(launches.len());
    let mut counted = 0;
    for launch in launches {
        counted += usize::from(std::mem::take(&mut launch.counted));
        if let Some(running) = &launch.running {
            let name = launch.name();
            let waited =
                running.wait().map_err(|error| error.during(format_args!("kernel `{name}`")));
            ended = ended.and(waited);
        }
        slots.extend(launch.slots());
    }
    if graphs {
        slots.extend(outcome::kernel_with_released_handle(runtime));
        for (&slot, kernel) in &runtime.launches().captured {
            if runtime.fault_poller.has_faulted(slot) && kernel.replays.is_finished() {
                slots.push((slot, kernel.name));
            }
        }
    }
    let ended = ended.inspect_err(|error| runtime.report_if_of_device(error));
    let collected = outcome::collect(runtime, &slots, Ended { launches: counted, handles: 0 });
    runtime.device.release_dropped(); // The launches may have held some memory's release back.
    ended.and(collected)
}

impl Drop for Launch {
    fn drop(&mut self) {
        if self.work.is_inherited() {
            // The kernel is the parent's, and a forked child must neither wait for it nor free anything.
            std::mem::forget(self.running.take());
        } else if self.counted && self.running.is_none() {
            self.runtime.launches().outstanding -= 1;
        } else if self.counted
            && let Err(error) = self.finish()
        {
            tracing::error!("a launch was dropped with an error: {error}");
        }
    }
}

impl std::fmt::Debug for Launch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Launch({})", self.name())
    }
}
