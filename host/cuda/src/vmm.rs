//! Memory from CUDA's virtual memory management (VMM) API.
//!
//! Unlike `cuIpcCloseMemHandle` and `cuMemHostUnregister`, unmapping it waits for no kernel. The driver
//! also counts its mappings in all processes, so an owner may free it while its peers still map it.

use crate::descriptors::{self, WaitLimit};
use crate::driver::{Context, call};
use crate::release::Deferred;
use crate::sys::{self, CUmemGenericAllocationHandle, CUmemLocation};
use gin_base::error::{Result, fail};
use gin_proxy::{Allocation, Memory, SetupError};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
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

/// What another process needs to map part of a VMM allocation.
#[derive(Serialize, Deserialize)]
pub struct VmmHandle {
    /// Where the owner serves the allocation's descriptor, and under which id.
    socket: String,
    id: u64,
    allocation_bytes: u64,
    offset: u64,
    bytes: u64,
    memory: Memory,
}

/// An allocation of this process that peers may ask for.
struct Shareable {
    id: u64,
    bytes: u64,
    handle: CUmemGenericAllocationHandle,
}

/// All such allocations, and the socket that serves them.
struct Registry {
    by_address: BTreeMap<u64, Shareable>,
    next_id: u64,
    socket: Option<String>,
}

fn registry() -> MutexGuard<'static, Registry> {
    static REGISTRY: Mutex<Registry> =
        Mutex::new(Registry { by_address: BTreeMap::new(), next_id: 0, socket: None });
    REGISTRY.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Registry {
    /// The allocation that holds all of `memory`, and its address.
    fn find(&self, memory: &Allocation) -> Option<(u64, &Shareable)> {
        let (&start, found) = self.by_address.range(..=memory.address()).next_back()?;
        (memory.address() + memory.bytes() <= start + found.bytes).then_some((start, found))
    }
}

/// Exports a descriptor for a peer that has asked for one. Keeping one open for every window would
/// soon pass the process's limit.
fn open_descriptor(id: u64) -> Result<OwnedFd, String> {
    // The lock keeps the allocation from being released meanwhile.
    let registry = registry();
    let Some(found) = registry.by_address.values().find(|found| found.id == id) else {
        return Err("its owner has freed it".into());
    };
    let mut descriptor = -1;
    let kind = sys::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    // SAFETY: a live handle, and room for the descriptor.
    unsafe {
        call!(cuMemExportToShareableHandle((&raw mut descriptor).cast(), found.handle, kind, 0))
    }
    .map_err(|error| error.to_string())?;
    // SAFETY: the call has opened it for us.
    Ok(unsafe { OwnedFd::from_raw_fd(descriptor) })
}

/// Whether `memory` lies in an allocation that [`Vmm::allocate`] made for peers.
pub fn is_shareable(memory: &Allocation) -> bool {
    registry().find(memory).is_some()
}

/// The handle of `memory` for other processes, if it [`is_shareable`].
pub fn export(memory: &Allocation) -> Result<Option<VmmHandle>> {
    let mut registry = registry();
    let Some((start, &Shareable { id, bytes: allocation_bytes, .. })) = registry.find(memory)
    else {
        return Ok(None);
    };
    let socket = match registry.socket.take() {
        Some(socket) => socket,
        None => descriptors::serve(open_descriptor)
            .map_err(SetupError::during("opening the socket that shares GPU memory"))?,
    };
    registry.socket = Some(socket.clone());
    let offset = memory.address() - start;
    let bytes = memory.bytes();
    Ok(Some(VmmHandle { socket, id, allocation_bytes, offset, bytes, memory: memory.memory() }))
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
            // SAFETY: the handle was just made.
            let (address, owner) = unsafe { self.map(handle, len, &self.users(memory)) }?;
            if for_peers {
                let mut registry = registry();
                let id = registry.next_id;
                registry.next_id += 1;
                registry.by_address.insert(address, Shareable { id, bytes: len, handle });
            }
            // SAFETY: whole pages, which stay mapped for their users until the owner's release.
            Ok(unsafe { Allocation::new(address, address, len, memory, owner) })
        })
    }

    /// Maps memory that another process has exported, and waits for that process to hand it over.
    pub fn import(&self, exported: &VmmHandle, limit: &WaitLimit) -> Result<Allocation> {
        let &VmmHandle { ref socket, id, allocation_bytes, offset, bytes, memory } = exported;
        if offset.saturating_add(bytes) > allocation_bytes || !offset.is_multiple_of(16) {
            fail!(
                Setup,
                "{bytes} bytes at {offset} do not suit a shared allocation of {allocation_bytes}"
            );
        }
        let descriptor = descriptors::fetch(socket, id, limit)
            .map_err(SetupError::during("asking the peer for its GPU memory"))?;
        self.context.with(|| {
            let mut handle = 0;
            let kind = sys::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
            // SAFETY: an open descriptor, which the driver checks, and room for the handle.
            unsafe {
                call!(cuMemImportFromShareableHandle(
                    &mut handle,
                    descriptor.as_raw_fd() as _,
                    kind
                ))
            }?;
            // SAFETY: the handle was just made. The driver refuses a length that is not the allocation's.
            let (address, owner) =
                unsafe { self.map(handle, allocation_bytes, &self.users(memory)) }?;
            // SAFETY: the mapping holds that range until the owner's release.
            Ok(unsafe { Allocation::new(address + offset, address + offset, bytes, memory, owner) })
        })
    }

    /// Lets this GPU use `memory` if that is from another `Vmm` of this process, since peer access does
    /// not cover VMM memory. Returns whether it is.
    pub fn grant_access(&self, memory: &Allocation) -> Result<bool> {
        let registry = registry();
        let Some((start, found)) = registry.find(memory) else { return Ok(false) };
        self.context.with(|| set_access(start, found.bytes, &[self.gpu()]))?;
        Ok(true)
    }

    /// Maps `handle` at new addresses. Returns the first, and the owner whose release undoes it all.
    ///
    /// # Safety
    /// The context is current, and the caller gives up the handle, also if this fails.
    unsafe fn map(
        &self,
        handle: CUmemGenericAllocationHandle,
        len: u64,
        users: &[CUmemLocation],
    ) -> Result<(u64, Deferred)> {
        let size = len as usize;
        let mut address = 0;
        // SAFETY: the caller's contract. Each failed step undoes the ones before it.
        unsafe {
            let mapped = call!(cuMemAddressReserve(&mut address, size, 0, 0, 0)).and_then(|()| {
                call!(cuMemMap(address, size, 0, handle, 0))
                    .inspect_err(|_| _ = call!(cuMemAddressFree(address, size)))
            });
            mapped.inspect_err(|_| _ = call!(cuMemRelease(handle)))?;
        }
        let owner = Deferred::non_blocking(address..address + len, self.context, move || {
            registry().by_address.remove(&address);
            // SAFETY: the release runs once, after the memory's last use in this process.
            unsafe {
                call!(cuMemUnmap(address, size))
                    .and(call!(cuMemAddressFree(address, size)))
                    .and(call!(cuMemRelease(handle)))
            }
        });
        set_access(address, len, users)?;
        Ok((address, owner))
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
