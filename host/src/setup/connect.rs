//! The last stage of set-up: starting the proxy threads, and assembling the communicator.

use super::bootstrapped::Bootstrapped;
use super::choose_paths::PathPlan;
use super::transports::Connected;
use super::{SavedSetup, Setup};
use crate::communicator::Communicator;
use crate::network::paths::PathChoice;
use crate::network::registration::{Region, share_keys};
use crate::network::{Control, ProxyNetwork, Step};
use crate::runtime::shared::{SharedMemory, Wiring};
use crate::runtime::{self, Placement, Runtime};
use gin_base::config::Transport;
use gin_base::error::Result;
use gin_base::logging::warn;
use gin_base::topology::Pinning;
use gin_proxy::{Allocation, Dispatcher, Engine, Fabric, Idle, Memory, Proxy, Settings, TraceFile};
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::sync::atomic::AtomicBool;

impl Bootstrapped {
    /// Collective: runs the remaining stages. If `plan` is an error on any rank, all get that.
    pub fn connect<F: Fabric>(mut self, plan: Result<PathPlan<F>>) -> Result<Communicator> {
        let Connected { plan: PathPlan { mut paths, fabric }, allgather, transports, layout } =
            self.connect_transports(plan)?;
        let Setup { config, monitor, .. } = &self.setup;
        let rank = self.rank();
        let control: &dyn Control = &allgather;

        let direct_signals = self.map_direct_signal_tables(control, &fabric, layout, &mut paths)?;
        let trace = self.trace_path();
        let own = self.offer_signal_table(&fabric, layout).and_then(|own| {
            self.create_trace_file(trace.as_deref())?;
            Ok(own)
        });
        let (registration, signal_memory) =
            share_keys(control, Step::Connect, own, Allocation::memory)?;

        let start = || {
            self.check_thread_ranks(&paths)?;
            let region = registration.attach(&fabric)?;
            let signals = registration.own.allocation.clone();
            let wiring =
                Wiring { rank, layout, signals, direct_signals, teams: self.nodes.teams(rank) };
            let shared = SharedMemory::new(&*self.device, config, wiring)?;
            monitor.0.attach(&shared.control_block);
            let trace = trace.as_deref();
            let proxies =
                self.start_proxies::<F>(transports, &shared, region, &signal_memory, trace)?;
            Ok((proxies, shared, self.device.open_queue()?))
        };
        let (proxies, shared, queue) = control.confirm(Step::Connect, start())?;

        self.report_paths(&paths);
        let placement = self.placement(&fabric, &paths, signal_memory[rank]);
        let network = Box::new(ProxyNetwork {
            proxies,
            control: allgather.into_inner().ok().into(),
            fabric,
            timeout: config.timeout,
            monitor: monitor.clone(),
            allow_fallback: config.allow_fallback,
            warned_of_staging: Once::new(),
            proxies_copy: placement
                .paths
                .iter()
                .any(|path| matches!(path, Transport::Shm | Transport::Tcp)),
            uses_inbox: AtomicBool::new(false),
        });
        let saved = SavedSetup {
            config: config.clone(),
            token: self.setup.job.token.clone(),
            address: self.address,
        };
        let parts = runtime::Parts {
            network,
            failures: self.detector.into_handler(),
            identity: self.identity,
            shared,
            device: self.device.clone(),
            sharers: self.devices.iter().filter(|&device| *device == self.devices[rank]).count(),
            timeout: config.timeout,
        };
        let runtime = Runtime::new(parts);
        Ok(Communicator::new(runtime, queue, placement, Box::new(saved))?
            .listed(config.dump_dir.as_deref()))
    }

    /// Fails if the ranks that share this process and its device could not all have a kernel waiting.
    fn check_thread_ranks(&self, paths: &[PathChoice]) -> Result<()> {
        let rank = self.rank();
        let shares_both = |&peer: &usize| {
            self.devices[peer] == self.devices[rank]
                && self.locations[peer].process == self.locations[rank].process
        };
        let ranks = (0..self.world()).filter(shares_both).count();
        let uses_inbox =
            paths.iter().any(|choice| matches!(choice.path, Transport::Shm | Transport::Tcp));
        self.device.check_thread_ranks(ranks, uses_inbox)
    }

