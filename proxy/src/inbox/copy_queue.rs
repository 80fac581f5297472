//! One transport's queue of copies, stores and additions that involve GPU memory, which it feeds to
//! the inbox.

use super::ring::Inbox;
use gin_device::abi::{INBOX_ADDRESSES, InboxEntry, SHORT_COPY, entry_kind};
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The most entries that one queue has in the inbox, which it shares with the others.
const MAX_POSTED: usize = 256;
/// The bytes that a block of the service kernel copies with one round of loads.
const PIECE: u64 = 28 << 10;
/// A long copy is cut into about this many entries, so that all blocks share it.
const PIECES_PER_COPY: u64 = 16;
const MAX_PIECE: u64 = 8 * PIECE;
/// The entry size for a copy whose two sides are aligned differently. A waiting thread may have to
/// copy such an entry byte by byte, and it checks its deadline only between entries.
const SKEWED_PIECE: u64 = PIECE / 4;
/// How long short entries are left to waiting kernels, before the service kernel is launched for
/// them.
const WAITERS_GRACE: Duration = Duration::from_micros(20);

/// The part of one copy, store or addition that has not been posted to the inbox yet.
struct Operation {
    kind: u32,
    to: u64,
    /// The source address of a copy, or else the value.
    operand: u64,
    len: u64,
    /// The most bytes in each of a copy's entries.
    piece: u64,
    /// Whether it waits until all earlier operations are done.
    is_ordered: bool,
}

impl Operation {
    /// Returns the length of the next entry. A waiting thread copies in the widest unit to which an
    /// entry's addresses and length are all aligned. So the unaligned ends of a long copy get
    /// entries of their own, if that leaves the rest aligned.
    fn next_entry_len(&self) -> u64 {
        let skew = self.to % 16;
        if self.len <= SHORT_COPY.into() || skew != self.operand % 16 {
            self.len.min(self.piece)
        } else if skew != 0 {
            16 - skew
        } else {
            (self.len / 16 * 16).min(self.piece)
        }
    }
}

/// An entry that is in the inbox.
struct Posted {
    ticket: u64,
    /// Whether it is the last entry of its operation.
    ends_operation: bool,
    is_addition: bool,
}

/// A queue of operations for the GPU to carry out, much like a stream with an event after each.
///
/// Each operation returns its *mark*, which is its sequence number from 1. Once `reached` is at
/// least that mark, the operation and all earlier ones are visible to kernels and the host.
/// Operations run in any order, unless they are fenced. All addresses are those that kernels use.
///
/// Only dropping the queue blocks. A failure is permanent, and comes back from `advance`.
pub struct CopyQueue {
    inbox: Option<Arc<Inbox>>,
    /// The operations that wait for room in the inbox, or for earlier operations.
    held: VecDeque<Operation>,
    posted: VecDeque<Posted>,
    /// The mark of the latest operation.
    queued: u64,
    /// The mark up to which all operations are done.
    reached: u64,
    /// Whether the next operation must wait for the earlier ones.
    is_fenced: bool,
    /// When `advance` first found the queue busy, since it was last idle.
    busy_since: Option<Instant>,
    failure: Option<String>,
}

impl CopyQueue {
    pub fn new(inbox: Option<Arc<Inbox>>) -> Self {
        Self {
            posted: VecDeque::with_capacity(if inbox.is_some() { MAX_POSTED } else { 0 }),
            inbox,
            held: VecDeque::new(),
            queued: 0,
            reached: 0,
            is_fenced: false,
            busy_since: None,
            failure: None,
        }
    }

    /// # Safety
    /// Both ranges lie in allocations that live until the mark is reached or the queue is dropped.
    pub unsafe fn copy(&mut self, to: u64, from: u64, len: u64) -> u64 {
        self.check_address(from, len);
        self.enqueue(entry_kind::COPY, to, from, len)
    }

    /// Writes the first `len` bytes of `value`.
    ///
    /// # Safety
    /// As for `copy`.
    pub unsafe fn write(&mut self, to: u64, value: u64, len: usize) -> u64 {
        self.enqueue(entry_kind::STORE, to, value, len.min(8) as u64)
    }

    /// Atomically adds to an aligned word of this GPU's memory, after all earlier copies and writes.
    ///
    /// # Safety
    /// As for `copy`.
    pub unsafe fn add(&mut self, word: u64, amount: u64) -> u64 {
        self.fence();
        self.enqueue(entry_kind::ADD, word, amount, 8)
    }

