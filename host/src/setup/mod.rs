//! From a job and its settings to a communicator.

mod connect;
mod choose_paths;
mod bootstrapped;
mod shrink;

pub use choose_paths::FabricContext;
pub(crate) use shrink::Origin;

use crate::communicator::Communicator;
use crate::monitor::Monitor;
use crate::status::dump_set_up;
use gin_base::backend::Device;
use gin_base::config::{Config, Transport};
use gin_base::error::Result;
use gin_base::job::Job;
use gin_proxy::Fabric;
use bootstrapped::Bootstrapped;
use std::sync::Arc;

/// A communicator that is not connected yet. [`Communicator::connect`] is the short form, for
/// programs that need no [`Monitor`] while they connect.
pub struct Setup {
    job: Job,
    config: Config,
    monitor: Monitor,
    device: Option<Arc<dyn Device>>,
}

impl Communicator {
    /// Collective: joins `job`. See [`Setup::connect`].
    pub fn connect(job: &Job, config: &Config) -> Result<Self> {
        Setup::new(job, config).connect()
    }
}

impl Setup {
    /// Does nothing yet that can fail or block.
    pub fn new(job: &Job, config: &Config) -> Self {
        Self { job: job.clone(), config: config.clone(), monitor: Monitor::default(), device: None }
    }

    /// The monitor of the communicator to be.
    pub fn monitor(&self) -> Monitor {
        self.monitor.clone()
    }

    /// Collective: meets the other ranks, chooses a path to each, connects and starts the proxy. If
    /// any rank fails or disagrees, all get an error that says why.
    pub fn connect(self) -> Result<Communicator> {
        let job = self.job.clone();
        let config = self.config.clone();
        let monitor = self.monitor();
        self.connect_without_dump().inspect_err(|error| dump_set_up(&job, &config, &monitor, error))
    }

    fn connect_without_dump(self) -> Result<Communicator> {
        let mut bootstrapped = Bootstrapped::new(self)?;
        let planned = bootstrapped.choose_paths()?;
        if let Ok(plan) = &planned {
            bootstrapped.fence_mappers(&plan.paths);
        }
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
