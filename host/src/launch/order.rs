//! [`LaunchOrder`], which keeps work that shares some state from overlapping on different streams.

use gin_base::backend::{Device, GraphEvent, Queue, Running};
use gin_base::error::Result;
use gin_proxy::fork::LeakOnFork;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

/// Runs a series of launches and graph replays one after another, on whichever streams they are queued.
/// A plan has one for its calls, and a graph has one for its replays. A forked child must not destroy its event.
#[derive(Default)]
pub(crate) struct LaunchOrder(LeakOnFork<Mutex<OrderState>>);

/// What the next launch of a [`LaunchOrder`] has to wait for. Its lock is held until that has been queued.
#[derive(Default)]
pub(crate) struct OrderState {
    latest: Option<LatestLaunch>,
    /// The host does not see the replays of the application's own graphs. So once such a graph has a
    /// kernel of the series, all of the series waits for this event, and records it.
    event: Option<Arc<dyn GraphEvent>>,
}

/// The latest launch or replay that the host has queued, and the number of its stream.
struct LatestLaunch {
    stream: u64,
    running: Weak<dyn Running>,
}

impl LaunchOrder {
    pub fn lock(&self) -> MutexGuard<'_, OrderState> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl OrderState {
    /// Makes the next work of `queue`, which is stream number `stream`, wait for the series so far.
    pub fn before_launch(&self, queue: &dyn Queue, stream: u64) -> Result<()> {
        if let Some(event) = &self.event {
            return event.wait(queue);
        }
        let elsewhere = self.latest.as_ref().filter(|latest| latest.stream != stream);
        match elsewhere.and_then(|latest| latest.running.upgrade()) {
            Some(running) => running.precede(queue),
            None => Ok(()),
        }
    }

    /// Makes `running`, which `queue` has just got, the end of the series.
    pub fn after_launch(
        &mut self,
        queue: &dyn Queue,
        stream: u64,
        running: Weak<dyn Running>,
    ) -> Result<()> {
        self.latest = Some(LatestLaunch { stream, running });
        self.event.as_ref().map_or(Ok(()), |event| event.record(queue))
    }

    /// The event for a kernel that the application is about to capture.
    pub fn event(&mut self, device: &dyn Device) -> Result<Arc<dyn GraphEvent>> {
        if let Some(event) = &self.event {
            return Ok(event.clone());
        }
        let latest = self.latest.as_ref().and_then(|latest| latest.running.upgrade());
        Ok(self.event.insert(device.graph_event(latest.as_deref())?).clone())
    }
}
