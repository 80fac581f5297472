//! A CPU backend that fails as a GPU's driver can, or holds up a set-up.

use gin_base::backend::{Device, KeepAlive, Queue, Recording, Request, Running};
use gin_cpu::{Cpu, Hooked, Hooks};
use gin_rt::{Error, ErrorKind, Result};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

pub type FaultyDevice = Hooked<Faults>;

/// The two switches that a test has.
#[derive(Default)]
pub struct Faults {
    /// While it is set, every launch ends with an error of the device.
    pub is_broken: Arc<AtomicBool>,
    /// Runs once, just before a set-up's last exchange.
    pub before_last_exchange: Mutex<Option<Box<dyn FnOnce() + Send>>>,
}

// SAFETY: it only fails or delays the calls of the CPU backend.
unsafe impl Hooks for Faults {
    fn open_queue(&self) -> Result<Arc<dyn Queue>> {
        let before_last_exchange = self.before_last_exchange.lock().unwrap().take();
        if let Some(before_last_exchange) = before_last_exchange {
            before_last_exchange();
        }
        Ok(Arc::new(FaultyQueue(Cpu.open_queue()?, self.is_broken.clone())))
    }
}

/// A queue of the CPU backend, whose launches crash while the flag is set.
struct FaultyQueue(Arc<dyn Queue>, Arc<AtomicBool>);

impl Queue for FaultyQueue {
    unsafe fn launch(&self, request: Request) -> Result<Arc<dyn Running>> {
        if self.1.load(SeqCst) {
            return Ok(Arc::new(CrashedLaunch));
        }
        // SAFETY: the caller's contract.
        unsafe { self.0.launch(request) }
    }

    fn synchronize(&self) -> Result<()> {
        self.0.synchronize()
    }

    fn is_capturing(&self) -> Result<bool> {
        self.0.is_capturing()
    }

    fn begin_capture(&self) -> Result<()> {
        self.0.begin_capture()
    }

    unsafe fn capture(
        &self,
        request: Request,
        keep_alive: KeepAlive,
    ) -> Result<Option<Arc<dyn Running>>> {
        // SAFETY: the caller's contract.
        unsafe { self.0.capture(request, keep_alive) }
    }

    fn end_capture(&self) -> Result<Recording> {
        self.0.end_capture()
    }

    unsafe fn replay(&self, recording: &Recording) -> Result<Arc<dyn Running>> {
        // SAFETY: the caller's contract.
        unsafe { self.0.replay(recording) }
    }
}

/// A launch that has ended with an error of the device.
struct CrashedLaunch;

impl Running for CrashedLaunch {
    fn is_finished(&self) -> bool {
        true
    }

    fn wait(&self) -> Result<()> {
        Err(Error::new(ErrorKind::Device, "an illegal address"))
    }
}
