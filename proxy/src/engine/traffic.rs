//! Counts of each peer's requests, for diagnostics. They are read off the lanes on demand.

use super::dispatcher::Dispatcher;
use crate::transport::Transport;

/// The requests that have gone to one peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// The requests posted so far. Each lane's share wraps at 2^32.
    pub posted: u64,
    pub bytes: u64,
    pub outstanding: u64,
    /// The operations that are waiting for room.
    pub backlog: u64,
}

impl Traffic {
    pub fn add(&mut self, other: Self) {
        self.posted += other.posted;
        self.bytes += other.bytes;
        self.outstanding += other.outstanding;
        self.backlog += other.backlog;
    }
}

impl<T: Transport> Dispatcher<T> {
    /// Returns the traffic to each peer, summed over the channels.
    pub fn traffic(&self) -> Vec<Traffic> {
        let mut peers = vec![Traffic::default(); self.world()];
        for lane in &self.lanes {
            // The lanes for flush reads have no peer.
            if let Some(peer) = peers.get_mut(lane.id.peer as usize) {
                peer.add(Traffic {
                    posted: lane.tail.into(),
                    bytes: lane.bytes,
                    outstanding: lane.outstanding().into(),
                    backlog: lane.backlog.len() as u64,
                });
            }
        }
        peers
    }
}
