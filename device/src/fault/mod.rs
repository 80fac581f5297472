//! Faults: the errors of the calls that a kernel makes.

mod details;
mod fatal;
mod message;
mod record;

#[cfg(all(target_arch = "nvptx64", not(feature = "extern-calls")))]
pub(crate) use details::DetailsSlot;

pub use fatal::Fatal;

use crate::abi::FAULT_WORDS;
use crate::call::{Call, CallSite, byte_enum};
use core::num::NonZeroU64;
use core::panic::Location;
use details::{Details, StoredDetails};

byte_enum! {
    /// The kinds of [`Fault`].
    #[non_exhaustive]
    pub enum FaultKind {
        /// A wait passed its deadline.
        Timeout = 1,
        /// The communicator was aborted.
        Aborted = 2,
        /// A peer has failed or left, or a transfer to it was lost. [`Fault::peer`] is the first cause.
        PeerFailed = 3,
        /// Another thread of the launch faulted first.
        Cancelled = 4,
        /// A rank outside the job.
        BadRank = 5,
        /// A signal beyond the configured number.
        BadSignal = 6,
        /// A context beyond the configured number.
        BadContext = 7,
        /// An index or range outside its window or buffer.
        OutOfBounds = 8,
        /// A source and a destination of different lengths.
        LengthMismatch = 9,
        /// A cast to a type that the memory's address or length does not suit.
        BadCast = 10,
        /// The proxy refused an operation, such as one on a stale window.
        Rejected = 11,
        /// A thread gave up its place in the context's ring, so later operations cannot leave.
        Poisoned = 12,
        /// A grid barrier in a launch whose blocks need not run together.
        NotResident = 13,
        /// The threads of a warp or block are in different calls. A GPU does not detect this.
        Divergence = 14,
        /// The kernel panicked.
        Panic = 15,
        /// Made by [`Fault::custom`].
        Custom = 16,
        /// A counter beyond the configured number.
        BadCounter = 17,
        /// A split that does not fit its team.
        BadTeam = 18,
        /// A packet's flag of zero, which is what a fresh window holds.
        ZeroFlag = 19,
        /// Given to [`Gin::report`](crate::Gin::report), after which the kernel carried on.
        Reported = 20,
        /// The members of a group gave one call different arguments. A GPU does not detect this.
        ArgumentMismatch = 21,
        /// The kernel was launched with a device handle that had been released, and did not run.
        HandleReleased = 22,
    } else Panic
}

impl CallSite {
    /// A fault of this call. `message.rs` defines what the three values mean for each kind.
    #[inline(always)]
    pub(crate) fn fault(self, kind: FaultKind, [a, b, c]: [u64; 3]) -> Fault {
        self.receive([self.head(kind, None), a, b, c])
    }

    /// The first word of a fault of this call. See `Fault::head`.
    #[inline(always)]
    pub(crate) fn head(self, kind: FaultKind, peer: Option<usize>) -> u64 {
        let line = u64::from(self.line().line() as u16);
        let peer = peer.map_or(NO_PEER, |peer| peer as u32);
        kind as u64 | (self.call() as u64) << 8 | line << 16 | u64::from(peer) << 32
    }

    /// Rebuilds a fault of this call from its words, which may come from another thread.
    #[inline(always)]
    pub(crate) fn receive(self, [head, a, b, c]: [u64; FAULT_WORDS]) -> Fault {
        let details =
            StoredDetails::new(head as u32, Details { values: [a, b, c], location: self.line() });
        Fault { head: NonZeroU64::new(head).unwrap_or(NonZeroU64::MAX), details }
    }
}

/// The peer field of a fault that concerns no peer.
const NO_PEER: u32 = u32::MAX;
/// The values of a fault whose details were lost.
const UNKNOWN: [u64; 3] = [u64::MAX - 1; 3];

/// The error of a call in a kernel. A kernel that returns one ends its launch with an error that
/// names the rank, block, thread and source line.
#[derive(Clone, Copy)]
pub struct Fault {
    /// From bit 0: the kind, the call, the low half of the line, and the peer or the custom code.
    head: NonZeroU64,
    details: StoredDetails,
}

impl Fault {
    /// A fault of the kernel's own, with a code of its choosing.
    #[inline(always)]
    #[track_caller]
    pub fn custom(code: u32) -> Self {
        Call::Kernel.here().fault(FaultKind::Custom, [0; 3]).with_peer(code as usize)
    }

    /// What went wrong.
    #[inline(always)]
    pub fn kind(&self) -> FaultKind {
        FaultKind::from_byte(self.head.get() as u8)
    }

    /// The rank that failed, or that the call addressed or waited for.
    #[inline(always)]
    pub fn peer(&self) -> Option<usize> {
        let peer = (self.head.get() >> 32) as u32;
        (peer != NO_PEER && self.code().is_none()).then_some(peer as usize)
    }

    /// The code that was given to [`Fault::custom`] or to [`Gin::report`](crate::Gin::report).
    #[inline(always)]
    pub fn code(&self) -> Option<u32> {
        matches!(self.kind(), FaultKind::Custom | FaultKind::Reported)
            .then_some((self.head.get() >> 32) as u32)
    }

    /// A fault that the runtime found outside any call.
    #[doc(hidden)]
    #[inline(always)]
    pub fn of_kernel(kind: FaultKind) -> Self {
        Call::Kernel.here().fault(kind, [0; 3])
    }

    /// The first word of such a fault, with no source line.
    #[inline(always)]
    pub(crate) fn head_of_kernel(kind: FaultKind) -> u64 {
        kind as u64 | (Call::Kernel as u64) << 8 | u64::from(NO_PEER) << 32
    }

    /// For a wait on a signal that timed out: the signal, what was expected and what was seen.
    #[doc(hidden)]
    pub fn signal_wait(self) -> Option<[u64; 3]> {
        let [head, signal, expected, seen] = self.to_words();
        let on_signal = matches!(Call::from_byte((head >> 8) as u8), Call::Wait | Call::Barrier);
        (on_signal && self.kind() == FaultKind::Timeout && expected != seen)
            .then_some([signal, expected, seen])
    }

    /// The source line of the call, modulo 65,536.
    #[doc(hidden)]
    pub fn line(self) -> u32 {
        u32::from((self.head.get() >> 16) as u16)
    }

    /// Whether a wait that can be tried again has passed its deadline.
    #[inline(always)]
    pub(crate) fn is_not_yet(self) -> bool {
        let waits = matches!(
            Call::from_byte((self.head.get() >> 8) as u8),
            Call::Wait | Call::Flush | Call::WaitCounter | Call::WaitWord | Call::WaitPacket
        );
        waits && self.kind() == FaultKind::Timeout
    }

    #[inline(always)]
    pub(crate) fn with_peer(self, peer: usize) -> Self {
        let head = NonZeroU64::new(self.head.get() & 0xffff_ffff | (peer as u64) << 32);
        Self { head: head.unwrap_or(self.head), ..self }
    }

    /// The call's source location, unless the details have been lost.
    #[inline(always)]
    pub(crate) fn location(&self) -> Option<&'static Location<'static>> {
        Some(self.details.get(self.head.get() as u32)?.location)
    }

    /// The head and the three values, as a record or a shuffle carries them.
    #[inline(always)]
    pub(crate) fn to_words(self) -> [u64; FAULT_WORDS] {
        let details = self.details.get(self.head.get() as u32);
        let [a, b, c] = details.map_or(UNKNOWN, |details| details.values);
        [self.head.get(), a, b, c]
    }
}
