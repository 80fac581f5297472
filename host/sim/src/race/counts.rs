//! The history of each signal and counter: its additions, and the events that observed them.
//!
//! A wait is credited only with the additions that it needed to reach its target. Later ones that had
//! already arrived were luck, and order nothing.

use super::clock::{Epoch, ThreadClock, VectorClock};
use gin_device::abi::reached;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ops::{Index, IndexMut, Range};

/// A wait that lags more additions behind than this is credited with more than it waited for.
pub const MAX_UNOBSERVED: usize = 128;

/// An addition that no wait has needed yet.
struct Addition {
    value_before: u64,
    sender: ThreadClock,
}

/// The additions to one count, numbered from 0 in the order of their arrival.
#[derive(Default)]
pub struct CountHistory {
    /// The sum of all additions.
    pub value: u64,
    /// How many additions some wait has needed. They come before those in `unobserved`.
    observed: u64,
    unobserved: VecDeque<Addition>,
    /// All that the senders of the observed additions knew, but for `last_sender`.
    senders: VectorClock,
    /// The last of those senders. It is kept apart since its next addition replaces it, with no join.
    last_sender: Option<ThreadClock>,
    /// The waits and reads in time order, each with the number of additions that it observed.
    observations: Vec<(Epoch, u64)>,
}

impl CountHistory {
    /// Appends an addition, and returns its number.
    pub fn add(&mut self, amount: u64, sender: ThreadClock) -> u64 {
        self.unobserved.push_back(Addition { value_before: self.value, sender });
        self.value = self.value.wrapping_add(amount);
        self.observed + self.unobserved.len() as u64 - 1
    }

    /// Bounds the memory of a count that nobody looks at.
    pub fn trim(&mut self) {
        self.mark_observed(self.unobserved.len().saturating_sub(MAX_UNOBSERVED));
    }

    /// `observer` has found, at `time`, that a signal has reached `target`. With no target, it has read
    /// the signal's whole value.
    pub fn observe_signal(&mut self, target: Option<u64>, observer: &mut ThreadClock, time: u64) {
        let mut needed = self.unobserved.len();
        if let Some(target) = target {
            let mut value_after = self.value;
            for &Addition { value_before, .. } in self.unobserved.iter().rev() {
                // An amount that wraps takes the count back, so the additions before it are needed again.
                let has_risen = reached(value_after, value_before);
                if !has_risen || !reached(value_before, target) {
                    break;
                }
                needed -= 1;
                value_after = value_before;
            }
        }
        self.observe(needed, observer, time);
    }

    /// `observer` has found, at `time`, that a counter has reached `target`. Transfers complete in no
    /// known order, so that proves nothing unless the target counts them all.
    pub fn observe_counter(&mut self, target: u64, observer: &mut ThreadClock, time: u64) {
        let needed = if reached(target, self.value) { self.unobserved.len() } else { 0 };
        self.observe(needed, observer, time);
    }

    /// Credits `observer` with all the additions that were observed before, and `count` more.
    fn observe(&mut self, count: usize, observer: &mut ThreadClock, time: u64) {
        self.mark_observed(count);
        observer.acquire(&self.senders);
        if let Some(sender) = &self.last_sender {
            observer.acquire_from(sender);
        }
        let is_repeat =
            |&(event, observed): &(Epoch, u64)| observed == self.observed && observer.knows(event);
        if self.observed != 0 && !self.observations.last().is_some_and(is_repeat) {
            self.observations.push((observer.new_event(time), self.observed));
        }
    }

    /// Moves the oldest `count` unobserved additions to the observed ones.
    fn mark_observed(&mut self, count: usize) {
        for Addition { sender, .. } in self.unobserved.drain(..count) {
            if let Some(last) = &self.last_sender {
                if last.is_later_copy_of(&sender) {
                    continue; // A weak update has overtaken this one, and knew more.
                }
                if !sender.is_later_copy_of(last) {
                    last.release(&mut self.senders);
                }
            }
            self.last_sender = Some(sender);
        }
        self.observed += count as u64;
    }

