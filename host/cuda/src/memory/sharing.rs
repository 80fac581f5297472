//! How the transports give GPU memory to peers and NICs.

use super::ipc::{self, IpcHandle};
use crate::descriptors::WaitLimit;
use crate::driver::call;
use crate::gpu::CudaGpu;
use crate::sys;
use crate::vmm::{self, VmmHandle};
use gin_base::backend::KeepAlive;
use gin_base::error::{Error, Result};
use gin_proxy::{Allocation, Exported, Gpu, HugePages, Memory, SetupError};
use serde::{Deserialize, Serialize};
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::Arc;

/// A GPU as one communicator's transports see it.
pub struct Sharing {
    pub gpu: Arc<CudaGpu>,
    /// How long a peer may take to hand over its memory.
    pub limit: WaitLimit,
}

/// The driver's memory on its way to another process.
#[derive(Serialize, Deserialize)]
enum Handle {
    Vmm(VmmHandle),
    Ipc(IpcHandle),
}

fn setup_error(error: Error) -> SetupError {
    SetupError(error.to_string())
}

impl Sharing {
    /// Whether the GPU's kernels can use `memory`, which may be on another GPU of this process. Peer
    /// access does not cover every GPU, nor the application's pools and virtual memory.
    fn try_maps(&self, memory: &Allocation) -> Result<bool> {
        if let Some(vmm) = &self.gpu.vmm
            && vmm.grant_access(memory)?
        {
            return Ok(true);
        }
        let mut mapped = 0u64;
        let attribute = sys::CU_POINTER_ATTRIBUTE_DEVICE_POINTER;
        // SAFETY: room for the answer. The driver checks the address.
        self.gpu.context.with(|| unsafe {
            call!(cuPointerGetAttribute((&raw mut mapped).cast(), attribute, memory.address()))
        })?;
        Ok(mapped == memory.address())
    }
}

impl Gpu for Sharing {
    fn pin(&self, host: Allocation) -> Result<Allocation, SetupError> {
        self.gpu.pin(host).map_err(setup_error)
    }

    fn allocate_pinned(&self, len: u64) -> Result<Allocation, SetupError> {
        self.gpu.allocate_pinned(len).map_err(setup_error)
    }

    fn huge_pages(&self) -> Option<HugePages> {
        Some(self.gpu.huge_pages.clone())
    }

    fn manages(&self, memory: &Allocation) -> bool {
        memory.memory() == Memory::Device || vmm::is_shareable(memory)
    }

    fn export(&self, memory: &Allocation) -> Result<Exported, SetupError> {
        let context = self.gpu.context;
        let (handle, guard): (_, KeepAlive) = match vmm::export(context, memory)
            .map_err(setup_error)?
        {
            Some((handle, offer)) => (Handle::Vmm(handle), Box::new(offer)),
            None => (Handle::Ipc(ipc::export(context, memory).map_err(setup_error)?), Box::new(())),
        };
        let handle = postcard::to_stdvec(&handle)
            .map_err(SetupError::during("writing a handle of GPU memory"))?;
        Ok(Exported { handle, guard })
    }

    fn import(&self, handle: &[u8]) -> Result<Allocation, SetupError> {
        let handle = postcard::from_bytes(handle)
            .map_err(SetupError::during("reading a handle of GPU memory"))?;
        match (handle, &self.gpu.vmm) {
            (Handle::Ipc(handle), _) => ipc::import(self.gpu.context, &handle).map_err(setup_error),
            (Handle::Vmm(handle), Some(vmm)) => {
                vmm::import(vmm, &handle, &self.limit).map_err(setup_error)
            }
            (Handle::Vmm(_), None) => {
                Err(SetupError(format!("{} cannot map VMM memory", self.gpu.name)))
            }
        }
    }

    fn export_dmabuf(&self, memory: &Allocation) -> Result<OwnedFd, SetupError> {
        let page = rustix::param::page_size() as u64;
        let start = memory.address() / page * page;
        let len = (memory.address() + memory.bytes() - start).next_multiple_of(page) as usize;
        let mut descriptor = -1;
        let exported = self.gpu.context.with(|| {
            // The application's `cuMemcpy` must have landed when it returns, since a NIC may read next.
            // This also serves peermem, which is tried later. Some kinds of memory refuse it.
            let on = 1u32;
            let attribute = sys::CU_POINTER_ATTRIBUTE_SYNC_MEMOPS;
            // SAFETY: a flag of the attribute's size, and an address in a live allocation.
            _ = unsafe {
                call!(cuPointerSetAttribute((&raw const on).cast(), attribute, memory.address()))
            };
            let kind = sys::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
            // SAFETY: whole pages of a live allocation, and room for the descriptor.
            unsafe {
                call!(cuMemGetHandleForAddressRange(
                    (&raw mut descriptor).cast(),
                    start,
                    len,
                    kind,
                    0
                ))
            }
        });
        exported.map_err(setup_error)?;
        // SAFETY: the call has opened it for us.
        Ok(unsafe { OwnedFd::from_raw_fd(descriptor) })
    }

    fn orders_rdma_writes(&self) -> bool {
        self.gpu.orders_rdma_writes
    }

    fn maps(&self, memory: &Allocation) -> bool {
        self.try_maps(memory).unwrap_or(false)
    }
}
