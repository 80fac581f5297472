//! Dropping a device handle on a device that stays busy, which no real backend does on demand.

use crate::setup::Setup;
use gin_base::{Config, Job, Result};
use gin_cpu::{Hooked, Hooks};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

/// The CPU, on which the application seems to have work queued until `has_finished` is set.
#[derive(Default)]
struct BusyDevice {
    has_finished: AtomicBool,
}

// SAFETY: its queues are the CPU's.
unsafe impl Hooks for BusyDevice {
    fn has_application_finished(&self) -> bool {
        self.has_finished.load(SeqCst)
    }
}

#[test]
fn kernels_that_were_queued_before_the_drop_run_however_long_the_device_is_busy() -> Result<()> {
    let device = Arc::new(Hooked(BusyDevice::default()));
    let setup = Setup::new(&Job::local(1)?[0], &Config::default());
    let comm = setup.on_device(device.clone()).connect()?;
    let handle = comm.device_handle("queued")?;
    // SAFETY: an aligned word of host memory, which is never freed.
    let release_word = unsafe { AtomicU64::from_ptr(handle.resources.release_word.address() as _) };

    drop(handle);
    assert_eq!(release_word.load(SeqCst), 0, "a queued kernel would be refused");

    device.0.has_finished.store(true, SeqCst);
    let started = Instant::now();
    while comm.runtime().launches().handles != 0 {
        assert!(started.elapsed() < Duration::from_secs(60), "the handle was never released");
        std::thread::sleep(Duration::from_millis(1));
    }
    assert_ne!(release_word.load(SeqCst), 0, "a later kernel would run");
    Ok(())
}
