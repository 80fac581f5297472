//! Small blocks of pinned host memory, which are reused and never unpinned.
//!
//! Unpinning waits for every kernel on the GPU, and VMM memory comes only in pages of 2 MiB. So, like a
//! heap, the pool keeps as many blocks of each size as were ever in use at once.

use gin_base::error::{Result, fail};
use gin_proxy::fork::Creator;
use gin_proxy::{Allocation, Memory};
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

const SMALLEST_BLOCK: u64 = 4 << 10;
pub const LARGEST_BLOCK: u64 = 1 << 20;

/// One GPU's unused blocks, by their size, which is a power of two.
#[derive(Clone, Default)]
pub struct PinnedPool {
    unused: Arc<Mutex<BTreeMap<u64, Vec<Allocation>>>>,
    /// A forked child shares the blocks with this process, which may have reused them since.
    creator: Creator,
}

/// A block that is in use. Dropping it returns it to the pool, and calls no driver.
struct InUse {
    block: Option<Allocation>,
    size: u64,
    pool: PinnedPool,
}

impl Drop for InUse {
    fn drop(&mut self) {
        self.pool.unused().entry(self.size).or_default().extend(self.block.take());
    }
}

impl PinnedPool {
    fn unused(&self) -> MutexGuard<'_, BTreeMap<u64, Vec<Allocation>>> {
        self.unused.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// At least `bytes` of zeroed memory. `pin` makes a new block of a given size if none is unused.
    pub fn allocate(
        &self,
        bytes: u64,
        pin: impl FnOnce(u64) -> Result<Allocation>,
    ) -> Result<Allocation> {
        if self.creator.is_ancestor() {
            fail!(InvalidInput, "this process was forked, and the GPU is its parent's");
        }
        let size = bytes.max(SMALLEST_BLOCK).next_power_of_two();
        let unused = self.unused().get_mut(&size).and_then(Vec::pop);
        let block = match unused {
            Some(block) => block,
            None => pin(size)?,
        };
        block.write_host(0, &vec![0; size as usize]);
        let address = block.address();
        let kernel_address = block.kernel_address();
        let owner = InUse { block: Some(block), size, pool: self.clone() };
        // SAFETY: the whole of the block, which the owner keeps.
        Ok(unsafe { Allocation::new(address, kernel_address, size, Memory::Host, owner) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::atomic::Ordering::SeqCst;

    #[test]
    fn a_dropped_block_is_reused_zeroed_and_a_live_one_is_not() {
        let pool = PinnedPool::default();
        let pin = |size| Ok(Allocation::private(size)?);
        let first = pool.allocate(5000, pin).unwrap();
        let second = pool.allocate(5000, pin).unwrap();
        assert_ne!(first.address(), second.address());
        first.write_host(8000, &[7]);
        let address = first.address();
        drop(first);

        let reused = pool.allocate(8192, |_| unreachable!("a block is unused")).unwrap();
        assert_eq!(reused.address(), address);
        let mut byte = [1];
        reused.read_host(8000, &mut byte);
        assert_eq!(byte, [0]);
    }

    #[test]
    fn a_forked_child_leaves_its_parents_blocks_alone() {
        let pool = PinnedPool::default();
        let block = pool.allocate(8, |size| Ok(Allocation::private(size)?)).unwrap();
        // SAFETY: the pool keeps the block mapped.
        let word = unsafe { std::sync::atomic::AtomicU64::from_ptr(block.address() as _) };
        drop(block);
        // As if the parent had reused the block since the fork.
        word.store(7, SeqCst);
        // SAFETY: the child takes no lock that another thread can hold, and then exits.
        unsafe {
            let child = libc::fork();
            assert!(child >= 0);
            if child == 0 {
                _ = pool.allocate(8, |size| Ok(Allocation::private(size)?));
                libc::_exit(0);
            }
            assert_eq!(libc::waitpid(child, std::ptr::null_mut(), 0), child);
        }
        assert_eq!(word.load(SeqCst), 7);
    }
}
