//! What the checker remembers of a put, a get or a signal after its call has returned.

use super::clock::{Epoch, ThreadClock, VectorClock};
use super::counts::{CountId, Counts};
use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::rc::Rc;

/// How far an operation has got.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    /// A put's source may be reused, or a get's data has come. A flush promises this.
    Complete,
    /// A put's data is visible at its target. A signal or a quiet promises this.
    Visible,
}

/// A put, a get, or a signal's update on its own. It lives for as long as shadow memory refers to it.
pub struct Operation {
    /// Its call.
    pub issued: Epoch,
    pub opcode: u8,
    /// The process at the other end.
    pub peer: usize,
    /// The address of its first source byte.
    pub source: u64,
    /// The address of its first destination byte.
    pub destination: u64,
    pub len: u64,
    /// The number of its lane in the [`ProofLog`](super::proofs::ProofLog).
    pub lane: usize,
    /// The counter that counts it, and its number among that counter's additions.
    pub counted: Option<(CountId, u64)>,
    /// The update that it is, or that it carries.
    pub update: Option<Rc<SignalUpdate>>,
    pub pollable: Option<PollableWrite>,
    /// By stage, the proof that was last found. The next thread to ask usually knows it too.
    pub cached_proofs: [Cell<Option<Epoch>>; 2],
}

/// One addition to a signal, from its call on.
pub struct SignalUpdate {
    /// The time of its call.
    pub issued: u64,
    pub amount: u64,
    /// The sending rank's earlier events, whose puts a strong update covers. A weak one has none.
    pub earlier: Option<VectorClock>,
    /// The sender's clock at the call. It moves to the signal's history when the update arrives.
    pub sender: Cell<Option<ThreadClock>>,
    /// The count of this sender's updates, or a window signal's only count.
    pub count: CountId,
    /// The sum over all senders, unless this updates a window signal.
    pub sum: Option<CountId>,
    /// Its numbers among the additions to `count` and to `sum`, once it has arrived.
    pub numbers: Cell<Option<(u64, u64)>>,
}

impl SignalUpdate {
    /// Enters the update in its signal's histories. `word` is the value that it has left in memory.
    pub fn arrive(&self, counts: &mut Counts, word: u64) {
        let Some(sender) = self.sender.take() else { return };
        if self.sum.is_none() {
            // A window signal is plain memory, which may have been stored to since its last update.
            counts[self.count].value = word.wrapping_sub(self.amount);
        }
        let mut add_to = |count: CountId| {
            counts[count].trim();
            counts[count].add(self.amount, sender.clone())
        };
        self.numbers.set(Some((add_to(self.count), self.sum.map_or(0, add_to))));
    }

    /// An event that observed this update, and that `thread` knows.
    pub fn known_observation(&self, counts: &Counts, thread: &ThreadClock) -> Option<Epoch> {
        let (in_count, in_sum) = self.numbers.get()?;
        let of_sender = counts[self.count].known_observation(in_count, thread);
        of_sender.or_else(|| counts[self.sum?].known_observation(in_sum, thread))
    }
}

/// The part of a put that a receiver may poll for, because each 8-byte word of it arrives in one piece.
/// Such a put is a run of packets, or one aligned `put_value`.
pub struct PollableWrite {
    /// The sender's clock at the call.
    pub sender: ThreadClock,
    /// The data of a `put_value`. Packets have none here, since their flags show their arrival.
    pub value: Option<u64>,
    /// Earlier `put_value`s to the same place, oldest first. A poll may still find one of their values.
    pub superseded: RefCell<VecDeque<Rc<Operation>>>,
    /// By word of the put, the events that found that it had arrived.
    pub observations: RefCell<BTreeMap<u64, Vec<Epoch>>>,
}

impl PollableWrite {
    /// `observer` has found, at `time`, that the put's word of that index has arrived.
    pub fn observe(&self, word: u64, observer: &mut ThreadClock, time: u64) {
        let mut observations = self.observations.borrow_mut();
        let events = observations.entry(word).or_default();
        if !events.last().is_some_and(|&event| observer.knows(event)) {
            events.push(observer.new_event(time));
        }
    }

    /// Whether `thread` knows that these bytes, counted from the put's start, have arrived.
    pub fn is_known_to_have_arrived(&self, bytes: Range<u64>, thread: &ThreadClock) -> bool {
        let observations = self.observations.borrow();
        (bytes.start / 8..bytes.end.div_ceil(8)).all(|word| {
            let events = observations.get(&word);
            events.is_some_and(|events| events.iter().any(|&event| thread.knows(event)))
        })
    }
}
