//! The CUDA backend of gin-rt. Depend on `gin-rt` with its `cuda` feature, which uses it.
//!
//! It uses each GPU's primary context, as the CUDA runtime and PyTorch do. One rule shapes it: a kernel
//! may be waiting for something that the host has yet to do, so the host avoids the driver calls that
//! wait for every running kernel. `release` schedules those that cannot be avoided.

mod application_graph;
mod descriptors;
mod driver;
mod event;
mod gpu;
mod inbox;
mod lease;
mod memory;
mod modules;
mod pinned_pool;
mod progress;
mod queue;
mod release;
#[cfg(test)]
mod stand_in;
mod stream;
mod sys;
mod vmm;

pub use gpu::driver_version_and_gpu_count;

use application_graph::PlanEvent;
use descriptors::WaitLimit;
use driver::call;
use event::Event;
use gin_base::backend::{Device, Entry, GraphEvent, KeepAlive, Queue, Running, Shape, host_memory};
use gin_base::config::Config;
use gin_base::error::{Result, fail};
use gin_base::kernels::Kernels;
use gin_proxy::{Allocation, Gpu, Health, Inbox, Memory};
use gpu::CudaGpu;
use memory::Sharing;
use queue::CudaQueue;
use std::ffi::c_void;
use std::sync::Arc;
use std::time::Duration;

/// One communicator's use of a GPU.
pub struct Cuda {
    gpu: Arc<CudaGpu>,
    inbox: Arc<Inbox>,
    sharing: Arc<Sharing>,
}

impl Cuda {
    /// Opens the GPU that the settings and the calling thread's context choose, and loads the settings'
    /// kernels. `host_kernels` is the PTX of `gin-host-kernel`.
    /// An abort of `health` ends its waits for peers.
    pub fn open(
        config: &Config,
        local_rank: usize,
        host_kernels: &Kernels,
        health: &Arc<Health>,
    ) -> Result<Self> {
        let gpu = CudaGpu::get(config.gpu, local_rank)?;
        for kernels in config.kernels.iter().chain([host_kernels]) {
            gpu.modules.load(kernels)?;
        }
        let inbox = gpu.inbox()?;
        let limit = WaitLimit { timeout: config.timeout, health: Arc::downgrade(health) };
        let sharing = Arc::new(Sharing { gpu: gpu.clone(), limit });
        Ok(Self { gpu, inbox, sharing })
    }
}

/// Windows keep their device alive, so this runs after the communicator's last window has been dropped.
impl Drop for Cuda {
    fn drop(&mut self) {
        release::await_leases();
    }
}

// SAFETY: its memory and launches are the driver's, which says when a launch has ended.
unsafe impl Device for Cuda {
    fn name(&self) -> String {
        self.gpu.name.clone()
    }

    fn identity(&self) -> String {
        self.gpu.uuid.clone()
    }

    fn pci_address(&self) -> Option<&str> {
        self.gpu.pci_address.as_deref()
    }

    fn gpu_index(&self) -> Option<usize> {
        Some(self.gpu.ordinal)
    }

    fn multiprocessors(&self) -> Option<usize> {
        Some(self.gpu.multiprocessors)
    }

    fn load(&self, kernels: &Kernels) -> Result<()> {
        self.gpu.modules.load(kernels)
    }

    fn await_unmapping(&self) {
        release::await_leases();
    }

    fn release_dropped(&self) {
        release::release_dropped();
    }

    fn reclaim(&self) {
        release::reclaim();
    }

    fn await_application(&self, launch_limit: Duration, deadline: Duration) -> Result<bool> {
        self.gpu.await_application(launch_limit, deadline)
    }

    fn expect_application_kernels(&self) -> KeepAlive {
        Box::new(release::Outstanding::of_device_handle())
    }

    fn uses_host_cores(&self) -> bool {
        false
    }

    fn gpu(&self) -> Option<Arc<dyn Gpu>> {
        Some(self.sharing.clone())
    }

    fn inbox(&self) -> Option<Arc<Inbox>> {
        Some(self.inbox.clone())
    }

