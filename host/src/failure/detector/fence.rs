//! Fencing: making sure that a frozen rank which has been declared failed can never write again.
//!
//! On the direct and shm paths it has this rank's windows mapped. A mapping cannot be taken from
//! another process, and no check on its side helps, since it may have stopped between that check and
//! its store. Its kernels even go on running. So its process is killed.

use gin_base::job::ProcessHandle;
use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

/// By rank, the other processes that map this rank's windows. Set-up fills it once it has chosen paths.
pub type Mappers = OnceLock<BTreeMap<usize, ProcessHandle>>;

/// Kills those processes on request, and sees when they have ended.
#[derive(Default)]
pub struct Fence {
    mappers: Arc<Mappers>,
    /// The ranks that have been killed and have not ended yet.
    dying: Vec<usize>,
}

impl Fence {
    pub fn new(mappers: Arc<Mappers>) -> Self {
        Self { mappers, dying: Vec::new() }
    }

    /// Kills the process of `rank` if it is a mapper, and returns whether it is.
    pub fn kill(&mut self, rank: usize) -> bool {
        let Some(process) = self.mappers.get().and_then(|all| all.get(&rank)) else { return false };
        if let Err(why) = process.kill() {
            // It is then never declared failed, and the waits for it end at their deadlines.
            tracing::error!("the process of rank {rank} could not be killed: {why}");
        }
        self.dying.push(rank);
        true
    }

    /// The killed ranks whose processes have ended since the last call.
    pub fn take_ended(&mut self) -> Vec<usize> {
        let Some(mappers) = self.mappers.get() else { return Vec::new() };
        self.dying.extract_if(.., |rank| mappers[rank].has_ended()).collect()
    }
}
