//! Giving up on peers that are known to be gone, without waiting for the transport to notice.

use super::dispatcher::Dispatcher;
use crate::error::{Status, TransferError};
use crate::failure::FailureKind;
use crate::transport::{LaneId, Transport};
use std::sync::Arc;

impl<T: Transport> Dispatcher<T> {
    /// A rank that was given up as frozen or cut off may come back, and send what it had queued. So even
    /// its idle connections are closed, and none of that reaches the windows.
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

    /// A peer that has merely left may still have acknowledgements on their way.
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
                self.store_failure(index, lane.head, (status, 0));
                self.stop_lane(index, &Arc::new(TransferError::Peer(failure)));
            }
        }
    }
}
