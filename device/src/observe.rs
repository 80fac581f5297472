//! The events that a kernel reports to the simulator, for its race checker and deadlock detection.
//! On a GPU all of this compiles to nothing.

use crate::abi::WindowId;
use crate::fault::Fault;
use core::panic::Location;
use core::sync::atomic::Ordering;

/// A place in a kernel's source.
pub type SourceLine = &'static Location<'static>;

/// A byte offset in a window.
#[derive(Clone, Copy, Debug)]
pub struct WindowOffset {
    pub window: WindowId,
    pub offset: u64,
}

/// The data movement of a put or a get.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    pub opcode: u8,
    pub remote: WindowOffset,
    /// Nothing if the data travels with the operation.
    pub local_address: Option<u64>,
    pub len: u64,
    /// The data of a `PUT_VALUE`.
    pub value: u64,
    pub counter: Option<usize>,
}

/// The target of a signal update.
#[derive(Clone, Copy, Debug)]
pub enum AddTarget {
    Signal(usize),
    Word(WindowOffset),
}

/// The signal update of an operation.
#[derive(Clone, Copy, Debug)]
pub struct Addition {
    pub to: AddTarget,
    pub amount: u64,
    /// It covers only the put that it goes with.
    pub is_weak: bool,
}

/// The count that a wait or a read looks at.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Count {
    /// With no sender, the sum.
    Signal {
        index: usize,
        sender: Option<usize>,
    },
    Counter(usize),
    /// A window signal, by its address.
    Word(u64),
}

/// A flush or a quiet of the contexts from `first` up to `end`.
#[derive(Clone, Copy, Debug)]
pub struct Flush {
    pub first: u32,
    pub end: u32,
    pub peer: Option<usize>,
    pub is_quiet: bool,
    /// It covers nothing that was issued after this.
    pub started: EventIndex,
}

/// An event: something that the running thread has done, or is about to do.
#[derive(Clone, Copy, Debug)]
pub enum KernelEvent {
    /// About to load or store.
    Access {
        address: u64,
        len: u64,
        writes: bool,
        at: SourceLine,
    },
    /// The next access is made for this call.
    ActsFor(SourceLine),
    Atomic {
        address: u64,
        len: u64,
        reads: bool,
        writes: bool,
        order: Ordering,
        at: SourceLine,
    },
    Fence,
    /// A checked operation. Its descriptors or its direct addition follow.
    Issues {
        peer: usize,
        context: u32,
        transfer: Option<Transfer>,
        addition: Option<Addition>,
        at: SourceLine,
    },
    /// About to take a ticket of this context.
    Posts(u32),
    /// `adds` says whether the descriptor carries the addition that was issued last.
    Posted {
        context: u32,
        ticket: u64,
        adds: bool,
        is_weak: bool,
    },
    /// Has made that addition by itself, to the word at this address.
    Added(u64),
    /// An incremental wait begins, which will consume part of the count.
    Takes {
        count: Count,
        at: SourceLine,
    },
    /// A wait has found that the count has reached `target`, or a read has seen all of it.
    Saw {
        count: Count,
        target: Option<u64>,
        at: SourceLine,
    },
    SawPacket {
        address: u64,
        at: SourceLine,
    },
    Resets {
        signal: usize,
        at: SourceLine,
    },
    Flushed(Flush),
    ReachesGridBarrier,
    PassesGridBarrier,
    /// A poll has failed. The fault is what a timeout would be.
    Waits {
        fault: Fault,
        is_barrier: bool,
        at: SourceLine,
    },
    WaitEnded,
}

/// A point in the simulator's order of events. A GPU keeps none.
#[derive(Clone, Copy, Debug, Default)]
pub struct EventIndex(#[cfg(not(target_arch = "nvptx64"))] pub u64);

#[cfg(not(any(target_arch = "nvptx64", loom)))]
pub use present::*;

#[cfg(not(any(target_arch = "nvptx64", loom)))]
mod present {
    use super::{EventIndex, KernelEvent};
    use core::cell::Cell;
    use core::ptr::NonNull;

    /// The simulator's hooks. Each call concerns the thread that is running, and may let others
    /// run.
    pub trait Observer {
        fn note(&self, note: KernelEvent);
        fn moment(&self) -> EventIndex;
        /// Returns `timeout_ns` after `since_ns`, or once anything that the thread can see has changed.
        fn sleep(&self, since_ns: u64, timeout_ns: u64);
    }

    std::thread_local! {
        static OBSERVER: Cell<Option<NonNull<dyn Observer>>> = const { Cell::new(None) };
    }

    /// Shows `observer` the kernel code that `body` runs on this OS thread.
    pub fn with_observer<R>(observer: &(dyn Observer + 'static), body: impl FnOnce() -> R) -> R {
        struct Restore(Option<NonNull<dyn Observer>>);
        impl Drop for Restore {
            fn drop(&mut self) {
                OBSERVER.set(self.0);
            }
        }
        let _restore = Restore(OBSERVER.replace(Some(observer.into())));
        body()
    }

    #[inline(always)]
    pub(crate) fn ask<R>(question: impl FnOnce(&dyn Observer) -> R) -> Option<R> {
        // SAFETY: `with_observer` removes the pointer before the observer's borrow ends.
        OBSERVER.get().map(|observer| question(unsafe { observer.as_ref() }))
    }
}

/// Evaluates `$body` with the observer, if there is one.
macro_rules! if_observed {
    (|$observer:ident| $body:expr) => {{
        #[cfg(not(any(target_arch = "nvptx64", loom)))]
        let answer = ask(|$observer| $body);
        #[cfg(any(target_arch = "nvptx64", loom))]
        let answer = None;
        answer
    }};
}

#[inline(always)]
#[allow(unused_variables)]
pub(crate) fn note(make: impl FnOnce() -> KernelEvent) {
    let _: Option<()> = if_observed!(|observer| observer.note(make()));
}

#[inline(always)]
pub(crate) fn is_on() -> bool {
    let observed: Option<()> = if_observed!(|_observer| ());
    observed.is_some()
}

#[inline(always)]
pub(crate) fn moment() -> EventIndex {
    let moment: Option<EventIndex> = if_observed!(|observer| observer.moment());
    moment.unwrap_or_default()
}

#[inline(always)]
#[allow(unused_variables)]
pub(crate) fn sleep(since_ns: u64, timeout_ns: u64) {
    let _: Option<()> = if_observed!(|observer| observer.sleep(since_ns, timeout_ns));
}
