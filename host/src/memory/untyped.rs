//! Buffers and windows whose element type is a run-time value.

use super::storage::Storage;
use gin_base::backend::{Device, KeepAlive};
use gin_base::error::{Result, fail};
use gin_device::abi::{MAX_WINDOW_BYTES, WindowId};
use gin_proxy::{Allocation, Memory};
use std::alloc::Layout;
use std::any::Any;
use std::fmt;
use std::ops::{Deref, Range};
use std::panic::Location;
use std::sync::Arc;

/// The alignment of all memory that gin-rt allocates.
pub(super) const MAX_ALIGNMENT: usize = 256;

/// The size of `len` elements, if a buffer or window can hold them.
pub(crate) fn bytes_of(element: Layout, len: usize) -> Result<u64> {
    let size = element.size();
    let alignment = element.align();
    if size == 0 || alignment > MAX_ALIGNMENT || !size.is_multiple_of(alignment) {
        fail!(
            InvalidInput,
            "elements cannot have {size} bytes and an alignment of {alignment}: the size must be a positive \
             multiple of the alignment, which is at most {MAX_ALIGNMENT}"
        );
    }
    match len.checked_mul(size) {
        Some(bytes) if bytes as u64 <= MAX_WINDOW_BYTES => Ok(bytes as u64),
        _ => fail!(InvalidInput, "{len} elements of {size} bytes are more than the limit of 1 TiB"),
    }
}

/// Makes an allocation of the application's own memory.
///
/// # Safety
/// As for `Device::adopt`, but this checks the alignment.
pub(crate) unsafe fn adopt(
    device: &dyn Device,
    memory: Memory,
    element: Layout,
    address: u64,
    bytes: u64,
    owner: KeepAlive,
) -> Result<Allocation> {
    if bytes == 0 {
        return device.allocate(0, memory, true);
    }
    let alignment = element.align().max(16);
    if address == 0 || !address.is_multiple_of(alignment as u64) {
        fail!(
            InvalidInput,
            "memory at {address:#x} cannot be used: it must be aligned to {alignment} bytes, and not null"
        );
    }
    // SAFETY: the caller's contract.
    unsafe { device.adopt(address, bytes, memory, owner) }
}

/// A [`Buffer`](crate::Buffer) whose element type is known only at run time, as in a binding to another
/// language. A kernel takes it as a `Buffer` of any type, such as `u8`.
///
/// Lengths and positions count elements, as they do in a `Buffer`.
pub struct UntypedBuffer {
    pub(crate) storage: Arc<Storage>,
    element: Layout,
    len: usize,
}

impl UntypedBuffer {
    pub(crate) fn new(storage: Arc<Storage>, element: Layout, len: usize) -> Self {
        Self { storage, element, len }
    }

    /// Allocates a buffer that no peer can reach.
    pub(crate) fn zeroed(
        device: &Arc<dyn Device>,
        memory: Memory,
        element: Layout,
        len: usize,
    ) -> Result<Self> {
        let allocation = device.allocate(bytes_of(element, len)?, memory, false)?;
        Ok(Self::from_allocation(device, allocation, memory, element, len))
    }

    pub(crate) fn from_allocation(
        device: &Arc<dyn Device>,
        allocation: Allocation,
        memory: Memory,
        element: Layout,
        len: usize,
    ) -> Self {
        let allocation = Arc::new(allocation);
        device.note_memory(&allocation, "buffer");
        Self::new(Storage::new(allocation, device.clone(), memory, None), element, len)
    }

    /// A buffer on device memory that has no owner.
    pub(crate) fn borrowed(
        device: &Arc<dyn Device>,
        allocation: Allocation,
        element: Layout,
        len: usize,
    ) -> Self {
        let allocation = Arc::new(allocation);
        device.note_memory(&allocation, "buffer");
        Self::new(Storage::borrowed(allocation, device.clone()), element, len)
    }

