//! Memory that a transport can reach, and what it needs of a GPU for that.

mod huge_pages;

use crate::error::SetupError;
pub use huge_pages::HugePages;
use memmap2::MmapRaw;
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use std::any::Any;
use std::fmt;
use std::os::fd::OwnedFd;
use std::sync::Mutex;

/// Where a window or buffer lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum Memory {
    /// The memory of the device that runs the kernels. On the CPU backend that is host memory.
    Device,
    /// Host memory, which a GPU reaches over PCIe.
    Host,
}

impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Device => "device",
            Self::Host => "host",
        })
    }
}

/// A block of host or GPU memory, which gin-rt or the application allocated. Within this crate,
/// `Memory::Device` always means a GPU's memory, which the CPU must not touch.
pub struct Allocation {
    address: u64,
    kernel_address: u64,
    len: u64,
    memory: Memory,
    /// The memfd through which other processes map host memory. It is closed once they have.
    file: Mutex<Option<OwnedFd>>,
    /// Frees the memory when it is dropped.
    owner: Box<dyn Any + Send + Sync>,
}

impl Allocation {
    /// # Safety
    /// Until `owner` is dropped, `len` bytes are readable and writable: by kernels at
    /// `kernel_address`, and by the driver, NICs and (if it is host memory) the CPU at `address`.
    /// Any length and alignment will do, if both addresses have the same remainder modulo 8.
    pub unsafe fn new(
        address: u64,
        kernel_address: u64,
        len: u64,
        memory: Memory,
        owner: impl Any + Send + Sync,
    ) -> Self {
        Self {
            address,
            kernel_address,
            len,
            memory,
            file: Mutex::new(None),
            owner: Box::new(owner),
        }
    }

    /// Allocates zeroed host memory that other processes of this user can map.
    /// Its file has no name, so a crash leaves nothing behind.
    pub fn host(len: u64) -> Result<Self, SetupError> {
        let what = format!("allocating {len} bytes of host memory");
        // Pages are allocated only when they are touched, so too large a request would end in the
        // OOM killer, and not in an error.
        let system = rustix::system::sysinfo();
        let installed = (system.totalram + system.totalswap) * u64::from(system.mem_unit);
        if len > installed {
            return Err(SetupError(format!("{what}: this host has only {installed} bytes")));
        }
        let file =
            memfd_create("gin-rt", MemfdFlags::CLOEXEC).map_err(SetupError::during(&what))?;
        ftruncate(&file, len.max(1).next_multiple_of(4096)).map_err(SetupError::during(&what))?;
        Ok(Self::map(&file, None).map_err(SetupError::during(&what))?.with_file(Some(file)))
    }

    /// Gives it the file that `take_file` took from an allocation of the same memory.
    #[must_use]
    pub fn with_file(self, file: Option<OwnedFd>) -> Self {
        Self { file: Mutex::new(file), ..self }
    }

    /// Like `host`, but other processes cannot map it.
    pub fn private(len: u64) -> Result<Self, SetupError> {
        let allocation = Self::host(len)?;
        drop(allocation.take_file());
        Ok(allocation)
    }

    /// Maps the whole of a file that `host` made, here or in another process.
    pub(crate) fn map(file: &OwnedFd, gpu: Option<&dyn Gpu>) -> Result<Self, SetupError> {
        let map = MmapRaw::map_raw(file).map_err(SetupError::during("mmap"))?;
        let address = map.as_mut_ptr() as u64;
        let len = map.len() as u64;
        // SAFETY: the mapping is page-aligned and writable for as long as it is owned.
        let allocation = unsafe { Self::new(address, address, len, Memory::Host, map) };
        match gpu {
            Some(gpu) => gpu.pin(allocation),
            None => Ok(allocation),
        }
    }

    /// Takes the file descriptor through which other processes can map this memory. Once it is
    /// dropped, they no longer can.
    pub fn take_file(&self) -> Option<OwnedFd> {
        self.file.lock().ok()?.take()
    }

    /// The address for transports and the host.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The address for kernels.
    pub fn kernel_address(&self) -> u64 {
        self.kernel_address
    }

    /// The length, which is at least what was asked for. Only the application's own memory can be
    /// empty.
    pub fn bytes(&self) -> u64 {
        self.len
    }

    pub fn memory(&self) -> Memory {
        self.memory
    }

    /// The owner that it was made with, if that is a `T`.
    pub fn owner<T: Any>(&self) -> Option<&T> {
        self.owner.downcast_ref()
    }

    /// Whether `len` bytes at `offset` lie inside.
    #[inline]
    pub fn holds(&self, offset: u64, len: u64) -> bool {
        len <= self.len && offset <= self.len - len
    }

    /// Copies out of host memory. Bytes that others are writing meanwhile are unspecified.
    pub fn read_host(&self, offset: u64, to: &mut [u8]) {
        assert!(self.memory == Memory::Host && self.holds(offset, to.len() as u64));
        // SAFETY: inside live host memory, to which no reference exists.
        unsafe { to.as_mut_ptr().copy_from((self.address + offset) as *const u8, to.len()) };
    }

    /// Copies into host memory.
    pub fn write_host(&self, offset: u64, from: &[u8]) {
        assert!(self.memory == Memory::Host && self.holds(offset, from.len() as u64));
        // SAFETY: inside live host memory, to which no reference exists.
        unsafe { from.as_ptr().copy_to((self.address + offset) as *mut u8, from.len()) };
    }
}

/// GPU memory on offer to other processes.
pub struct Exported {
    /// What they pass to [`Gpu::import`].
    pub handle: Vec<u8>,
    /// The offer may end once this is dropped.
    pub guard: Box<dyn Any + Send + Sync>,
}

/// What the transports need of a GPU. The backends implement it. Any method may call the driver, so
/// they are for set-up only, and no proxy thread calls them.
pub trait Gpu: Send + Sync {
    /// Makes host memory reachable by kernels.
    fn pin(&self, host: Allocation) -> Result<Allocation, SetupError>;
    /// Allocates zeroed host memory that kernels can reach, and other processes cannot.
    fn allocate_pinned(&self, len: u64) -> Result<Allocation, SetupError> {
        self.pin(Allocation::private(len)?)
    }
    /// The GPU's store of pinned huge pages, if it keeps one.
    fn huge_pages(&self) -> Option<HugePages> {
        None
    }
    /// Whether `export` and `maps` apply to it: it is GPU memory, or host memory that the driver shares.
    fn manages(&self, allocation: &Allocation) -> bool {
        allocation.memory() == Memory::Device
    }
    /// Lets other processes `import` this memory.
    fn export(&self, allocation: &Allocation) -> Result<Exported, SetupError>;
    fn import(&self, handle: &[u8]) -> Result<Allocation, SetupError>;
    /// Returns a DMA-BUF that holds this GPU memory, and that starts at its address rounded down to
    /// a host page.
    fn export_dmabuf(&self, allocation: &Allocation) -> Result<OwnedFd, SetupError>;
    /// Whether a running kernel sees a NIC's writes to this GPU in the order that they were made.
    fn orders_rdma_writes(&self) -> bool;
    /// Whether this GPU's kernels can access that memory, which may be another GPU's.
    fn maps(&self, _: &Allocation) -> bool {
        true
    }
}
