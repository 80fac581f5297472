//! Reading what a hang report says out of the device's memory.

use crate::runtime::Runtime;
use gin_base::error::Result;
use gin_base::report::{HangReport, SignalState};
use gin_device::{Fault, FaultKind};

/// Nothing if the fault is no timeout, or the device does not answer.
pub fn report(runtime: &Runtime, fault: Fault) -> Option<HangReport> {
    (fault.kind() == FaultKind::Timeout).then_some(())?;
    let signal = fault.signal_wait().map(|wait| signal_state(runtime, wait)).transpose().ok()?;
    Some(HangReport::new(signal, runtime.shared.rings(&*runtime.device).ok()?))
}

pub fn signal_state(runtime: &Runtime, [index, expected, seen]: [u64; 3]) -> Result<SignalState> {
    let (counts, sum_taken) = runtime.shared.signal_counts(&*runtime.device, index as usize)?;
    let most = counts.iter().map(|count| count.0).max().unwrap_or(0);
    let has_signalled = |&rank: &usize| match counts[rank] {
        (added, _) if sum_taken != 0 => added == most && counts.iter().any(|other| other.0 != most),
        (added, taken) => added != taken,
    };
    let (signalled, silent) = (0..counts.len()).partition(has_signalled);
    let added = counts.iter().map(|count| count.0).collect();
    Ok(SignalState::new(index as usize, expected, seen, added, signalled, silent))
}
