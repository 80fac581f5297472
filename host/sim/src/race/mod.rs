//! The race checker: a happens-before detector, like ThreadSanitizer, that also knows puts, gets and
//! signals.
//!
//! Two accesses *race* if they touch the same byte, at least one of them writes, and neither *happens
//! before* the other. The checker goes by synchronisation alone, so it finds a race even in a run in
//! which the two accesses were far apart and the data came out right.
//!
//! # Loads and stores
//!
//! - One counter numbers the events of all threads. An event's [`Epoch`] is its thread
//!   and its number, written `A@3` below.
//! - Each thread has a *vector clock* ([`ThreadClock`]), which holds, for every other thread, the latest
//!   epoch that happens before its own next event. We say that it *knows* that epoch and all earlier
//!   ones of that thread. A barrier, an acquire or a wait joins other clocks into it.
//! - *Shadow memory* holds, for every byte, the last write and the reads since, each with its epoch.
//!
//! A new access races with one in shadow memory if they conflict and the thread does not know its epoch.
//!
//! # Puts and gets
//!
//! A transfer goes on after its call has returned, so to know the call's epoch is not enough. The
//! transfer enters shadow memory at its call, as a read of its source and a write of its destination. It
//! has *ended* for a thread once that thread knows a *proof*: an event that, by the ordering contract
//! (`docs/ordering.md`), can only come after the transfer. The end of a flush is a proof for the source.
//! A wait that has seen a later signal is a proof for both source and destination.
//!
//! The checker never asks the simulated network what has arrived, except for the order of the additions
//! to a signal.
//!
//! # An example
//!
//! Thread A on rank 0 sends its window `src` to the window `dst` of rank 1, where thread B runs.
//!
//! | Epoch | Call | What the checker does |
//! |---|---|---|
//! | `A@1` | `src.store(..)` | Notes in shadow memory that `A@1` wrote `src`. |
//! | `A@2` | `put(dst, src)` | A knows `A@1`, so the put may read `src`. Notes the put as a reader of `src` and as the writer of `dst`. |
//! | `A@3` | `signal(S)` | Logs a strong update that covers what A knows, which includes `A@2`. On arrival it becomes addition 0 of S. |
//! | `B@4` | `wait_next(S)` | The wait needs addition 0. Joins A's clock into B's, and logs that `B@4` has observed addition 0. |
//! | `B@5` | `dst.load(..)` | Finds the put in shadow memory, and looks for a proof. The update `A@3` covers the put, `B@4` observed that update, and B knows `B@4`. No race. |
//! | `A@6` | `src.store(..)` | Finds the put among the readers of `src`. No flush is logged, and A does not know `B@4`. **A race**: `SourceOverwritten`. |
//!
//! The put had in fact arrived before `A@6`, but only by luck. A flush by A, or a wait for an answer from
//! B, would have given A a proof.
//!
//! # The modules
//!
//! Each uses only those above it.
//!
//! | Module | Holds |
//! |---|---|
//! | `clock` | Epochs and vector clocks |
//! | `counts` | The additions to each signal and counter, and the events that observed them |
//! | `operation` | What is remembered of a put, get or signal |
//! | `access` | The kinds of access, and which pairs conflict |
//! | `proofs` | The ordering contract: the log of flushes and signals, and the search for a proof |
//! | `cells`, `shadow` | Shadow memory |
//! | `checker` | [`RaceChecker`], which the rest of the simulator calls |

mod access;
mod cells;
mod checker;
mod clock;
mod counts;
mod operation;
mod proofs;
mod shadow;
#[cfg(test)]
mod tests;

pub use access::AccessKind;
pub use checker::{
    AtomicAccess, OperationCall, Race, RaceChecker, RaceResult, RacedObject, WordRead,
};
pub use clock::{Actor, BarrierClock, Epoch, Level, ThreadClock, VectorClock};
pub use counts::SignalTarget;
pub use operation::SignalUpdate;
pub use shadow::MemoryLabel;
