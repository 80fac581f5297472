//! Dropping a device handle on a device that stays busy, which no real backend does on demand.

use crate::setup::Setup;
use gin_base::backend::{Device, Entry, KeepAlive, Queue, Shape};
use gin_base::{Config, Job, Result};
use gin_cpu::Cpu;
use gin_proxy::{Allocation, Gpu, Memory};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

/// The CPU, on which the application seems to have work queued until `has_finished` is set.
#[derive(Default)]
struct BusyDevice {
    has_finished: AtomicBool,
}

// SAFETY: its memory and queues are the CPU's.
unsafe impl Device for BusyDevice {
    fn await_application(&self, _: Duration, _: Duration) -> Result<bool> {
        Ok(self.has_finished.load(SeqCst))
    }

    fn name(&self) -> String {
        Cpu.name()
    }

    fn identity(&self) -> String {
        Cpu.identity()
    }

    fn uses_host_cores(&self) -> bool {
        true
    }

    fn gpu(&self) -> Option<Arc<dyn Gpu>> {
        None
    }

    fn allocate(&self, bytes: u64, memory: Memory, for_peers: bool) -> Result<Allocation> {
        Cpu.allocate(bytes, memory, for_peers)
    }

    unsafe fn adopt(&self, _: u64, _: u64, _: Memory, _: KeepAlive) -> Result<Allocation> {
        unreachable!("the test registers no memory")
    }

    fn write(&self, to: &Allocation, offset: u64, from: &[u8]) -> Result<()> {
        Cpu.write(to, offset, from)
    }

    fn read(&self, from: &Allocation, offset: u64, to: &mut [u8]) -> Result<()> {
        Cpu.read(from, offset, to)
    }

    fn resident_blocks(&self, entry: Entry, shape: Shape) -> Result<usize> {
        Cpu.resident_blocks(entry, shape)
    }

    fn open_queue(&self) -> Result<Arc<dyn Queue>> {
        Cpu.open_queue()
    }
}

#[test]
fn kernels_that_were_queued_before_the_drop_run_however_long_the_device_is_busy() -> Result<()> {
    let device = Arc::new(BusyDevice::default());
    let setup = Setup::new(&Job::local(1)?[0], &Config::default());
    let comm = setup.on_device(device.clone()).connect()?;
    let handle = comm.device_handle("queued")?;
    // SAFETY: an aligned word of host memory, which is never freed.
    let release_word = unsafe { AtomicU64::from_ptr(handle.resources.release_word.address() as _) };

    drop(handle);
    assert_eq!(release_word.load(SeqCst), 0, "a queued kernel would be refused");

    device.has_finished.store(true, SeqCst);
    let started = Instant::now();
    while comm.runtime().launches().handles != 0 {
        assert!(started.elapsed() < Duration::from_secs(60), "the handle was never released");
        std::thread::sleep(Duration::from_millis(1));
    }
    assert_ne!(release_word.load(SeqCst), 0, "a later kernel would run");
    Ok(())
}
