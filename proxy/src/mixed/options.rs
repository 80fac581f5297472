//! The settings of the mixed fabric.

use crate::health::Health;
use crate::inbox::Inbox;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

/// The means by which the proxy reaches a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Carrier {
    Shm,
    Verbs,
    Tcp,
}

/// How the GPU of a peer on this node relates to this rank's. Ranks with no GPU count as sharing
/// one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PeerGpu {
    Same,
    /// Another GPU, whose memory this GPU can update atomically.
    WithAtomics,
    /// Another GPU, which must make the additions to its memory by itself.
    WithoutAtomics,
}

/// One rank's settings for the mixed fabric.
#[derive(Clone)]
pub struct Options {
    pub rank: usize,
    /// The carrier for each peer, this rank included. Both ranks of a pair must choose the same.
    pub carriers: Vec<Carrier>,
    /// For each peer, whether it is a thread of this process.
    pub same_process: Vec<bool>,
    /// Indexed by peer.
    pub peer_gpus: Vec<PeerGpu>,
    /// The inbox of this rank's GPU.
    pub inbox: Option<Arc<Inbox>>,
    pub queue_depth: u32,
    /// The address at which `Tcp` peers reach this rank.
    pub address: IpAddr,
    /// How many sockets each transport has to each `Tcp` peer, from 1 to 16.
    pub sockets: usize,
    pub timeout: Duration,
    pub health: Arc<Health>,
}

impl Options {
    pub(super) fn world(&self) -> usize {
        self.carriers.len()
    }

    pub(super) fn uses(&self, carrier: Carrier) -> bool {
        self.carriers.contains(&carrier)
    }

    pub(super) fn is_thread(&self, peer: usize) -> bool {
        peer == self.rank || self.same_process.get(peer) == Some(&true)
    }

    /// Whether a peer is a *neighbour*: it is on this node, but in another process or on another
    /// GPU, so it may be unable to map a window. Neighbours keep a loopback socket for staging.
    pub(super) fn is_neighbour(&self, peer: usize) -> bool {
        let maps_everything = self.is_thread(peer) && self.peer_gpus[peer] == PeerGpu::Same;
        self.carriers[peer] == Carrier::Shm && !maps_everything
    }

    pub(super) fn sockets_to(&self, peer: usize) -> usize {
        match self.carriers[peer] {
            Carrier::Tcp if peer != self.rank => self.sockets.max(1),
            _ => self.is_neighbour(peer).into(),
        }
    }
}
