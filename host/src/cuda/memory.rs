//! GPU memory, and the transports' access to it.

use super::card::Card;
use super::driver::{call, is_mapped, newer};
use super::lease::Deed;
use super::release::Deferred;
use cust::sys::{self, CUpointer_attribute as Attribute};
use gin_base::error::{Error, Result, fail};
use gin_proxy::{Allocation, Gpu, Memory, SetupError};
use serde::{Deserialize, Serialize};
use std::os::fd::{FromRawFd, OwnedFd};

/// The driver shares whole pages of this size, so an allocation for peers gets pages of its own.
const GPU_PAGE: u64 = 2 << 20;

/// The driver shares only whole allocations, so its handle comes with the part that is meant.
#[derive(Serialize, Deserialize)]
struct Exported {
    handle: [u64; 8],
    offset: u64,
    bytes: u64,
    deed: Deed,
}

fn setup_error(error: Error) -> SetupError {
    SetupError(error.to_string())
}

impl Card {
    pub fn allocate(&self, bytes: u64, for_peers: bool) -> Result<Allocation> {
        let len = bytes.max(1).next_multiple_of(if for_peers { GPU_PAGE } else { 256 });
        let mut address = 0;
        // SAFETY: room for the address.
        let allocated =
            self.context.with(|| unsafe { call!(sys::cuMemAlloc_v2(&mut address, len as usize)) });
        allocated.map_err(|error| {
            error.during(format_args!("allocating {bytes} bytes on {}", self.name))
        })?;
        // Unlike `cuMemFree`, this waits for no kernel. The memory comes back when the stream is synchronised.
        let utility = self.utility.clone();
        let owner = Deferred::non_blocking(address..address + len, self.context, move || {
            // SAFETY: the release runs once, after the allocation's last use.
            utility.finish(|stream| unsafe { call!(sys::cuMemFreeAsync(address, stream)) })
        });
        // SAFETY: the range was just allocated.
        unsafe { self.zero(address, len) }?;
        // SAFETY: the driver's allocations are aligned to 256, and this one lives until its release.
        Ok(unsafe { Allocation::new(address, address, len, Memory::Device, owner) })
    }
}

impl Gpu for Card {
    fn pin(&self, host: Allocation) -> Result<Allocation, SetupError> {
        let address = host.address();
        let len = host.bytes();
        let mut mapped = 0;
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: live host memory, which the owner below keeps until it is unregistered.
        let registered = self.context.with(|| unsafe {
            call!(sys::cuMemHostRegister_v2(address as _, len as usize, flags))
        });
        registered.map_err(setup_error)?;
        // SAFETY: the release runs once, after the allocation's last use.
        let owner = Deferred::blocking(address..address + len, self.context, move || unsafe {
            call!(sys::cuMemHostUnregister(host.address() as _))
        });
        // SAFETY: registered memory, and room for the answer.
        let asked = self.context.with(|| unsafe {
            call!(sys::cuMemHostGetDevicePointer_v2(&mut mapped, address as _, 0))
        });
        asked.map_err(setup_error)?;
        // SAFETY: page-aligned memory that is mapped on both sides until its release.
        Ok(unsafe { Allocation::new(address, mapped, len, Memory::Host, owner) })
    }

    fn export(&self, allocation: &Allocation) -> Result<Vec<u8>, SetupError> {
        let mut handle = sys::CUipcMemHandle { reserved: [0; 64] };
        let mut start = 0;
        // SAFETY: an address in a live allocation, and room for the answers.
        let exported = self.context.with(|| unsafe {
            call!(sys::cuMemGetAddressRange_v2(&mut start, &mut 0, allocation.address()))?;
            call!(sys::cuIpcGetMemHandle(&mut handle, start))
        });
        exported.map_err(setup_error)?;
        let address = allocation.address();
        let bytes = allocation.bytes();
        let handle = bytemuck::cast(handle.reserved);
        let deed = Deed::new(address..address + bytes)?;
        postcard::to_stdvec(&Exported { handle, offset: address - start, bytes, deed })
            .map_err(SetupError::during("writing a CUDA IPC handle"))
    }

    fn import(&self, handle: &[u8]) -> Result<Allocation, SetupError> {
        let Exported { handle, offset, bytes, deed } = postcard::from_bytes(handle)
            .map_err(SetupError::during("reading a CUDA IPC handle"))?;
        let reserved = bytemuck::cast(handle);
        let lease = deed.lease()?;
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        let imported = self.context.with(|| {
            let mut address = 0;
            let mut len = 0;
            // SAFETY: room for the address. The driver checks the handle.
            unsafe {
                call!(sys::cuIpcOpenMemHandle_v2(
                    &mut address,
                    sys::CUipcMemHandle { reserved },
                    flags
                ))
            }?;
            let range = address..address.saturating_add(bytes);
            // SAFETY: the release runs once, after the allocation's last use.
            let owner = Deferred::blocking(range, self.context, move || unsafe {
                let _until_it_is_unmapped = lease;
                call!(sys::cuIpcCloseMemHandle(address))
            });
            // SAFETY: room for the length, which comes from the driver and not from the peer.
            unsafe { call!(sys::cuMemGetAddressRange_v2(&mut 0, &mut len, address)) }?;
            if offset.saturating_add(bytes) > len as u64 || !offset.is_multiple_of(16) {
                fail!(Setup, "{bytes} bytes at {offset} do not suit a shared allocation of {len}");
            }
            // SAFETY: the mapping holds that range until its release.
            Ok(unsafe {
                Allocation::new(address + offset, address + offset, bytes, Memory::Device, owner)
            })
        });
        imported.map_err(setup_error)
    }

    fn export_dmabuf(&self, allocation: &Allocation) -> Result<OwnedFd, SetupError> {
        let page = rustix::param::page_size() as u64;
        let mut descriptor = -1;
        let start = allocation.address() / page * page;
        let len =
            (allocation.address() + allocation.bytes() - start).next_multiple_of(page) as usize;
        // SAFETY: whole pages of a live allocation, a flag of that size, and room for the descriptor.
        let exported = self.context.with(|| unsafe {
            // The application's `cuMemcpy` must have landed when it returns, since a NIC may read next.
            // This also serves peermem, which is tried later. Some kinds of memory refuse it.
            let on = 1u32;
            let attribute = Attribute::CU_POINTER_ATTRIBUTE_SYNC_MEMOPS;
            _ = call!(sys::cuPointerSetAttribute(
                (&raw const on).cast(),
                attribute,
                allocation.address()
            ));
            call!(newer::cuMemGetHandleForAddressRange(
                (&raw mut descriptor).cast(),
                start,
                len,
                newer::DMA_BUF_FD,
                0
            ))
        });
        // SAFETY: on success the descriptor is open and ours.
        exported.map(|()| unsafe { OwnedFd::from_raw_fd(descriptor) }).map_err(setup_error)
    }

    fn orders_rdma_writes(&self) -> bool {
        self.orders_rdma_writes
    }

    fn maps(&self, memory: &Allocation) -> bool {
        self.context.with(|| Ok(is_mapped(memory.address()))).unwrap_or(false)
    }
}
