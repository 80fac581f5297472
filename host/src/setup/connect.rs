//! Connecting a fabric, sharing the signal tables over it, and starting the proxies.

use super::choose_paths::PathPlan;
use super::bootstrapped::Bootstrapped;
use super::{Origin, Setup};
use crate::bootstrap::MessageList;
use crate::communicator::Communicator;
use crate::network::paths::PathChoice;
use crate::network::{Control, ProxyNetwork, Step};
use crate::runtime::Placement;
use crate::runtime::shared::{SharedMemory, Wiring};
use crate::runtime::{self, Runtime};
use gin_base::config::Transport;
use gin_base::error::{Error, Result, fail};
use gin_base::logging::warn;
use gin_base::topology::Pinning;
use gin_device::abi::SignalLayout;
use gin_proxy::{
    Allgather, Allocation, Dispatcher, Engine, Fabric, Idle, Memory, Offer, Proxy, Settings,
    TraceFile, Usage, mailbox_bytes,
};
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, Once};

/// A fabric whose transports are connected.
struct Connected<F: Fabric> {
    plan: PathPlan<F>,
    allgather: Mutex<Allgather<F::Transport>>,
    /// One for each proxy thread.
    transports: Vec<F::Transport>,
    layout: SignalLayout,
}

type Region<F> = <<F as Fabric>::Transport as gin_proxy::Transport>::Region;

