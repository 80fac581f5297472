//! The CPU backend. Each stream has an OS thread, on which every GPU thread is a coroutine.

#![allow(missing_docs, reason = "what is public here is so only for gin-rt's other crates")]

mod block;
mod faults;
mod queue;
mod scheduler;
mod stacks;

pub use block::{BlockState, Stuck};
pub use faults::{note_panic_places, panic_message, raise_panic};
pub use queue::{CpuQueue, Kernel, Runner};
pub use scheduler::{INDEPENDENT_THREADS, coords};
pub use stacks::STACK_BYTES;

use gin_base::backend::{Device, Entry, Keepsake, Queue, Shape, allocate_host, host_memory};
use gin_base::error::{Result, fail};
use gin_proxy::{Allocation, Gpu, Memory};
use std::sync::{Arc, LazyLock};

pub struct Cpu;

// SAFETY: its memory is mapped host pages, and a launch is finished once its last thread has returned.
unsafe impl Device for Cpu {
    fn name(&self) -> String {
        static MODEL: LazyLock<Option<String>> = LazyLock::new(|| {
            let info = std::fs::read_to_string("/proc/cpuinfo").ok()?;
            Some(
                info.lines()
                    .find(|line| line.starts_with("model name"))?
                    .split_once(':')?
                    .1
                    .trim()
                    .to_owned(),
            )
        });
        MODEL.as_ref().map_or("CPU".into(), |model| format!("CPU ({model})"))
    }

    /// What runs out is the process's memory mappings.
    fn identity(&self) -> String {
        format!("process {:x}", gin_proxy::shm::process_identity())
    }

    fn uses_host_cores(&self) -> bool {
        true
    }

    fn gpu(&self) -> Option<Arc<dyn Gpu>> {
        None
    }

    fn allocate(&self, bytes: u64, _: Memory, for_peers: bool) -> Result<Allocation> {
        allocate_host(bytes, None, for_peers)
    }

    unsafe fn adopt(
        &self,
        address: u64,
        bytes: u64,
        _: Memory,
        owner: Keepsake,
    ) -> Result<Allocation> {
        // SAFETY: the caller's contract, and all memory here is the host's.
        Ok(unsafe { Allocation::new(address, address, bytes, Memory::Host, owner) })
    }

    fn write(&self, to: &Allocation, offset: u64, from: &[u8]) -> Result<()> {
        host_memory::write(to, offset, from);
        Ok(())
    }

    fn read(&self, from: &Allocation, offset: u64, to: &mut [u8]) -> Result<()> {
        host_memory::read(from, offset, to);
        Ok(())
    }

    /// Each thread's stack and its guard page are two of the mappings that Linux allows a process.
    fn resident_blocks(&self, entry: Entry, shape: Shape) -> Result<usize> {
        refuse_foreign(entry)?;
        Ok((mapping_limit().saturating_sub(4096) / 2 / shape.block_size()).max(1))
    }

    fn residency_hint(&self) -> &'static str {
        ", or raise `sysctl vm.max_map_count`"
    }

    fn open_queue(&self) -> Result<Arc<dyn Queue>> {
        Ok(Arc::new(CpuQueue::new(queue::Worker::default())))
    }
}

pub fn refuse_foreign(entry: Entry) -> Result<()> {
    if entry.foreign.is_some() {
        fail!(LaunchRefused, "PTX that was built elsewhere needs the cuda backend (GIN_BACKEND)");
    }
    Ok(())
}

/// How many memory mappings Linux allows a process.
pub fn mapping_limit() -> usize {
    static LIMIT: LazyLock<Option<usize>> = LazyLock::new(|| {
        std::fs::read_to_string("/proc/sys/vm/max_map_count").ok()?.trim().parse().ok()
    });
    LIMIT.unwrap_or(65_530)
}
