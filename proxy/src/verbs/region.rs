//! Registering memory with the NICs.

use super::handle::Handle;
use super::nic::Nic;
use super::sys;
use crate::error::SetupError;
use crate::memory::{Allocation, Gpu, Memory};
use crate::transport::Usage;
use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;

/// One memory region of one NIC.
struct MemoryRegion {
    _handle: Handle<sys::ibv_mr>,
    local_key: u32,
    remote_key: u32,
}

/// One allocation on one NIC. Relaxed writes may pass each other on PCIe, and a strict one passes none
/// of them. So data goes through the relaxed region, if there is one, and signals and flush reads never do.
struct Registration {
    strict: MemoryRegion,
    relaxed: Option<MemoryRegion>,
    _nic: Arc<Nic>,
    route: &'static str,
}

/// One allocation on each of some NICs.
pub struct RegisteredMemory {
    /// Empty if the allocation is. A standby, which comes last, is missing if it refused.
    nics: Vec<Registration>,
    allocation: Arc<Allocation>,
}

/// How others reach one rank's allocation.
#[derive(Default, Serialize, Deserialize)]
pub struct Key {
    pub address: u64,
    /// Both for each of that rank's NICs.
    pub data_keys: Vec<u32>,
    pub strict_keys: Vec<u32>,
}

/// Every rank's copy of one window.
pub struct Region {
    pub(super) local: Option<Arc<RegisteredMemory>>,
    pub(super) ranks: Vec<Key>,
}

impl RegisteredMemory {
    pub fn new(
        nics: &[Arc<Nic>],
        allocation: &Arc<Allocation>,
        usage: Usage,
        gpu: Option<&dyn Gpu>,
    ) -> Result<Self, SetupError> {
        let register = |nic| match (allocation.memory(), gpu) {
            (Memory::Device, Some(gpu)) => register_gpu(nic, allocation, usage, gpu),
            _ => register_host(nic, allocation, usage),
        };
        let mut registrations = Vec::new();
        for (nic, position) in nics.iter().zip(0..).filter(|_| allocation.bytes() > 0) {
            match register(nic) {
                Err(why) if nic.is_standby && position > 0 => {
                    tracing::warn!("a window cannot fail over to the standby NIC: {why}");
                }
                registration => registrations.push(registration?),
            }
        }
        Ok(Self { nics: registrations, allocation: allocation.clone() })
    }

    pub fn key(&self) -> Key {
        Key {
            address: self.address(),
            data_keys: self.nics.iter().map(|nic| nic.for_data().remote_key).collect(),
            strict_keys: self.nics.iter().map(|nic| nic.strict.remote_key).collect(),
        }
    }

    pub fn routes(&self) -> String {
        let mut routes: Vec<_> = self.nics.iter().map(|nic| nic.route).collect();
        routes.dedup();
        routes.join(", ")
    }

    #[inline]
    pub fn address(&self) -> u64 {
        self.allocation.address()
    }

    #[inline]
    pub fn local_key(&self, nic: usize) -> Option<u32> {
        Some(self.nics.get(nic)?.for_data().local_key)
    }
}

impl Registration {
    /// # Safety
    /// `register` returns what a registering verb on `nic` does, given the access flags.
    unsafe fn new(
        nic: &Arc<Nic>,
        usage: Usage,
        route: &'static str,
        register: impl Fn(u32) -> *mut sys::ibv_mr,
    ) -> io::Result<Self> {
        let register_region = |further: u32| {
            let access = sys::IBV_ACCESS_LOCAL_WRITE
                | sys::IBV_ACCESS_REMOTE_WRITE
                | sys::IBV_ACCESS_REMOTE_READ;
            let region = register(access | further);
            // SAFETY: the caller's contract, and a region that is not null is readable.
            unsafe {
                let handle = Handle::new(region, nic.library.ibv_dereg_mr)?;
                io::Result::Ok(MemoryRegion {
                    _handle: handle,
                    local_key: (*region).lkey,
                    remote_key: (*region).rkey,
                })
            }
        };
        let strict = register_region(sys::IBV_ACCESS_REMOTE_ATOMIC)?;
        // It counts against the locked-memory limit a second time, and only adds speed.
        let relaxed =
            (usage != Usage::Signals).then(|| register_region(sys::IBV_ACCESS_RELAXED_ORDERING));
        let relaxed = relaxed.transpose().unwrap_or_else(|why| {
            tracing::info!("a window on {nic} does without relaxed ordering: {why}");
            None
        });
        Ok(Self { strict, relaxed, _nic: nic.clone(), route })
    }

    fn by_address(
        nic: &Arc<Nic>,
        memory: &Allocation,
        usage: Usage,
        route: &'static str,
    ) -> io::Result<Self> {
        let address = memory.address();
        let len = memory.bytes() as usize;
        // SAFETY: `RegisteredMemory` keeps the memory for longer than this registration.
        unsafe {
            Self::new(nic, usage, route, |access| {
                (nic.library.ibv_reg_mr_iova2)(nic.domain.get(), address as _, len, address, access)
            })
        }
    }

    #[inline]
    fn for_data(&self) -> &MemoryRegion {
        self.relaxed.as_ref().unwrap_or(&self.strict)
    }
}

fn register_host(
    nic: &Arc<Nic>,
    memory: &Allocation,
    usage: Usage,
) -> Result<Registration, SetupError> {
    Registration::by_address(nic, memory, usage, "pinned host memory").map_err(|why| {
        let hint = match getrlimit(Resource::Memlock).current {
            Some(limit) if why.kind() == io::ErrorKind::OutOfMemory || why.kind() == io::ErrorKind::PermissionDenied => {
                format!("; locked memory is limited to {limit} bytes, so raise that with `ulimit -l unlimited`")
            }
            _ => String::new(),
        };
        SetupError(format!("registering {} bytes of host memory with {nic}: {why}{hint}", memory.bytes()))
    })
}

/// By DMA-BUF, which the kernel supports by itself, or else through the nvidia-peermem module.
fn register_gpu(
    nic: &Arc<Nic>,
    memory: &Allocation,
    usage: Usage,
    gpu: &dyn Gpu,
) -> Result<Registration, SetupError> {
    let by_dmabuf = gpu.export_dmabuf(memory).and_then(|buffer| {
        let address = memory.address();
        let len = memory.bytes() as usize;
        let domain = nic.domain.get();
        let offset = address % rustix::param::page_size() as u64;
        // SAFETY: the buffer holds the allocation at that offset, and a region keeps it open.
        let registration = unsafe {
            Registration::new(nic, usage, "DMA-BUF", |access| {
                (nic.library.ibv_reg_dmabuf_mr)(
                    domain,
                    offset,
                    len,
                    address,
                    buffer.as_raw_fd(),
                    access as _,
                )
            })
        };
        registration.map_err(SetupError::during("ibv_reg_dmabuf_mr"))
    });
    by_dmabuf.or_else(|dmabuf| {
        tracing::info!("{nic} takes no DMA-BUF ({dmabuf}); trying peermem");
        Registration::by_address(nic, memory, usage, "peermem").map_err(|peermem| {
            SetupError(format!(
                "{nic} cannot reach GPU memory. DMA-BUF: {dmabuf}. peermem: {peermem}. \
                 For GPUDirect, use NVIDIA's open kernel driver or load nvidia-peermem"
            ))
        })
    })
}
