//! The host's handles to memory that kernels use.

pub mod windows;

use crate::runtime::Runtime;
use bytemuck::Pod;
use gin_base::backend::{Device, Keepsake, Running};
use gin_base::error::{Result, fail};
use gin_device::abi::{MAX_WINDOW_BYTES, WindowId};
use gin_proxy::fork::Creator;
use gin_proxy::{Allocation, Memory};
use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, Range};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

/// Memory that a handle and the launches that were given it keep alive together.
pub(crate) struct Storage {
    pub allocation: Arc<Allocation>,
    pub memory: Memory,
    /// Only a window has them.
    pub copies: Option<Copies>,
    pub device: Arc<dyn Device>,
    creator: Creator,
    holds: AtomicUsize,
    /// Whether the application has dropped its handle.
    is_dropped: AtomicBool,
    /// The launches, replays and application's graphs that were given it.
    launches: Mutex<Vec<Weak<dyn Running>>>,
    /// Dropped after the memory.
    _release: ReleaseOnDrop,
}

/// Has the device release the allocations that were dropped before it.
struct ReleaseOnDrop(Arc<dyn Device>);

impl Drop for ReleaseOnDrop {
    fn drop(&mut self) {
        self.0.release_dropped();
    }
}

/// Every `Storage` of the process with its memory's addresses, by its own address. The application can
/// lend the same memory more than once, so several may overlap.
type Storages = BTreeMap<usize, (Range<u64>, Weak<Storage>)>;

fn storages() -> MutexGuard<'static, Storages> {
    static STORAGES: Mutex<Storages> = Mutex::new(BTreeMap::new());
    STORAGES.lock().unwrap_or_else(PoisonError::into_inner)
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

/// Every rank's copy of a window.
pub(crate) struct Copies {
    /// A `WindowCopy` for each rank.
    pub table: Allocation,
    /// In bytes.
    pub lens: Arc<[u64]>,
    pub least_bytes: u64,
    /// What the table points to.
    pub mapped: Vec<Option<Arc<Allocation>>>,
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
        let addresses = allocation.address()..allocation.address() + allocation.bytes();
        let storage = Arc::new(Self {
            allocation,
            _release: ReleaseOnDrop(device.clone()),
            device,
            memory,
            copies,
            creator: Creator::default(),
            holds: AtomicUsize::new(0),
            is_dropped: AtomicBool::new(false),
            launches: Mutex::default(),
        });
        storages().insert(Arc::as_ptr(&storage).addr(), (addresses, Arc::downgrade(&storage)));
        storage
    }

    pub fn is_held(&self) -> bool {
        self.holds.load(Relaxed) != 0
    }

    /// Its size if only launches keep it, or else zero.
    pub fn dropped_bytes(&self) -> u64 {
        if self.is_dropped.load(Relaxed) { self.allocation.bytes() } else { 0 }
    }

    fn launches(&self) -> MutexGuard<'_, Vec<Weak<dyn Running>>> {
        self.launches.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn used_by(&self, launch: &Arc<dyn Running>) {
        let launch = Arc::downgrade(launch);
        let mut launches = self.launches();
        if launches.len() == launches.capacity() {
            launches.retain(|launch| launch.strong_count() != 0);
        }
        if !launches.last().is_some_and(|last| last.ptr_eq(&launch)) {
            launches.push(launch);
        }
    }

    /// Waits for the kernels that were given it, and returns whether there were any. Their errors stay
    /// with their launches.
    pub fn await_launches(&self) -> bool {
        let launches = Vec::from_iter(self.launches().iter().filter_map(Weak::upgrade));
        for launch in &launches {
            _ = launch.wait();
        }
        !launches.is_empty()
    }

    /// Waits for those kernels and for their transfers, which a proxy may carry out after they have ended.
    fn await_users(&self) -> Result<()> {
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
        storages().remove(&std::ptr::from_ref(self).addr());
    }
}

/// A use that may start at any later time, so that nobody can wait for it: a graph's, or an open group's.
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

/// The size of `len` elements.
pub(crate) fn bytes_of<T>(len: usize) -> Result<u64> {
    const {
        assert!(
            size_of::<T>() > 0 && align_of::<T>() <= 256,
            "elements need a size, and an alignment of at most 256"
        )
    };
    match len.checked_mul(size_of::<T>()) {
        Some(bytes) if bytes as u64 <= MAX_WINDOW_BYTES => Ok(bytes as u64),
        _ => fail!(
            InvalidInput,
            "{len} elements of {} bytes are more than the limit of 1 TiB",
            size_of::<T>()
        ),
    }
}

/// Takes up the application's own memory.
///
/// # Safety
/// As for `Device::adopt`.
pub(crate) unsafe fn adopt<T>(
    device: &dyn Device,
    memory: Memory,
    start: *mut T,
    bytes: u64,
    owner: Keepsake,
) -> Result<Allocation> {
    let address = start as u64;
    let alignment = align_of::<T>().max(16);
    if bytes == 0 {
        return device.allocate(0, memory, true);
    } else if address == 0 || !address.is_multiple_of(alignment as u64) {
        fail!(
            InvalidInput,
            "memory at {address:#x} cannot be used: it must be aligned to {alignment} bytes, and not null"
        );
    }
    // SAFETY: the caller's contract.
    unsafe { device.adopt(address, bytes, memory, owner) }
}

