//! The table of windows, which is the same on every rank because only collective calls change it.

use super::storage::{Copies, Storage};
use super::untyped::{UntypedBuffer, UntypedWindow, bytes_of};
use crate::network::{AddedWindow, Step};
use crate::runtime::Runtime;
use crate::runtime::shared::table;
use gin_base::error::{Result, fail};
use gin_base::outcome::agree;
use gin_device::abi::WindowId;
use gin_proxy::{Allocation, Memory};
use serde::{Deserialize, Serialize};
use std::alloc::Layout;
use std::collections::BTreeSet;
use std::sync::{Arc, Weak};

/// One place in the table, which holds a window or is free.
#[derive(Default)]
struct Slot {
    /// Counts the windows that the place has held, so that an old window's id is not taken for a new one's.
    generation: u8,
    /// It has no strong references once this rank has dropped the window and no launch is using it.
    storage: Option<Weak<Storage>>,
    /// Keeps this rank's copy for its peers until they too have dropped the window.
    allocation: Option<Arc<Allocation>>,
}

/// A communicator's windows, by their ids.
#[derive(Default)]
pub struct WindowTable {
    /// Entry `i` is the proxy's slot `i + 1`, since slot 0 holds the signals.
    slots: Vec<Slot>,
}

/// This rank's arguments to a call that makes a window.
pub struct WindowRequest {
    pub memory: Memory,
    pub element: Layout,
    pub len: usize,
}

/// What each rank tells the others before a window is made.
#[derive(Serialize, Deserialize)]
struct Announcement {
    bytes: u64,
    element_bytes: usize,
    memory: Memory,
    /// The slots of the windows that this rank has dropped.
    dropped: BTreeSet<usize>,
}

impl WindowTable {
    fn id(&self, index: usize) -> WindowId {
        WindowId::new(index + 1, self.slots[index].generation)
    }

    fn dropped_slots(&self) -> BTreeSet<usize> {
        let mut dropped = BTreeSet::new();
        for (index, slot) in self.slots.iter().enumerate() {
            if slot.storage.as_ref().is_some_and(|storage| storage.strong_count() == 0) {
                dropped.insert(index);
            }
        }
        dropped
    }

    /// Collective: frees the windows that every rank has dropped, and makes a new one. `obtain` gives
    /// this rank's copy, of that many bytes.
    pub fn add(
        &mut self,
        runtime: &Arc<Runtime>,
        WindowRequest { memory, element, len }: WindowRequest,
        obtain: impl FnOnce(u64) -> Result<Allocation>,
    ) -> Result<UntypedWindow> {
        let mut dropped = self.dropped_slots();
        let announce = |&bytes: &u64| Announcement {
            bytes,
            element_bytes: element.size(),
            memory,
            dropped: dropped.clone(),
        };
        let control = runtime.network.control();
        let (bytes, ranks) = control.share(Step::Window, bytes_of(element, len), announce)?;
        agree("the size of a window's elements", ranks.iter().map(|rank| rank.element_bytes))?;
        agree("a window's memory", ranks.iter().map(|rank| rank.memory))?;
        dropped.retain(|index| ranks.iter().all(|rank| rank.dropped.contains(index)));
        self.free(runtime, Step::Window, &Vec::from_iter(dropped))?;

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
        let lens: Arc<[u64]> = ranks.iter().map(|rank| rank.bytes).collect();
        let mut copies = None;
        // The simulator must know of the memory before any peer can reach it.
        let own =
            obtain(bytes).map(Arc::new).inspect(|own| runtime.device.note_memory(own, "window"));
        let added = runtime.network.add_window(id, &lens, own, &mut |mapped| {
            let described = copies.insert(describe(runtime, lens.clone(), memory, mapped)?);
            let is_missing =
                |rank| runtime.shared.is_direct(rank) && described.mapped[rank].is_none();
            Ok(!(0..lens.len()).any(is_missing))
        })?;
        let AddedWindow { allocation, registration, is_mapped_by_direct_peers } = added;
        tracing::debug!(
            rank = runtime.rank(),
            "window {:#x}: {bytes} bytes of {memory} memory, as {registration}",
            id.0
        );
        self.slots[index].allocation = Some(allocation.clone());
        let storage = Storage::new(allocation, runtime.device.clone(), memory, copies);
        self.slots[index].storage = Some(Arc::downgrade(&storage));
        let buffer = UntypedBuffer::new(storage, element, len);
        Ok(UntypedWindow {
            buffer,
            id,
            owner: Some(runtime.serial),
            registration,
            is_mapped_by_direct_peers,
        })
    }

    /// Collective. Frees a window's place once no rank's kernels or operations can reach it.
    pub fn remove(
        &mut self,
        runtime: &Runtime,
        window: Result<(WindowId, &Storage)>,
    ) -> Result<()> {
        let idle = window.and_then(|(id, storage)| {
            if storage.is_held() {
                fail!(
                    InvalidInput,
                    "a graph, a device handle or an open group still uses the window"
                );
            }
            storage.await_launches();
            runtime.network.settle().and(runtime.monitor.async_error()).map(|()| id)
        });
        let (id, ids) = runtime.network.control().share(Step::Deregister, idle, |id| id.slot())?;
        agree("which window to deregister", ids)?;
        self.free(runtime, Step::Deregister, &[id.slot() - 1])
    }

    /// Collective: removes those slots' windows from the transport, and empties the slots.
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

/// Makes the table that tells kernels the length of each rank's copy, and its address if the rank is a
/// direct peer.
fn describe(
    runtime: &Arc<Runtime>,
    lens: Arc<[u64]>,
    memory: Memory,
    mut mapped: Vec<Option<Arc<Allocation>>>,
) -> Result<Copies> {
    let mut entries = Vec::new();
    for (rank, (copy, &bytes)) in mapped.iter_mut().zip(&*lens).enumerate() {
        let is_usable = |copy: &Allocation| copy.holds(0, bytes);
        copy.take_if(|copy| !runtime.shared.is_direct(rank) || !is_usable(copy));
        entries.push([copy.as_ref().map_or(0, |copy| copy.kernel_address()), bytes]);
    }
    // Even among direct peers, the proxies reach a copy that is not mapped, and add to host memory for a GPU.
    let is_across_pcie = memory == Memory::Host && runtime.device.gpu().is_some();
    if is_across_pcie || entries.iter().any(|&[address, _]| address == 0) {
        runtime.monitor.0.activity.start_using_rings();
    }
    let least_bytes = lens.iter().copied().min().unwrap_or(0);
    let (below, from_here) = mapped.split_at(runtime.rank());
    let start = below.iter().rposition(Option::is_none).map_or(0, |gap| gap + 1);
    let end = runtime.rank() + from_here.iter().take_while(|copy| copy.is_some()).count();
    Ok(Copies {
        mapped_run: start..end,
        table: table(&*runtime.device, &entries)?,
        lens,
        least_bytes,
        mapped,
        runtime: Arc::downgrade(runtime),
    })
}

#[cfg(test)]
mod fuzz;
