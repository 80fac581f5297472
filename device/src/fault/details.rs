//! The details of a fault, which only its error message needs, and where they are stored.
//!
//! On a GPU a `Fault` must be one word. LLVM does no jump threading for that target, so the payload
//! of a `Result` in a loop often stays in registers throughout the loop, and faults of five words
//! made small kernels spill. So each GPU thread keeps the details of its latest fault in local
//! memory.
//!
//! That memory lies in the frame of `enter`. With the `extern-calls` feature there is no such frame,
//! and no `Result` passes through the caller's loops, so a fault holds its details as on the CPU.

use core::panic::Location;

/// The numbers in a fault's message, and the source location of its call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Details {
    pub values: [u64; 3],
    pub location: &'static Location<'static>,
}

/// A fault's details, stored in the fault itself. The methods' `tag` identifies the fault.
#[cfg(any(not(target_arch = "nvptx64"), feature = "extern-calls"))]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct StoredDetails(Details);

#[cfg(any(not(target_arch = "nvptx64"), feature = "extern-calls"))]
impl StoredDetails {
    #[inline(always)]
    pub fn new(_tag: u32, details: Details) -> Self {
        Self(details)
    }

    #[inline(always)]
    pub fn get(self, _tag: u32) -> Option<Details> {
        Some(self.0)
    }
}

#[cfg(all(target_arch = "nvptx64", not(feature = "extern-calls")))]
pub use on_gpu::{DetailsSlot, StoredDetails};

#[cfg(all(target_arch = "nvptx64", not(feature = "extern-calls")))]
mod on_gpu {
    use super::*;
    use crate::abi::SharedHeader;
    use crate::arch;
    use crate::fault::FaultKind;

    /// A thread's latest fault: its tag, which is never zero, its values and its location.
    pub type DetailsSlot = [u64; 5];

    /// A token for a fault's details, which are stored in the thread's local memory.
    #[derive(Clone, Copy, PartialEq, Eq)]
    pub struct StoredDetails;

    /// The calling thread's slot. Each thread sees its own local memory at the same addresses, so
    /// one pointer serves them all.
    #[inline(always)]
    fn slot() -> *mut DetailsSlot {
        // SAFETY: the kernel's entry has filled the header.
        unsafe {
            arch::load(&raw const (*SharedHeader::of_block()).details_slot, 8) as *mut DetailsSlot
        }
    }

    /// Whether the fault with that `tag` goes without details. Storing them takes about 15 instructions
    /// beside each check, and ptxas lays many of those out within the usual path.
    #[inline(always)]
    fn is_compact(tag: u32) -> bool {
        use FaultKind::{BadCast, BadRank, BadSignal, Cancelled, Custom, OutOfBounds};
        let is = |kind: FaultKind| tag as u8 == kind as u8;
        cfg!(feature = "compact-faults")
            && (is(OutOfBounds)
                || is(BadCast)
                || is(BadRank)
                || is(BadSignal)
                || is(Cancelled)
                || is(Custom))
    }

    impl StoredDetails {
        #[inline(always)]
        pub fn new(tag: u32, Details { values: [a, b, c], location }: Details) -> Self {
            if is_compact(tag) {
                return Self;
            }
            let words = [tag.into(), a, b, c, core::ptr::from_ref(location) as u64];
            // SAFETY: the slot lives in the entry's frame.
            unsafe { arch::store(slot(), words, 8) };
            Self
        }

        /// The details, unless the thread has had another fault since.
        #[inline(always)]
        pub fn get(self, tag: u32) -> Option<Details> {
            if is_compact(tag) {
                return None;
            }
            // SAFETY: the slot lives in the entry's frame, and making this fault filled it.
            unsafe {
                let [latest, a, b, c, location] = arch::load(slot(), 8);
                (latest == u64::from(tag))
                    .then(|| Details { values: [a, b, c], location: &*(location as *const _) })
            }
        }
    }
}
