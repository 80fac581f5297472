//! The engine: a state machine that moves operations from the kernels' rings to a transport, and
//! completions back. It has no thread and no clock of its own.
//!
//! [`Engine::progress`] is one step. These files follow a descriptor in order:
//!
//! | File | Job |
//! |---|---|
//! | `turn` | Takes some descriptors from one ring, and holds back those that find no room |
//! | `validate`, `repeat` | Check a descriptor, and make it an operation |
//! | `batches` | Sorts a run of like descriptors by peer |
//! | `issue` | Splits an operation into requests, and pushes them to the transport |
//! | `retire` | Handles completions, stalls and failed requests |
//! | `receipt` | Updates counters, and answers flushes of one peer |
//!
//! They share the state in `dispatcher`, `lane` and `requests`.

mod batches;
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
use crate::transport::{NAP, Sleep, Transport};
use gin_device::abi::REJECTED;
use gin_device::ring::Consumer;
use std::sync::Arc;
use std::time::Duration;
use tracer::Tracer;

/// Acknowledgements may be delayed after this many issues and completions that no kernel waited
/// for.
const UNAWAITED_CHANGES: u32 = 16;

/// Drains the rings of some contexts into a transport, and publishes what has completed.
pub struct Engine<T: Transport> {
    /// The ring of each of the dispatcher's channels.
    rings: Vec<Consumer>,
    dispatcher: Dispatcher<T>,
    control_block: Arc<ControlBlock>,
    tracer: Option<Box<Tracer>>,
    /// How often the channels have changed since a kernel last waited for a completion.
    changes_without_flush: u32,
}

/// The state of a wait, by [`Engine::drained`], for all descriptors that were in the rings when the
/// wait began.
#[derive(Clone, Default)]
pub struct Drain {
    /// One for each ring. It is empty until the wait begins.
    rings: Vec<RingDrain>,
}

/// The tickets of one ring that a [`Drain`] waits for.
#[derive(Clone)]
struct RingDrain {
    /// The ring's head when the wait began.
    start: u64,
    /// The first ticket that is not waited for, once that is known.
    end: Option<u64>,
}

impl<T: Transport> Engine<T> {
    /// No other engine may serve the dispatcher's contexts.
    pub fn new(
        dispatcher: Dispatcher<T>,
        control_block: Arc<ControlBlock>,
        first_ticket: u64,
    ) -> Self {
        // SAFETY: the engine keeps the control block.
        let consumer = |context| unsafe { control_block.consumer(context, first_ticket) };
        let rings = dispatcher.contexts().map(consumer).collect();
        for context in dispatcher.contexts() {
            for peer in 0..dispatcher.world() {
                control_block.publish_peer_completion(context, peer, first_ticket, false);
            }
        }
        Self { rings, dispatcher, control_block, tracer: None, changes_without_flush: 0 }
    }

    /// Makes the engine write a timeline of its requests to `file`, if there is one.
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

    /// Says how the thread may sleep if no kernel posts anything, now that a step has found no work.
    pub fn sleep(&self) -> Sleep<'_> {
        let mut sleep = self.dispatcher.transport.sleep();
        // Completions and stalls are only polled for, and the timeline is written in steps.
        if self.dispatcher.is_busy() || self.tracer.is_some() {
            sleep.limit = Some(NAP);
        }
        sleep
    }

    /// Tells the kernels how far each context's operations are complete, and whether any were
    /// discarded.
    fn publish_completions(&mut self) {
        for (channel, ring) in self.rings.iter_mut().enumerate() {
            if self.dispatcher.take_changed(channel) {
                let ticket = self.dispatcher.first_incomplete(channel, ring.head());
                // Receipts go first, so that a kernel which has flushed finds its counters up to
                // date.
                let context = self.dispatcher.channels[channel].context;
                for receipt in self.dispatcher.take_receipts(channel) {
                    receipt.publish(&self.control_block, context);
                    self.changes_without_flush = 0;
                }
                let discarded = self.dispatcher.discarded(channel);
                let cause =
                    discarded.map(|error| error.peer().map_or(REJECTED, |peer| peer as u64));
                ring.publish_completion(ticket, cause);
                self.changes_without_flush =
                    if ring.saw_flush() { 0 } else { self.changes_without_flush.saturating_add(1) };
                self.dispatcher
                    .transport()
                    .allow_delayed_acks(self.changes_without_flush >= UNAWAITED_CHANGES);
            }
        }
    }

    /// Returns whether every descriptor is complete that was in the rings at the first call with
    /// `drain`.
    pub fn drained(&mut self, drain: &mut Drain) -> bool {
        if drain.rings.is_empty() {
            let begin = |ring: &Consumer| RingDrain { start: ring.head(), end: None };
            drain.rings = self.rings.iter().map(begin).collect();
        }
        let mut done = true;
        for (channel, ring) in self.rings.iter().enumerate() {
            let RingDrain { start, end } = &mut drain.rings[channel];
            // A later launch may keep the ring busy for ever, but the ring held at most one lap
            // when the wait began.
            if ring.peek().is_none() || ring.head().wrapping_sub(*start) >= ring.capacity() {
                end.get_or_insert(ring.head());
            }
            let incomplete = self.dispatcher.first_incomplete(channel, ring.head());
            done &= end.is_some_and(|end| incomplete.wrapping_sub(end) as i64 >= 0);
        }
        done
    }

    /// Returns the first reason why work was discarded since the last `recover`, if any was.
    pub fn discarded(&self) -> Option<Arc<TransferError>> {
        (0..self.rings.len()).find_map(|channel| self.dispatcher.discarded(channel).cloned())
    }

    /// Forgets past discards. Where `restart_at` returns a ticket for a context, its ring restarts
    /// there. No kernel may be running.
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
