//! One end of a reliable connection, with all that its requests need.

use super::completions::CompletionQueue;
use super::nic::Nic;
use super::queue::QueuePair;
use super::region::Registered;
use crate::error::{Route, SetupError};
use crate::memory::Allocation;
use crate::transport::Usage;
use std::sync::Arc;

/// Where in the sink a word that is read back lands. Results that nobody wants land before it.
pub const READ_BACK: u64 = 8;

/// What the connections of one channel share. One that a lane has moved to has its own, so that
/// nothing of a broken connection can reach it.
pub struct Landing {
    pub completions: CompletionQueue,
    /// Takes the results of atomics and of the transport's own reads.
    pub sink: Registered,
    pub nic: Arc<Nic>,
}

impl Landing {
    /// A queue pair that fails completes every request, asked or not, so all must fit.
    pub fn new(nic: &Arc<Nic>, requests: u32) -> Result<Arc<Self>, SetupError> {
        let sink = Arc::new(Allocation::private(READ_BACK + 8, None)?);
        Ok(Arc::new(Self {
            completions: CompletionQueue::new(nic, requests, None)?,
            sink: Registered::new(std::slice::from_ref(nic), &sink, Usage::Signals, None)?,
            nic: nic.clone(),
        }))
    }
}

pub struct Connection {
    /// Dropped before what it uses.
    pub pair: QueuePair,
    pub landing: Arc<Landing>,
}

impl Connection {
    pub fn new(landing: &Arc<Landing>, depth: u32) -> Result<Arc<Self>, SetupError> {
        let pair = QueuePair::reliable(&landing.nic, &landing.completions, depth)?;
        Ok(Arc::new(Self { pair, landing: landing.clone() }))
    }

    pub fn route(&self) -> Route {
        let port = &self.landing.nic.port;
        let gids = [self.pair.local.gid, self.pair.remote().gid];
        Route::rdma(&port.device, port.number, port.link_layer, gids)
    }
}
