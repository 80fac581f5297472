//! The part of a fault that only its report needs.
//!
//! On a GPU a `Fault` must be one word. LLVM threads no jumps for that target, so the payload of
//! a `Result` in a loop often stays in registers all the way round it, and five words a fault made
//! small kernels spill. There each thread keeps the details of its latest fault in local memory.

use core::panic::Location;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Details {
    pub values: [u64; 3],
    pub location: &'static Location<'static>,
}

/// What a fault holds of its details. `tag` tells one fault from another.
#[cfg(not(target_arch = "nvptx64"))]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct StoredDetails(Details);

#[cfg(not(target_arch = "nvptx64"))]
impl StoredDetails {
    pub fn new(_tag: u32, details: Details) -> Self {
        Self(details)
    }

    pub fn get(self, _tag: u32) -> Option<Details> {
        Some(self.0)
    }
}

#[cfg(target_arch = "nvptx64")]
pub use on_gpu::{Note, StoredDetails};

#[cfg(target_arch = "nvptx64")]
mod on_gpu {
    use super::*;
    use crate::abi::SharedHeader;
    use crate::arch;

    /// A thread's latest fault: its tag, which is never zero, its values and its location.
    pub type Note = [u64; 5];

    #[derive(Clone, Copy, PartialEq, Eq)]
    pub struct StoredDetails;

    /// Local memory is a window in which each thread sees its own, so one address serves them all.
    #[inline(always)]
    fn note() -> *mut Note {
        // SAFETY: the kernel's entry has filled the header.
        unsafe { arch::load(&raw const (*SharedHeader::of_block()).note, 8) as *mut Note }
    }

    impl StoredDetails {
        #[inline(always)]
        pub fn new(tag: u32, Details { values: [a, b, c], location }: Details) -> Self {
            let words = [tag.into(), a, b, c, core::ptr::from_ref(location) as u64];
            // SAFETY: the note lives in the entry's frame.
            unsafe { arch::store(note(), words, 8) };
            Self
        }

        /// Nothing, if the thread has met another fault since.
        #[inline(always)]
        pub fn get(self, tag: u32) -> Option<Details> {
            // SAFETY: the note lives in the entry's frame, and making this fault filled it.
            unsafe {
                let [latest, a, b, c, location] = arch::load(note(), 8);
                (latest == u64::from(tag))
                    .then(|| Details { values: [a, b, c], location: &*(location as *const _) })
            }
        }
    }
}
