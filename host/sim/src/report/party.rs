//! Names the threads and hosts that take part in a finding.

use crate::finding::{KernelThread, Party};
use crate::race::{Actor, Epoch};
use crate::state::State;
use gin_device::observe::SourceLine;

/// The thread or host that made `event`. `activity` is the rest of its sentence, such as "reads them".
pub fn party_of(
    state: &State,
    event: Epoch,
    location: Option<SourceLine>,
    activity: String,
) -> Party {
    let rank = event.actor.process();
    let mut party = Party { rank, thread: None, location, launch: None, activity };
    if let Some((block, thread)) = event.actor.block_and_thread() {
        let (kernel, launch) = state.gpus.kernel_at(event.actor, event.time);
        party.thread = Some(KernelThread { kernel, block, thread });
        party.launch = launch;
    }
    party
}

/// As [`party_of`], for what a thread or host is doing now.
pub fn current_party(
    state: &State,
    actor: Actor,
    location: Option<SourceLine>,
    activity: String,
) -> Party {
    party_of(state, Epoch { actor, time: u64::MAX }, location, activity)
}
