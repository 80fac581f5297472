//! Giving VMM memory to another process, whether gin-rt or the application allocated it.
//!
//! A range may span many *chunks* of physical memory: PyTorch's `expandable_segments` maps one for every
//! 2 or 20 MiB. The peer maps all the chunks that the range touches, side by side.

use super::{Mapping, PhysicalMemory, Vmm, find, registry};
use crate::descriptors::{self, WaitLimit};
use crate::driver::{Context, call};
use crate::lease::LeaseTicket;
use crate::release::Deferred;
use crate::sys::{self, CUmemFabricHandle};
use gin_base::error::{Result, fail};
use gin_proxy::{Allocation, Memory, SetupError};
use serde::{Deserialize, Serialize};
use std::ffi::c_uint;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// What another process needs to map a range of VMM memory.
#[derive(Serialize, Deserialize)]
pub struct VmmHandle {
    /// Where the owner serves the chunks' descriptors.
    socket: String,
    pub(super) chunks: Vec<Chunk>,
    /// Where the range starts in the first chunk.
    pub(super) offset: u64,
    bytes: u64,
    memory: Memory,
    /// The driver keeps a chunk for as long as anyone maps it, but the application's allocator would
    /// hand out the same bytes again. So the peer leases all but gin-rt's own allocations.
    ticket: Option<LeaseTicket>,
}

/// One piece of physical memory.
#[derive(Serialize, Deserialize)]
pub(super) struct Chunk {
    pub(super) bytes: u64,
    source: ChunkSource,
}

/// How a peer imports a chunk. That was decided when the chunk was created.
#[derive(Serialize, Deserialize)]
enum ChunkSource {
    /// It asks the owner's socket for a file descriptor, by the chunk's address there.
    Descriptor { address: u64 },
    /// PyTorch asks for this type wherever the driver has an IMEX channel.
    Fabric(CUmemFabricHandle),
}

/// The ranges whose descriptors peers may ask for, and the socket that serves them.
struct Offers {
    ranges: Vec<(Context, Range<u64>)>,
    socket: Option<String>,
}

fn offers() -> MutexGuard<'static, Offers> {
    static OFFERS: Mutex<Offers> = Mutex::new(Offers { ranges: Vec::new(), socket: None });
    OFFERS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A guard that lets peers import a range until it is dropped.
pub struct Offer(Range<u64>);

impl Offer {
    /// Also returns the name of the socket.
    fn new(context: Context, range: Range<u64>) -> Result<(Self, String)> {
        let mut offers = offers();
        let socket = match offers.socket.take() {
            Some(socket) => socket,
            None => descriptors::serve(open_descriptor)
                .map_err(SetupError::during("opening the socket that shares GPU memory"))?,
        };
        offers.socket = Some(socket.clone());
        offers.ranges.push((context, range.clone()));
        Ok((Self(range), socket))
    }
}

impl Drop for Offer {
    fn drop(&mut self) {
        let ranges = &mut offers().ranges;
        if let Some(position) = ranges.iter().position(|(_, range)| *range == self.0) {
            ranges.swap_remove(position);
        }
    }
}

impl PhysicalMemory {
    /// The chunk that is mapped at `address`. It fails for memory that is not from the VMM API.
    fn at(address: u64) -> Result<Self> {
        let mut handle = 0;
        // SAFETY: room for the handle. The driver checks the address.
        unsafe { call!(cuMemRetainAllocationHandle(&mut handle, address as _)) }?;
        Ok(Self(handle))
    }

    /// The types of handle that it can be exported as, as a bit mask.
    fn handle_types(&self) -> Result<c_uint> {
        let mut properties = sys::CUmemAllocationProp::default();
        // SAFETY: a live handle, and room for the answer.
        unsafe { call!(cuMemGetAllocationPropertiesFromHandle(&mut properties, self.0)) }?;
        Ok(properties.requestedHandleTypes)
    }

    fn descriptor(&self) -> Result<OwnedFd> {
        let mut descriptor = -1;
        let kind = sys::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
        // SAFETY: a live handle, and room for the descriptor.
        unsafe {
            call!(cuMemExportToShareableHandle((&raw mut descriptor).cast(), self.0, kind, 0))
        }?;
        // SAFETY: the call has opened it for us.
        Ok(unsafe { OwnedFd::from_raw_fd(descriptor) })
    }

    fn fabric_handle(&self) -> Result<CUmemFabricHandle> {
        let mut handle = CUmemFabricHandle::default();
        let kind = sys::CU_MEM_HANDLE_TYPE_FABRIC;
        // SAFETY: a live handle, and room for one of that type.
        unsafe {
            call!(cuMemExportToShareableHandle(handle.as_mut_ptr().cast(), self.0, kind, 0))
        }?;
        Ok(handle)
    }
}