    /// Drops the part of an operation that has not been posted yet. Its mark is still reached.
    #[cold]
    pub fn cancel(&mut self, mark: u64) {
        let index = (self.held.len() as u64).checked_sub(1 + self.queued - mark);
        if let Some(operation) = index.and_then(|index| self.held.get_mut(index as usize)) {
            *operation = Operation { kind: entry_kind::COPY, operand: 0, len: 0, ..*operation };
        }
    }

    /// Makes later operations start only once the earlier ones are done.
    pub fn fence(&mut self) {
        self.is_fenced = true;
    }

    /// The mark up to which all operations were done at the last `advance`.
    #[inline(always)]
    pub fn reached(&self) -> u64 {
        self.reached
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.reached == self.queued
    }

    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    /// Finds out how far the GPU has come, and posts what was waiting for that. Returns the mark
    /// reached.
    pub fn advance(&mut self) -> Result<u64, String> {
        if let Some(inbox) = &self.inbox {
            while let Some(first) = self.posted.front().filter(|first| inbox.is_done(first.ticket))
            {
                self.reached += u64::from(first.ends_operation);
                self.posted.pop_front();
            }
            if self.is_idle() {
                self.busy_since = None;
            } else if let Some(why) = inbox.failure() {
                self.failure.get_or_insert_with(|| why.into());
            } else if self.busy_since.get_or_insert_with(Instant::now).elapsed() > WAITERS_GRACE {
                inbox.request_service_kernel();
            }
        }
        self.post_held();
        self.failure.clone().map_or(Ok(self.reached), Err)
    }

    fn check_address(&mut self, address: u64, len: u64) {
        if address.saturating_add(len) > INBOX_ADDRESSES {
            self.failure.get_or_insert_with(|| format!("address {address:#x} has over 48 bits"));
        }
    }

    fn enqueue(&mut self, kind: u32, to: u64, operand: u64, len: u64) -> u64 {
        self.check_address(to, len);
        let piece = if to % 16 == operand % 16 {
            (len / PIECES_PER_COPY).next_multiple_of(PIECE).clamp(PIECE, MAX_PIECE)
        } else {
            SKEWED_PIECE
        };
        let is_ordered = std::mem::take(&mut self.is_fenced);
        self.held.push_back(Operation { kind, to, operand, len, piece, is_ordered });
        self.queued += 1;
        self.post_held();
        self.queued
    }

    /// Posts held operations, until one has to wait for earlier ones or the inbox is full.
    fn post_held(&mut self) {
        if self.held.is_empty() || self.failure.is_some() {
            return;
        }
        let Some(inbox) = &self.inbox else {
            self.failure = Some("this rank has no GPU".into());
            return;
        };
        while self.posted.len() < MAX_POSTED
            && let Some(operation) = self.held.front_mut()
        {
            let is_addition = operation.kind == entry_kind::ADD;
            // A posted addition has already waited for everything before it, so another addition
            // need not wait.
            let may_join = |last: &Posted| is_addition && last.is_addition;
            if operation.is_ordered && !self.posted.back().is_none_or(may_join) {
                return;
            }
            let len = operation.next_entry_len();
            let entry = InboxEntry {
                kind: operation.kind,
                len: len as u32,
                to: operation.to,
                operand: operation.operand,
            };
            // SAFETY: the ranges were promised when the operation was queued, and `drop` waits for the entry.
            let Some(ticket) = (unsafe { inbox.post(entry) }) else { return };
            if entry.len > SHORT_COPY {
                inbox.request_service_kernel();
            }
            let ends_operation = len == operation.len;
            self.posted.push_back(Posted { ticket, ends_operation, is_addition });
            if ends_operation {
                self.held.pop_front();
            } else {
                operation.to += len;
                operation.operand += len;
                operation.len -= len;
                operation.is_ordered = false;
            }
        }
    }
}

/// Waits for the entries that are in the inbox, since their memory may be freed next.
impl Drop for CopyQueue {
    fn drop(&mut self) {
        let Some(inbox) = &self.inbox else { return };
        for entry in &self.posted {
            while !inbox.is_done(entry.ticket) {
                if inbox.failure().is_some() {
                    return inbox.discard();
                }
                inbox.request_service_kernel();
                std::thread::yield_now();
            }
        }
    }
}
