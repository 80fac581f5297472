//! The ordering contract: which events prove that an operation is over.
//!
//! Nothing here asks what the network has really done, so luck hides no missing flush or signal.

use super::clock::{Epoch, ThreadClock, VectorClock};
use super::counts::CountHistory;
use gin_device::abi::opcode;
use gin_device::observe::Flush;
use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ops::Range;
use std::rc::Rc;

/// One rank's context in one communicator: the rank's member number, and the context's index.
pub type ContextKey = (usize, u32);

/// How far an operation has got.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    /// What a flush promises.
    Complete,
    /// What a signal or a quiet promises of a put.
    Visible,
}

/// An addition to a signal.
pub struct SignalUpdate {
    pub issued: u64,
    pub amount: u64,
    /// For a strong one, what was earlier than it.
    pub earlier: Option<VectorClock>,
    /// Until it arrives.
    pub sender: Cell<Option<ThreadClock>>,
    /// Its sender's count, and the sum unless it is a window signal.
    pub tallies: (usize, Option<usize>),
    /// Its numbers in those, once it has arrived.
    pub numbers: Cell<Option<(u64, u64)>>,
}

/// A write whose words can each be seen to arrive: packets, or an aligned value.
pub struct PollableWrite {
    pub sender: ThreadClock,
    pub value: Option<u64>,
    /// The values that were put to the same place before, which a poll may still find. Oldest first.
    pub superseded: RefCell<VecDeque<Rc<Operation>>>,
    /// By word.
    pub sightings: RefCell<BTreeMap<u64, Vec<Epoch>>>,
}

pub struct Operation {
    pub issued: Epoch,
    pub opcode: u8,
    pub peer: usize,
    /// The addresses of its source and its destination.
    pub starts: [u64; 2],
    pub len: u64,
    pub lane: usize,
    /// Its counter's tally, and its number there.
    pub counted: Option<(usize, u64)>,
    /// The update that it is, or that goes with it.
    pub update: Option<Rc<SignalUpdate>>,
    pub words: Option<PollableWrite>,
    /// By stage, the proof that was last found.
    pub proofs: [Cell<Option<Epoch>>; 2],
}

/// The end of a flush or a quiet.
struct FlushRecord {
    ended: Epoch,
    started: u64,
    earlier: VectorClock,
}

#[derive(Default)]
struct Context {
    flushes: Vec<FlushRecord>,
    quiets: Vec<FlushRecord>,
}

/// One context's operations with one peer.
struct Lane {
    context: usize,
    flushes: Vec<FlushRecord>,
    strong_updates: Vec<Rc<SignalUpdate>>,
}

/// Every list is in time order.
#[derive(Default)]
pub struct ProofLog {
    contexts: Vec<Context>,
    lanes: Vec<Lane>,
    context_numbers: BTreeMap<ContextKey, usize>,
    lane_numbers: HashMap<(ContextKey, usize), usize>,
    pub tallies: Vec<CountHistory>,
}

impl ProofLog {
    pub fn lane(&mut self, key: ContextKey, peer: usize) -> usize {
        *self.lane_numbers.entry((key, peer)).or_insert_with(|| {
            let context = *self.context_numbers.entry(key).or_insert_with(|| {
                self.contexts.push(Context::default());
                self.contexts.len() - 1
            });
            self.lanes.push(Lane { context, flushes: Vec::new(), strong_updates: Vec::new() });
            self.lanes.len() - 1
        })
    }

    pub fn new_tally(&mut self) -> usize {
        self.tallies.push(CountHistory::default());
        self.tallies.len() - 1
    }

    pub fn send(&mut self, lane: usize, update: &Rc<SignalUpdate>) {
        if update.earlier.is_some() {
            self.lanes[lane].strong_updates.push(update.clone());
        }
    }

