//! Counts what failover has done, for diagnostics.

use super::message::LaneKey;
use crate::transport::{Detour, Failovers};
use std::collections::BTreeMap;

/// The running totals behind one rank's [`Failovers`] report.
#[derive(Default)]
pub struct FailoverCounters {
    count: u64,
    returns: u64,
    detours: BTreeMap<LaneKey, Detour>,
}

impl FailoverCounters {
    /// Records that a lane has a new connection. `detour` is `None` if that is on its home path.
    pub fn note_move(&mut self, lane: LaneKey, after_a_loss: bool, detour: Option<Detour>) {
        let was_away = self.detours.remove(&lane).is_some();
        self.count += u64::from(after_a_loss);
        self.returns += u64::from(was_away && detour.is_none());
        if let Some(detour) = detour {
            self.detours.insert(lane, detour);
        }
    }

    pub fn forget(&mut self, lane: LaneKey) {
        self.detours.remove(&lane);
    }

    pub fn report(&self) -> Failovers {
        let detours = self.detours.values().cloned().collect();
        Failovers { count: self.count, returns: self.returns, detours }
    }
}
