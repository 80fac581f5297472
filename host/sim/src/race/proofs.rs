//! The ordering contract as the checker applies it: which events prove that an operation has ended.
//!
//! | Event | Proves | Of |
//! |---|---|---|
//! | The end of a flush | `Complete` | The earlier operations on its context, or on its lane for `flush_peer` |
//! | A wait for a counter | `Complete` | The transfers that it has counted |
//! | The end of a quiet | Both stages | The earlier operations on its context |
//! | A wait that observes an update | Both stages | The put that carried it, and if it is strong, the earlier puts on its lane |
//! | A poll that finds a packet or a value | Both stages | That word of that put |
//!
//! Nothing here asks what the network has really done, so luck hides no missing flush or signal.

use super::access::Access;
use super::clock::{Epoch, ThreadClock, VectorClock};
use super::counts::Counts;
use super::operation::{Operation, SignalUpdate, Stage};
use gin_device::abi::opcode;
use gin_device::observe::Flush;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::rc::Rc;

/// One rank's context in one communicator: the member's number, and the context's index.
pub type ContextKey = (usize, u32);

/// A flush or a quiet that has ended.
struct FlushRecord {
    /// The time of its first half. It covers nothing that was issued after that.
    started: u64,
    ended: Epoch,
    /// The events of its own rank that its caller knew. It covers only the operations among them.
    earlier: VectorClock,
}

/// The flushes and quiets of one context, in time order.
#[derive(Default)]
struct ContextLog {
    flushes: Vec<FlushRecord>,
    quiets: Vec<FlushRecord>,
}

/// The `flush_peer`s and strong updates of one context with one peer, in time order.
struct LaneLog {
    /// An index into [`ProofLog::contexts`].
    context: usize,
    flushes: Vec<FlushRecord>,
    strong_updates: Vec<Rc<SignalUpdate>>,
}

/// The log of all flushes, quiets and signals, which is searched for proofs.
#[derive(Default)]
pub struct ProofLog {
    pub counts: Counts,
    contexts: Vec<ContextLog>,
    lanes: Vec<LaneLog>,
    context_numbers: BTreeMap<ContextKey, usize>,
    /// By context and peer process.
    lane_numbers: HashMap<(ContextKey, usize), usize>,
    /// Nothing can order an access by a failed process or an operation with one, so all count as ended.
    pub failed_processes: BTreeSet<usize>,
}

impl ProofLog {
    /// The number of the lane from that context to process `peer`.
    pub fn lane(&mut self, key: ContextKey, peer: usize) -> usize {
        *self.lane_numbers.entry((key, peer)).or_insert_with(|| {
            let context = *self.context_numbers.entry(key).or_insert_with(|| {
                self.contexts.push(ContextLog::default());
                self.contexts.len() - 1
            });
            self.lanes.push(LaneLog { context, flushes: Vec::new(), strong_updates: Vec::new() });
            self.lanes.len() - 1
        })
    }

    /// Logs an update at its call.
    pub fn log_update(&mut self, lane: usize, update: &Rc<SignalUpdate>) {
        if update.earlier.is_some() {
            self.lanes[lane].strong_updates.push(update.clone());
        }
    }

    /// Logs a flush or quiet of `member`'s that has ended at `time`. The flush's `peer` is a process.
    pub fn log_flush(&mut self, member: usize, flush: Flush, caller: &mut ThreadClock, time: u64) {
        let keys = (member, flush.first)..(member, flush.end);
        for (&key, &context) in self.context_numbers.range(keys) {
            let records = match flush.peer {
                Some(peer) => match self.lane_numbers.get(&(key, peer)) {
                    Some(&lane) => &mut self.lanes[lane].flushes,
                    None => continue,
                },
                None if flush.is_quiet => &mut self.contexts[context].quiets,
                None => &mut self.contexts[context].flushes,
            };
            let ended = caller.new_event(time);
            let earlier = caller.within_own_rank();
            records.push(FlushRecord { started: flush.started.0, ended, earlier });
        }
    }

    /// Whether `access`, at least at those addresses, happens before `thread`'s next event.
    pub fn has_ended(&self, access: &Access, addresses: Range<u64>, thread: &ThreadClock) -> bool {
        let is_ordered = match access.operation.as_deref().zip(access.addresses()) {
            None => thread.knows(access.epoch),
            Some((operation, whole)) => {
                let offsets = addresses.start.saturating_sub(whole.start)
                    ..addresses.end.saturating_sub(whole.start);
                self.has_reached(operation, access.ends_at(), offsets, thread)
                    || self.failed_processes.contains(&operation.peer)
            }
        };
        is_ordered || self.failed_processes.contains(&access.epoch.actor.process())
    }

    /// Whether `thread` knows that `operation` has reached `stage`, at least at those offsets into it.
    fn has_reached(
        &self,
        operation: &Operation,
        stage: Stage,
        offsets: Range<u64>,
        thread: &ThreadClock,
    ) -> bool {
        let cached = &operation.cached_proofs[stage as usize];
        if cached.get().is_some_and(|proof| thread.knows(proof)) {
            return true;
        }
        if let Some(write) = &operation.pollable
            && write.is_known_to_have_arrived(offsets, thread)
        {
            return true;
        }
        let mut proof = None;
        if stage == Stage::Complete {
            proof = self.proof_of_completion(operation, thread);
        }
        // Data that has arrived no longer needs its source, so this serves for both stages.
        proof = proof.or_else(|| self.proof_of_arrival(operation, thread));
        if proof.is_some() {
            cached.set(proof);
        }
        proof.is_some()
    }

    /// A wait for a counter, or a flush, that covers `operation` and that `thread` knows.
    fn proof_of_completion(&self, operation: &Operation, thread: &ThreadClock) -> Option<Epoch> {
        if let Some((counter, number)) = operation.counted
            && let Some(wait) = self.counts[counter].known_observation(number, thread)
        {
            return Some(wait);
        }
        let lane = &self.lanes[operation.lane];
        covering_flush(&self.contexts[lane.context].flushes, operation.issued, thread)
            .or_else(|| covering_flush(&lane.flushes, operation.issued, thread))
    }

    /// A quiet, or a wait for a signal, that covers `operation` and that `thread` knows.
    fn proof_of_arrival(&self, operation: &Operation, thread: &ThreadClock) -> Option<Epoch> {
        let issued = operation.issued;
        let lane = &self.lanes[operation.lane];
        if let Some(quiet) = covering_flush(&self.contexts[lane.context].quiets, issued, thread) {
            return Some(quiet);
        }
        if operation.opcode == opcode::GET {
            return None; // No signal covers a get.
        }
        let first_later = lane.strong_updates.partition_point(|update| update.issued < issued.time);
        let covering = lane.strong_updates[first_later..]
            .iter()
            .filter(|update| update.earlier.as_ref().is_some_and(|earlier| earlier.knows(issued)));
        let mut updates = operation.update.iter().chain(covering);
        updates.find_map(|update| update.known_observation(&self.counts, thread))
    }
}

/// The end of one of `flushes` that covers the operation called at `issued`, and that `thread` knows.
fn covering_flush(flushes: &[FlushRecord], issued: Epoch, thread: &ThreadClock) -> Option<Epoch> {
    let first_later = flushes.partition_point(|flush| flush.ended.time < issued.time);
    for flush in &flushes[first_later..] {
        if issued.time <= flush.started && thread.knows(flush.ended) && flush.earlier.knows(issued)
        {
            return Some(flush.ended);
        }
    }
    None
}
