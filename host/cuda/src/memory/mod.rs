//! Allocating GPU memory and pinned host memory, in ways whose release waits for no kernel.

mod adopt;
mod copy;
mod ipc;
mod sharing;

pub use sharing::Sharing;

use crate::driver::call;
use crate::gpu::CudaGpu;
use crate::pinned_pool::LARGEST_BLOCK;
use crate::release::Deferred;
use crate::sys;
use gin_base::backend::allocate_host;
use gin_base::error::Result;
use gin_proxy::{Allocation, Memory};

/// CUDA IPC shares whole pages of this size, so an allocation for peers gets pages of its own.
const GPU_PAGE: u64 = 2 << 20;

impl CudaGpu {
    /// Zeroed GPU memory. If it is `for_peers`, other processes and NICs can be given it.
    pub fn allocate(&self, bytes: u64, for_peers: bool) -> Result<Allocation> {
        let allocated = match &self.vmm {
            Some(vmm) if for_peers => vmm.allocate(bytes, Memory::Device, true),
            _ => self.mem_alloc(bytes.max(1).next_multiple_of(if for_peers {
                GPU_PAGE
            } else {
                256
            })),
        };
        let allocation = allocated.map_err(|error| {
            error.during(format_args!("allocating {bytes} bytes on {}", self.name))
        })?;
        // SAFETY: the range was just allocated.
        unsafe { self.zero(allocation.address(), allocation.bytes()) }?;
        Ok(allocation)
    }

    fn mem_alloc(&self, len: u64) -> Result<Allocation> {
        let mut address = 0;
        // SAFETY: room for the address.
        self.context.with(|| unsafe { call!(cuMemAlloc_v2(&mut address, len as usize)) })?;
        let owner = if self.frees_in_stream_order {
            // Unlike `cuMemFree`, this waits for no kernel. The memory comes back when the stream is synchronised.
            let utility = self.utility.clone();
            Deferred::non_blocking(len, self.context, move || {
                // SAFETY: the release runs once, after the allocation's last use.
                utility.finish(|stream| unsafe { call!(cuMemFreeAsync(address, stream)) })
            })
        } else {
            // SAFETY: the release runs once, after the allocation's last use.
            Deferred::blocking(len, self.context, move || unsafe { call!(cuMemFree_v2(address)) })
        };
        // SAFETY: the driver's allocations are aligned to 256, and this one lives until its release.
        Ok(unsafe { Allocation::new(address, address, len, Memory::Device, owner) })
    }

    /// Zeroed host memory that this GPU's kernels can reach, and no other process can.
    pub fn allocate_pinned(&self, bytes: u64) -> Result<Allocation> {
        if bytes <= LARGEST_BLOCK {
            return self.pinned_pool.allocate(bytes, |size| self.pin(Allocation::private(size)?));
        }
        self.allocate_host_pages(bytes, false)
    }

    /// Zeroed host memory, in pages of its own, that this GPU's kernels can reach. If it is `for_peers`,
    /// other processes can map it.
    pub fn allocate_host_pages(&self, bytes: u64, for_peers: bool) -> Result<Allocation> {
        // This takes no pages yet, and refuses more than the host has.
        let ordinary = allocate_host(bytes, for_peers)?;
        let vmm = self
            .vmm
            .as_ref()
            .filter(|vmm| vmm.has_host_memory && (vmm.shares_host_memory || !for_peers));
        // Some containers and virtual machines forbid the NUMA calls that VMM host memory needs.
        let Some(Ok(allocation)) = vmm.map(|vmm| vmm.allocate(bytes, Memory::Host, for_peers))
        else {
            let file = ordinary.take_file();
            return Ok(self.pin(ordinary)?.with_file(file));
        };
        // SAFETY: host memory that was just allocated.
        unsafe { (allocation.address() as *mut u8).write_bytes(0, allocation.bytes() as usize) };
        Ok(allocation)
    }

    /// Makes existing host memory reachable by kernels. Its release can wait for a kernel.
    pub fn pin(&self, host: Allocation) -> Result<Allocation> {
        let address = host.address();
        let len = host.bytes();
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        self.context.with(|| {
            // SAFETY: live host memory, which the owner below keeps until it is unregistered.
            unsafe { call!(cuMemHostRegister_v2(address as _, len as usize, flags)) }?;
            // SAFETY: the release runs once, after the allocation's last use.
            let owner = Deferred::blocking(len, self.context, move || unsafe {
                call!(cuMemHostUnregister(host.address() as _))
            });
            let mut kernel_address = 0;
            // SAFETY: registered memory, and room for the answer.
            unsafe { call!(cuMemHostGetDevicePointer_v2(&mut kernel_address, address as _, 0)) }?;
            // SAFETY: the memory is mapped on both sides until its release.
            Ok(unsafe { Allocation::new(address, kernel_address, len, Memory::Host, owner) })
        })
    }
}
