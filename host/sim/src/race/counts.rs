//! The additions to one count, and who has seen how many of them.

use super::clock::{Epoch, ThreadClock, VectorClock};
use gin_device::observe::reached;
use std::collections::VecDeque;

/// A wait that lags further behind than this is credited with more than it waited for.
pub const MAX_UNSEEN: usize = 128;

#[derive(Default)]
pub struct CountHistory {
    pub value: u64,
    /// The additions that no wait has needed yet: the value before each, and its sender's view.
    unseen: VecDeque<(u64, ThreadClock)>,
    /// The number of those before them.
    seen: u64,
    /// All that their senders knew. The last one's view is apart, since its next replaces it.
    clock: VectorClock,
    latest: Option<ThreadClock>,
    /// In time order, with `seen` as it then was.
    sightings: Vec<(Epoch, u64)>,
}

impl CountHistory {
    /// Returns the addition's number.
    pub fn add(&mut self, amount: u64, sender: ThreadClock) -> u64 {
        self.unseen.push_back((self.value, sender));
        self.value = self.value.wrapping_add(amount);
        self.seen + self.unseen.len() as u64 - 1
    }

    pub fn has_unseen(&self) -> bool {
        !self.unseen.is_empty()
    }

    /// Bounds the memory of a count that nobody looks at.
    pub fn trim(&mut self) {
        self.take(self.unseen.len().saturating_sub(MAX_UNSEEN));
    }

    /// The additions that a wait for `target` needs. Later ones that have arrived were only lucky.
    pub fn needed_for(&self, target: Option<u64>) -> usize {
        let mut after = self.value;
        // One that is large enough to wrap takes the count back, so those before it are needed again.
        let is_spare = |&&(before, _): &&(u64, ThreadClock)| {
            let rises = reached(std::mem::replace(&mut after, before), before);
            rises && target.is_some_and(|goal| reached(before, goal))
        };
        self.unseen.len() - self.unseen.iter().rev().take_while(is_spare).count()
    }

    /// For additions that come in no known order, so that a part of them proves nothing.
    pub fn all_or_none_for(&self, target: u64) -> usize {
        if reached(target, self.value) { self.unseen.len() } else { 0 }
    }

    fn take(&mut self, count: usize) {
        for (_, sender) in self.unseen.drain(..count) {
            match self.latest.take() {
                // A weak update can overtake an earlier one.
                Some(other) if other.is_ahead_of(&sender) => self.latest = Some(other),
                Some(other) if !sender.is_ahead_of(&other) => {
                    other.release(&mut self.clock);
                    self.latest = Some(sender);
                }
                _ => self.latest = Some(sender),
            }
        }
        self.seen += count as u64;
    }

    /// `viewer` has seen `count` more additions, at `time`.
    pub fn see(&mut self, count: usize, viewer: &mut ThreadClock, time: u64) {
        self.take(count);
        viewer.acquire(&self.clock);
        for sender in self.latest.iter() {
            viewer.acquire_view(sender);
        }
        let is_repeat = |&(stamp, seen): &(Epoch, u64)| seen == self.seen && viewer.knows(stamp);
        if self.seen != 0 && !self.sightings.last().is_some_and(is_repeat) {
            self.sightings.push((viewer.act(time), self.seen));
        }
    }

    /// An event that `viewer` knows of, in which addition `number` was seen.
    pub fn sighting(&self, number: u64, viewer: &ThreadClock) -> Option<Epoch> {
        let first = self.sightings.partition_point(|&(_, seen)| seen <= number);
        self.sightings[first..].iter().map(|&(stamp, _)| stamp).find(|&stamp| viewer.knows(stamp))
    }
}
