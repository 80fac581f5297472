//! Sharing memory from `cuMemAlloc`, such as the application's own, through CUDA IPC.

use crate::driver::{Context, call};
use crate::lease::LeaseTicket;
use crate::release::Deferred;
use crate::sys::{self, CUipcMemHandle};
use gin_base::error::{Result, fail};
use gin_proxy::{Allocation, Memory};
use serde::{Deserialize, Serialize};

/// What another process needs to map part of an allocation. The driver shares only whole allocations.
#[derive(Serialize, Deserialize)]
pub struct IpcHandle {
    handle: [u64; 8],
    offset: u64,
    bytes: u64,
    ticket: LeaseTicket,
}

pub fn export(context: Context, memory: &Allocation) -> Result<IpcHandle> {
    let address = memory.address();
    let bytes = memory.bytes();
    let mut handle = CUipcMemHandle([0; 64]);
    let mut start = 0;
    // SAFETY: an address in a live allocation, and room for the answers.
    context.with(|| unsafe {
        call!(cuMemGetAddressRange_v2(&mut start, &mut 0, address))?;
        call!(cuIpcGetMemHandle(&mut handle, start))
    })?;
    let ticket = Deferred::lease_ticket(memory)?;
    Ok(IpcHandle { handle: bytemuck::cast(handle.0), offset: address - start, bytes, ticket })
}

/// Maps the memory, and leases it from its owner until it has been unmapped. That can wait for a kernel.
/// The driver counts a process's mappings of an allocation, so several parts of one may be imported.
pub fn import(context: Context, exported: &IpcHandle) -> Result<Allocation> {
    let &IpcHandle { handle, offset, bytes, ref ticket } = exported;
    let handle = CUipcMemHandle(bytemuck::cast(handle));
    let lease = ticket.lease()?;
    context.with(|| {
        let mut address = 0;
        let flags = sys::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS;
        // SAFETY: room for the address. The driver checks the handle.
        unsafe { call!(cuIpcOpenMemHandle_v2(&mut address, handle, flags)) }?;
        let owner = Deferred::blocking(bytes, context, move || {
            let _until_it_is_unmapped = lease;
            // SAFETY: the release runs once, after the allocation's last use.
            unsafe { call!(cuIpcCloseMemHandle(address)) }
        });
        let mut len = 0;
        // SAFETY: room for the length, which comes from the driver and not from the peer.
        unsafe { call!(cuMemGetAddressRange_v2(&mut 0, &mut len, address)) }?;
        if offset.saturating_add(bytes) > len as u64 || !offset.is_multiple_of(16) {
            fail!(Setup, "{bytes} bytes at {offset} do not suit a shared allocation of {len}");
        }
        // SAFETY: the mapping holds that range until its release.
        Ok(unsafe {
            Allocation::new(address + offset, address + offset, bytes, Memory::Device, owner)
        })
    })
}
