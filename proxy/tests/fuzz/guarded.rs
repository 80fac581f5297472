//! A window between guard bytes, which must be neither changed nor sent.

use crate::fake_gpu::application_memory;
use gin_proxy::{Allocation, Memory};
use std::sync::Arc;

const GUARD_BYTES: u64 = 4096;
pub const GUARD: u8 = 0xa5;

/// A window with a page of guard bytes on each side.
pub struct Guarded {
    pub window: Arc<Allocation>,
    /// The window and its guards, as the CPU reaches them.
    whole: Allocation,
}

impl Guarded {
    /// Zeroed, and `skew` bytes past a multiple of 8.
    pub fn new(len: u64, skew: u64, memory: Memory) -> Self {
        let block = Arc::new(application_memory(len + 2 * GUARD_BYTES, skew, memory));
        let address = block.address();
        let real = block.kernel_address();
        // SAFETY: both lie in the block and keep it. The stand-in's kernel address is host memory.
        let (whole, window) = unsafe {
            (
                Allocation::new(real, real, block.bytes(), Memory::Host, block.clone()),
                Allocation::new(address + GUARD_BYTES, real + GUARD_BYTES, len, memory, block),
            )
        };
        for start in [0, GUARD_BYTES + len] {
            whole.write_host(start, &[GUARD; GUARD_BYTES as usize]);
        }
        Self { window: Arc::new(window), whole }
    }

    pub fn was_written(&self) -> bool {
        let mut bytes = vec![0; self.window.bytes() as usize];
        self.whole.read_host(GUARD_BYTES, &mut bytes);
        bytes != vec![0; bytes.len()]
    }

    pub fn is_intact(&self) -> bool {
        [0, GUARD_BYTES + self.window.bytes()].into_iter().all(|start| {
            let mut guard = [0; GUARD_BYTES as usize];
            self.whole.read_host(start, &mut guard);
            guard == [GUARD; GUARD_BYTES as usize]
        })
    }
}
