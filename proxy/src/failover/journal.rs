//! Records a lane's outstanding requests, and works out which of them took effect before its
//! connection was lost.

use crate::transport::{Completion, Place, RequestId, SIGNAL_SLOT, Work};
use std::collections::{BTreeMap, VecDeque};

/// The reason why it cannot be known whether a request took effect. The lane then fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum UnknownOutcome {
    #[error("low-latency packets may or may not have arrived")]
    Packets,
    #[error("a signal at a window address may or may not have been counted")]
    WindowSignal,
    #[error("signals whose amounts add up to zero may or may not have been counted")]
    Cancelling,
    #[error("the peer's signal words do not match what was sent")]
    Mismatch,
}

/// Values of the peer's signal words, by offset.
pub type SignalWords = BTreeMap<u64, u64>;

/// One outstanding request.
struct Entry {
    id: RequestId,
    /// `None` once the request is known to have taken effect.
    work: Option<Work>,
}

impl Entry {
    /// Returns the word's offset and the amount, if the request changes the signal table.
    #[inline(always)]
    fn signal(&self) -> Option<(u64, u64)> {
        match self.work {
            Some(Work::Add { to: Place { slot: SIGNAL_SLOT, offset }, amount, .. }) => {
                (amount != 0).then_some((offset, amount))
            }
            _ => None,
        }
    }
}

/// A lane's outstanding requests in order, and the totals that it has added to the peer's signals.
pub struct Journal {
    entries: VecDeque<Entry>,
    /// The sequence number of the first entry.
    head: u32,
    /// How many of the first entries have been posted. The peer cannot have seen the others.
    posted: usize,
    /// What the peer's signal words hold without the entries. `None` for a lane that cannot fail
    /// over.
    totals: Option<SignalWords>,
}

