//! The second stage of set-up: choosing a path to each peer, and making the fabric for those paths.

use super::bootstrapped::Bootstrapped;
use crate::network::paths::{PathChoice, PeerCapabilities, choose};
use gin_base::config::Transport;
use gin_base::error::{Error, ErrorKind, Result, fail};
use gin_base::logging::warn;
use gin_proxy::mixed::{self, Carrier, Mixed, PeerGpu};
use gin_proxy::shm::Shm;
use std::net::Ipv4Addr;

/// The path to each rank, and the fabric that will carry them. Nothing is connected yet.
pub(super) struct PathPlan<F> {
    pub paths: Vec<PathChoice>,
    pub fabric: F,
}

/// What `Setup::connect_over` gives its caller to build a fabric from.
pub struct FabricContext<'a>(&'a Bootstrapped);

impl FabricContext<'_> {
    /// The shm transport.
    pub fn shm(self) -> Result<Shm> {
        let Self(bootstrapped) = self;
        Ok(Shm {
            rank: bootstrapped.rank(),
            world: bootstrapped.world(),
            queue_depth: bootstrapped.setup.config.queue_depth as u32,
            gpu: bootstrapped.device.gpu(),
            inbox: bootstrapped.device.inbox(),
        })
    }
}

/// This rank's open NICs, as the function that adds them to a fabric. That way, the code which passes
/// them on is the same with and without the `verbs` feature.
type OpenNics = Box<dyn FnOnce(Mixed) -> Mixed>;

impl Bootstrapped {
    /// A plan in which the caller's own fabric carries everything.
    pub fn plan_over<F>(
        &self,
        make: impl FnOnce(FabricContext) -> Result<F>,
    ) -> Result<PathPlan<F>> {
        let choice = PathChoice { path: Transport::Shm, why: "it was asked for".into() };
        Ok(PathPlan { paths: vec![choice; self.world()], fabric: make(FabricContext(self))? })
    }

    /// Collective: each pair of ranks swaps capabilities, and both work out the same path.
    ///
    /// All ranks have the outer error. The inner one is this rank's alone, and the caller must share
    /// it in the next exchange.
    pub fn choose_paths(&mut self) -> Result<Result<PathPlan<Mixed>>> {
        let nics = self.open_nics_if_useful();
        let ours = self.capabilities(&nics);
        let (ours, theirs) = self.rendezvous.exchange(ours, |ours, peer| ours[peer].clone())?;
        Ok(self.plan(&ours, &theirs, nics))
    }

    /// The error says why this rank does without RDMA.
    fn open_nics_if_useful(&self) -> Result<OpenNics> {
        let config = &self.setup.config;
        match config.transport {
            Transport::Verbs => self.open_nics(),
            Transport::Auto if config.ib_disable => {
                fail!(Setup, "RDMA is switched off ({})", config.source_of("GIN_IB_DISABLE"))
            }
            Transport::Auto if !self.nodes.is_single() => self.open_nics(),
            _ => fail!(Setup, "RDMA is not needed"),
        }
    }

    /// What this rank can do towards each peer. It fails if verbs was asked for and cannot be had.
    fn capabilities(&self, nics: &Result<OpenNics>) -> Result<Vec<PeerCapabilities>> {
        let verbs = match nics {
            Ok(_) => Ok(()),
            Err(error) if self.setup.config.transport == Transport::Verbs => {
                return Err(error.clone());
            }
            Err(error) => Err(error.to_string()),
        };
        let mut capabilities = Vec::with_capacity(self.world());
        for peer in 0..self.world() {
            let direct = if self.shares_node_with(peer) {
                self.device.reach(&self.devices[peer])
            } else {
                Err(String::new()) // No reason is needed, since `choose` does not look at this.
            };
            capabilities.push(PeerCapabilities { direct, verbs: verbs.clone() });
        }
        Ok(capabilities)
    }

    fn shares_node_with(&self, peer: usize) -> bool {
        self.nodes.node(peer) == self.nodes.node(self.rank())
    }