impl Bootstrapped {
    pub fn connect<F: Fabric>(mut self, plan: Result<PathPlan<F>>) -> Result<Communicator> {
        let Connected { plan: PathPlan { mut paths, fabric }, allgather, transports, layout } =
            self.connect_transports(plan)?;
        // From here on the fabric carries everything.
        let Setup { config, monitor, .. } = &self.setup;
        let rank = self.rank();
        let control: &dyn Control = &allgather;
        let direct_signals = self.share_direct_signals(control, &fabric, layout, &mut paths)?;
        let (((signals, offer), trace), peers) = control.share(
            Step::Connect,
            self.offer_signals(&fabric, layout).and_then(|own| Ok((own, self.open_trace()?))),
            |((signals, offer), _)| (signals.memory(), offer.key.clone()),
        )?;
        let (signal_memory, keys): (Vec<_>, Vec<_>) = peers.into_iter().unzip();
        let started = fabric.attach(&offer.held, &keys).map_err(Error::from).and_then(|region| {
            let wiring =
                Wiring { rank, layout, signals, direct_signals, teams: self.nodes.teams(rank) };
            let shared = SharedMemory::new(&*self.device, config, wiring)?;
            monitor.0.attach(&shared.board);
            let proxies =
                self.start_proxies::<F>(transports, &shared, region, &signal_memory, trace)?;
            Ok((proxies, shared, self.device.open_queue()?))
        });
        let (proxies, shared, queue) = control.confirm(Step::Connect, started)?;

        log_paths(rank, &paths);
        if let Some(peer) = paths
            .iter()
            .position(|choice| choice.path == Transport::Shm)
            .filter(|_| config.transport == Transport::Auto)
        {
            warn(format_args!(
                "rank {rank} reaches rank {peer} through the proxy, which is slower: {}",
                paths[peer].why
            ));
        }
        let placement = Placement {
            host: self.locations[rank].host.clone(),
            backend: config.backend,
            device: self.device.name(),
            paths: paths.iter().map(|choice| choice.path).collect(),
            node: self.nodes.node(rank),
            local_rank: self.nodes.local_rank(rank),
            former_ranks: (0..self.world()).collect(),
            nics: (0..config.contexts).filter_map(|context| fabric.nic(context)).collect(),
            signal_memory: signal_memory[rank],
        };
        let network = Box::new(ProxyNetwork {
            proxies,
            control: allgather,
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
        let origin = Origin {
            config: config.clone(),
            token: self.setup.job.token.clone(),
            address: self.address,
        };
        let parts = runtime::Parts {
            network,
            watch: self.watch,
            identity: self.identity,
            shared,
            device: self.device.clone(),
            monitor: monitor.clone(),
            timeout: config.timeout,
        };
        let runtime = Runtime {
            sharers: self.devices.iter().filter(|&device| *device == self.devices[rank]).count(),
            ..Runtime::new(parts)
        };
        Ok(Communicator::new(runtime, queue, placement, Box::new(origin))
            .listed(config.dump_dir.as_deref()))
    }

    /// Each node has a file, which its first rank empties. The next exchange keeps the others behind that.
    fn open_trace(&self) -> Result<Option<PathBuf>> {
        let Some(mut path) = self.setup.config.trace.clone() else { return Ok(None) };
        if !self.real_nodes.is_single() {
            path.set_extension(format!("node{}.json", self.real_nodes.node(self.rank())));
        }
        if self.local_rank() == 0 {
            TraceFile::create_once(&path)?;
        }
        Ok(Some(path))
    }

    /// The contexts of each proxy thread. The last context is the host's.
    fn shares(&self) -> Vec<Vec<usize>> {
        let contexts = self.setup.config.contexts;
        let threads = self.setup.config.proxy_threads.min(contexts);
        (0..threads).map(|thread| (thread..=contexts).step_by(threads).collect()).collect()
    }

    fn connect_transports<F: Fabric>(&mut self, plan: Result<PathPlan<F>>) -> Result<Connected<F>> {
        let rank = self.rank();
        let world = self.world();
        let shares = self.shares();
        let opened = plan.and_then(|plan| {
            // The allgather's transport comes first.
            let open = [vec![0]]
                .into_iter()
                .chain(shares.clone())
                .map(|contexts| plan.fabric.open(&contexts));
            let (transports, addresses): (Vec<_>, Vec<_>) = open.collect::<Result<_, _>>()?;
            let mailbox = Arc::new(Allocation::host(mailbox_bytes(world), None)?);
            let offer = plan.fabric.offer(&mailbox, Usage::Signals)?;
            Ok((plan, transports, addresses, mailbox, offer))
        });
        let ((plan, mut transports, _, mailbox, offer), peers) =
            self.rendezvous.exchange(opened, |(plan, _, addresses, _, offer), peer| {
                let addresses = MessageList(addresses.iter().map(|each| each[peer].clone()).collect());
                (addresses, offer.key.clone(), plan.fabric.signals_by_cpu())
            })?;
        let connected = transports.iter_mut().enumerate().try_for_each(|(index, transport)| {
            let theirs: Vec<_> =
                peers.iter().map(|peer| peer.0.0.get(index).cloned().unwrap_or_default()).collect();
            plan.fabric.connect(transport, &theirs)
        });
        if let Err(error) = &connected {
            self.watch.abort_set_up(error);
        }
        let keys: Vec<_> = peers.iter().map(|peer| peer.1.clone()).collect();
        let attached = connected.and_then(|()| plan.fabric.attach(&offer.held, &keys));
        let (region, _) = self.rendezvous.exchange(attached.map_err(Error::from), |_, _| ())?;

        let Setup { config, monitor, .. } = &self.setup;
        let own = Allgather::new(
            transports.remove(0),
            (mailbox, region),
            (rank, world),
            config.timeout,
            monitor.0.clone(),
        );
        let words =
            if peers.iter().all(|peer| peer.2) { shares.len() } else { config.contexts + 1 };
        let layout = SignalLayout::of_communicator(config.signals, world, words);
        Ok(Connected { plan, allgather: Mutex::new(own), transports, layout })
    }

    /// Collective. Maps each direct peer's table. A pair for which that fails goes through the proxy.
    fn share_direct_signals<F: Fabric>(
        &self,
        control: &dyn Control,
        fabric: &F,
        layout: SignalLayout,
        paths: &mut [PathChoice],
    ) -> Result<Vec<Option<Arc<Allocation>>>> {
        let rank = self.rank();
        let wanted = self.setup.config.transport;
        // A rank that has direct peers is one of them, so every rank decides this alike.
        if paths[rank].path != Transport::Direct {
            return Ok(vec![None; self.world()]);
        }
        let table = self.device.allocate(layout.cells() as u64 * 8, Memory::Device, true);
        let offered = table.and_then(|table| Ok(fabric.offer(&Arc::new(table), Usage::Direct)?));
        let (offer, keys) = control.share(Step::Connect, offered, |offer| offer.key.clone())?;
        let mapped = fabric.attach(&offer.held, &keys).map_err(Error::from).map(|region| {
            let is_direct = |peer: usize| paths[peer].path == Transport::Direct;
            let tables = Vec::from_iter(
                (0..self.world())
                    .map(|peer| fabric.mapped(&region, peer).filter(|_| is_direct(peer))),
            );
            let missed = Vec::from_iter(
                (0..self.world()).filter(|&peer| is_direct(peer) && tables[peer].is_none()),
            );
            (tables, missed, fabric.why_staged(&region).unwrap_or_default())
        });
        let ((mut tables, ..), ranks) =
            control
                .share(Step::Connect, mapped, |(_, missed, why)| (missed.clone(), why.clone()))?;
        for (mapper, (missed, why)) in ranks.iter().enumerate() {
            for &owner in missed {
                let why = format!("rank {mapper} cannot map the memory of rank {owner}: {why}");
                if wanted == Transport::Direct {
                    fail!(Setup, "the direct path cannot be used: {why}");
                } else if owner < paths.len() && (mapper == rank || owner == rank) {
                    let peer = mapper + owner - rank;
                    (tables[peer], paths[peer]) = (None, PathChoice { path: Transport::Shm, why });
                }
            }
        }
        Ok(tables)
    }

    /// Signals go where the transport would have them, or to host memory if that fails.
    fn offer_signals<F: Fabric>(
        &self,
        fabric: &F,
        layout: SignalLayout,
    ) -> Result<(Arc<Allocation>, Offer<F::Held>)> {
        let offer_in = |memory| {
            let allocation = Arc::new(self.device.allocate(layout.bytes() as u64, memory, true)?);
            let offer = fabric.offer(&allocation, Usage::Signals)?;
            Ok((allocation, offer))
        };
        offer_in(fabric.signal_memory()).or_else(|error: Error| match fabric.signal_memory() {
            Memory::Host => Err(error),
            _ => {
                warn(format_args!("keeping signals in host memory: {error}"));
                offer_in(Memory::Host)
            }
        })
    }

    fn start_proxies<F: Fabric>(
        &self,
        transports: Vec<F::Transport>,
        shared: &SharedMemory,
        signals: Region<F>,
        signal_memory: &[Memory],
        trace: Option<PathBuf>,
    ) -> Result<Vec<Proxy<F::Transport>>> {
        let Setup { config, monitor, .. } = &self.setup;
        let rank = self.rank();
        let [neighbours, _] = self.real_nodes.teams(rank);
        let pinning =
            Pinning::plan(config, self.gpu_locality.as_ref(), self.local_rank(), neighbours.len());
        // With only direct peers it has next to nothing to do, and must not take a core for that.
        let idle = Idle {
            spin: config.proxy_spin && !shared.all_direct(),
            share_cores: self.device.uses_host_cores(),
        };
        let start = |(thread, (transport, contexts))| {
            let settings = Settings {
                rank,
                layout: shared.wiring.layout,
                contexts,
                max_message: config.max_message as u32,
                stall_limit: config.stall_limit(),
            };
            let dispatcher = Dispatcher::new(
                transport,
                settings,
                monitor.0.clone(),
                signals.clone(),
                signal_memory,
            );
            let engine = Engine::new(dispatcher, shared.board.clone(), config.first_ticket);
            let engine = engine.traced(trace.as_deref().map(TraceFile::open).transpose()?);
            let proxy = Proxy::spawn(
                format!("gin-proxy-{rank}.{thread}"),
                engine,
                idle,
                monitor.0.clone(),
            )?;
            pinning.apply(&proxy, thread).map(|()| proxy)
        };
        transports.into_iter().zip(self.shares()).enumerate().map(start).collect()
    }
}

/// One line for each run of ranks that have the same path for the same reason.
fn log_paths(rank: usize, paths: &[PathChoice]) {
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
}
