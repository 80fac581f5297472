//! What a kernel needs for as long as it can run.

use super::outcome::{fault_in, take_record};
use crate::memory::{Hold, Storage};
use crate::runtime::Runtime;
use gin_base::error::Result;
use std::sync::Arc;

/// A launch's slot and its arguments' memory. A launch holds it, or else a graph does.
pub(crate) struct Seat {
    runtime: Arc<Runtime>,
    pub slot: usize,
    pub kernel: &'static str,
    pub arguments: Vec<Arc<Storage>>,
    /// Only in a graph.
    holds: Option<Vec<Hold>>,
}

impl Seat {
    pub fn take(
        runtime: &Arc<Runtime>,
        kernel: &'static str,
        arguments: Vec<Arc<Storage>>,
        captured: bool,
    ) -> Result<Self> {
        let slot = runtime.launches().take()?;
        let provided = runtime.shared.slots.provide(&*runtime.device, slot);
        provided.inspect_err(|_| runtime.launches().give_back(slot))?;
        runtime.fault_poller.add(slot, kernel);
        let holds = captured.then(|| arguments.iter().map(Hold::new).collect());
        Ok(Self { runtime: runtime.clone(), slot, kernel, arguments, holds })
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let runtime = &*self.runtime;
        let entrusted = runtime.launches().captured.remove(&self.slot).is_some();
        if self.holds.is_some() {
            // The application may have replayed its graph with nobody waiting for the operations.
            let in_flight = entrusted && !runtime.shared.all_direct();
            let drained = if in_flight { runtime.network.drain(runtime.timeout) } else { Ok(()) };
            if let Ok(Some(record)) = take_record(runtime, self.slot)
                && let Some(error) = fault_in(runtime, self.kernel, &record, &drained)
            {
                tracing::error!("a graph was dropped with an error: {error}");
            }
        }
        runtime.fault_poller.remove(self.slot);
        runtime.launches().give_back(self.slot);
    }
}
