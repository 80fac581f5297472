//! [`Handle`]: a communicator's life, from connecting until it is closed, dropped or the interpreter ends.

use crate::errors::invalid;
use crate::owners;
use crate::rank::Rank;
use crate::waits::{self, lock};
use gin_rt::{Communicator, Goodbye, Monitor};
use pyo3::prelude::*;
use std::any::Any;
use std::sync::{Arc, Mutex, Weak};

/// Every communicator that Python has made.
static HANDLES: Mutex<Vec<Weak<Handle>>> = Mutex::new(Vec::new());

/// A plan, until it is dropped or its communicator is closed. The plan keeps the rank's connections open.
pub type PlanSlot = Mutex<Option<Arc<dyn Any + Send + Sync>>>;

/// A communicator that may have been closed. Python's `Communicator` and its plans share it.
pub struct Handle {
    open: Mutex<Option<Arc<Rank>>>,
    plans: Mutex<Vec<Weak<PlanSlot>>>,
    pub monitor: Monitor,
    goodbye: Goodbye,
    /// The process that made it. A forked child leaves it alone.
    process: u32,
}

impl Handle {
    pub fn new(py: Python, comm: Communicator) -> PyResult<Arc<Self>> {
        let monitor = comm.monitor();
        let goodbye = comm.goodbye();
        let open = Mutex::new(Some(Arc::new(Rank::new(py, comm)?)));
        let process = std::process::id();
        let handle = Arc::new(Self { open, plans: Mutex::default(), monitor, goodbye, process });
        let mut handles = lock(&HANDLES);
        handles.retain(|known| known.strong_count() != 0);
        handles.push(Arc::downgrade(&handle));
        Ok(handle)
    }

    /// The communicator, unless it has been closed.
    pub fn open(&self) -> PyResult<Arc<Rank>> {
        let rank = lock(&self.open).clone();
        let Some(rank) = rank else { invalid!("the communicator has been closed") };
        Ok(rank)
    }

    pub fn is_closed(&self) -> bool {
        lock(&self.open).is_none()
    }

    /// Has `close` drop the plan in `slot`.
    pub fn add_plan(&self, slot: &Arc<PlanSlot>) {
        let mut plans = lock(&self.plans);
        plans.retain(|known| known.strong_count() != 0);
        plans.push(Arc::downgrade(slot));
    }

    /// Leaves the job after the queued work, and raises that work's first error. The calls of other threads,
    /// and later replays of graphs, end as after an abort.
    pub fn close(&self, py: Python) -> PyResult<()> {
        let outcome = self.leave(py);
        self.monitor.abort();
        outcome
    }

    /// As `close`, but other threads go on waiting.
    fn leave(&self, py: Python) -> PyResult<()> {
        let outcome = self.release(py);
        py.detach(|| self.goodbye.say());
        outcome
    }

    /// Waits for the queued work, and drops the plans and the communicator. Graphs that still exist go on
    /// working, and the rank leaves with the last of them.
    fn release(&self, py: Python) -> PyResult<()> {
        if self.process != std::process::id() {
            std::mem::forget(lock(&self.open).take());
            return Ok(());
        }
        let Some(rank) = lock(&self.open).take() else { return Ok(()) };
        // The wait that a signal handler has interrupted must end, and still holds the communicator.
        let outcome = if waits::is_in_handler() {
            self.monitor.abort();
            Ok(())
        } else {
            rank.synchronize(py)
        };
        let slots = std::mem::take(&mut *lock(&self.plans));
        let plans = Vec::from_iter(slots.iter().filter_map(|slot| lock(&*slot.upgrade()?).take()));
        let windows = std::mem::take(&mut *lock(&rank.windows));
        py.detach(|| drop((plans, windows)));
        let freed = if waits::is_in_handler() { Ok(()) } else { rank.free_unused(py) };
        py.detach(|| drop(rank));
        owners::drop_released(py);
        outcome.and(freed)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        Python::try_attach(|py| {
            if let Err(error) = self.release(py) {
                error.write_unraisable(py, None);
            }
        });
    }
}

/// Closes every communicator, so that peers do not take this process's exit for a death. With `abort`, they do.
#[pyfunction]
pub fn close_all(py: Python, abort: bool) -> PyResult<()> {
    if abort {
        waits::abort_all();
    }
    let mut outcome = Ok(());
    let handles = Vec::from_iter(lock(&HANDLES).iter().filter_map(Weak::upgrade));
    for handle in handles.iter().rev() {
        outcome = outcome.and(handle.leave(py));
    }
    py.detach(Goodbye::say_overdue);
    if abort { Ok(()) } else { outcome }
}
