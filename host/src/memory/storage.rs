//! The memory behind a buffer or window, and which launches are using it.

use super::users;
use crate::runtime::Runtime;
use gin_base::backend::{Device, Running};
use gin_base::error::{Result, fail};
use gin_proxy::fork::Creator;
use gin_proxy::{Allocation, Memory};
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

/// The memory of one buffer or window. The application's handle shares it with every launch that took
/// the handle as an argument, so it lives until the last of those is gone.
pub(crate) struct Storage {
    pub allocation: Arc<Allocation>,
    pub memory: Memory,
    /// Where the other ranks' copies are, if this is a window.
    pub copies: Option<Copies>,
    pub device: Arc<dyn Device>,
    creator: Creator,
    /// The number of `Hold`s on it.
    holds: AtomicUsize,
    /// Whether the application has dropped its handle.
    is_dropped: AtomicBool,
    /// The application's own graphs that were given it. `users` has the launches and the other replays.
    application_graphs: Mutex<Vec<Weak<dyn Running>>>,
    /// The last field, so that it is dropped after the memory. Borrowed memory has none.
    release: Option<ReleaseOnDrop>,
}

/// A guard that asks the device to release the allocations that have been dropped so far.
struct ReleaseOnDrop(Arc<dyn Device>);

impl Drop for ReleaseOnDrop {
    fn drop(&mut self) {
        self.0.release_dropped();
    }
}

/// Every `Storage` that has an owner, with its memory's addresses, by its own address. The application can
/// lend the same memory more than once, so several may overlap.
type Storages = BTreeMap<usize, (Range<u64>, Weak<Storage>)>;

fn storages() -> MutexGuard<'static, Storages> {
    static STORAGES: Mutex<Storages> = Mutex::new(BTreeMap::new());
    STORAGES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// How many `Storage`s outlive their handles.
static DROPPED_STORAGES: AtomicUsize = AtomicUsize::new(0);

/// Whether launches or graphs keep any memory that the application has dropped.
pub(crate) fn is_any_dropped_memory_kept() -> bool {
    DROPPED_STORAGES.load(Relaxed) != 0
}

/// Waits for the launches that were given any memory in `range`, through whichever handle.
pub(crate) fn await_users_of(range: Range<u64>) -> Result<()> {
    let mut overlapping = Vec::new();
    for (addresses, storage) in storages().values() {
        if addresses.start < range.end && range.start < addresses.end {
            overlapping.push(storage.clone());
        }
    }
    for storage in overlapping.iter().filter_map(Weak::upgrade) {
        storage.await_users()?;
    }
    Ok(())
}

/// The length of every rank's copy of a window, and the copies that this rank has mapped.
pub(crate) struct Copies {
    /// What kernels read: a `WindowCopy` for each rank, in device memory.
    pub table: Allocation,
    /// The bytes of each rank's copy.
    pub lens: Arc<[u64]>,
    pub least_bytes: u64,
    /// By rank, the mappings that the table points to.
    pub mapped: Vec<Option<Arc<Allocation>>>,
    /// The unbroken run of ranks around this one whose copies are mapped. Ranks are usually numbered node by
    /// node, and then these are all the direct peers.
    pub mapped_run: Range<usize>,
    /// The communicator whose proxies transfer to and from the window.
    pub runtime: Weak<Runtime>,
}

impl Storage {
    pub fn new(
        allocation: Arc<Allocation>,
        device: Arc<dyn Device>,
        memory: Memory,
        copies: Option<Copies>,
    ) -> Arc<Self> {
        let release = ReleaseOnDrop(device.clone());
        let addresses = allocation.address()..allocation.address() + allocation.bytes();
        let storage = Self::with_release(allocation, device, memory, copies, Some(release));
        storages().insert(Arc::as_ptr(&storage).addr(), (addresses, Arc::downgrade(&storage)));
        storage
    }

