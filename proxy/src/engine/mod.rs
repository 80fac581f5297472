//! The proxy as a state machine with no thread and no clock of its own.

mod dispatcher;
mod failed_peers;
mod issue;
mod lane;
mod receipt;
mod repeat;
mod requests;
mod retire;
mod tracer;
mod traffic;
mod turn;
mod validate;

pub use dispatcher::{Dispatcher, Settings};
pub use receipt::{Loss, Receipt};
pub use traffic::Traffic;

use crate::control_block::ControlBlock;
use crate::error::TransferError;
use crate::timeline::TraceFile;
use crate::transport::Transport;
use gin_device::abi::REJECTED;
use gin_device::ring::Consumer;
use std::sync::Arc;
use std::time::Duration;
use tracer::Tracer;

/// After this many issues and completions that no kernel waited for, acknowledgements may be delayed.
const UNAWAITED_CHANGES: u32 = 16;

/// Drains the rings of some contexts into a transport, and publishes what has completed.
pub struct Engine<T: Transport> {
    /// One for each of the dispatcher's channels.
    rings: Vec<Consumer>,
    dispatcher: Dispatcher<T>,
    control_block: Arc<ControlBlock>,
    tracer: Option<Box<Tracer>>,
    /// How often the channels have changed since a kernel last waited for a completion.
    changes_without_flush: u32,
}

/// The progress of a wait for all descriptors that had been written when it began.
#[derive(Clone, Default)]
pub struct Drain {
    /// For each ring, its head at the beginning, and then the end of what is waited for.
    marks: Vec<(u64, Option<u64>)>,
}

impl<T: Transport> Engine<T> {
    /// No other engine may serve the dispatcher's contexts.
    pub fn new(
        dispatcher: Dispatcher<T>,
        control_block: Arc<ControlBlock>,
        first_ticket: u64,
    ) -> Self {
        // SAFETY: the engine keeps the board.
        let consumer = |context| unsafe { control_block.consumer(context, first_ticket) };
        let rings = dispatcher.contexts().map(consumer).collect();
        for context in dispatcher.contexts() {
            for peer in 0..dispatcher.world() {
                control_block.publish_peer_completion(context, peer, first_ticket, false);
            }
        }
        Self { rings, dispatcher, control_block, tracer: None, changes_without_flush: 0 }
    }

    /// Also writes a timeline of its requests.
    pub fn traced(self, file: Option<TraceFile>) -> Self {
        Self { tracer: file.map(|file| Box::new(Tracer::new(file, &self.dispatcher))), ..self }
    }

    pub fn dispatcher(&mut self) -> &mut Dispatcher<T> {
        &mut self.dispatcher
    }

    /// Gives each ring one turn and collects completions. Returns whether anything happened.
    pub fn progress(&mut self, now: Duration) -> bool {
        let mut moved = false;
        for (channel, ring) in self.rings.iter_mut().enumerate() {
            if ring.peek().is_none() && self.dispatcher.channels[channel].backlogged.is_empty() {
                continue;
            }
            let mut turn = self.dispatcher.begin_turn(channel);
            turn.drain(ring);
            if turn.finish() {
                ring.publish_credit();
                moved = true;
            }
        }
        moved |= self.dispatcher.collect(now);
        self.publish_completions();
        if let Some(tracer) = &mut self.tracer {
            tracer.record_step(&self.dispatcher, moved);
        }
        moved
    }

    fn publish_completions(&mut self) {
        for (channel, ring) in self.rings.iter_mut().enumerate() {
            if self.dispatcher.take_changed(channel) {
                let ticket = self.dispatcher.first_incomplete(channel, ring.head());
                // First, so that whoever has flushed finds the counters up to date.
                let context = self.dispatcher.channels[channel].context;
                for receipt in self.dispatcher.take_receipts(channel) {
                    receipt.publish(&self.control_block, context);
                    self.changes_without_flush = 0;
                }
                let cause =
                    |error: &Arc<TransferError>| error.peer().map_or(REJECTED, |peer| peer as u64);
                ring.publish_completion(ticket, self.dispatcher.discarded(channel).map(cause));
                self.changes_without_flush =
                    if ring.saw_flush() { 0 } else { self.changes_without_flush.saturating_add(1) };
                self.dispatcher
                    .transport()
                    .allow_delayed_acks(self.changes_without_flush >= UNAWAITED_CHANGES);
            }
        }
    }

    /// Whether every descriptor that was in the rings when `drain` was first passed is complete.
    pub fn drained(&mut self, drain: &mut Drain) -> bool {
        if drain.marks.is_empty() {
            drain.marks = self.rings.iter().map(|ring| (ring.head(), None)).collect();
        }
        let mut done = true;
        for (channel, (ring, (start, end))) in self.rings.iter().zip(&mut drain.marks).enumerate() {
            // A later launch may keep the ring busy for ever, but it cannot hold more than a lap.
            if ring.peek().is_none() || ring.head().wrapping_sub(*start) >= ring.capacity() {
                end.get_or_insert(ring.head());
            }
            let incomplete = self.dispatcher.first_incomplete(channel, ring.head());
            done &= end.is_some_and(|end| incomplete.wrapping_sub(end) as i64 >= 0);
        }
        done
    }

    /// Why work was first discarded, if any was since the last `recover`.
    pub fn discarded(&self) -> Option<Arc<TransferError>> {
        (0..self.rings.len()).find_map(|channel| self.dispatcher.discarded(channel).cloned())
    }

    /// Forgets past discards, and restarts each ring for which `restart_at` gives its context a
    /// ticket. No kernel may be running.
    pub fn recover(&mut self, restart_at: impl Fn(usize) -> Option<u64>) {
        for (ring, context) in self.rings.iter_mut().zip(self.dispatcher.contexts()) {
            if let Some(ticket) = restart_at(context) {
                ring.restart(ticket);
            }
        }
        self.dispatcher.forget_discards();
        self.publish_completions();
    }
}
