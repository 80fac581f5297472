//! The virtual clock, and the events that are due.

use std::cmp::Ordering;
use std::collections::{BinaryHeap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

struct Entry<E> {
    /// The time, and then the order of entry.
    key: (u64, u64),
    event: E,
}

impl<E> PartialEq for Entry<E> {
    fn eq(&self, other: &Self) -> bool {
        self.key == other.key
    }
}

impl<E> Eq for Entry<E> {}

impl<E> PartialOrd for Entry<E> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<E> Ord for Entry<E> {
    fn cmp(&self, other: &Self) -> Ordering {
        other.key.cmp(&self.key)
    }
}

pub struct EventQueue<E> {
    /// In nanoseconds. It is never zero, which kernels take for a clock that they have not read.
    pub clock: Arc<AtomicU64>,
    entered: u64,
    entries: BinaryHeap<Entry<E>>,
    /// These come before all entries.
    urgent: VecDeque<E>,
}

impl<E> EventQueue<E> {
    pub fn new() -> Self {
        Self {
            clock: Arc::new(1.into()),
            entered: 0,
            entries: BinaryHeap::new(),
            urgent: VecDeque::new(),
        }
    }

    pub fn now(&self) -> u64 {
        self.clock.load(Relaxed)
    }

    pub fn at(&mut self, time: u64, event: E) {
        self.entered += 1;
        self.entries.push(Entry { key: (time.max(self.now()), self.entered), event });
    }

    pub fn after(&mut self, delay: u64, event: E) {
        self.at(self.now().saturating_add(delay), event);
    }

    pub fn at_once(&mut self, event: E) {
        self.urgent.push_back(event);
    }

    /// The next event, unless `limit` comes first.
    pub fn next_by(&mut self, limit: u64) -> Option<E> {
        if !self.urgent.is_empty() {
            return self.urgent.pop_front();
        }
        self.skip_to(self.entries.peek().map(|entry| entry.key.0).filter(|&time| time <= limit)?);
        self.entries.pop().map(|entry| entry.event)
    }

    pub fn skip_to(&mut self, time: u64) {
        self.clock.store(self.now().max(time), Relaxed);
    }
}
