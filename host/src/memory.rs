//! The host's handles to memory that kernels use.

use crate::device::{Device, Keepsake, Running};
use crate::error::{Result, fail};
use bytemuck::Pod;
use gin_device::abi::{MAX_WINDOW_BYTES, WindowId};
use gin_proxy::{Allocation, Memory};
use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError, Weak};

/// Memory that a handle and the launches that were given it keep alive together.
pub(crate) struct Storage {
    pub allocation: Arc<Allocation>,
    pub memory: Memory,
    /// Only a window has them.
    pub copies: Option<Copies>,
    /// Dropped after the memory.
    pub device: Arc<dyn Device>,
    holds: AtomicUsize,
    launches: Mutex<Vec<Weak<dyn Running>>>,
}

/// Every rank's copy of a window.
pub(crate) struct Copies {
    /// A `WindowCopy` for each rank.
    pub table: Allocation,
    /// In bytes.
    pub lens: Arc<[u64]>,
    pub least_bytes: u64,
    /// What the table points to.
    pub _mapped: Vec<Option<Arc<Allocation>>>,
}

impl Storage {
    pub fn new(
        allocation: Arc<Allocation>,
        device: Arc<dyn Device>,
        memory: Memory,
        copies: Option<Copies>,
    ) -> Self {
        Self {
            allocation,
            device,
            memory,
            copies,
            holds: AtomicUsize::new(0),
            launches: Mutex::default(),
        }
    }

    pub fn is_held(&self) -> bool {
        self.holds.load(Relaxed) != 0
    }

    pub fn used_by(&self, launch: &Arc<dyn Running>) {
        let mut launches = self.launches.lock().unwrap_or_else(PoisonError::into_inner);
        if launches.len() == launches.capacity() {
            launches.retain(|launch| launch.strong_count() != 0);
        }
        launches.push(Arc::downgrade(launch));
    }

    /// Waits for the kernels that were given it. Their errors stay with their launches.
    pub fn await_launches(&self) {
        let launches =
            std::mem::take(&mut *self.launches.lock().unwrap_or_else(PoisonError::into_inner));
        launches.iter().filter_map(Weak::upgrade).for_each(|launch| _ = launch.wait());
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
    let (address, alignment) = (start as u64, align_of::<T>().max(16));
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
/// Reads and writes do not wait for launches: if a kernel or a peer uses the same elements at the
/// same time, the values are unspecified.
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
        Self::new(Arc::new(Storage::new(allocation, device.clone(), memory, None)), len)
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
        self.storage.device.write(&self.storage.allocation, offset, bytemuck::cast_slice(values))
    }

    /// Fills `values` from the elements from `start` on.
    #[track_caller]
    pub fn read(&self, start: usize, values: &mut [T]) -> Result<()> {
        let offset = self.byte_offset(start, values.len())?;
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
