//! The ranks learn of each other, check that they agree, and open their devices.

use super::Setup;
use crate::backends;
use crate::bootstrap::Rendezvous;
use crate::failure::watch::{self, SilenceLimits, Watch};
use crate::network::paths::{PathChoice, Nodes, RankLocation};
use gin_base::backend::Device;
use gin_base::config::{Backend, SharedSettings, Transport, warn_of_unknown_variables};
use gin_base::error::{Result, fail};
use gin_base::interface;
use gin_base::job::{ProcessId, hex, random_bytes};
use gin_base::logging::init_logging;
use gin_base::topology::GpuLocality;
use serde::{Deserialize, Serialize};
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

/// A rank that has met the others and opened its device.
pub(super) struct Bootstrapped {
    pub setup: Setup,
    pub rendezvous: Rendezvous,
    pub watch: Watch,
    pub identity: String,
    /// Where the other ranks reach this one.
    pub address: IpAddr,
    pub device: Arc<dyn Device>,
    pub gpu_locality: Option<GpuLocality>,
    /// By rank.
    pub locations: Vec<RankLocation>,
    /// By rank.
    pub processes: Vec<ProcessId>,
    /// By rank, the identity of its device.
    pub devices: Vec<String>,
    /// What the hardware is shared by.
    pub real_nodes: Nodes,
    /// What paths and teams go by. They may be pretended.
    pub nodes: Nodes,
}

/// What each rank first tells all the others.
#[derive(Clone, Serialize, Deserialize)]
struct RankInfo {
    locations: RankLocation,
    process: ProcessId,
    settings: SharedSettings,
    /// Rank 0's names the communicator.
    nonce: [u8; 16],
    limits: SilenceLimits,
}

impl Bootstrapped {
    pub fn hold(setup: Setup) -> Result<Self> {
        let Setup { job, config, monitor, .. } = &setup;
        init_logging(None)?;
        warn_of_unknown_variables();
        config.check()?;
        if config.backend == Backend::Sim || config.transport == Transport::Sim {
            fail!(InvalidInput, "{}", backends::SIMULATED_ALONE);
        }
        gin_proxy::open_files::raise_descriptor_limit();
        let mut rendezvous = Rendezvous::meet(job, config.timeout, monitor)?;
        let introduction = random_bytes().map(|nonce| RankInfo {
            locations: RankLocation::of_process(),
            process: ProcessId::this(),
            settings: SharedSettings::of(config),
            nonce,
            limits: SilenceLimits { cut_off: config.silence_limit(), frozen: config.pause_limit() },
        });
        let (_, ranks) = rendezvous.exchange(introduction, |me, _| me.clone())?;
        SharedSettings::agree(ranks.iter().map(|rank| &rank.settings))?;
        let identity = hex(&ranks[0].nonce);
        let limits = ranks.iter().map(|rank| rank.limits).fold(ranks[0].limits, SilenceLimits::max);
        let processes = ranks.iter().map(|rank| rank.process).collect();
        let locations: Vec<_> = ranks.into_iter().map(|rank| rank.locations).collect();
        let real_nodes = Nodes::new(&locations, None);
        let mut address = if real_nodes.is_single() {
            Ok(Ipv4Addr::LOCALHOST.into())
        } else {
            rendezvous.choose_address(config)?
        };
        let is_other_local_process = |peer: usize| {
            real_nodes.node(peer) == real_nodes.node(job.rank)
                && locations[peer].process != locations[job.rank].process
        };
        if (0..job.world).any(is_other_local_process) {
            address = interface::check_loopback().and(address);
        }
        let one_process = locations.iter().all(|rank| rank.process == locations[0].process);
        let settings = watch::Settings {
            rank: job.rank,
            world: job.world,
            identity: &identity,
            address: address.clone().map(|address| (!one_process).then_some(address)),
            timeout: config.timeout,
            limits,
            hosts: locations.iter().map(|rank| rank.host.clone()).collect(),
            is_remote: (0..job.world)
                .map(|peer| real_nodes.node(peer) != real_nodes.node(job.rank))
                .collect(),
            spare_interfaces: match real_nodes.is_single() {
                true => Vec::new(),
                false => interface::independent_pair(config),
            },
        };
        let watch = Watch::start(&mut rendezvous, settings, monitor)?;

        let local_rank = job.local_rank.unwrap_or(real_nodes.local_rank(job.rank));
        let opened = setup.device.clone().map_or_else(|| backends::open(config, local_rank), Ok);
        let (device, devices) = rendezvous.exchange(opened, |device, _| device.identity())?;
        Ok(Self {
            rendezvous,
            watch,
            identity,
            address: address?,
            gpu_locality: device.pci_address().and_then(GpuLocality::of),
            device,
            nodes: Nodes::new(&locations, config.pretend_node_size),
            real_nodes,
            locations,
            processes,
            devices,
            setup,
        })
    }

    /// Tells the watch which other processes are going to map this rank's windows.
    pub fn fence_mappers(&self, paths: &[PathChoice]) {
        let own = self.locations[self.rank()].process;
        let maps_our_memory = |&peer: &usize| {
            matches!(paths[peer].path, Transport::Direct | Transport::Shm)
                && self.locations[peer].process != own
        };
        let mappers = (0..self.world()).filter(maps_our_memory);
        self.watch.fence(mappers.map(|peer| (peer, self.processes[peer])).collect());
    }

    pub fn rank(&self) -> usize {
        self.setup.job.rank
    }

    pub fn world(&self) -> usize {
        self.setup.job.world
    }

    /// This rank's place among those that share its hardware.
    pub fn local_rank(&self) -> usize {
        self.real_nodes.local_rank(self.rank())
    }
}
