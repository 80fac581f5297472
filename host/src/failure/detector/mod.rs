//! The failure detector: a thread that watches the other ranks, apart from any data path.
//!
//! It keeps TCP connections to a few *neighbours*, sends heartbeats on them, and floods all gossip
//! through them, so that it reaches ranks that were only waiting. It decides nothing itself: it
//! reports to the [`FailureHandler`] when a neighbour hangs up or falls silent.

mod connect;
mod dialer;
mod fence;
mod in_process;
mod limits;
mod neighbour;
mod sockets;
mod thread;

pub use connect::DetectorSettings;
pub use limits::SilenceLimits;

use super::handler::FailureHandler;
use crate::bootstrap::Rendezvous;
use fence::Mappers;
use gin_base::Result;
use gin_base::job::ProcessId;
use gin_proxy::{Health, SetupError};
use std::collections::BTreeMap;
use std::sync::Arc;
use thread::DetectorThread;

/// A running failure detector, while its communicator is being set up. If that fails, dropping it
/// says goodbye and stops the thread.
pub struct FailureDetector {
    handler: Arc<FailureHandler>,
    mappers: Arc<Mappers>,
    is_handed_over: bool,
}

impl FailureDetector {
    /// Collective: connects to the neighbours, and starts the thread.
    pub fn start(
        rendezvous: &mut Rendezvous,
        settings: DetectorSettings,
        health: Arc<Health>,
    ) -> Result<Self> {
        let handler = Arc::new(FailureHandler::new(settings.rank, settings.world, health));
        let mappers = Arc::new(Mappers::new());
        let links = connect::connect(rendezvous, settings, &handler, &mappers)?;
        handler.set_channel(Box::new(DetectorThread::spawn(handler.clone(), links)?));
        Ok(Self { handler, mappers, is_handed_over: false })
    }

    /// The handler that it reports to.
    pub fn handler(&self) -> &FailureHandler {
        &self.handler
    }

    /// Opens the other processes that are going to map this rank's windows, given by rank. If one has to
    /// be killed later, no other process that has been given its id can be hit.
    pub fn set_mappers(&self, mappers: Vec<(usize, ProcessId)>) -> Result<()> {
        let mut handles = BTreeMap::new();
        for (rank, process) in mappers {
            let what = format!("opening the process of rank {rank}");
            if let Some(handle) = process.open().map_err(SetupError::during(what))? {
                handles.insert(rank, handle);
            }
        }
        self.mappers.get_or_init(|| handles);
        Ok(())
    }

    /// Leaves the thread running until [`FailureHandler::leave`] is called.
    pub fn into_handler(mut self) -> Arc<FailureHandler> {
        self.is_handed_over = true;
        self.handler.clone()
    }
}

impl Drop for FailureDetector {
    fn drop(&mut self) {
        if !self.is_handed_over {
            self.handler.leave();
        }
    }
}
