//! Lets an acknowledgement wait for a reply that it can travel with, as TCP's delayed ACKs do.
//!
//! In a ping-pong, a write for the acknowledgement alone takes the proxy longer than the kernel
//! takes to reply. But a flush has to wait for the acknowledgement. So it is held back only if both
//! of these hold: the sender says in its signal that it has not been flushing, and signals on this
//! link have lately been followed by a request.

use std::time::{Duration, Instant};

/// A request this soon after a signal counts as its reply, and no acknowledgement waits longer.
const REPLY_WINDOW: Duration = Duration::from_micros(20);
/// After this many replies in a row, the next is expected.
const STREAK: u8 = 4;

/// One link's recent history of signals and replies.
#[derive(Default)]
pub struct DelayedAck {
    /// When the first signal that has had no reply became visible.
    signalled: Option<Instant>,
    /// Whether the latest update was a signal whose acknowledgement may wait.
    may_wait: bool,
    replies_in_a_row: u8,
}

impl DelayedAck {
    /// Notes that one of the peer's updates has become visible.
    pub fn note_update(&mut self, may_wait: bool) {
        self.may_wait = may_wait;
        if may_wait {
            self.signalled.get_or_insert_with(Instant::now);
        }
    }

    /// Notes that this rank is sending the peer a request.
    pub fn note_request(&mut self) {
        match self.signalled.take() {
            Some(at) if at.elapsed() < REPLY_WINDOW => {
                self.replies_in_a_row = self.replies_in_a_row.saturating_add(1);
            }
            Some(_) => self.replies_in_a_row = 0,
            None => {}
        }
    }

    /// Whether a reply is likely enough for the acknowledgement to wait.
    pub fn holds_back(&self) -> bool {
        self.may_wait
            && self.replies_in_a_row >= STREAK
            && self.signalled.is_some_and(|at| at.elapsed() < REPLY_WINDOW)
    }
}
