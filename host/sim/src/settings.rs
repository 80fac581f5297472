//! The settings of one run.

use crate::injection::{InjectedFault, InjectedFaultKind};
use crate::link_model::LinkModel;
use gin_base::config::{Backend, Config, Transport};
use gin_base::error::{Result, fail};
use std::ops::Range;

/// Memory and time grow with the square of the number of ranks.
const MAX_RANKS: usize = 4096;
/// Beyond this many ranks, the hosts' collective calls skip the wire. There, each would take two messages
/// and a page of memory for every pair of ranks.
const MAX_RANKS_OF_REAL_ALLGATHER: usize = 16;

/// All that decides a run, apart from the program.
#[derive(Clone, Debug)]
pub struct RunSettings {
    pub ranks: usize,
    pub seed: u64,
    pub config: Config,
    /// With a model, the run estimates time, and nothing in it is random.
    pub link_model: Option<LinkModel>,
    /// Whether to look for races and deadlocks.
    pub checks: bool,
    /// The most blocks of a launch that run at once.
    pub resident_blocks: usize,
    pub faults: Vec<InjectedFault>,
    /// A dry run injects nothing. It counts steps, from which random moments are then chosen.
    pub is_dry_run: bool,
}

impl RunSettings {
    /// The defaults for that many ranks.
    pub fn new(ranks: usize) -> Self {
        Self {
            ranks,
            seed: 0,
            config: Config::default(),
            link_model: None,
            checks: true,
            resident_blocks: usize::MAX,
            faults: Vec::new(),
            is_dry_run: false,
        }
    }

    pub fn check(&self) -> Result<()> {
        let ranks = self.ranks;
        if !(1..=MAX_RANKS).contains(&ranks) {
            fail!(InvalidInput, "the simulator takes 1 to {MAX_RANKS} ranks, not {ranks}");
        }
        if let Some(fault) = self.faults.iter().find(|fault| fault.process >= ranks) {
            let rank = fault.process;
            let last = ranks - 1;
            fail!(InvalidInput, "rank {rank} is to fail, but {ranks} ranks count from 0 to {last}");
        }
        if self.resident_blocks == 0 {
            fail!(InvalidInput, "a launch needs room for at least one resident block");
        }
        if self.config.transport == Transport::Direct && self.nodes().node_of(0).len() < ranks {
            fail!(InvalidInput, "the direct path needs all ranks on one node; use auto");
        }
        if let Some(model) = &self.link_model {
            model.check()?;
        }
        self.config.check()
    }

    /// These settings under `seed`, which picks the ring and queue depths that the program has left open.
    /// Shallow ones bring out back-pressure, and let a thousand ranks fit in memory.
    pub fn for_seed(&self, seed: u64) -> Self {
        let mut config = self.config.clone().backend(Backend::Sim);
        let mut random = fastrand::Rng::with_seed(!seed);
        let is_modelled = self.link_model.is_some();
        let ring_depth = if is_modelled { 512 } else { [8, 64, 512][random.usize(..3)] };
        if !config.is_set("GIN_RING_DEPTH") {
            config = config.ring_depth(ring_depth);
        }
        if !config.is_set("GIN_QUEUE_DEPTH") && !is_modelled {
            let deepest = (8192 / self.ranks).max(4);
            config = config.queue_depth([4, 16, 256][random.usize(..3)].min(deepest));
        }
        Self { seed, config, ..self.clone() }
    }

    pub fn timeout_ns(&self) -> u64 {
        self.config.timeout.as_nanos() as u64
    }

    pub fn nodes(&self) -> NodeLayout {
        let transport = self.config.transport;
        let pretend_node_size = self.config.pretend_node_size;
        let is_one_node = matches!(transport, Transport::Direct | Transport::Shm);
        NodeLayout {
            processes: self.ranks,
            node_size: pretend_node_size.unwrap_or(if is_one_node { self.ranks } else { 1 }).max(1),
            has_direct_path: match transport {
                Transport::Auto => pretend_node_size.is_some(),
                _ => transport == Transport::Direct,
            },
        }
    }

    /// Whether the hosts' collective calls run the real allgather over the simulated wire.
    pub fn uses_real_allgather(&self) -> bool {
        self.ranks <= MAX_RANKS_OF_REAL_ALLGATHER
            || self.faults.iter().any(|fault| fault.kind == InjectedFaultKind::DropClearToSend)
    }
}

/// Which processes share a simulated node.
#[derive(Clone, Copy)]
pub struct NodeLayout {
    processes: usize,
    node_size: usize,
    /// Whether the processes of a node take the direct path, and not the proxy, to each other.
    pub has_direct_path: bool,
}

impl NodeLayout {
    /// The processes on the node of `process`.
    pub fn node_of(self, process: usize) -> Range<usize> {
        let first = process / self.node_size * self.node_size;
        first..(first + self.node_size).min(self.processes)
    }

    /// Whether two processes take the direct path to each other.
    pub fn is_direct(self, process: usize, peer: usize) -> bool {
        self.has_direct_path && self.node_of(process).contains(&peer)
    }
}
