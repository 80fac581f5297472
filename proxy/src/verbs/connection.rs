//! One end of a reliable connection: a queue pair, and the resources that its requests complete
//! into.

use super::completion_queue::CompletionQueue;
use super::nic::Nic;
use super::queue_pair::QueuePair;
use super::region::RegisteredMemory;
use crate::error::{Route, SetupError};
use crate::memory::Allocation;
use crate::transport::Usage;
use std::sync::Arc;

/// The offset in the scratch buffer where failover's read of a signal word lands. Results that
/// nobody reads land before it.
pub const READ_BACK: u64 = 8;

/// A completion queue and a scratch buffer on one NIC.
///
/// The connections of a channel share one set. A connection that a lane has failed over to gets its
/// own, so that nothing from a broken connection can reach it.
pub struct CompletionResources {
    pub completions: CompletionQueue,
    /// Receives the results of atomics and of the transport's own reads.
    pub scratch: RegisteredMemory,
    pub nic: Arc<Nic>,
}

impl CompletionResources {
    /// `requests` counts every request that can be outstanding, signaled or not, because a queue
    /// pair that fails completes them all.
    pub fn new(nic: &Arc<Nic>, requests: u32) -> Result<Arc<Self>, SetupError> {
        let scratch = Arc::new(Allocation::private(READ_BACK + 8)?);
        Ok(Arc::new(Self {
            completions: CompletionQueue::new(nic, requests, None)?,
            scratch: RegisteredMemory::new(
                std::slice::from_ref(nic),
                &scratch,
                Usage::Signals,
                None,
            )?,
            nic: nic.clone(),
        }))
    }
}

/// One end of a reliable connection.
pub struct Connection {
    /// Dropped before the resources that it uses.
    pub pair: QueuePair,
    pub resources: Arc<CompletionResources>,
}

impl Connection {
    pub fn new(resources: &Arc<CompletionResources>, depth: u32) -> Result<Arc<Self>, SetupError> {
        let pair = QueuePair::reliable(&resources.nic, &resources.completions, depth)?;
        Ok(Arc::new(Self { pair, resources: resources.clone() }))
    }

    /// The device, port and GIDs, for error reports.
    pub fn route(&self) -> Route {
        let port = &self.resources.nic.port;
        let gids = [self.pair.local.gid, self.pair.remote().gid];
        Route::rdma(&port.device, port.number, port.link_layer, gids)
    }
}
