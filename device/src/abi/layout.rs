//! The structures that kernels share with the host and the proxy. Words with different writers
//! never share a cache line.

use super::{FaultRecord, InboxView, WaitRecord};
use crate::arch::{Half, Pair, Word};

/// A value alone on its cache line, which is 128 bytes on a GPU.
#[cfg_attr(not(target_arch = "nvptx64"), derive(Default))]
#[repr(C, align(128))]
pub struct Line<T>(pub T);

impl<T> core::ops::Deref for Line<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.0
    }
}

/// One slot of a ring, in host memory. It holds one descriptor.
#[cfg_attr(not(target_arch = "nvptx64"), derive(Default))]
#[repr(C, align(32))]
pub struct Slot(pub [Half; 2]);

/// The part of a ring's state that lies in host memory, where the proxy can reach it.
#[cfg_attr(not(target_arch = "nvptx64"), derive(Default))]
#[repr(C)]
pub struct RingPort {
    /// The proxy has read every ticket before this one.
    pub consumed: Line<Word>,
    /// Twice the first ticket that is not complete, plus one if work has been discarded.
    pub completed: Line<Word>,
    /// Why work was first discarded: a failed peer's rank, or [`REJECTED`].
    pub discard_cause: Line<Word>,
    /// Set by a producer that gave up its ticket.
    pub poisoned: Line<Word>,
    /// The ticket up to which the latest flush waits. It is only a hint to the proxy that
    /// completions are urgent.
    pub flush_end: Line<Word>,
}

/// The discard cause for a descriptor that failed the proxy's checks.
pub const REJECTED: u64 = u64::MAX;

/// A copy in device memory of a word in host memory.
///
/// A GPU's loads of one line of host memory are serialised, and each takes over a microsecond. So
/// when many threads watch a word, one at a time reads it and the others read this copy.
#[cfg_attr(not(target_arch = "nvptx64"), derive(Default))]
#[repr(C)]
pub struct Mirror {
    pub copy: Line<Word>,
    /// A lock, held by the thread that is reading the host's word.
    pub refreshing: Line<Word>,
}

/// The part of a ring's state that lies in device memory, which only producers use.
#[cfg_attr(not(target_arch = "nvptx64"), derive(Default))]
#[repr(C)]
pub struct RingCursor {
    /// The next ticket.
    pub tail: Line<Word>,
    /// The mirror of `RingPort::consumed`.
    pub credit: Mirror,
    /// The mirror of `RingPort::completed`.
    pub completed: Mirror,
    /// The number of threads in a flush.
    pub flushing: Line<Word>,
    /// The producers' copy of `RingPort::poisoned`.
    pub poisoned: Line<Word>,
}

/// The bits of the alarm word, by which the host interrupts kernels. Long waits check it.
pub mod alarm {
    pub const ABORTED: u64 = 1;
    pub const PEER_FAILED: u64 = 2;
}

/// Bits of a rank's word in `LaunchView::peer_states`, which is zero while waits for it can succeed.
pub mod peer_state {
    /// The rank to blame, plus one.
    pub const BLAME: u64 = u32::MAX as u64;
    /// The rank has failed permanently, as opposed to leaving in good order.
    pub const FAILED: u64 = 1 << 32;
    /// The application has not seen this failure yet, so it also ends waits for a sum of senders.
    pub const UNACKNOWLEDGED: u64 = 1 << 33;
    /// The rank has dropped its communicator.
    pub const LEFT: u64 = 1 << 34;
}

/// The state in device memory that the threads of one launch share. A launch without a fault leaves
/// it ready for the next.
#[repr(C, align(32))]
pub struct LaunchState {
    /// Non-zero once a thread has faulted.
    pub faulted: Word,
    /// The grid barrier. Its top bit flips when the barrier opens, and the other bits are then zero again.
    pub barrier: Word,
    /// The low half counts the threads that wanted the launch's record, and the high half is set once
    /// a report has been written to it.
    pub record_claims: Word,
}

/// The receiver's bookkeeping for a signal or counter, whose count is never cleared. Both fields
/// are values of that count.
#[repr(C, align(16))]
pub struct Baseline {
    /// The count up to which incremental waits have consumed updates.
    pub taken: Word,
    /// The count at the last reset, which reads as zero.
    pub zero: Word,
}

/// The part of a counter that lies in host memory, which the proxy threads write.
#[repr(C, align(16))]
pub struct CounterPort {
    pub count: Word,
    /// Zero, or why an operation will never be counted: its peer's rank plus one, or [`REJECTED`].
    pub lost: Word,
}

/// The part of a counter that lies in device memory.
#[repr(C, align(32))]
pub struct CounterState {
    pub baseline: Baseline,
    /// The operations that kernels completed without the proxy.
    pub count: Word,
}

/// One rank's copy of a window, in a table in device memory that never changes.
#[derive(Clone, Copy, Debug)]
#[repr(C, align(16))]
pub struct WindowCopy {
    /// Its address in this rank's kernels, or zero if only the proxy reaches it.
    pub address: u64,
    pub bytes: u64,
}

/// A team's list of world ranks.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct TeamView {
    /// Device memory.
    pub ranks: *const u32,
    pub size: u32,
    /// This rank's place in the list.
    pub rank: u32,
}

