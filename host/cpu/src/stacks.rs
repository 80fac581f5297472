//! A pool of stacks for kernel threads. Stacks outlast their launch, because to map and unmap them takes
//! several times as long as a small kernel runs.

use corosensei::stack::DefaultStack;
use std::io;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

/// The size of a kernel thread's stack, with room for a panic's backtrace. Only the pages that are touched cost memory.
pub const STACK_BYTES: usize = 512 << 10;
/// The most idle stacks that are kept. Each holds a few pages, and two of the process's mappings.
const MOST_KEPT: usize = 2048;

/// The stacks that no launch of this process is using.
pub static IDLE_STACKS: StackPool = StackPool::new();

/// How many memory mappings Linux allows a process.
pub fn mapping_limit() -> usize {
    static LIMIT: LazyLock<Option<usize>> = LazyLock::new(|| {
        std::fs::read_to_string("/proc/sys/vm/max_map_count").ok()?.trim().parse().ok()
    });
    LIMIT.unwrap_or(65_530)
}

/// Idle stacks, each with its guard page.
pub struct StackPool(Mutex<Vec<DefaultStack>>);

impl StackPool {
    const fn new() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    fn lock(&self) -> MutexGuard<'_, Vec<DefaultStack>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// An idle stack, or else a new one.
    pub fn take(&self) -> io::Result<DefaultStack> {
        let kept = self.lock().pop();
        kept.map_or_else(|| DefaultStack::new(STACK_BYTES), Ok)
    }

    /// Moves as many of `stacks` into the pool as it has room for.
    pub fn keep(&self, stacks: &mut Vec<DefaultStack>) {
        let mut kept = self.lock();
        let surplus = stacks.len().saturating_sub(MOST_KEPT - kept.len());
        kept.extend(stacks.drain(surplus..));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use corosensei::stack::Stack;

    #[test]
    fn stacks_are_used_again_and_only_so_many_are_kept() {
        let pool = StackPool::new();
        let mut stacks = Vec::from_iter((0..MOST_KEPT + 3).map(|_| pool.take().unwrap()));
        let last = stacks[MOST_KEPT + 2].base();
        pool.keep(&mut stacks);
        assert_eq!(stacks.len(), 3);
        let again = pool.take().unwrap();
        assert_eq!(again.base(), last);
        pool.keep(&mut stacks);
        assert_eq!(stacks.len(), 2);
    }
}
