//! Pinned memory in transparent huge pages, from which a socket can send without a copy.
//!
//! With pages of 4 KiB, the kernel's work for each page costs more than the copy that it saves. CUDA's own
//! host memory cannot be given to a socket, so this is ordinary memory that has been pinned. Unpinning
//! waits for every kernel on the GPU, so it is kept for the process's later communicators.

use super::{Allocation, Memory};
use crate::error::SetupError;
use memmap2::{Advice, MmapOptions, MmapRaw};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

const HUGE_PAGE: u64 = 2 << 20;
/// From Linux 6.1. It returns once the range is in huge pages, or fails.
const MADV_COLLAPSE: i32 = 25;

/// One GPU's pinned huge pages that are not in use. Clones share them.
#[derive(Clone, Default)]
pub struct HugePages(Arc<Mutex<Vec<Allocation>>>);

impl HugePages {
    fn unused(&self) -> MutexGuard<'_, Vec<Allocation>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns at least `bytes` of memory that is not zeroed, or `None` if the system has none. `pin`
    /// makes new memory reachable by the GPU.
    pub(crate) fn take(
        &self,
        bytes: u64,
        pin: impl FnOnce(Allocation) -> Result<Allocation, SetupError>,
    ) -> Option<Allocation> {
        let unused = self.unused().pop_if(|memory| memory.bytes() >= bytes);
        unused.or_else(|| pin(allocate(bytes.next_multiple_of(HUGE_PAGE))?).ok())
    }

    pub(crate) fn give_back(&self, memory: Allocation) {
        self.unused().push(memory);
    }
}

fn allocate(bytes: u64) -> Option<Allocation> {
    let map = MmapRaw::from(MmapOptions::new().len((bytes + HUGE_PAGE) as usize).map_anon().ok()?);
    // After a fork, a write would otherwise go to a copy of the page, which the GPU does not see.
    map.advise(Advice::DontFork).ok()?;
    map.advise(Advice::HugePage).ok()?;
    let start = (map.as_ptr() as u64).next_multiple_of(HUGE_PAGE);
    // SAFETY: the mapping holds the range, and nothing else refers to it.
    unsafe {
        for page in (start..start + bytes).step_by(HUGE_PAGE as usize) {
            (page as *mut u8).write_volatile(0); // Only pages that exist are collapsed.
        }
        let is_huge = libc::madvise(start as _, bytes as usize, MADV_COLLAPSE) == 0;
        is_huge.then(|| Allocation::new(start, start, bytes, Memory::Host, map))
    }
}