/// The runtime's own part of each block's shared memory.
#[repr(C, align(128))]
pub struct SharedHeader {
    /// One value a warp for block reductions, or a fault on its way to the whole block.
    pub scratch: [[u64; 2]; 32],
    /// The launch's record and state, for the panic handler, which gets no arguments.
    pub launch: [u64; 2],
    /// Where each thread keeps the details of its latest fault.
    pub details_slot: u64,
    /// The threads that are in `Gin::help_waiting_threads`.
    pub helping: u64,
}

impl SharedHeader {
    #[inline(always)]
    pub fn of_block() -> *mut Self {
        crate::arch::block_header().cast()
    }
}

/// The shape of a rank's signal table. Each signal has `words` adjacent words for each sender, padded
/// to whole [`Pair`]s. Every word has one writer: a context's queue pair, or a proxy thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct SignalLayout {
    pub signals: u32,
    pub senders: u32,
    pub words: u32,
}

impl SignalLayout {
    /// A communicator's table. Kernels number the first `numbered` signals themselves, and as many
    /// again follow them, which only `reserve_signals` gives out.
    pub fn of_communicator(numbered: usize, senders: usize, words: usize) -> Self {
        Self { signals: 2 * numbered as u32, senders: senders as u32, words: words as u32 }
    }

    /// The signals of a communicator's table that `Signal::new` can name.
    #[inline(always)]
    pub fn numbered(&self) -> usize {
        (self.signals / 2) as usize
    }

    #[inline(always)]
    pub fn pairs_per_cell(&self) -> usize {
        (self.words as usize).div_ceil(2)
    }

    /// The index of a *cell*, which holds what one sender has added to one signal.
    #[inline(always)]
    pub fn cell(&self, signal: usize, sender: usize) -> usize {
        signal * self.senders as usize + sender
    }

    pub fn cells(&self) -> usize {
        self.cell(self.signals as usize, 0)
    }

    /// The index of a `Baseline`. Each signal has one for each sender, and then one for their sum.
    #[inline(always)]
    pub fn baseline(&self, signal: usize, sender: usize) -> usize {
        self.cell(signal, sender) + signal
    }

    #[inline(always)]
    pub fn byte_offset(&self, signal: usize, sender: usize, word: usize) -> usize {
        self.cell(signal, sender) * self.pairs_per_cell() * size_of::<Pair>() + word * 8
    }

    pub fn bytes(&self) -> usize {
        self.byte_offset(self.signals as usize, 0, 0)
    }
}

/// The addresses and settings that a kernel needs of its communicator. It is a kernel parameter, so
/// on a GPU each field is read from constant memory.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct LaunchView {
    /// Host memory.
    pub alarm: *const Word,
    /// Device memory.
    pub alarm_mirror: *const Mirror,
    /// Host memory, one a rank.
    pub peer_states: *const Word,
    /// Host memory: `WAIT_RECORDS` of them.
    pub waits: *mut WaitRecord,
    /// Device memory: the counter by which long waits claim a record.
    pub wait_turn: *const Word,
    /// Host memory: each context's slots, one ring after another.
    pub slots: *const Slot,
    /// Host memory, one a context.
    pub ports: *const RingPort,
    /// Device memory, one a context.
    pub cursors: *const RingCursor,
    /// Host memory, by context and peer: as `RingPort::completed`, but only for that peer, and
    /// only as far as a descriptor has asked.
    pub peer_completed: *const Word,
    /// What senders add through a proxy. Host or device memory, as the transport prefers.
    pub signals: *const Pair,
    /// Device memory: what direct senders add, one word a cell.
    pub direct_signals: *const Word,
    /// Device memory: for each rank, the address of its `direct_signals`, or zero if it is not direct.
    pub peer_signals: *const u64,
    /// Device memory.
    pub baselines: *const Baseline,
    /// Host memory, one a counter. There are as many counters as signals.
    pub counter_ports: *const CounterPort,
    /// Device memory, one a counter.
    pub counters: *const CounterState,
    /// The inbox of the launch's GPU.
    pub inbox: InboxView,
    pub node: TeamView,
    pub rail: TeamView,
    /// Device memory.
    pub state: *const LaunchState,
    /// Host memory.
    pub record: *mut FaultRecord,
    /// Null, unless the view is that of a device handle. It then points to device memory that is never
    /// freed, which holds zero until the handle is released. After that it holds the address of the
    /// `FaultRecord` in which a kernel must report that it has a stale handle.
    pub release_word: *const u64,
    pub timeout_ns: u64,
    pub layout: SignalLayout,
    pub rank: u32,
    /// The number of contexts that kernels can name. One more follows them, for the host's
    /// operations.
    pub contexts: u32,
    /// How many ranks are direct, this one included.
    pub direct_peers: u32,
    /// Each ring has `1 << ring_shift` slots.
    pub ring_shift: u32,
    /// Non-zero if all blocks run at the same time.
    pub resident: u32,
    /// Non-zero if the proxies move some window's data through the inbox.
    pub uses_inbox: u32,
}

#[cfg(not(loom))]
const _: () = {
    assert!(size_of::<Slot>() == 32);
    assert!(size_of::<RingPort>() == 640 && size_of::<RingCursor>() == 896);
    assert!(size_of::<LaunchState>() == 32);
    assert!(size_of::<SharedHeader>() == crate::arch::BLOCK_HEADER_BYTES);
    assert!(size_of::<LaunchView>() == 240);
};
