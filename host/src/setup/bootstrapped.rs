//! The first stage of set-up: the ranks find each other, check that they agree, start the failure
//! detector and open their devices.

use super::Setup;
use crate::backends;
use crate::bootstrap::Rendezvous;
use crate::failure::detector::{DetectorSettings, FailureDetector, SilenceLimits};
use crate::network::paths::PathChoice;
use gin_base::backend::Device;
use gin_base::config::{Backend, Config, SharedSettings, Transport, warn_of_unknown_variables};
use gin_base::error::{Result, fail};
use gin_base::interface;
use gin_base::job::{ProcessId, hex, random_bytes};
use gin_base::logging::init_logging;
use gin_base::topology::{GpuLocality, Nodes, RankLocation};
use serde::{Deserialize, Serialize};
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

/// A rank that is connected to rank 0, knows where all ranks are, and has opened its device. It has
/// no transport yet.
pub(super) struct Bootstrapped {
    pub setup: Setup,
    pub rendezvous: Rendezvous,
    pub detector: FailureDetector,
    /// A random name for the communicator, which is the same on all its ranks.
    pub identity: String,
    /// The address at which the other ranks reach this one.
    pub address: IpAddr,
    pub device: Arc<dyn Device>,
    /// Where its GPU is on the PCIe tree, if it has one and that is known.
    pub gpu_locality: Option<GpuLocality>,
    /// By rank.
    pub locations: Vec<RankLocation>,
    /// By rank.
    pub processes: Vec<ProcessId>,
    /// By rank: the identity of its device.
    pub devices: Vec<String>,
    /// The nodes as they are. Ranks of one share its cores, NICs and loopback interface.
    pub real_nodes: Nodes,
    /// The nodes that paths and teams go by. `pretend_node_size` can make them smaller.
    pub nodes: Nodes,
}

/// What each rank tells all the others first.
#[derive(Clone, Serialize, Deserialize)]
struct RankInfo {
    location: RankLocation,
    process: ProcessId,
    settings: SharedSettings,
    /// Rank 0's becomes the communicator's identity.
    nonce: [u8; 16],
    limits: SilenceLimits,
}

impl RankInfo {
    fn of_this_rank(config: &Config) -> Result<Self> {
        Ok(Self {
            location: RankLocation::of_process(),
            process: ProcessId::this(),
            settings: SharedSettings::of(config),
            nonce: random_bytes()?,
            limits: SilenceLimits { cut_off: config.silence_limit(), frozen: config.pause_limit() },
        })
    }
}

impl Bootstrapped {
    /// Collective.
    pub fn new(setup: Setup) -> Result<Self> {
        let Setup { job, config, monitor, .. } = &setup;
        prepare_process(config)?;
        let mut rendezvous = Rendezvous::meet(job, config.timeout, monitor)?;

        let (_, ranks) =
            rendezvous.exchange(RankInfo::of_this_rank(config), |own, _| own.clone())?;
        SharedSettings::agree(ranks.iter().map(|rank| &rank.settings))?;
        let identity = hex(&ranks[0].nonce);
        let limits = ranks.iter().map(|rank| rank.limits).fold(ranks[0].limits, SilenceLimits::max);
        let processes = ranks.iter().map(|rank| rank.process).collect();
        let locations: Vec<_> = ranks.into_iter().map(|rank| rank.location).collect();
        let real_nodes = Nodes::new(&locations, None);

        // An error in `address` is this rank's alone. The failure detector's exchange shares it.
        let mut address = if real_nodes.is_single() {
            Ok(Ipv4Addr::LOCALHOST.into())
        } else {
            let chosen = rendezvous.choose_address(config)?;
            setup.address.map_or(chosen, Ok)
        };
        let is_remote = |peer: usize| real_nodes.node(peer) != real_nodes.node(job.rank);
        let is_other_process = |peer: usize| locations[peer].process != locations[job.rank].process;
        if (0..job.world).any(|peer| !is_remote(peer) && is_other_process(peer)) {
            address = interface::check_loopback().and(address);
        }

        let has_other_processes = (0..job.world).any(is_other_process);
        let spare_interfaces =
            if real_nodes.is_single() { Vec::new() } else { interface::independent_pair(config) };
        let settings = DetectorSettings {
            rank: job.rank,
            world: job.world,
            identity: &identity,
            address: address.clone().map(|address| has_other_processes.then_some(address)),
            timeout: config.timeout,
            limits,
            hosts: locations.iter().map(|location| location.host.clone()).collect(),
            is_remote: (0..job.world).map(is_remote).collect(),
            spare_interfaces,
        };
        let detector = FailureDetector::start(&mut rendezvous, settings, monitor.0.clone())?;

        let local_rank = job.local_rank.unwrap_or(real_nodes.local_rank(job.rank));
        let opened = match &setup.device {
            Some(device) => Ok(device.clone()),
            None => backends::open(config, local_rank, &monitor.0),
        };
        let (device, devices) = rendezvous.exchange(opened, |device, _| device.identity())?;
        Ok(Self {
            rendezvous,
            detector,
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

    /// Tells the failure detector which other processes are going to map this rank's windows. If one
    /// of those is declared failed, it must be stopped from writing to them.
    pub fn fence_mappers(&self, paths: &[PathChoice]) -> Result<()> {
        let mut mappers = Vec::new();
        for (peer, choice) in paths.iter().enumerate() {
            let maps_memory = matches!(choice.path, Transport::Direct | Transport::Shm);
            if maps_memory && !self.shares_process_with(peer) {
                mappers.push((peer, self.processes[peer]));
            }
        }
        self.detector.set_mappers(mappers)
    }

    pub fn rank(&self) -> usize {
        self.setup.job.rank
    }

    pub fn world(&self) -> usize {
        self.setup.job.world
    }

    /// This rank's place among those of its real node.
    pub fn local_rank(&self) -> usize {
        self.real_nodes.local_rank(self.rank())
    }

    /// Whether `peer` is a thread of this process.
    pub fn shares_process_with(&self, peer: usize) -> bool {
        self.locations[peer].process == self.locations[self.rank()].process
    }
}

/// What comes before the first socket: logging, checking the settings, and room for open files.
fn prepare_process(config: &Config) -> Result<()> {
    init_logging(None)?;
    warn_of_unknown_variables();
    config.check()?;
    if config.backend == Backend::Sim || config.transport == Transport::Sim {
        fail!(InvalidInput, "{}", backends::SIMULATED_ALONE);
    }
    gin_proxy::open_files::raise_descriptor_limit();
    Ok(())
}
