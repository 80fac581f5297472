//! From a job and its settings to a communicator. Every rank goes through these stages together:
//!
//! | Stage | Does |
//! |---|---|
//! | `bootstrapped` | Finds the other ranks, compares settings, starts the failure detector, opens the device |
//! | `choose_paths` | Chooses direct, shm, verbs or tcp for each peer |
//! | `transports` | Connects the transports, and with them the host's allgather |
//! | `signal_tables` | Allocates and registers the memory of the signals |
//! | `connect` | Starts the proxy threads, and assembles the communicator |
//!
//! A step that can fail on one rank alone does not return its error. It passes that into the next
//! exchange, so that all ranks fail together and with the cause. See [`gin_base::outcome`].

mod bootstrapped;
mod choose_paths;
mod connect;
mod shrink;
mod signal_tables;
mod transports;

pub use choose_paths::FabricContext;
pub(crate) use shrink::SavedSetup;

use crate::communicator::Communicator;
use crate::monitor::Monitor;
use crate::status::dump_set_up;
use bootstrapped::Bootstrapped;
use gin_base::backend::Device;
use gin_base::config::{Config, Transport};
use gin_base::error::Result;
use gin_base::job::Job;
use gin_proxy::Fabric;
use std::net::IpAddr;
use std::sync::Arc;

/// A communicator that is not connected yet. [`Communicator::connect`] is the short form, for
/// programs that need no [`Monitor`] while they connect.
pub struct Setup {
    job: Job,
    config: Config,
    monitor: Monitor,
    /// Stands in for the configured backend.
    device: Option<Arc<dyn Device>>,
    /// Stands in for the choice of an interface, if the job is on several hosts.
    address: Option<IpAddr>,
}

impl Communicator {
    /// Collective: joins `job`. See [`Setup::connect`].
    pub fn connect(job: &Job, config: &Config) -> Result<Self> {
        Setup::new(job, config).connect()
    }
}

impl Setup {
    /// Prepares to connect. Nothing can fail or block before [`connect`](Self::connect).
    pub fn new(job: &Job, config: &Config) -> Self {
        Self {
            job: job.clone(),
            config: config.clone(),
            monitor: Monitor::default(),
            device: None,
            address: None,
        }
    }

    /// The monitor that the communicator will have. It can abort `connect` from another thread.
    pub fn monitor(&self) -> Monitor {
        self.monitor.clone()
    }

    /// Collective: finds the other ranks, chooses a path to each, connects and starts the proxy. If
    /// any rank fails or disagrees, all get an error that says why.
    pub fn connect(self) -> Result<Communicator> {
        let job = self.job.clone();
        let config = self.config.clone();
        let monitor = self.monitor();
        self.connect_without_dump().inspect_err(|error| dump_set_up(&job, &config, &monitor, error))
    }

    fn connect_without_dump(self) -> Result<Communicator> {
        let mut bootstrapped = Bootstrapped::new(self)?;
        let planned = bootstrapped.choose_paths()?.and_then(|plan| {
            bootstrapped.fence_mappers(&plan.paths)?;
            Ok(plan)
        });
        bootstrapped.connect(planned)
    }

    /// Runs kernels on `device` instead of the configured backend.
    #[doc(hidden)]
    pub fn on_device(self, device: Arc<dyn Device>) -> Self {
        Self { device: Some(device), ..self }
    }

    /// Reaches every rank through the proxy, over the caller's own transport.
    #[doc(hidden)]
    pub fn connect_over<F: Fabric>(
        self,
        make: impl FnOnce(FabricContext) -> Result<F>,
    ) -> Result<Communicator> {
        let bootstrapped =
            Bootstrapped::new(Self { config: self.config.transport(Transport::Shm), ..self })?;
        let planned = bootstrapped.plan_over(make);
        bootstrapped.connect(planned)
    }
}
