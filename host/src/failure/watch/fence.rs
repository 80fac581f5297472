//! Fencing: making sure that a frozen rank which has been given up can never write again.
//!
//! On the direct and shm paths it has this rank's windows mapped. A mapping cannot be taken from
//! another process, and no check on its side helps, since it may have stopped between that check and
//! its store. Its kernels even go on running. So it is killed, and its failure is made known here only
//! once its process has ended.

use gin_base::job::ProcessId;
use gin_proxy::Failure;
use std::collections::BTreeMap;

/// The failures of the ranks that have been killed and have not ended yet.
#[derive(Default)]
pub struct Fence(BTreeMap<usize, (ProcessId, Failure)>);

impl Fence {
    pub fn kill(&mut self, process: ProcessId, failure: Failure) {
        tracing::warn!(
            "{failure}; killing its process, which could still write to the windows here"
        );
        process.kill();
        self.0.insert(failure.rank, (process, failure));
    }

    pub fn is_waiting_for(&self, rank: usize) -> bool {
        self.0.contains_key(&rank)
    }

    /// The failures of those that have ended since the last call.
    pub fn take_ended(&mut self) -> Vec<Failure> {
        let mut ended = Vec::new();
        self.0.retain(|_, (process, failure)| {
            let has_ended = process.has_ended();
            if has_ended {
                ended.push(failure.clone());
            }
            !has_ended
        });
        ended
    }
}