/// Exports a descriptor for a peer that has asked for one. Keeping one open for every chunk would
/// soon pass the process's limit.
fn open_descriptor(address: u64) -> Result<OwnedFd, String> {
    // The lock keeps the offer, and so the memory, from ending meanwhile.
    let offers = offers();
    let Some((context, _)) = offers.ranges.iter().find(|(_, range)| range.contains(&address))
    else {
        return Err("its owner has given up".into());
    };
    context.with(|| PhysicalMemory::at(address)?.descriptor()).map_err(|error| error.to_string())
}

impl Chunk {
    /// The chunk that is mapped at `address`, and the address of its start.
    fn at(address: u64) -> Result<(u64, Self)> {
        let mut start = 0;
        let mut bytes = 0;
        // SAFETY: room for the answers. The driver checks the address.
        unsafe { call!(cuMemGetAddressRange_v2(&mut start, &mut bytes, address)) }?;
        if !(start..start + bytes as u64).contains(&address) {
            fail!(Device, "the driver knows of no mapping at {address:#x}");
        }
        let physical = PhysicalMemory::at(start)?;
        let handle_types = physical.handle_types()?;
        let source = if handle_types & sys::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR != 0 {
            ChunkSource::Descriptor { address: start }
        } else if handle_types & sys::CU_MEM_HANDLE_TYPE_FABRIC != 0 {
            ChunkSource::Fabric(physical.fabric_handle()?)
        } else {
            fail!(
                Setup,
                "`cuMemCreate` was not asked for a handle type that other processes can import; \
                 PyTorch asks for one with TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC=1"
            );
        };
        Ok((start, Self { bytes: bytes as u64, source }))
    }

    /// Waits for the owner to hand it over, if it comes as a descriptor.
    fn import(&self, socket: &str, limit: &WaitLimit) -> Result<PhysicalMemory> {
        let descriptor;
        let (shared, kind) = match &self.source {
            &ChunkSource::Descriptor { address } => {
                descriptor = descriptors::fetch(socket, address, limit)
                    .map_err(SetupError::during("asking the peer for its GPU memory"))?;
                (descriptor.as_raw_fd() as _, sys::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR)
            }
            ChunkSource::Fabric(handle) => {
                (handle.as_ptr().cast_mut().cast(), sys::CU_MEM_HANDLE_TYPE_FABRIC)
            }
        };
        let mut handle = 0;
        // SAFETY: a live handle of that type, which the driver checks and only reads, and room for the new one.
        unsafe { call!(cuMemImportFromShareableHandle(&mut handle, shared, kind)) }?;
        Ok(PhysicalMemory(handle))
    }
}

/// Offers `memory` to other processes. Returns `None` if it is not from the VMM API.
pub fn export(context: Context, memory: &Allocation) -> Result<Option<(VmmHandle, Offer)>> {
    let address = memory.address();
    let bytes = memory.bytes();
    context.with(|| {
        if PhysicalMemory::at(address).is_err() {
            return Ok(None);
        }
        let (start, first) = Chunk::at(address)?;
        let mut end = start + first.bytes;
        let mut chunks = vec![first];
        while end < address + bytes {
            let (_, chunk) = Chunk::at(end)?;
            end += chunk.bytes;
            chunks.push(chunk);
        }
        let is_own = find(&registry(), memory) == Some((address, bytes));
        let ticket = if is_own { None } else { Some(Deferred::lease_ticket(memory)?) };
        let (offer, socket) = Offer::new(context, start..end)?;
        let offset = address - start;
        let handle = VmmHandle { socket, chunks, offset, bytes, memory: memory.memory(), ticket };
        Ok(Some((handle, offer)))
    })
}

/// Maps memory that another process has exported, and waits for that process to hand it over.
pub fn import(vmm: &Vmm, exported: &VmmHandle, limit: &WaitLimit) -> Result<Allocation> {
    let &VmmHandle { ref socket, ref chunks, offset, bytes, memory, ref ticket } = exported;
    let total =
        chunks.iter().try_fold(0u64, |sum, chunk| sum.checked_add(chunk.bytes)).unwrap_or(0);
    if offset.saturating_add(bytes) > total || total == 0 || !offset.is_multiple_of(16) {
        fail!(Setup, "{bytes} bytes at {offset} do not suit a shared allocation of {total}");
    }
    let lease = ticket.as_ref().map(LeaseTicket::lease).transpose()?;
    vmm.context.with(|| {
        let mut mapping = Mapping::reserve(total)?;
        for chunk in chunks {
            mapping.append(chunk.import(socket, limit)?, chunk.bytes)?;
        }
        let address = mapping.address + offset;
        let owner = vmm.finish(mapping, memory, lease)?;
        // SAFETY: the mapping holds that range until the owner's release.
        Ok(unsafe { Allocation::new(address, address, bytes, memory, owner) })
    })
}
