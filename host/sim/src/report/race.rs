//! The report of a race.

use super::party::party_of;
use crate::finding::{FindingKind, RacedMemory};
use crate::race::{AccessKind, MemoryLabel, Race, RaceResult, RacedObject};
use crate::state::{State, source_suffix};
use gin_device::observe::Count;

/// The help for a rank that puts over the source of another rank's transfer.
const FLUSH_THEN_INVITE: &str =
    "have the receiver flush and then signal that it is ready, and wait for that before the put";

/// Ends the run with a finding if the race checker has returned a race.
#[inline]
pub fn report_if_race(state: &mut State, result: RaceResult) {
    if let Err(race) = result {
        report_race(state, *race);
    }
}

fn report_race(state: &mut State, Race { object, accesses }: Race) {
    let [earlier, later] = &accesses;
    let kind = earlier.race_kind(later);
    let subject = name_object(&object, earlier.epoch.actor.process());
    let mut parties = Vec::new();
    for access in &accesses {
        parties.push(party_of(state, access.epoch, Some(access.at), access.describe()));
    }
    let is_peers_put = kind == FindingKind::SourceOverwritten
        && parties[0].rank != parties[1].rank
        && accesses.iter().any(|access| access.kind == AccessKind::Destination);

    let mut finding = state.outcome.new_finding(kind, subject, parties);
    if is_peers_put {
        finding.help.get_or_insert(FLUSH_THEN_INVITE.into());
    }
    if let RacedObject::Bytes(label, bytes) = object {
        let bytes = bytes.start as usize..bytes.end as usize;
        finding.memory = Some(RacedMemory { rank: label.process, bytes });
    }
    state.outcome.report(finding);
}

/// The words for what was raced for. `rank` made the earlier access.
fn name_object(object: &RacedObject, rank: usize) -> String {
    match object {
        RacedObject::Bytes(MemoryLabel { what, process, made_at }, bytes) => {
            let made = if made_at.is_some() { ", which was made" } else { "" };
            format!("bytes {bytes:?} of rank {process}'s {what}{made}{}", source_suffix(*made_at))
        }
        RacedObject::Signal { process, index } => format!("signal {index} of rank {process}"),
        RacedObject::ConsumedCount(count) => {
            let what = match count {
                Count::Signal { index, sender: Some(sender) } => {
                    format!("signal {index} from rank {sender}")
                }
                Count::Signal { index, sender: None } => format!("the sum of signal {index}"),
                Count::Counter(index) => format!("counter {index}"),
                Count::Word(_) => "a window signal".into(),
            };
            format!("{what}, on rank {rank}")
        }
    }
}