/// Memory that only this rank's kernels use. A kernel takes it as a `Buffer<T>`.
///
/// Reads and writes first wait for the queued launches that were given this handle, and for the
/// transfers that those issued. If a peer uses the same elements meanwhile, the values are unspecified.
pub struct Buffer<T> {
    pub(crate) storage: Arc<Storage>,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Pod> Buffer<T> {
    pub(crate) fn new(storage: Arc<Storage>, len: usize) -> Self {
        Self { storage, len, element: PhantomData }
    }

    pub(crate) fn zeroed(device: &Arc<dyn Device>, memory: Memory, len: usize) -> Result<Self> {
        Ok(Self::on(device, device.allocate(bytes_of::<T>(len)?, memory, false)?, memory, len))
    }

    pub(crate) fn on(
        device: &Arc<dyn Device>,
        allocation: Allocation,
        memory: Memory,
        len: usize,
    ) -> Self {
        let allocation = Arc::new(allocation);
        device.note_memory(&allocation, "buffer");
        Self::new(Storage::new(allocation, device.clone(), memory, None), len)
    }

    #[track_caller]
    pub(crate) fn from_values(device: &Arc<dyn Device>, values: &[T]) -> Result<Self> {
        device.note_call(std::panic::Location::caller());
        let buffer = Self::zeroed(device, Memory::Device, values.len())?;
        buffer.write(0, values).map(|()| buffer)
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The memory that was asked for.
    pub fn memory(&self) -> Memory {
        self.storage.memory
    }

    /// The first element's address, for other libraries. In GPU memory it is a device pointer.
    pub fn as_ptr(&self) -> *mut T {
        self.storage.allocation.address() as *mut T
    }

    #[track_caller]
    fn byte_offset(&self, start: usize, len: usize) -> Result<u64> {
        self.storage.device.note_call(std::panic::Location::caller());
        if start > self.len || len > self.len - start {
            fail!(InvalidInput, "{len} elements from {start} are outside a length of {}", self.len);
        }
        Ok((start * size_of::<T>()) as u64)
    }

    /// Copies `values` to the elements from `start` on.
    #[track_caller]
    pub fn write(&self, start: usize, values: &[T]) -> Result<()> {
        let offset = self.byte_offset(start, values.len())?;
        self.storage.await_users()?;
        self.storage.device.write(&self.storage.allocation, offset, bytemuck::cast_slice(values))
    }

    /// Fills `values` from the elements from `start` on.
    #[track_caller]
    pub fn read(&self, start: usize, values: &mut [T]) -> Result<()> {
        let offset = self.byte_offset(start, values.len())?;
        self.storage.await_users()?;
        self.storage.device.read(&self.storage.allocation, offset, bytemuck::cast_slice_mut(values))
    }

    /// A copy of all the elements.
    #[track_caller]
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let mut values = bytemuck::zeroed_vec(self.len);
        self.read(0, &mut values)?;
        Ok(values)
    }
}

impl<T> Drop for Buffer<T> {
    fn drop(&mut self) {
        self.storage.is_dropped.store(true, Relaxed);
        if self.storage.creator.is_ancestor() {
            // A forked child must not call the driver, or drop the application's owner.
            std::mem::forget(self.storage.clone());
        }
    }
}

/// This rank's copy of memory that all ranks allocated or registered together. A kernel takes it as a `Window<T>`
/// or a `Buffer<T>`, and the host has the methods of a [`Buffer`].
///
/// Dropping it is not collective, and peers can still reach it afterwards. The memory is freed by the
/// first window call after every rank has dropped its copy, or with the communicator once
/// its peers have unmapped it.
/// [`Communicator::deregister`](crate::Communicator::deregister) cuts it off at once.
pub struct Window<T> {
    pub(crate) buffer: Buffer<T>,
    pub(crate) id: WindowId,
    /// Which communicator of this process it belongs to, until it is deregistered.
    pub(crate) owner: Option<u64>,
    pub(crate) registration: String,
}

impl<T> Window<T> {
    /// Whether this rank's kernels reach `rank`'s copy with their own loads and stores.
    #[doc(hidden)]
    pub fn is_mapped(&self, rank: usize) -> bool {
        let copies = self.storage.copies.as_ref();
        copies.is_some_and(|copies| copies.mapped.get(rank).is_some_and(Option::is_some))
    }

    /// How the transport reaches this memory, such as `DMA-BUF`. The text is for people.
    pub fn registration(&self) -> &str {
        &self.registration
    }

    /// What tells it from the communicator's other windows. It is the same on every rank.
    #[doc(hidden)]
    pub fn id(&self) -> u64 {
        self.id.0.into()
    }

    /// The number of elements in each rank's copy, in rank order.
    pub fn lens(&self) -> impl Iterator<Item = usize> {
        self.byte_lens().iter().map(|&bytes| bytes as usize / size_of::<T>())
    }

    pub(crate) fn byte_lens(&self) -> &[u64] {
        self.buffer.storage.copies.as_ref().map_or(&[], |copies| &copies.lens)
    }

    /// Where kernels find the table of copies, and the shortest copy's bytes.
    pub(crate) fn copies(&self) -> (u64, u64) {
        let copies = self.buffer.storage.copies.as_ref();
        copies.map_or((0, 0), |copies| (copies.table.kernel_address(), copies.least_bytes))
    }

    pub(crate) fn check_owner(&self, communicator: u64) -> Result<()> {
        match self.owner {
            None => fail!(InvalidInput, "the window has been deregistered"),
            Some(owner) if owner != communicator => {
                fail!(InvalidInput, "the window belongs to another communicator")
            }
            Some(_) => Ok(()),
        }
    }
}

impl<T> Deref for Window<T> {
    type Target = Buffer<T>;

    fn deref(&self) -> &Buffer<T> {
        &self.buffer
    }
}

impl<T> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "[{}; {}] in {} memory",
            std::any::type_name::<T>(),
            self.len,
            self.storage.memory
        )
    }
}

impl<T> fmt::Debug for Window<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "window {:?}", self.buffer)
    }
}
