//! Fails the lanes to peers that are known to be gone, without waiting for the transport to notice.

use super::dispatcher::Dispatcher;
use crate::error::{Status, TransferError};
use crate::failure::FailureKind;
use crate::transport::{LaneId, Transport};
use std::sync::Arc;

impl<T: Transport> Dispatcher<T> {
    /// Closes all connections with the ranks that were declared failed for being frozen or cut off,
    /// even idle ones. Such a rank may come back and send what it had queued, and none of that may
    /// reach the windows.
    #[cold]
    pub(super) fn disconnect_silent_ranks(&mut self) {
        self.silent_ranks = self.health.silent_ranks();
        self.fail_lanes_to_failed_peers();
        for failure in self.health.failures() {
            let peer = failure.rank;
            if failure.kind != FailureKind::Silent || peer == self.settings.rank {
                continue;
            }
            let error = Arc::new(TransferError::Peer(failure));
            for channel in 0..self.channels.len() as u32 {
                let index = LaneId { channel, peer: peer as u32 }.index(self.world());
                if self.lanes[index].failure.is_none() {
                    self.stop_lane(index, &error);
                }
            }
            self.transport.stop_serving(peer);
        }
    }

    /// Fails the lanes that have requests outstanding to a failed peer. A peer that has only left
    /// is spared, since its last acknowledgements may still be on their way.
    #[cold]
    pub(super) fn fail_lanes_to_failed_peers(&mut self) {
        let listed: Vec<_> =
            self.channels.iter().flat_map(|channel| &channel.listed).copied().collect();
        for index in listed {
            let lane = &self.lanes[index];
            if lane.failure.is_none()
                && lane.outstanding() > 0
                && let Some(failure) = self.health.gone(lane.id.peer as usize)
                && !matches!(failure.kind, FailureKind::Left | FailureKind::Unreachable)
            {
                let status = Status::PeerFailed(failure.to_string());
                self.store_failure(index, lane.head, status.into());
                self.stop_lane(index, &Arc::new(TransferError::Peer(failure)));
            }
        }
    }
}
