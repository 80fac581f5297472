//! [`LaunchSlot`], which owns what a kernel needs for as long as it can run.

use super::outcome::{fault_in, take_record};
use crate::memory::{Hold, Storage};
use crate::runtime::Runtime;
use gin_base::error::Result;
use gin_device::abi::LaunchView;
use std::sync::Arc;

/// One kernel's fault record and launch state, and the memory of its arguments. A launch or a graph
/// owns it. A device handle owns one for all its kernels.
pub(crate) struct LaunchSlot {
    pub runtime: Arc<Runtime>,
    /// The slot's number in the communicator's `SlotMemory`.
    pub index: usize,
    pub kernel: &'static str,
    pub arguments: Vec<Arc<Storage>>,
    /// For a kernel in a graph: what keeps its windows from being deregistered.
    holds: Option<Vec<Hold>>,
}

impl LaunchSlot {
    /// Takes a free slot, and has the fault poller watch its record. `captured` says whether the
    /// kernel goes into a graph.
    pub fn take(
        runtime: &Arc<Runtime>,
        kernel: &'static str,
        arguments: Vec<Arc<Storage>>,
        captured: bool,
    ) -> Result<Self> {
        let index = Self::reserve(runtime, kernel)?;
        let holds = captured.then(|| arguments.iter().map(Hold::new).collect());
        Ok(Self { runtime: runtime.clone(), index, kernel, arguments, holds })
    }

    /// As `take`, but only returns the slot's number, and nothing gives it back.
    pub fn reserve(runtime: &Runtime, kernel: &'static str) -> Result<usize> {
        let index = runtime.launches().take()?;
        let provided = runtime.shared.slots.provide(&*runtime.device, index);
        provided.inspect_err(|_| runtime.launches().give_back(index))?;
        runtime.fault_poller.add(index, kernel);
        Ok(index)
    }

    /// What a kernel in this slot gets. `resident` says whether all its blocks run together.
    pub fn view(&self, resident: bool) -> LaunchView {
        self.runtime.shared.view(self.index, resident, self.runtime.network.uses_inbox())
    }
}

impl Drop for LaunchSlot {
    fn drop(&mut self) {
        let runtime = &*self.runtime;
        if self.holds.is_some() {
            let is_in_application_graph = runtime.launches().captured.remove(&self.index).is_some();
            // The application may have replayed its graph with nobody waiting for the operations.
            let in_flight = is_in_application_graph && !runtime.shared.all_direct();
            let drained = if in_flight { runtime.network.drain(runtime.timeout) } else { Ok(()) };
            if let Ok(Some(record)) = take_record(runtime, self.index)
                && let Some(error) = fault_in(runtime, self.kernel, &record, &drained)
            {
                tracing::error!("a graph was dropped with an error: {error}");
            }
        }
        runtime.fault_poller.remove(self.index);
        runtime.launches().give_back(self.index);
    }
}