    /// The size and alignment of one element.
    pub fn element(&self) -> Layout {
        self.element
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The bytes of all the elements.
    pub fn byte_len(&self) -> usize {
        self.len * self.element.size()
    }

    /// The memory that was asked for.
    pub fn memory(&self) -> Memory {
        self.storage.memory
    }

    /// The first element's address, for other libraries. In GPU memory it is a device pointer.
    ///
    /// Dropping the handle does not wait for work that uses the pointer. Synchronise after a `cudaMemcpy`
    /// to it before a peer reads the data, since that call can return before the copy has landed.
    pub fn as_ptr(&self) -> *mut u8 {
        self.storage.allocation.address() as *mut u8
    }

    /// A value that keeps the memory at [`as_ptr`](Self::as_ptr) allocated, and a window's mappings too.
    #[doc(hidden)]
    pub fn keep_alive(&self) -> Arc<dyn Any + Send + Sync> {
        self.storage.clone()
    }

    /// Copies `bytes`, which are whole elements, to the elements from `start` on.
    #[track_caller]
    pub fn write_bytes(&self, start: usize, bytes: &[u8]) -> Result<()> {
        let offset = self.prepare_copy(start, bytes.len())?;
        self.storage.device.write(&self.storage.allocation, offset, bytes)
    }

    /// Fills `bytes` with whole elements, from element `start` on.
    #[track_caller]
    pub fn read_bytes(&self, start: usize, bytes: &mut [u8]) -> Result<()> {
        let offset = self.prepare_copy(start, bytes.len())?;
        self.storage.device.read(&self.storage.allocation, offset, bytes)
    }

    /// Checks the range of a copy by the host, and waits for the launches that use the memory. Returns
    /// the byte offset of element `start`.
    #[track_caller]
    fn prepare_copy(&self, start: usize, bytes: usize) -> Result<u64> {
        self.storage.device.note_call(Location::caller());
        let size = self.element.size();
        if !bytes.is_multiple_of(size) {
            fail!(InvalidInput, "{bytes} bytes are not a whole number of {size}-byte elements");
        }
        let len = bytes / size;
        if start > self.len || len > self.len - start {
            fail!(InvalidInput, "{len} elements from {start} are outside a length of {}", self.len);
        }
        self.storage.check_host_access()?;
        self.storage.await_users()?;
        Ok((start * size) as u64)
    }
}

impl Drop for UntypedBuffer {
    fn drop(&mut self) {
        self.storage.handle_dropped();
    }
}

impl fmt::Debug for UntypedBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{} bytes; {}] in {} memory", self.element.size(), self.len, self.memory())
    }
}

/// A [`Window`](crate::Window) whose element type is known only at run time. A kernel takes it as a
/// `Window<u8>` or a `Buffer<u8>`, and the host has the methods of an [`UntypedBuffer`].
pub struct UntypedWindow {
    pub(crate) buffer: UntypedBuffer,
    pub(crate) id: WindowId,
    /// The serial number of its communicator in this process, until it is deregistered.
    pub(crate) owner: Option<u64>,
    pub(crate) registration: String,
    pub(crate) is_mapped_by_direct_peers: bool,
}

impl UntypedWindow {
    /// Whether this rank's kernels reach `rank`'s copy with their own loads and stores.
    pub fn is_mapped(&self, rank: usize) -> bool {
        self.peer_ptr(rank).is_some()
    }

    /// The address at which this rank has mapped `rank`'s copy, if it has. It is for other libraries, as
    /// [`as_ptr`](UntypedBuffer::as_ptr) is.
    pub fn peer_ptr(&self, rank: usize) -> Option<*mut u8> {
        let mapping = self.storage.copies.as_ref()?.mapped.get(rank)?.as_ref()?;
        Some(mapping.address() as *mut u8)
    }

    /// Whether every rank maps the copies of all its direct peers. It is the same on every rank, so a
    /// collective can choose its algorithm by it.
    pub fn is_mapped_by_direct_peers(&self) -> bool {
        self.is_mapped_by_direct_peers
    }

    /// How the transport reaches this memory, such as `DMA-BUF`. The text is for people.
    pub fn registration(&self) -> &str {
        &self.registration
    }

    /// A number that tells it from the communicator's other windows, and is the same on every rank.
    pub fn id(&self) -> u64 {
        self.id.0.into()
    }

    /// The number of elements in each rank's copy, in rank order.
    pub fn lens(&self) -> impl Iterator<Item = usize> {
        self.byte_lens().iter().map(|&bytes| bytes as usize / self.element.size())
    }

    /// The bytes of each rank's copy, in rank order.
    pub fn byte_lens(&self) -> &[u64] {
        self.storage.copies.as_ref().map_or(&[], |copies| &copies.lens)
    }

    /// The address at which kernels find the table of copies, and the bytes of the shortest copy.
    pub(crate) fn copies(&self) -> (u64, u64) {
        let Some(copies) = &self.storage.copies else { return (0, 0) };
        (copies.table.kernel_address(), copies.least_bytes)
    }

    /// See `Copies::mapped_run`.
    pub(crate) fn mapped_run(&self) -> Range<usize> {
        self.storage.copies.as_ref().map_or(0..0, |copies| copies.mapped_run.clone())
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

impl Deref for UntypedWindow {
    type Target = UntypedBuffer;

    fn deref(&self) -> &UntypedBuffer {
        &self.buffer
    }
}

impl fmt::Debug for UntypedWindow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "window {:?}", self.buffer)
    }
}