    fn allocate(&self, bytes: u64, memory: Memory, for_peers: bool) -> Result<Allocation> {
        release::limit_backlog();
        match memory {
            Memory::Host if for_peers => self.gpu.allocate_host_pages(bytes, true),
            Memory::Host => self.gpu.allocate_pinned(bytes),
            _ => self.gpu.allocate(bytes, for_peers),
        }
    }

    unsafe fn adopt(
        &self,
        address: u64,
        bytes: u64,
        memory: Memory,
        owner: KeepAlive,
    ) -> Result<Allocation> {
        release::limit_backlog();
        // SAFETY: the caller's contract.
        unsafe { self.gpu.adopt(address, bytes, memory, owner) }
    }

    fn reach(&self, identity: &str) -> Result<(), String> {
        self.gpu.reach(identity).map_err(|error| error.to_string())
    }

    fn write(&self, to: &Allocation, offset: u64, from: &[u8]) -> Result<()> {
        assert!(to.holds(offset, from.len() as u64));
        if to.memory() == Memory::Host {
            host_memory::write(to, offset, from);
        } else if !from.is_empty() {
            // SAFETY: inside the allocation, and the slice is borrowed until the copy has ended.
            unsafe { self.gpu.upload(to.address() + offset, from) }?;
        }
        Ok(())
    }

    fn read(&self, from: &Allocation, offset: u64, to: &mut [u8]) -> Result<()> {
        assert!(from.holds(offset, to.len() as u64));
        if from.memory() == Memory::Host {
            host_memory::read(from, offset, to);
        } else if !to.is_empty() {
            // SAFETY: inside the allocation, and the slice is borrowed until the copy has ended.
            unsafe { self.gpu.download(to, from.address() + offset) }?;
        }
        Ok(())
    }

    fn resident_blocks(&self, entry: Entry, shape: Shape) -> Result<usize> {
        let function = self.gpu.modules.function(entry)?;
        let threads = shape.block_size();
        let name = &self.gpu.name;
        if threads > function.max_threads {
            fail!(
                LaunchRefused,
                "{name} has registers for {} threads of it in a block, not {threads}",
                function.max_threads
            );
        } else if shape.dynamic_shared_bytes() > function.max_shared_bytes {
            let most = function.max_shared_bytes;
            let asked = shape.dynamic_shared_bytes();
            fail!(
                LaunchRefused,
                "{name} gives a block {most} bytes of shared memory besides gin-rt's own, and it needs {asked}"
            );
        }
        if !shape.resident {
            return Ok(usize::MAX);
        }
        let mut each = 0;
        // SAFETY: a loaded function, and room for the answer.
        self.gpu.context.with(|| unsafe {
            call!(cuOccupancyMaxActiveBlocksPerMultiprocessor(
                &mut each,
                function.raw,
                threads as i32,
                shape.dynamic_shared_bytes()
            ))
        })?;
        Ok(each as usize * self.gpu.multiprocessors)
    }

    fn check_thread_ranks(&self, ranks: usize, uses_inbox: bool) -> Result<()> {
        self.gpu.streams.check_thread_ranks(ranks, uses_inbox)
    }

    fn open_queue(&self) -> Result<Arc<dyn Queue>> {
        Ok(Arc::new(CudaQueue::open(&self.gpu)?))
    }

    fn graph_event(&self, after: Option<&dyn Running>) -> Result<Arc<dyn GraphEvent>> {
        let context = self.gpu.context;
        let event = PlanEvent { context, event: Arc::new(Event::new(context)?) };
        if let Some(launch) = after.filter(|launch| !launch.is_finished()) {
            // The launch's own stream may be the one that is being captured.
            let queue = CudaQueue::open(&self.gpu)?;
            launch.precede(&queue)?;
            event.record(&queue)?;
        }
        Ok(Arc::new(event))
    }

    unsafe fn adopt_queue(&self, stream: *mut c_void) -> Result<Arc<dyn Queue>> {
        // SAFETY: the caller's contract.
        Ok(Arc::new(unsafe { CudaQueue::adopt(&self.gpu, sys::CUstream(stream)) }?))
    }
}
