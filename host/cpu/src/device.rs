//! The CPU as a backend's `Device`.

use crate::queue::CpuQueue;
use crate::stacks::mapping_limit;
use crate::worker::Worker;
use gin_base::backend::{Device, Entry, KeepAlive, Queue, Shape, allocate_host, host_memory};
use gin_base::error::{Result, fail};
use gin_proxy::{Allocation, Gpu, Memory};
use std::sync::{Arc, LazyLock};

/// The memory mappings that are left for everything but kernel threads' stacks.
const RESERVED_MAPPINGS: usize = 4096;

/// The device whose memory is the host's, and whose streams are OS threads.
pub struct Cpu;

// SAFETY: its memory is mapped host pages, and a launch is finished once its last thread has returned.
unsafe impl Device for Cpu {
    fn name(&self) -> String {
        static MODEL: LazyLock<Option<String>> = LazyLock::new(model_name);
        MODEL.as_ref().map_or("CPU".into(), |model| format!("CPU ({model})"))
    }

    /// The ranks of one process compete for room, since what runs out is the process's memory mappings.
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
        allocate_host(bytes, for_peers)
    }

    unsafe fn adopt(
        &self,
        address: u64,
        bytes: u64,
        _: Memory,
        owner: KeepAlive,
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
        let threads = mapping_limit().saturating_sub(RESERVED_MAPPINGS) / 2;
        Ok((threads / shape.block_size()).max(1))
    }

    fn residency_hint(&self) -> &'static str {
        ", or raise `sysctl vm.max_map_count`"
    }

    fn open_queue(&self) -> Result<Arc<dyn Queue>> {
        Ok(Arc::new(CpuQueue::new(Worker::default())))
    }
}

/// The processor's name in `/proc/cpuinfo`.
fn model_name() -> Option<String> {
    let info = std::fs::read_to_string("/proc/cpuinfo").ok()?;
    let line = info.lines().find(|line| line.starts_with("model name"))?;
    let (_, name) = line.split_once(':')?;
    Some(name.trim().to_owned())
}

/// Fails for a kernel that exists only as PTX, since there is no code of it for the CPU to run.
pub fn refuse_foreign(entry: Entry) -> Result<()> {
    if entry.foreign.is_some() {
        fail!(LaunchRefused, "PTX that was built elsewhere needs the cuda backend (GIN_BACKEND)");
    }
    Ok(())
}
