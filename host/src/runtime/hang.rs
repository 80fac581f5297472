//! Reads from the device's memory what a hang report says of a wait.

use super::Runtime;
use gin_base::error::Result;
use gin_base::report::{HangReport, SignalState};
use gin_device::{Fault, FaultKind};

impl Runtime {
    /// The report for a kernel's timeout. It is `None` for other faults, or if the device does not answer.
    pub(crate) fn hang_report(&self, fault: Fault) -> Option<HangReport> {
        if fault.kind() != FaultKind::Timeout {
            return None;
        }
        let signal = match fault.signal_wait() {
            Some(wait) => Some(self.signal_state(wait).ok()?),
            None => None,
        };
        Some(HangReport::new(signal, self.shared.rings(&*self.device).ok()?))
    }

    /// Which ranks have added to the signal of a wait, and which have not.
    pub(crate) fn signal_state(&self, [index, expected, seen]: [u64; 3]) -> Result<SignalState> {
        let (counts, sum_consumed) = self.shared.signal_counts(&*self.device, index as usize)?;
        let added: Vec<u64> = counts.iter().map(|&(added, _)| added).collect();
        let most = added.iter().copied().max().unwrap_or(0);
        let is_anyone_behind = added.iter().any(|&count| count != most);
        let has_signalled = |&rank: &usize| {
            let (added, consumed) = counts[rank];
            // Waits on the sum do not say whose additions they consumed, so the senders are compared
            // with each other.
            if sum_consumed != 0 { added == most && is_anyone_behind } else { added != consumed }
        };
        let (signalled, silent) = (0..counts.len()).partition(has_signalled);
        Ok(SignalState::new(index as usize, expected, seen, added, signalled, silent))
    }
}