    /// An event that observed addition `number`, and that `thread` knows.
    pub fn known_observation(&self, number: u64, thread: &ThreadClock) -> Option<Epoch> {
        let first = self.observations.partition_point(|&(_, observed)| observed <= number);
        let mut events = self.observations[first..].iter().map(|&(event, _)| event);
        events.find(|&event| thread.knows(event))
    }
}

/// The index of a [`CountHistory`] in [`Counts`].
#[derive(Clone, Copy)]
pub struct CountId(usize);

/// What a signal's update adds to.
#[derive(Clone, Copy)]
pub enum SignalTarget {
    /// A signal of a communicator's member.
    Indexed { member: usize, index: usize },
    /// A window signal, by its address.
    Word(u64),
}

/// The histories of one rank's copy of a signal, since a wait can be for one sender or for the sum.
struct SignalCounts {
    sum: CountId,
    /// By sending process.
    senders: HashMap<usize, CountId>,
}

/// The histories of all signals and counters. Each is made when it is first used.
#[derive(Default)]
pub struct Counts {
    histories: Vec<CountHistory>,
    /// By member and index.
    signals: HashMap<(usize, usize), SignalCounts>,
    /// By member and index.
    counters: HashMap<(usize, usize), CountId>,
    /// Window signals, by address.
    words: BTreeMap<u64, CountId>,
}

fn new_history(histories: &mut Vec<CountHistory>) -> CountId {
    histories.push(CountHistory::default());
    CountId(histories.len() - 1)
}

impl Counts {
    pub fn counter(&mut self, member: usize, index: usize) -> CountId {
        *self.counters.entry((member, index)).or_insert_with(|| new_history(&mut self.histories))
    }

    /// The count that an update from process `sender` adds to, and the sum that it also adds to. A window
    /// signal has one count for all senders, and no sum.
    pub fn updated_by(
        &mut self,
        target: SignalTarget,
        sender: usize,
    ) -> (CountId, Option<CountId>) {
        let mut new = || new_history(&mut self.histories);
        match target {
            SignalTarget::Word(address) => (*self.words.entry(address).or_insert_with(new), None),
            SignalTarget::Indexed { member, index } => {
                let signal = self
                    .signals
                    .entry((member, index))
                    .or_insert_with(|| SignalCounts { sum: new(), senders: HashMap::new() });
                (*signal.senders.entry(sender).or_insert_with(new), Some(signal.sum))
            }
        }
    }

    /// The count of a signal's updates from process `sender`, or their sum, if any has been sent.
    pub fn signal(&self, member: usize, index: usize, sender: Option<usize>) -> Option<CountId> {
        let signal = self.signals.get(&(member, index))?;
        match sender {
            Some(sender) => signal.senders.get(&sender).copied(),
            None => Some(signal.sum),
        }
    }

    /// The count of the window signal at `address`, if any update has been sent to it.
    pub fn word(&self, address: u64) -> Option<CountId> {
        self.words.get(&address).copied()
    }

    /// Forgets the window signals of freed memory, whose addresses are being used again.
    pub fn forget_words(&mut self, addresses: Range<u64>) {
        while let Some((&address, _)) = self.words.range(addresses.clone()).next() {
            self.words.remove(&address);
        }
    }

    /// The processes whose updates of a signal have arrived, though no wait has needed them, in order.
    pub fn unobserved_senders(&self, member: usize, index: usize) -> Vec<usize> {
        let has_unobserved = |count: CountId| !self[count].unobserved.is_empty();
        let mut senders = Vec::new();
        if let Some(signal) = self.signals.get(&(member, index))
            && has_unobserved(signal.sum)
        {
            for (&sender, &count) in &signal.senders {
                if has_unobserved(count) {
                    senders.push(sender);
                }
            }
        }
        senders.sort_unstable();
        senders
    }
}

impl Index<CountId> for Counts {
    type Output = CountHistory;

    fn index(&self, count: CountId) -> &CountHistory {
        &self.histories[count.0]
    }
}

impl IndexMut<CountId> for Counts {
    fn index_mut(&mut self, count: CountId) -> &mut CountHistory {
        &mut self.histories[count.0]
    }
}
