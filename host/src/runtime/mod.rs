//! The state that a communicator shares with its streams, launches and graphs.

mod errors;
mod fault_poller;
mod goodbye;
mod hang;
mod launch_tracker;
mod placement;
pub mod released_handles;
pub mod shared;
mod shutdown;
pub mod slots;

pub use errors::LastError;
pub use fault_poller::error_of_record;
pub use goodbye::Goodbye;
pub use placement::Placement;
pub(crate) use shutdown::ExplicitDrop;

use crate::failure::FailureHandler;
use crate::monitor::Monitor;
use crate::network::Network;
use fault_poller::FaultPoller;
use gin_base::backend::Device;
use launch_tracker::LaunchTracker;
use shared::SharedMemory;
use slots::SlotTable;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

/// All that one rank of a communicator needs to run kernels. Its streams, launches and graphs hold it
/// too, so it lives until the last of them has gone. `shutdown.rs` says what happens then.
pub struct Runtime {
    /// The transports and their proxy threads.
    pub network: ExplicitDrop<Box<dyn Network>>,
    /// Decides which ranks have failed, and who is to blame.
    pub failures: ExplicitDrop<Arc<FailureHandler>>,
    pub(crate) fault_poller: ExplicitDrop<Arc<FaultPoller>>,
    /// Keeps the proxy threads awake while kernels run.
    pub(crate) launch_tracker: ExplicitDrop<LaunchTracker>,
    /// The same on all ranks of this communicator, and on no others.
    pub identity: String,
    /// The memory that kernels share with the proxy and the host.
    pub shared: ExplicitDrop<SharedMemory>,
    /// What runs the kernels.
    pub device: Arc<dyn Device>,
    /// The communicator's monitor.
    pub monitor: Monitor,
    /// Tells this process's communicators apart.
    pub serial: u64,
    /// The deadline of each wait.
    pub timeout: Duration,
    /// How many ranks, this one included, run their kernels on the device.
    pub sharers: usize,
    launches: ExplicitDrop<Mutex<SlotTable>>,
    last_error: Mutex<Option<LastError>>,
    error_hook: OnceLock<Arc<dyn Fn() + Send + Sync>>,
    /// Set once the other ranks have been told that this one has left.
    has_left: Arc<OnceLock<()>>,
}

/// What set-up makes a [`Runtime`] from. The fields become those of the same names.
pub struct Parts {
    /// The transports and their proxy threads.
    pub network: Box<dyn Network>,
    /// The failure handler, whose `Health` also becomes the monitor.
    pub failures: Arc<FailureHandler>,
    /// The same on all ranks of the communicator, and on no others.
    pub identity: String,
    /// The memory that kernels share with the proxy and the host.
    pub shared: SharedMemory,
    /// What runs the kernels.
    pub device: Arc<dyn Device>,
    /// The deadline of each wait.
    pub timeout: Duration,
    /// How many ranks, this one included, run their kernels on the device.
    pub sharers: usize,
}

impl Runtime {
    /// Assembles a runtime, and has the failure handler poll its kernels' fault records.
    pub fn new(parts: Parts) -> Self {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let Parts { network, failures, identity, shared, device, timeout, sharers } = parts;
        let fault_poller = Arc::new(FaultPoller::new(failures.rank(), shared.slots.clone()));
        let source = fault_poller.clone();
        failures.set_fault_source(Box::new(move || source.poll()));
        Self {
            network: ExplicitDrop::new(network),
            monitor: Monitor(failures.health().clone()),
            launch_tracker: ExplicitDrop::new(LaunchTracker::new(
                failures.health().activity.clone(),
            )),
            failures: ExplicitDrop::new(failures),
            fault_poller: ExplicitDrop::new(fault_poller),
            identity,
            shared: ExplicitDrop::new(shared),
            device,
            serial: SERIAL.fetch_add(1, Ordering::Relaxed),
            timeout,
            sharers,
            launches: ExplicitDrop::new(Mutex::default()),
            last_error: Mutex::default(),
            error_hook: OnceLock::new(),
            has_left: Arc::default(),
        }
    }

    /// Tells the simulator where the application has made the call that is starting.
    #[track_caller]
    pub fn note_call(&self) {
        self.device.note_call(std::panic::Location::caller());
    }

    /// This rank.
    pub fn rank(&self) -> usize {
        self.shared.wiring.rank
    }

    /// The number of ranks.
    pub fn world_size(&self) -> usize {
        self.shared.wiring.layout.senders as usize
    }

    /// Which launch slots are taken.
    pub fn launches(&self) -> MutexGuard<'_, SlotTable> {
        self.launches.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
