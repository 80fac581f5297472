//! What failover has done, for diagnostics.

use super::message::LaneKey;
use crate::transport::{Detour, Failovers};
use std::collections::BTreeMap;

#[derive(Default)]
pub struct FailoverCounters {
    count: u64,
    returns: u64,
    detours: BTreeMap<LaneKey, Detour>,
}

impl FailoverCounters {
    pub fn note_move(&mut self, lane: LaneKey, after_a_loss: bool, detour: Option<Detour>) {
        let was_away = self.detours.remove(&lane).is_some();
        self.count += u64::from(after_a_loss);
        self.returns += u64::from(was_away && detour.is_none());
        self.detours.extend(detour.map(|detour| (lane, detour)));
    }

    pub fn forget(&mut self, lane: LaneKey) {
        self.detours.remove(&lane);
    }

    pub fn report(&self) -> Failovers {
        let detours = self.detours.values().cloned().collect();
        Failovers { count: self.count, returns: self.returns, detours }
    }
}