    /// `ours` and `theirs` are by peer: this rank's capabilities towards it, and its towards this rank.
    fn plan(
        &self,
        ours: &[PeerCapabilities],
        theirs: &[PeerCapabilities],
        nics: Result<OpenNics>,
    ) -> Result<PathPlan<Mixed>> {
        let wanted = self.setup.config.transport;
        let mut paths = Vec::with_capacity(self.world());
        for peer in 0..self.world() {
            let ends = [(self.rank(), &ours[peer]), (peer, &theirs[peer])];
            let choice = choose(wanted, self.shares_node_with(peer), ends);
            paths.push(choice.map_err(|why| Error::new(ErrorKind::InvalidInput, why))?);
        }
        if wanted == Transport::Auto {
            self.fall_back_to_tcp(&paths)?;
        }
        let options = self.fabric_options(&paths);
        let uses_verbs = options.carriers.contains(&Carrier::Verbs);
        let mut fabric = Mixed::new(options, self.device.gpu());
        if uses_verbs {
            let add_nics = nics?;
            fabric = add_nics(fabric);
        }
        Ok(PathPlan { paths, fabric })
    }

    /// Warns if `auto` has chosen tcp for some peer, or fails if the settings forbid that.
    fn fall_back_to_tcp(&self, paths: &[PathChoice]) -> Result<()> {
        let rank = self.rank();
        let tcp_peers = || (0..paths.len()).filter(|&peer| paths[peer].path == Transport::Tcp);
        if !self.setup.config.allow_fallback
            && let Some(peer) = tcp_peers().next()
        {
            fail!(
                Setup,
                "rank {rank} would fall back to tcp for rank {peer}, which GIN_ALLOW_FALLBACK forbids: {}",
                paths[peer].why
            );
        }
        // Pretend nodes on one host are expected to do without RDMA.
        if let Some(peer) = self.first_remote_tcp_peer(paths) {
            warn(format_args!(
                "rank {rank} falls back to tcp, which is slower, for {} of its peers, such as rank {peer}: {}",
                tcp_peers().count(),
                paths[peer].why
            ));
        }
        Ok(())
    }

    /// The first peer that is reached over tcp and is really on another node.
    fn first_remote_tcp_peer(&self, paths: &[PathChoice]) -> Option<usize> {
        let own_node = self.real_nodes.node(self.rank());
        (0..paths.len()).find(|&peer| {
            paths[peer].path == Transport::Tcp && self.real_nodes.node(peer) != own_node
        })
    }

    fn fabric_options(&self, paths: &[PathChoice]) -> mixed::Options {
        let config = &self.setup.config;
        let rank = self.rank();
        let carrier = |choice: &PathChoice| match choice.path {
            Transport::Verbs => Carrier::Verbs,
            Transport::Tcp => Carrier::Tcp,
            _ => Carrier::Shm,
        };
        let peer_gpu = |peer: usize| match paths[peer].path {
            _ if self.devices[peer] == self.devices[rank] => PeerGpu::Same,
            Transport::Direct => PeerGpu::WithAtomics,
            _ => PeerGpu::WithoutAtomics,
        };
        let tcp_leaves_host = self.first_remote_tcp_peer(paths).is_some();
        mixed::Options {
            rank,
            carriers: paths.iter().map(carrier).collect(),
            same_process: (0..self.world()).map(|peer| self.shares_process_with(peer)).collect(),
            peer_gpus: (0..self.world()).map(peer_gpu).collect(),
            inbox: self.device.inbox(),
            queue_depth: config.queue_depth as u32,
            address: if tcp_leaves_host { self.address } else { Ipv4Addr::LOCALHOST.into() },
            sockets: config.tcp_sockets,
            timeout: config.timeout,
            health: self.setup.monitor.0.clone(),
        }
    }

    #[cfg(feature = "verbs")]
    fn open_nics(&self) -> Result<OpenNics> {
        let options = crate::network::verbs_options::verbs_options(
            &self.setup.config,
            (self.rank(), self.world()),
            self.local_rank(),
            self.gpu_locality.as_ref(),
            self.setup.monitor.0.clone(),
        );
        let verbs = gin_proxy::verbs::Verbs::new(options, self.device.gpu())?;
        Ok(Box::new(|fabric| fabric.with_verbs(verbs)))
    }

    #[cfg(not(feature = "verbs"))]
    fn open_nics(&self) -> Result<OpenNics> {
        fail!(
            InvalidInput,
            "the verbs transport was not compiled in; build with `--features verbs`"
        )
    }
}
