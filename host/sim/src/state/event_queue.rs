//! The simulated clock, and the queue of events that moves it.

use std::cmp::Ordering;
use std::collections::{BinaryHeap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// An event and its place in the queue. The earliest is the greatest, since the heap yields its greatest.
struct Entry<E> {
    time: u64,
    /// Events with equal times come in the order in which they were pushed.
    sequence: u64,
    event: E,
}

impl<E> Ord for Entry<E> {
    fn cmp(&self, other: &Self) -> Ordering {
        (other.time, other.sequence).cmp(&(self.time, self.sequence))
    }
}

impl<E> PartialOrd for Entry<E> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<E> PartialEq for Entry<E> {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl<E> Eq for Entry<E> {}

/// The future events of a discrete-event simulation. Taking one moves the clock on to its time.
pub struct EventQueue<E> {
    /// In nanoseconds. It starts at 1, since kernels take zero for a clock that they have not read.
    pub clock: Arc<AtomicU64>,
    /// How many entries there have been.
    pushed: u64,
    entries: BinaryHeap<Entry<E>>,
    /// Events that come before all entries, and take no time.
    immediate: VecDeque<E>,
}

impl<E> EventQueue<E> {
    pub fn new() -> Self {
        Self {
            clock: Arc::new(AtomicU64::new(1)),
            pushed: 0,
            entries: BinaryHeap::new(),
            immediate: VecDeque::new(),
        }
    }

    pub fn now(&self) -> u64 {
        self.clock.load(Relaxed)
    }

    /// Adds an event at `time`, or now if that has passed.
    pub fn push(&mut self, time: u64, event: E) {
        self.pushed += 1;
        self.entries.push(Entry { time: time.max(self.now()), sequence: self.pushed, event });
    }

    pub fn push_immediate(&mut self, event: E) {
        self.immediate.push_back(event);
    }

    /// Takes the next event, unless it is later than `limit`.
    pub fn pop_until(&mut self, limit: u64) -> Option<E> {
        if let Some(event) = self.immediate.pop_front() {
            return Some(event);
        }
        if self.entries.peek()?.time > limit {
            return None;
        }
        let entry = self.entries.pop()?;
        self.advance_to(entry.time);
        Some(entry.event)
    }

    /// Moves the clock on to `time`, unless it is there already.
    pub fn advance_to(&mut self, time: u64) {
        self.clock.store(self.now().max(time), Relaxed);
    }
}
