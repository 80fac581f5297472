//! Registers memory with the NICs, and keeps the keys of every rank's copy of a window.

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

/// An `ibv_mr` and its keys.
struct MemoryRegion {
    _handle: Handle<sys::ibv_mr>,
    local_key: u32,
    remote_key: u32,
}

/// One allocation, registered with one NIC.
///
/// On PCIe, writes with relaxed ordering may pass each other, and a strict write passes none of
/// them. So data goes through the relaxed region if there is one, and signals and flush reads
/// always go through the strict one.
struct Registration {
    strict: MemoryRegion,
    relaxed: Option<MemoryRegion>,
    _nic: Arc<Nic>,
    /// How the memory was registered, in words for the user.
    method: &'static str,
}

/// One allocation, registered with each of a list of NICs.
pub struct RegisteredMemory {
    /// It is empty if the allocation has no bytes. A standby NIC comes last, and is missing if it
    /// refused the memory.
    nics: Vec<Registration>,
    allocation: Arc<Allocation>,
}

/// What peers need in order to access one rank's allocation.
#[derive(Default, Serialize, Deserialize)]
pub struct Key {
    pub address: u64,
    /// The rkey for puts and gets, on each of that rank's NICs.
    pub data_keys: Vec<u32>,
    /// The rkey for signals and flush reads, on each of that rank's NICs.
    pub strict_keys: Vec<u32>,
}

/// A window as the verbs transport reaches it: the local registration, and every rank's keys.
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
        let nics = if allocation.bytes() > 0 { nics } else { &[] };
        for (position, nic) in nics.iter().enumerate() {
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

    /// Describes how the memory was registered, such as `DMA-BUF`.
    pub fn methods(&self) -> String {
        let mut methods: Vec<_> = self.nics.iter().map(|nic| nic.method).collect();
        methods.dedup();
        methods.join(", ")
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
    /// Registers the strict region and, for data, the relaxed one.
    ///
    /// # Safety
    /// `register` calls a registering verb on `nic` with the access flags that it is given, and
    /// returns the result.
    unsafe fn new(
        nic: &Arc<Nic>,
        usage: Usage,
        method: &'static str,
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
        let mut relaxed = None;
        if usage != Usage::Signals {
            // This counts against the locked-memory limit a second time. It only adds speed, so it may fail.
            match register_region(sys::IBV_ACCESS_RELAXED_ORDERING) {
                Ok(region) => relaxed = Some(region),
                Err(why) => {
                    tracing::info!("a window on {nic} does without relaxed ordering: {why}")
                }
            }
        }
        Ok(Self { strict, relaxed, _nic: nic.clone(), method })
    }

    fn by_address(
        nic: &Arc<Nic>,
        memory: &Allocation,
        usage: Usage,
        method: &'static str,
    ) -> io::Result<Self> {
        let address = memory.address();
        let len = memory.bytes() as usize;
        // SAFETY: `RegisteredMemory` keeps the memory for longer than this registration.
        unsafe {
            Self::new(nic, usage, method, |access| {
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
        let is_over_limit = matches!(why.kind(), io::ErrorKind::OutOfMemory | io::ErrorKind::PermissionDenied);
let hint = match getrlimit(Resource::Memlock).current {
    Some(limit) if is_over_limit => format!(
        "; locked memory is limited to {limit} bytes, so raise that with `ulimit -l unlimited`"
    ),
    _ => String::new(),
};
let bytes = memory.bytes();
SetupError(format!("registering {bytes} bytes of host memory with {nic}: {why}{hint}"))
})
}

/// Registers GPU memory by DMA-BUF, which needs no extra kernel module, or else through
/// `nvidia-peermem`.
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
