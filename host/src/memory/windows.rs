//! The table of windows, which is the same on every rank because only collective calls change it.

use crate::memory::{Copies, Storage};
use crate::network::Step;
use crate::runtime::Runtime;
use crate::runtime::shared::table;
use gin_base::error::{Result, fail};
use gin_base::outcome::agree;
use gin_device::abi::WindowId;
use gin_proxy::{Allocation, Memory};
use std::collections::BTreeSet;
use std::sync::{Arc, Weak};

#[derive(Default)]
struct Slot {
    generation: u8,
    /// Dead once this rank has dropped the window and no launch is using it.
    storage: Option<Weak<Storage>>,
    allocation: Option<Arc<Allocation>>,
}

#[derive(Default)]
pub struct WindowTable {
    /// Entry `i` is the proxy's slot `i + 1`, since slot 0 holds the signals.
    slots: Vec<Slot>,
}

/// What a rank asks for.
pub struct Wish {
    pub bytes: Result<u64>,
    pub element_bytes: usize,
    pub memory: Memory,
}

impl WindowTable {
    fn id(&self, index: usize) -> WindowId {
        WindowId::new(index + 1, self.slots[index].generation)
    }

    /// Collective. `obtain` gives memory of that many bytes. Returns the window's id, its memory,
    /// and how that was registered.
    pub fn add(
        &mut self,
        runtime: &Arc<Runtime>,
        Wish { bytes, element_bytes, memory }: Wish,
        obtain: impl FnOnce(u64) -> Result<Allocation>,
    ) -> Result<(WindowId, Arc<Storage>, String)> {
        let is_dropped = |&index: &usize| {
            self.slots[index].storage.as_ref().is_some_and(|storage| storage.strong_count() == 0)
        };
        let dropped: BTreeSet<_> = (0..self.slots.len()).filter(is_dropped).collect();
        let control = runtime.network.control();
        let (bytes, ranks) = control
            .share(Step::Window, bytes, |&bytes| (bytes, element_bytes, memory, dropped.clone()))?;
        agree("the size of a window's elements", ranks.iter().map(|rank| rank.1))?;
        agree("a window's memory", ranks.iter().map(|rank| rank.2))?;
        let everywhere = |index: &usize| ranks.iter().all(|rank| rank.3.contains(index));
        self.free(
            runtime,
            Step::Window,
            &dropped.into_iter().filter(everywhere).collect::<Vec<_>>(),
        )?;

        let index =
            self.slots.iter().position(|slot| slot.storage.is_none()).unwrap_or(self.slots.len());
        if index + 1 == WindowId::SLOTS {
            fail!(
                Setup,
                "there are {index} windows, which is the limit; one is freed once every rank has dropped it"
            );
        } else if index == self.slots.len() {
            self.slots.push(Slot::default());
        }
        let id = self.id(index);
        let lens: Arc<[u64]> = ranks.iter().map(|rank| rank.0).collect();
        let mut copies = None;
        // Before any peer can reach it.
        let own =
            obtain(bytes).map(Arc::new).inspect(|own| runtime.device.note_memory(own, "window"));
        let (allocation, registration) =
            runtime.network.add_window(id, &lens, own, &mut |mapped| {
                describe(runtime, lens.clone(), mapped).map(|described| copies = Some(described))
            })?;
        tracing::debug!(
            rank = runtime.rank(),
            "window {:#x}: {bytes} bytes of {memory} memory, as {registration}",
            id.0
        );
        self.slots[index].allocation = Some(allocation.clone());
        let storage = Storage::new(allocation, runtime.device.clone(), memory, copies);
        self.slots[index].storage = Some(Arc::downgrade(&storage));
        Ok((id, storage, registration))
    }

    /// Collective. Frees a window's place once no rank's kernels or operations can reach it.
    pub fn remove(
        &mut self,
        runtime: &Runtime,
        window: Result<(WindowId, &Storage)>,
    ) -> Result<()> {
        let idle = window.and_then(|(id, storage)| {
            if storage.is_held() {
                fail!(InvalidInput, "a graph or an open group still uses the window");
            }
            storage.await_launches();
            runtime.network.settle().and(runtime.monitor.async_error()).map(|()| id)
        });
        let (id, ids) = runtime.network.control().share(Step::Deregister, idle, |id| id.slot())?;
        agree("which window to deregister", ids)?;
        self.free(runtime, Step::Deregister, &[id.slot() - 1])
    }

    /// Collective.
    fn free(&mut self, runtime: &Runtime, step: Step, unused: &[usize]) -> Result<()> {
        if unused.is_empty() {
            return Ok(());
        }
        let freed =
            unused.iter().try_for_each(|&index| runtime.network.remove_window(self.id(index)));
        // The peers can free their copies only once this rank has unmapped them.
        runtime.device.reclaim();
        runtime.network.control().confirm(step, freed)?;
        for &index in unused {
            let generation = self.slots[index].generation.wrapping_add(1);
            self.slots[index] = Slot { generation, ..Slot::default() };
        }
        runtime.device.reclaim();
        Ok(())
    }
}

/// Tells kernels each copy's length, and where it is if they may reach it by themselves.
fn describe(
    runtime: &Arc<Runtime>,
    lens: Arc<[u64]>,
    mut mapped: Vec<Option<Arc<Allocation>>>,
) -> Result<Copies> {
    let mut entries = Vec::new();
    for (rank, (copy, &bytes)) in mapped.iter_mut().zip(&*lens).enumerate() {
        let is_usable = |copy: &Allocation| copy.holds(0, bytes);
        copy.take_if(|copy| !runtime.shared.is_direct(rank) || !is_usable(copy));
        entries.push([copy.as_ref().map_or(0, |copy| copy.kernel_address()), bytes]);
    }
    let least_bytes = lens.iter().copied().min().unwrap_or(0);
    Ok(Copies {
        table: table(&*runtime.device, &entries)?,
        lens,
        least_bytes,
        mapped,
        runtime: Arc::downgrade(runtime),
    })
}

#[cfg(test)]
mod fuzz;