    fn placement(
        &self,
        fabric: &impl Fabric,
        paths: &[PathChoice],
        signal_memory: Memory,
    ) -> Placement {
        let config = &self.setup.config;
        let rank = self.rank();
        Placement {
            host: self.locations[rank].host.clone(),
            backend: config.backend,
            device: self.device.name(),
            paths: paths.iter().map(|choice| choice.path).collect(),
            node: self.nodes.node(rank),
            local_rank: self.nodes.local_rank(rank),
            former_ranks: (0..self.world()).collect(),
            nics: (0..config.contexts).filter_map(|context| fabric.nic(context)).collect(),
            signal_memory,
        }
    }

    /// The file for the timeline, if one was asked for. The ranks of a node share one.
    fn trace_path(&self) -> Option<PathBuf> {
        let mut path = self.setup.config.trace.clone()?;
        if !self.real_nodes.is_single() {
            path.set_extension(format!("node{}.json", self.real_nodes.node(self.rank())));
        }
        Some(path)
    }

    /// A node's first rank empties the file. There must be an exchange before the others open it.
    fn create_trace_file(&self, path: Option<&Path>) -> Result<()> {
        if let Some(path) = path
            && self.local_rank() == 0
        {
            TraceFile::create_once(path)?;
        }
        Ok(())
    }

    /// Starts a thread for each of `transports`. `signal_memory` says where each rank's signals are.
    fn start_proxies<F: Fabric>(
        &self,
        transports: Vec<F::Transport>,
        shared: &SharedMemory,
        signals: Region<F>,
        signal_memory: &[Memory],
        trace: Option<&Path>,
    ) -> Result<Vec<Proxy<F::Transport>>> {
        let Setup { config, monitor, .. } = &self.setup;
        let rank = self.rank();
        let [local_ranks, _] = self.real_nodes.teams(rank);
        let pinning =
            Pinning::plan(config, self.gpu_locality.as_ref(), self.local_rank(), local_ranks.len());
        if !shared.all_direct() {
            monitor.0.activity.start_using_rings();
        }
        let idle = Idle {
            // With only direct peers a proxy has next to nothing to do, and must not take a core.
            spin: config.proxy_spin && !shared.all_direct(),
            share_cores: self.device.uses_host_cores(),
        };

        let mut proxies = Vec::new();
        for (transport, contexts) in transports.into_iter().zip(self.contexts_by_thread()) {
            let thread = proxies.len();
            let settings = Settings {
                rank,
                layout: shared.wiring.layout,
                contexts,
                max_message: config.max_message as u32,
                stall_limit: config.stall_limit(),
            };
            let health = monitor.0.clone();
            let dispatcher = Dispatcher::new(
                transport,
                settings,
                health.clone(),
                signals.clone(),
                signal_memory,
            );
            let engine = Engine::new(dispatcher, shared.control_block.clone(), config.first_ticket);
            let engine = engine.traced(trace.map(TraceFile::open).transpose()?);
            let proxy = Proxy::spawn(format!("gin-proxy-{rank}.{thread}"), engine, idle, health)?;
            pinning.apply(&proxy, thread)?;
            proxies.push(proxy);
        }
        Ok(proxies)
    }

    /// Logs the paths, and warns if `auto` has had to take shm instead of direct.
    fn report_paths(&self, paths: &[PathChoice]) {
        let rank = self.rank();
        // One line for each run of ranks that have the same path for the same reason.
        let mut first = 0;
        for run in paths.chunk_by(PartialEq::eq) {
            let PathChoice { path, why } = &run[0];
            let last = first + run.len() - 1;
            let peers = if first == last {
                format!("rank {first}")
            } else {
                format!("each of ranks {first} to {last}")
            };
            tracing::info!(rank, "the path to {peers} is {path}: {why}");
            first = last + 1;
        }
        if self.setup.config.transport == Transport::Auto
            && let Some(peer) = paths.iter().position(|choice| choice.path == Transport::Shm)
        {
            warn(format_args!(
                "rank {rank} reaches rank {peer} through the proxy, which is slower: {}",
                paths[peer].why
            ));
        }
    }
}
