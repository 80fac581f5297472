//! Choosing a path to each peer, and making the fabric that carries them.

use super::bootstrapped::Bootstrapped;
use crate::network::paths::{PeerCapabilities, PathChoice, choose};
use gin_base::config::Transport;
use gin_base::error::{Error, ErrorKind, Result, fail};
use gin_base::logging::warn;
use gin_proxy::mixed::{self, Carrier, Mixed, PeerGpu};
use gin_proxy::shm::Shm;
use std::net::Ipv4Addr;

/// A path for each rank, and what carries them.
pub(super) struct PathPlan<F> {
    pub paths: Vec<PathChoice>,
    pub fabric: F,
}

/// What a transport is made from.
pub struct FabricContext<'a>(&'a Bootstrapped);

impl FabricContext<'_> {
    /// The shm transport.
    pub fn shm(self) -> Result<Shm> {
        let Self(bootstrapped) = self;
        let queue_depth = bootstrapped.setup.config.queue_depth as u32;
        Ok(Shm {
            rank: bootstrapped.rank(),
            world: bootstrapped.world(),
            queue_depth,
            gpu: bootstrapped.device.gpu(),
            inbox: bootstrapped.device.inbox(),
        })
    }
}

/// Gives a fabric this rank's NICs.
type Nics = Box<dyn FnOnce(Mixed) -> Mixed>;

impl Bootstrapped {
    pub fn plan_over<F>(&self, make: impl FnOnce(FabricContext) -> Result<F>) -> Result<PathPlan<F>> {
        let choice = PathChoice { path: Transport::Shm, why: "it was asked for".into() };
        Ok(PathPlan { paths: vec![choice; self.world()], fabric: make(FabricContext(self))? })
    }

    /// Collective. The inner error is this rank's alone, which the others have yet to be told.
    pub fn choose_paths(&mut self) -> Result<Result<PathPlan<Mixed>>> {
        let rank = self.rank();
        let wanted = self.setup.config.transport;
        let nics = match wanted {
            Transport::Verbs => Ok(self.open_nics()),
            Transport::Auto if self.setup.config.ib_disable => Err(format!(
                "RDMA is switched off ({})",
                self.setup.config.source_of("GIN_IB_DISABLE")
            )),
            Transport::Auto if !self.nodes.is_single() => Ok(self.open_nics()),
            _ => Err("RDMA is not needed".into()),
        };
        let nics = nics.unwrap_or_else(|why| fail!(Setup, "{why}"));
        let same_node: Vec<_> =
            (0..self.world()).map(|peer| self.nodes.node(peer) == self.nodes.node(rank)).collect();
        let abilities = |peer: usize| PeerCapabilities {
            direct: if same_node[peer] {
                self.device.reach(&self.devices[peer])
            } else {
                Err(String::new())
            },
            verbs: nics.as_ref().map(drop).map_err(Error::to_string),
        };
        let mine = match &nics {
            Err(error) if wanted == Transport::Verbs => Err(error.clone()),
            _ => Ok(Vec::from_iter((0..self.world()).map(abilities))),
        };
        let (mine, theirs) = self.rendezvous.exchange(mine, |mine, peer| mine[peer].clone())?;
        let choice = |peer: usize| {
            choose(wanted, same_node[peer], [(rank, &mine[peer]), (peer, &theirs[peer])])
                .map_err(|why| Error::new(ErrorKind::InvalidInput, why))
        };
        Ok((0..self.world())
            .map(choice)
            .collect::<Result<_>>()
            .and_then(|paths| self.plan(paths, nics)))
    }

    fn plan(&self, paths: Vec<PathChoice>, nics: Result<Nics>) -> Result<PathPlan<Mixed>> {
        let config = &self.setup.config;
        let rank = self.rank();
        let by_tcp = |peer: &usize| paths[*peer].path == Transport::Tcp;
        let is_remote = |peer: &usize| self.real_nodes.node(*peer) != self.real_nodes.node(rank);
        let tcp_peers = Vec::from_iter((0..self.world()).filter(by_tcp));
        let remote_tcp_peer = tcp_peers.iter().copied().find(is_remote);
        if config.transport == Transport::Auto {
            if let Some(&peer) = tcp_peers.first().filter(|_| !config.allow_fallback) {
                fail!(
                    Setup,
                    "rank {rank} would fall back to tcp for rank {peer}, which GIN_ALLOW_FALLBACK forbids: {}",
                    paths[peer].why
                );
            }
            // Pretend nodes on one host are expected to do without RDMA.
            if let Some(peer) = remote_tcp_peer {
                warn(format_args!(
                    "rank {rank} falls back to tcp, which is slower, for {} of its peers, such as rank {peer}: {}",
                    tcp_peers.len(),
                    paths[peer].why
                ));
            }
        }
        let carrier = |choice: &PathChoice| match choice.path {
            Transport::Verbs => Carrier::Verbs,
            Transport::Tcp => Carrier::Tcp,
            _ => Carrier::Shm,
        };
        let leaves_host = remote_tcp_peer.is_some();
        let peer_gpu = |peer: usize| match paths[peer].path {
            _ if self.devices[peer] == self.devices[rank] => PeerGpu::Same,
            Transport::Direct => PeerGpu::WithAtomics,
            _ => PeerGpu::WithoutAtomics,
        };
        let options = mixed::Options {
            rank,
            carriers: paths.iter().map(carrier).collect(),
            same_process: self
                .locations
                .iter()
                .map(|other| other.process == self.locations[rank].process)
                .collect(),
            peer_gpus: (0..self.world()).map(peer_gpu).collect(),
            inbox: self.device.inbox(),
            queue_depth: config.queue_depth as u32,
            address: if leaves_host { self.address } else { Ipv4Addr::LOCALHOST.into() },
            sockets: config.tcp_sockets,
            timeout: config.timeout,
            health: self.setup.monitor.0.clone(),
        };
        let uses_verbs = options.carriers.contains(&Carrier::Verbs);
        let fabric = Mixed::new(options, self.device.gpu());
        Ok(PathPlan { paths, fabric: if uses_verbs { nics?(fabric) } else { fabric } })
    }

    #[cfg(feature = "verbs")]
    fn open_nics(&self) -> Result<Nics> {
        let place = (self.rank(), self.world());
        let near = self.gpu_locality.as_ref();
        let config = &self.setup.config;
        let health = self.setup.monitor.0.clone();
        let options = crate::network::verbs_options::verbs_options(
            config,
            place,
            self.local_rank(),
            near,
            health,
        );
        let verbs = gin_proxy::verbs::Verbs::new(options, self.device.gpu())?;
        Ok(Box::new(|fabric| fabric.with_verbs(verbs)))
    }

    #[cfg(not(feature = "verbs"))]
    fn open_nics(&self) -> Result<Nics> {
        fail!(
            InvalidInput,
            "the verbs transport was not compiled in; build with `--features verbs`"
        )
    }
}
