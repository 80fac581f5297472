//! What a communicator and its launches share.

mod blame;
pub mod inspect;
mod placement;
pub mod shared;
pub mod slots;

pub use placement::Placement;

use crate::failure::lookout::Lookout;
use crate::failure::watch::Watch;
use crate::monitor::Monitor;
use crate::network::Network;
use crate::runtime::inspect::LaunchError;
use crate::runtime::shared::SharedMemory;
use crate::runtime::slots::LaunchSlots;
use gin_base::backend::Device;
use gin_base::error::Error;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

pub struct Runtime {
    pub network: Box<dyn Network>,
    /// It says goodbye only once the proxies have sent their last acknowledgements.
    pub watch: Watch,
    pub lookout: Arc<Lookout>,
    /// The same on all ranks of this communicator, and on no others.
    pub identity: String,
    pub shared: SharedMemory,
    pub device: Arc<dyn Device>,
    pub monitor: Monitor,
    /// Tells this process's communicators apart.
    pub serial: u64,
    pub timeout: Duration,
    /// The ranks, this one included, whose kernels share the device.
    pub sharers: usize,
    pub launches: Mutex<LaunchSlots>,
    pub last_error: Mutex<Option<LaunchError>>,
    pub failure_hook: OnceLock<Arc<dyn Fn() + Send + Sync>>,
    /// Dropped last, after the memory.
    pub _farewell: Farewell,
}

pub struct Farewell(Arc<dyn Device>);

impl Drop for Farewell {
    fn drop(&mut self) {
        self.0.await_unmapping();
    }
}

/// What a runtime is made from.
pub struct Parts {
    pub network: Box<dyn Network>,
    pub watch: Watch,
    pub identity: String,
    pub shared: SharedMemory,
    pub device: Arc<dyn Device>,
    pub monitor: Monitor,
    pub timeout: Duration,
}

impl Runtime {
    /// That of a rank which shares nothing with others.
    pub fn new(
        Parts { network, watch, identity, shared, device, monitor, timeout }: Parts,
    ) -> Self {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let lookout =
            Arc::new(Lookout::new(shared.wiring.rank, monitor.0.clone(), shared.slots.clone()));
        let scanning = lookout.clone();
        watch.look_out_with(Box::new(move || scanning.scan()));
        Self {
            network,
            watch,
            lookout,
            identity,
            shared,
            _farewell: Farewell(device.clone()),
            device,
            monitor,
            serial: SERIAL.fetch_add(1, Ordering::Relaxed),
            timeout,
            sharers: 1,
            launches: Mutex::default(),
            last_error: Mutex::default(),
            failure_hook: OnceLock::new(),
        }
    }

    /// Tells the simulator where the application has made the call that is starting.
    #[track_caller]
    pub fn note_call(&self) {
        self.device.note_call(std::panic::Location::caller());
    }

    pub fn rank(&self) -> usize {
        self.shared.wiring.rank
    }

    pub fn world_size(&self) -> usize {
        self.shared.wiring.layout.senders as usize
    }

    /// Runs `hook` before a launch's error is returned, and on a thread of its own when a peer's
    /// failure becomes known. It must not keep the runtime alive.
    #[allow(dead_code)]
    pub fn on_failure(&self, hook: impl Fn() + Send + Sync + 'static) {
        self.watch.on_failure(self.failure_hook.get_or_init(|| Arc::new(hook)).clone());
    }

    /// Keeps the error for `inspect`, and runs the hook.
    pub fn report_failure(&self, error: &Error) {
        *self.last_error.lock().unwrap_or_else(PoisonError::into_inner) =
            Some(LaunchError::of(error));
        if let Some(hook) = self.failure_hook.get() {
            hook();
        }
    }

    pub fn last_error(&self) -> Option<LaunchError> {
        self.last_error.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn launches(&self) -> MutexGuard<'_, LaunchSlots> {
        self.launches.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
