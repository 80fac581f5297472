//! Which cores a rank's proxy threads run on.

use super::locality::GpuLocality;
use crate::config::{Config, ProxyCpus};
use crate::error::{Result, fail};
use crate::logging;
use gin_proxy::{Proxy, Transport};
use rustix::thread::{CpuSet, sched_getaffinity};

/// The cores chosen for each of a rank's proxy threads.
pub struct Pinning {
    /// By proxy thread: the cores that it may run on. It is empty if the threads are not pinned.
    pub(super) cpus: Vec<Vec<usize>>,
    /// The user named the cores, so not getting them is an error.
    required: bool,
}

impl Pinning {
    /// Chooses the cores for the rank at `local_rank` among the `local_ranks` of its real node. Pretend
    /// nodes do not count here.
    pub fn plan(
        config: &Config,
        gpu: Option<&GpuLocality>,
        local_rank: usize,
        local_ranks: usize,
    ) -> Self {
        let mask = sched_getaffinity(Some(rustix::process::getpid())).unwrap_or_default();
        Self::within(&mask, config, gpu, local_rank, local_ranks)
    }

    /// As `plan`, for a process whose affinity is `mask`.
    pub(super) fn within(
        mask: &CpuSet,
        config: &Config,
        gpu: Option<&GpuLocality>,
        local_rank: usize,
        local_ranks: usize,
    ) -> Self {
        let threads = config.proxy_threads.min(config.contexts);
        let threads_on_host = threads * local_ranks.max(local_rank + 1);
        let cpus = match &config.proxy_cpus {
            ProxyCpus::Unpinned => Vec::new(),
            // One core for each thread, because the scheduler does not balance threads over isolated cores.
            ProxyCpus::List(cpus) if cpus.len() >= threads_on_host => {
                cpus[local_rank * threads..][..threads].iter().map(|&cpu| vec![cpu]).collect()
            }
            ProxyCpus::List(cpus) => vec![cpus.clone(); threads],
            ProxyCpus::Near => {
                let mut near = gpu.map(GpuLocality::cpus).unwrap_or_default();
                near.retain(|&cpu| mask.is_set(cpu));
                // Every rank of the host may choose these same cores, and other jobs' ranks too.
                if near.len() >= threads_on_host.max(2) { vec![near; threads] } else { Vec::new() }
            }
        };
        Self { cpus, required: matches!(config.proxy_cpus, ProxyCpus::List(_)) }
    }

    /// Pins the rank's proxy thread number `thread`.
    pub fn apply<T: Transport + Send + 'static>(
        &self,
        proxy: &Proxy<T>,
        thread: usize,
    ) -> Result<()> {
        let Some(cpus) = self.cpus.get(thread) else { return Ok(()) };
        match proxy.pin(cpus) {
            Ok(()) => {
                tracing::info!(target: logging::TARGET, "proxy thread {thread} runs on cores {cpus:?}")
            }
            Err(error) if self.required => fail!(InvalidInput, "GIN_PROXY_CPUS: {error}"),
            Err(error) => {
                tracing::info!(target: logging::TARGET, "proxy thread {thread} is not pinned: {error}")
            }
        }
        Ok(())
    }
}