impl Journal {
    pub fn new(depth: u32, counts_signals: bool) -> Self {
        let entries = VecDeque::with_capacity(depth as usize);
        Self { entries, head: 0, posted: 0, totals: counts_signals.then(SignalWords::new) }
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    #[inline]
    pub fn has_posted(&self) -> bool {
        self.posted > 0
    }

    /// Adds a request that the caller posts at once, as it did all earlier ones. Returns its
    /// sequence number.
    #[inline(always)]
    pub fn post(&mut self, id: RequestId, work: Work) -> u32 {
        self.hold(id, work);
        self.posted += 1;
        self.head.wrapping_add(self.posted as u32 - 1)
    }

    /// Adds a request that is not posted yet.
    #[inline(always)]
    pub fn hold(&mut self, id: RequestId, work: Work) {
        self.entries.push_back(Entry { id, work: Some(work) });
    }

    /// Adds to the total of a signal word. It allocates only on a word's first use.
    #[inline]
    pub fn count(&mut self, offset: u64, amount: u64) {
        if let Some(totals) = &mut self.totals {
            let total = totals.entry(offset).or_default();
            *total = total.wrapping_add(amount);
        }
    }

    /// Returns the request with that sequence number if it is outstanding, or else the oldest.
    pub fn request_to_blame(&self, sequence: Option<u32>) -> Option<(RequestId, Option<Work>)> {
        let named = sequence.and_then(|at| self.entries.get(at.wrapping_sub(self.head) as usize));
        named.or(self.entries.front()).map(|entry| (entry.id, entry.work))
    }

    /// Completes all requests up to and including `sequence`. Returns whether that was a posted
    /// request.
    #[inline]
    pub fn retire(&mut self, sequence: u32, completions: &mut Vec<Completion>) -> bool {
        let last = sequence.wrapping_sub(self.head) as usize;
        if last < self.posted {
            self.retire_first(last + 1, completions);
            self.retire_applied(completions);
            return true;
        }
        false
    }

    /// Completes the oldest requests, as far as they are known to have taken effect.
    #[inline]
    pub fn retire_applied(&mut self, completions: &mut Vec<Completion>) {
        let applied = self.entries.iter().take_while(|entry| entry.work.is_none()).count();
        if applied > 0 {
            self.retire_first(applied, completions);
        }
    }

    #[inline]
    fn retire_first(&mut self, count: usize, completions: &mut Vec<Completion>) {
        completions.push(Completion::success(self.entries[count - 1].id));
        if self.totals.is_some() {
            for index in 0..count {
                self.count_entry(index);
            }
        }
        self.entries.drain(..count);
        self.head = self.head.wrapping_add(count as u32);
        self.posted -= count;
    }

    #[inline]
    fn count_entry(&mut self, index: usize) {
        if let Some((offset, amount)) = self.entries[index].signal() {
            self.count(offset, amount);
        }
    }

    /// The posted requests that change the signal table, with their positions.
    fn signals(&self) -> impl Iterator<Item = (usize, (u64, u64))> {
        let posted = self.entries.iter().take(self.posted).enumerate();
        posted.filter_map(|(index, entry)| Some((index, entry.signal()?)))
    }

    /// Returns the offset of a word that `resolve` needs and that is not in `known`.
    pub fn unknown_word(&self, known: &SignalWords) -> Option<u64> {
        self.signals().map(|(_, (offset, _))| offset).find(|offset| !known.contains_key(offset))
    }

    /// Marks the requests that took effect. `words` are the peer's signal words, read after it
    /// closed the old connection.
    pub fn resolve(&mut self, words: SignalWords) -> Result<(), UnknownOutcome> {
        let applied = self.applied_by(words)?;
        // The responder executes an addition only after all earlier requests, so no addition has
        // happened after a signal that is missing. A write may have: under adaptive routing it is
        // placed as it arrives.
        let mut is_after_missing_signal = false;
        for entry in self.entries.range(applied..self.posted) {
            is_after_missing_signal |= entry.signal().is_some();
            match entry.work {
                Some(Work::Packets { .. } | Work::Value { is_packet: true, .. }) => {
                    return Err(UnknownOutcome::Packets);
                }
                Some(Work::Add { amount: 1.., .. }) if !is_after_missing_signal => {
                    return Err(UnknownOutcome::WindowSignal);
                }
                _ => {}
            }
        }
        // A read's response may have been lost, unless a later signal was fenced behind it.
        let mut reads_are_done = false;
        for index in (0..applied).rev() {
            self.count_entry(index);
            let work = &mut self.entries[index].work;
            reads_are_done |= matches!(work, Some(Work::Add { after_reads: true, .. }));
            if reads_are_done || !matches!(work, Some(Work::Read { .. } | Work::FlushRead { .. })) {
                *work = None;
            }
        }
        Ok(())
    }

    /// Returns the number of entries up to and including the last signal that took effect. That is
    /// the one prefix of the journal whose signals add up to every word.
    fn applied_by(&self, mut unexplained: SignalWords) -> Result<usize, UnknownOutcome> {
        for (offset, value) in &mut unexplained {
            let total = self.totals.as_ref().and_then(|totals| totals.get(offset));
            *value = value.wrapping_sub(total.copied().unwrap_or(0));
        }
        let mut mismatched_words = unexplained.values().filter(|&&rest| rest != 0).count();
        let mut matching_prefix = (mismatched_words == 0).then_some(0);
        for (index, (offset, amount)) in self.signals() {
            let rest = unexplained.get_mut(&offset).ok_or(UnknownOutcome::Mismatch)?;
            mismatched_words =
                mismatched_words + usize::from(*rest == 0) - usize::from(*rest == amount);
            *rest = rest.wrapping_sub(amount);
            if mismatched_words == 0 && matching_prefix.replace(index + 1).is_some() {
                return Err(UnknownOutcome::Cancelling);
            }
        }
        matching_prefix.ok_or(UnknownOutcome::Mismatch)
    }

    /// Returns the requests that have yet to take effect, in order and with their sequence numbers.
    /// They count as posted from now on.
    pub fn replay(&mut self) -> impl Iterator<Item = (u32, Work)> {
        self.posted = self.entries.len();
        let numbered = self.entries.iter().zip(0..);
        numbered.filter_map(|(entry, at)| Some((self.head.wrapping_add(at), entry.work?)))
    }

    pub fn clear(&mut self) {
        self.entries.clear();
        self.posted = 0;
    }
}
