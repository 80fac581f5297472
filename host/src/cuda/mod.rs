//! The CUDA backend. It uses each GPU's primary context, as the CUDA runtime and PyTorch do.

mod adopt;
mod application_graph;
mod card;
pub(super) mod census;
mod copy;
mod driver;
mod event;
mod inbox;
mod lease;
mod memory;
mod modules;
mod queue;
mod release;

use card::Card;
use cust::sys;
use driver::call;
use gin_base::backend::{Device, Entry, Keepsake, Queue, Shape, allocate_host, host_memory};
use gin_base::config::Config;
use gin_base::error::{Result, fail};
use gin_base::kernels::Kernels;
use gin_proxy::{Allocation, Gpu, Inbox, Memory};
use queue::CudaQueue;
use std::ffi::c_void;
use std::sync::Arc;
use std::time::Duration;

static HOST_KERNEL: Kernels = crate::include_kernels!("gin-host-kernel");

pub struct Cuda {
    card: Arc<Card>,
    inbox: Arc<Inbox>,
}

impl Cuda {
    pub fn open(config: &Config, local_rank: usize) -> Result<Self> {
        let card = Card::get(config.gpu, local_rank)?;
        for kernels in config.kernels.iter().chain([&HOST_KERNEL]) {
            card.load(kernels)?;
        }
        let inbox = card.inbox()?;
        Ok(Self { card, inbox })
    }
}

/// Windows may outlive their communicator, but not their device.
impl Drop for Cuda {
    fn drop(&mut self) {
        release::await_leases();
    }
}

// SAFETY: its memory and launches are the driver's, which says when a launch has ended.
unsafe impl Device for Cuda {
    fn name(&self) -> String {
        self.card.name.clone()
    }

    fn identity(&self) -> String {
        self.card.uuid.clone()
    }

    fn pci_address(&self) -> Option<&str> {
        self.card.pci_address.as_deref()
    }

    fn multiprocessors(&self) -> Option<usize> {
        Some(self.card.multiprocessors)
    }

    fn load(&self, kernels: &Kernels) -> Result<()> {
        self.card.load(kernels)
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

    fn await_application(&self, deadline: Duration) -> Result<()> {
        self.card.await_application(deadline)
    }

    fn uses_host_cores(&self) -> bool {
        false
    }

    fn gpu(&self) -> Option<Arc<dyn Gpu>> {
        Some(self.card.clone())
    }

    fn inbox(&self) -> Option<Arc<Inbox>> {
        Some(self.inbox.clone())
    }

    fn allocate(&self, bytes: u64, memory: Memory, for_peers: bool) -> Result<Allocation> {
        release::limit_backlog();
        match memory {
            Memory::Host => allocate_host(bytes, Some(&*self.card), for_peers),
            _ => self.card.allocate(bytes, for_peers),
        }
    }

    unsafe fn adopt(
        &self,
        address: u64,
        bytes: u64,
        memory: Memory,
        owner: Keepsake,
    ) -> Result<Allocation> {
        release::limit_backlog();
        // SAFETY: the caller's contract.
        unsafe { self.card.adopt(address, bytes, memory, owner) }
    }

    fn reach(&self, identity: &str) -> Result<(), String> {
        self.card.reach(identity).map_err(|error| error.to_string())
    }

    fn write(&self, to: &Allocation, offset: u64, from: &[u8]) -> Result<()> {
        assert!(to.holds(offset, from.len() as u64));
        if to.memory() == Memory::Host {
            host_memory::write(to, offset, from);
        } else if !from.is_empty() {
            // SAFETY: inside the allocation, and the slice is borrowed until the copy has ended.
            unsafe { self.card.upload(to.address() + offset, from) }?;
        }
        Ok(())
    }

    fn read(&self, from: &Allocation, offset: u64, to: &mut [u8]) -> Result<()> {
        assert!(from.holds(offset, to.len() as u64));
        if from.memory() == Memory::Host {
            host_memory::read(from, offset, to);
        } else if !to.is_empty() {
            // SAFETY: inside the allocation, and the slice is borrowed until the copy has ended.
            unsafe { self.card.download(to, from.address() + offset) }?;
        }
        Ok(())
    }

    fn resident_blocks(&self, entry: Entry, shape: Shape) -> Result<usize> {
        let function = self.card.function(entry)?;
        let threads = shape.block_size();
        let name = &self.card.name;
        if threads > function.max_threads {
            fail!(
                LaunchRefused,
                "{name} has registers for {} threads of it in a block, not {threads}",
                function.max_threads
            );
        } else if shape.shared_bytes > function.max_shared_bytes {
            let most = function.max_shared_bytes;
            let asked = shape.shared_bytes;
            fail!(
                LaunchRefused,
                "{name} gives a block {most} bytes of shared memory, and with gin-rt's own it needs {asked}"
            );
        }
        let mut each = 0;
        // SAFETY: a loaded function, and room for the answer.
        self.card.context.with(|| unsafe {
            call!(sys::cuOccupancyMaxActiveBlocksPerMultiprocessor(
                &mut each,
                function.raw,
                threads as i32,
                shape.shared_bytes
            ))
        })?;
        Ok(each as usize * self.card.multiprocessors)
    }

    fn open_queue(&self) -> Result<Arc<dyn Queue>> {
        Ok(Arc::new(CudaQueue::open(&self.card)?))
    }

    unsafe fn adopt_queue(&self, stream: *mut c_void) -> Result<Arc<dyn Queue>> {
        // SAFETY: the caller's contract.
        Ok(Arc::new(unsafe { CudaQueue::adopt(&self.card, stream.cast()) }?))
    }
}