    /// Device memory that has no owner. Dropping it frees nothing, so no launch is retired early for it.
    /// Its lender orders its uses, so `await_users_of` does not know of it.
    pub fn borrowed(allocation: Arc<Allocation>, device: Arc<dyn Device>) -> Arc<Self> {
        Self::with_release(allocation, device, Memory::Device, None, None)
    }

    fn with_release(
        allocation: Arc<Allocation>,
        device: Arc<dyn Device>,
        memory: Memory,
        copies: Option<Copies>,
        release: Option<ReleaseOnDrop>,
    ) -> Arc<Self> {
        Arc::new(Self {
            allocation,
            release,
            device,
            memory,
            copies,
            creator: Creator::default(),
            holds: AtomicUsize::new(0),
            is_dropped: AtomicBool::new(false),
            application_graphs: Mutex::default(),
        })
    }

    /// Called when the application drops its handle.
    pub fn handle_dropped(self: &Arc<Self>) {
        if self.release.is_some() && !self.is_dropped.swap(true, Relaxed) {
            DROPPED_STORAGES.fetch_add(1, Relaxed);
        }
        if self.creator.is_ancestor() {
            // A forked child must not call the driver, or drop the application's owner.
            std::mem::forget(self.clone());
        }
    }

    /// Fails in a forked child if this is a GPU's memory. The parent may have reused its pinned memory for
    /// something else, and the driver's own mappings may be missing from the child.
    pub fn check_host_access(&self) -> Result<()> {
        if self.creator.is_ancestor() && self.device.gpu().is_some() {
            fail!(InvalidInput, "this process was forked, and the memory is its parent's");
        }
        Ok(())
    }

    /// Whether a graph, a device handle or an open group may use it at any time.
    pub fn is_held(&self) -> bool {
        self.holds.load(Relaxed) != 0
    }

    /// Its size if the application has dropped it and only launches keep it alive, or else zero.
    pub fn dropped_bytes(&self) -> u64 {
        if self.is_dropped.load(Relaxed) { self.allocation.bytes() } else { 0 }
    }

    fn application_graphs(&self) -> MutexGuard<'_, Vec<Weak<dyn Running>>> {
        self.application_graphs.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Records that the application has captured a kernel that takes it, in the graph with those `replays`.
    pub fn captured_in(&self, replays: &Arc<dyn Running>) {
        let replays = Arc::downgrade(replays);
        let mut graphs = self.application_graphs();
        if !graphs.last().is_some_and(|last| last.ptr_eq(&replays)) {
            graphs.retain(|graph| graph.strong_count() != 0);
            graphs.push(replays);
        }
    }

    /// Waits for the kernels that were given it, and returns whether there were any. Their errors stay
    /// with their launches.
    pub fn await_launches(&self) -> bool {
        let mut launches = users::launches_with(self);
        launches.extend(self.application_graphs().iter().filter_map(Weak::upgrade));
        for launch in &launches {
            _ = launch.wait();
        }
        !launches.is_empty()
    }

    /// Waits for those kernels and for their transfers, which a proxy may carry out after they have ended.
    pub fn await_users(&self) -> Result<()> {
        // A forked child would wait for ever for its parent's launches.
        if !self.creator.is_ancestor()
            && self.await_launches()
            && let Some(runtime) = self.copies.as_ref().and_then(|copies| copies.runtime.upgrade())
            && !runtime.shared.all_direct()
        {
            runtime.network.settle()?;
        }
        Ok(())
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        if self.release.is_some() {
            DROPPED_STORAGES.fetch_sub(usize::from(*self.is_dropped.get_mut()), Relaxed);
            storages().remove(&std::ptr::from_ref(self).addr());
        }
    }
}

/// A reference to storage from a graph, a device handle or an open group. Those may run at any later time, so nobody can
/// wait for them, and `deregister` refuses the window instead.
pub(crate) struct Hold(pub Arc<Storage>);

impl Hold {
    pub fn new(storage: &Arc<Storage>) -> Self {
        storage.holds.fetch_add(1, Relaxed);
        Self(storage.clone())
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.holds.fetch_sub(1, Relaxed);
    }
}
