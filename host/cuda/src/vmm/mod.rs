//! Memory from CUDA's virtual memory management (VMM) API.
//!
//! Unlike `cuIpcCloseMemHandle` and `cuMemHostUnregister`, unmapping it waits for no kernel. The driver
//! also counts its mappings in all processes, so an owner may free it while its peers still map it.

mod sharing;

pub use sharing::{VmmHandle, export, import};

use crate::driver::{Context, call, log_failure};
use crate::lease::Lease;
use crate::release::Deferred;
use crate::sys::{self, CUmemGenericAllocationHandle, CUmemLocation};
use gin_base::error::Result;
use gin_proxy::{Allocation, Memory};
use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// One GPU's allocator of VMM memory.
pub struct Vmm {
    pub context: Context,
    pub device: sys::CUdevice,
    /// The host's NUMA node that is nearest to the GPU.
    pub numa_node: i32,
    /// Whether the GPU lets NICs reach VMM memory.
    pub supports_rdma: bool,
    /// Whether the driver can be asked for VMM host memory.
    pub has_host_memory: bool,
    /// Whether the driver can give VMM host memory to other processes.
    pub shares_host_memory: bool,
}

/// The length of each allocation that [`Vmm::allocate`] has made for peers, by its address.
type Registry = BTreeMap<u64, u64>;

fn registry() -> MutexGuard<'static, Registry> {
    static REGISTRY: Mutex<Registry> = Mutex::new(BTreeMap::new());
    REGISTRY.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The address and length of the allocation that holds all of `memory`.
fn find(registry: &Registry, memory: &Allocation) -> Option<(u64, u64)> {
    let (&start, &bytes) = registry.range(..=memory.address()).next_back()?;
    (memory.address() + memory.bytes() <= start + bytes).then_some((start, bytes))
}

/// Whether `memory` lies in an allocation that [`Vmm::allocate`] made for peers.
pub fn is_shareable(memory: &Allocation) -> bool {
    find(&registry(), memory).is_some()
}

/// A reference to physical memory, which is released when this is dropped.
struct PhysicalMemory(CUmemGenericAllocationHandle);

impl Drop for PhysicalMemory {
    fn drop(&mut self) {
        // SAFETY: a reference that this value owns.
        log_failure(unsafe { call!(cuMemRelease(self.0)) });
    }
}

/// A range of reserved addresses, with physical memory mapped from its start on. Dropping it undoes
/// that, so it is dropped only while its context is current.
struct Mapping {
    address: u64,
    reserved: u64,
    mapped: u64,
    chunks: Vec<PhysicalMemory>,
}

impl Mapping {
    fn reserve(bytes: u64) -> Result<Self> {
        let mut address = 0;
        // SAFETY: room for the address.
        unsafe { call!(cuMemAddressReserve(&mut address, bytes as usize, 0, 0, 0)) }?;
        Ok(Self { address, reserved: bytes, mapped: 0, chunks: Vec::new() })
    }

    /// Maps `chunk` behind the earlier ones. The driver refuses a length that is not the chunk's.
    fn append(&mut self, chunk: PhysicalMemory, bytes: u64) -> Result<()> {
        debug_assert!(bytes <= self.reserved - self.mapped);
        // SAFETY: a live handle, and addresses of this reservation that have nothing behind them.
        unsafe { call!(cuMemMap(self.address + self.mapped, bytes as usize, 0, chunk.0, 0)) }?;
        self.mapped += bytes;
        self.chunks.push(chunk);
        Ok(())
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        registry().remove(&self.address);
        // SAFETY: the memory's last use in this process is over.
        unsafe {
            if self.mapped > 0 {
                log_failure(call!(cuMemUnmap(self.address, self.mapped as usize)));
            }
            log_failure(call!(cuMemAddressFree(self.address, self.reserved as usize)));
        }
    }
}

impl Vmm {
    fn gpu(&self) -> CUmemLocation {
        CUmemLocation { type_: sys::CU_MEM_LOCATION_TYPE_DEVICE, id: self.device }
    }

    fn host(&self) -> CUmemLocation {
        CUmemLocation { type_: sys::CU_MEM_LOCATION_TYPE_HOST_NUMA, id: self.numa_node }
    }

    /// Who may access that kind of memory.
    fn users(&self, memory: Memory) -> Vec<CUmemLocation> {
        if memory == Memory::Host { vec![self.gpu(), self.host()] } else { vec![self.gpu()] }
    }

    /// At least `bytes` of memory that is not zeroed. If it is `for_peers`, other processes can map it.
    pub fn allocate(&self, bytes: u64, memory: Memory, for_peers: bool) -> Result<Allocation> {
        let is_on_gpu = memory == Memory::Device;
        let properties = sys::CUmemAllocationProp {
            type_: sys::CU_MEM_ALLOCATION_TYPE_PINNED,
            location: if is_on_gpu { self.gpu() } else { self.host() },
            requestedHandleTypes: if for_peers {
                sys::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
            } else {
                0
            },
            gpuDirectRDMACapable: (is_on_gpu && self.supports_rdma).into(),
            ..Default::default()
        };
        self.context.with(|| {
            let mut page = 0;
            let option = sys::CU_MEM_ALLOC_GRANULARITY_RECOMMENDED;
            // SAFETY: valid properties, and room for the answer.
            unsafe { call!(cuMemGetAllocationGranularity(&mut page, &properties, option)) }?;
            let len = bytes.max(1).next_multiple_of(page.max(1) as u64);
            let mut handle = 0;
            // SAFETY: valid properties, and room for the handle.
            unsafe { call!(cuMemCreate(&mut handle, len as usize, &properties, 0)) }?;
            let chunk = PhysicalMemory(handle);
            let mut mapping = Mapping::reserve(len)?;
            mapping.append(chunk, len)?;
            let address = mapping.address;
            let owner = self.finish(mapping, memory, None)?;
            if for_peers {
                registry().insert(address, len);
            }
            // SAFETY: whole pages, which stay mapped for their users until the owner's release.
            Ok(unsafe { Allocation::new(address, address, len, memory, owner) })
        })
    }

    /// Lets this GPU use `memory` if that is from another `Vmm` of this process, since peer access does
    /// not cover VMM memory. Returns whether it is.
    pub fn grant_access(&self, memory: &Allocation) -> Result<bool> {
        let registry = registry();
        let Some((start, bytes)) = find(&registry, memory) else { return Ok(false) };
        self.context.with(|| set_access(start, bytes, &[self.gpu()]))?;
        Ok(true)
    }

    /// Opens a complete mapping to its users. Returns the owner whose release undoes it, and then ends
    /// the lease.
    fn finish(&self, mapping: Mapping, memory: Memory, lease: Option<Lease>) -> Result<Deferred> {
        set_access(mapping.address, mapping.mapped, &self.users(memory))?;
        Ok(Deferred::non_blocking(mapping.mapped, self.context, move || {
            drop(mapping);
            drop(lease);
            Ok(())
        }))
    }
}

/// Lets `users` read and write a whole mapping.
fn set_access(address: u64, len: u64, users: &[CUmemLocation]) -> Result<()> {
    let mut rights = Vec::new();
    for &location in users {
        rights.push(sys::CUmemAccessDesc {
            location,
            flags: sys::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        });
    }
    // SAFETY: a list of that length. The driver checks the range.
    unsafe { call!(cuMemSetAccess(address, len as usize, rights.as_ptr(), rights.len())) }
}

#[cfg(test)]
mod tests;