    /// `word` is what the word holds now. Only that of a window signal can differ from its tally's.
    pub fn arrive(&mut self, update: &SignalUpdate, word: u64) {
        let Some(sender) = update.sender.take() else { return };
        if let (own, None) = update.tallies {
            self.tallies[own].value = word.wrapping_sub(update.amount);
        }
        let mut add = |tally: usize| {
            self.tallies[tally].trim();
            self.tallies[tally].add(update.amount, sender.clone())
        };
        update.numbers.set(Some((add(update.tallies.0), update.tallies.1.map_or(0, add))));
    }

    /// The flush's `peer` is a process.
    pub fn flush(&mut self, member: usize, flush: Flush, caller: &mut ThreadClock, time: u64) {
        for (&key, &context) in
            self.context_numbers.range((member, flush.first)..(member, flush.end))
        {
            let pledges = match flush.peer.map(|peer| self.lane_numbers.get(&(key, peer))) {
                Some(Some(&lane)) => &mut self.lanes[lane].flushes,
                Some(None) => continue,
                None if flush.is_quiet => &mut self.contexts[context].quiets,
                None => &mut self.contexts[context].flushes,
            };
            let ended = caller.act(time);
            let earlier = caller.of_own_rank();
            pledges.push(FlushRecord { ended, started: flush.started.0, earlier });
        }
    }

    /// Whether `viewer` can know that `operation` has reached `stage`, at least in those of its bytes.
    pub fn is_over(
        &self,
        operation: &Operation,
        stage: Stage,
        bytes: Range<u64>,
        viewer: &ThreadClock,
    ) -> bool {
        let cached = &operation.proofs[stage as usize];
        if cached.get().is_some_and(|proof| viewer.knows(proof)) {
            return true;
        }
        if let Some(PollableWrite { sightings, .. }) = &operation.words {
            let sightings = sightings.borrow();
            let is_seen = |word| {
                sightings.get(&word).is_some_and(|seen| seen.iter().any(|&at| viewer.knows(at)))
            };
            if (bytes.start / 8..bytes.end.div_ceil(8)).all(is_seen) {
                return true;
            }
        }
        self.prove(operation, stage, viewer).inspect(|&proof| cached.set(Some(proof))).is_some()
    }

    fn prove(&self, operation: &Operation, stage: Stage, viewer: &ThreadClock) -> Option<Epoch> {
        let lane = &self.lanes[operation.lane];
        let issued = operation.issued;
        let context = &self.contexts[lane.context];
        let pledged = |pledges: &[FlushRecord]| {
            let later =
                &pledges[pledges.partition_point(|pledge| pledge.ended.time < issued.time)..];
            let covers = |pledge: &&FlushRecord| {
                issued.time <= pledge.started
                    && viewer.knows(pledge.ended)
                    && pledge.earlier.knows(issued)
            };
            later.iter().find(covers).map(|pledge| pledge.ended)
        };
        let flushed = || {
            let counted =
                |(tally, number): (usize, u64)| self.tallies[tally].sighting(number, viewer);
            (operation.counted.and_then(counted))
                .or_else(|| pledged(&context.flushes))
                .or_else(|| pledged(&lane.flushes))
        };
        // Data that has arrived no longer needs its source. No signal vouches for a get.
        let signalled = || {
            let updates = &lane.strong_updates;
            let later = &updates[updates.partition_point(|update| update.issued < issued.time)..];
            let covers = |update: &&Rc<SignalUpdate>| {
                update.earlier.as_ref().is_some_and(|clock| clock.knows(issued))
            };
            let mut vouchers = operation.update.iter().chain(later.iter().filter(covers));
            (operation.opcode != opcode::GET)
                .then(|| vouchers.find_map(|update| self.sighting(update, viewer)))?
        };
        (stage == Stage::Complete)
            .then(flushed)
            .flatten()
            .or_else(|| pledged(&context.quiets))
            .or_else(signalled)
    }

    fn sighting(&self, update: &SignalUpdate, viewer: &ThreadClock) -> Option<Epoch> {
        let (own, sum) = update.tallies;
        let (in_own, in_sum) = update.numbers.get()?;
        self.tallies[own]
            .sighting(in_own, viewer)
            .or_else(|| self.tallies[sum?].sighting(in_sum, viewer))
    }
}
