//! The settings of one run.

use crate::injection::{InjectedFault, InjectedFaultKind};
use crate::link_model::LinkModel;
use gin_base::config::{Backend, Config, Transport};
use gin_base::error::{Result, fail};
use std::ops::Range;

/// Memory and time grow with the square of this.
const MAX_RANKS: usize = 4096;
/// Beyond this many ranks, the hosts' collective calls skip the network, where each takes two
/// messages and a page of memory for every pair.
const MAX_WIRED_RANKS: usize = 16;

#[derive(Clone, Debug)]
pub struct RunSettings {
    pub ranks: usize,
    pub seed: u64,
    pub config: Config,
    pub link_model: Option<LinkModel>,
    pub checks: bool,
    /// The most blocks of a launch that run at once.
    pub resident_blocks: usize,
    pub mishaps: Vec<InjectedFault>,
    /// It only counts steps.
    pub is_rehearsal: bool,
}

impl RunSettings {
    pub fn check(&self) -> Result<()> {
        let ranks = self.ranks;
        if !(1..=MAX_RANKS).contains(&ranks) {
            fail!(InvalidInput, "the simulator takes 1 to {MAX_RANKS} ranks, not {ranks}");
        } else if let Some(InjectedFault { process, .. }) =
            self.mishaps.iter().find(|it| it.process >= ranks)
        {
            fail!(
                InvalidInput,
                "rank {process} is to fail, but {ranks} ranks count from 0 to {}",
                ranks - 1
            );
        } else if self.resident_blocks == 0 {
            fail!(InvalidInput, "a launch needs room for at least one resident block");
        } else if self.config.transport == Transport::Direct && self.node_of(0).len() < ranks {
            fail!(InvalidInput, "the direct path needs all ranks on one node; use auto");
        }
        self.link_model.iter().try_for_each(LinkModel::check)?;
        self.config.check()
    }

    /// Depths that the program has not chosen are the seed's. Shallow ones bring out back-pressure, and
    /// let a thousand ranks fit in memory.
    pub fn for_seed(&self, seed: u64) -> Self {
        let mut config = self.config.clone();
        let mut random = fastrand::Rng::with_seed(!seed);
        let choice = if self.link_model.is_some() { 2 } else { random.usize(..3) };
        if !config.is_set("GIN_RING_DEPTH") {
            config = config.ring_depth([8, 64, 512][choice]);
        }
        if !config.is_set("GIN_QUEUE_DEPTH") && self.link_model.is_none() {
            config =
                config.queue_depth([4, 16, 256][random.usize(..3)].min((8192 / self.ranks).max(4)));
        }
        config = config.backend(Backend::Sim);
        Self { seed, config, ..self.clone() }
    }

    pub fn timeout_ns(&self) -> u64 {
        self.config.timeout.as_nanos() as u64
    }

    /// The processes on this one's node.
    pub fn node_of(&self, process: usize) -> Range<usize> {
        let whole = matches!(self.config.transport, Transport::Direct | Transport::Shm);
        let size =
            self.config.pretend_node_size.unwrap_or(if whole { self.ranks } else { 1 }).max(1);
        process / size * size..(process / size * size + size).min(self.ranks)
    }

    pub fn is_direct(&self, process: usize, peer: usize) -> bool {
        let has_direct_path = match self.config.transport {
            Transport::Auto => self.config.pretend_node_size.is_some(),
            transport => transport == Transport::Direct,
        };
        has_direct_path && self.node_of(process).contains(&peer)
    }

    pub fn wires_collectives(&self) -> bool {
        self.ranks <= MAX_WIRED_RANKS
            || self.mishaps.iter().any(|it| it.blow == InjectedFaultKind::DropClearToSend)
    }
}
