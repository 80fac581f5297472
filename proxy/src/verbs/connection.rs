//! One end of a reliable connection, with all that its requests need.

use super::completion_queue::CompletionQueue;
use super::nic::Nic;
use super::queue_pair::QueuePair;
use super::region::RegisteredMemory;
use crate::error::{Route, SetupError};
use crate::memory::Allocation;
use crate::transport::Usage;
use std::sync::Arc;

/// Where in the sink a word that is read back lands. Results that nobody wants land before it.
pub const READ_BACK: u64 = 8;

/// What the connections of one channel share. One that a lane has moved to has its own, so that
/// nothing of a broken connection can reach it.
pub struct CompletionResources {
    pub completions: CompletionQueue,
    /// Takes the results of atomics and of the transport's own reads.
    pub scratch: RegisteredMemory,
    pub nic: Arc<Nic>,
}

impl CompletionResources {
    /// A queue pair that fails completes every request, asked or not, so all must fit.
    pub fn new(nic: &Arc<Nic>, requests: u32) -> Result<Arc<Self>, SetupError> {
        let scratch = Arc::new(Allocation::private(READ_BACK + 8, None)?);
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

pub struct Connection {
    /// Dropped before what it uses.
    pub pair: QueuePair,
    pub resources: Arc<CompletionResources>,
}

impl Connection {
    pub fn new(resources: &Arc<CompletionResources>, depth: u32) -> Result<Arc<Self>, SetupError> {
        let pair = QueuePair::reliable(&resources.nic, &resources.completions, depth)?;
        Ok(Arc::new(Self { pair, resources: resources.clone() }))
    }

    pub fn route(&self) -> Route {
        let port = &self.resources.nic.port;
        let gids = [self.pair.local.gid, self.pair.remote().gid];
        Route::rdma(&port.device, port.number, port.link_layer, gids)
    }
}
