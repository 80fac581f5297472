//! Stacks for more kernel threads than a process can have guard pages.
//!
//! A guard page splits a mapping in two, and Linux allows a process about 65,000 mappings. The CPU backend
//! accepts that limit, but a thousand simulated ranks exceed it. So these stacks are cut from large mappings,
//! and only some have a guard at any time. Before a thread runs, the oldest guard is moved to its stack.

use crate::memory::sparse_mapping;
use corosensei::stack::{Stack, StackPointer};
use gin_base::error::Result;
use gin_cpu::{STACK_BYTES, mapping_limit};
use gin_proxy::SetupError;
use memmap2::MmapRaw;
use rustix::mm::{MprotectFlags, mprotect};
use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const STACKS_PER_MAPPING: usize = 64;
/// A whole number of pages on every system.
const GUARD_BYTES: usize = 64 << 10;

/// The number of guards, over all the simulations in this OS process.
static GUARDS: AtomicUsize = AtomicUsize::new(0);

/// One of the stacks of a [`Stacks`].
pub struct PooledStack {
    pub number: usize,
    /// Its lowest address, where its guard goes.
    limit: StackPointer,
}

// SAFETY: it is aligned and large enough, and the driver guards it before each use.
unsafe impl Stack for PooledStack {
    fn base(&self) -> StackPointer {
        // The stacks' tops are staggered, so that they do not compete for the same sets of a cache.
        self.limit.saturating_add(STACK_BYTES - self.number % 16 * 128)
    }

    fn limit(&self) -> StackPointer {
        self.limit
    }
}

/// A pool of numbered stacks, which serves all the seeds of a simulation. It must outlive their coroutines.
#[derive(Default)]
pub struct Stacks {
    mappings: Vec<MmapRaw>,
    /// The stacks that no coroutine has.
    free: Vec<usize>,
    /// By stack.
    is_guarded: Vec<bool>,
    /// The stacks that have a guard, in the order in which they got it.
    guarded: VecDeque<usize>,
}

impl Stacks {
    /// The lowest address of a stack.
    fn limit(&self, number: usize) -> usize {
        let mapping = &self.mappings[number / STACKS_PER_MAPPING];
        mapping.as_ptr() as usize + number % STACKS_PER_MAPPING * STACK_BYTES
    }

    /// A free stack, with a guard.
    pub fn take(&mut self) -> Result<PooledStack> {
        let Some(number) = self.free.pop() else {
            self.grow()?;
            return self.take();
        };
        self.guard(number)?;
        let limit = StackPointer::new(self.limit(number)).expect("no mapping is at address 0");
        Ok(PooledStack { number, limit })
    }

    /// Adds a mapping's worth of free stacks.
    fn grow(&mut self) -> Result<()> {
        let mapping = sparse_mapping(STACKS_PER_MAPPING * STACK_BYTES);
        self.mappings.push(mapping.map_err(SetupError::during("mapping kernel threads' stacks"))?);
        let count = self.mappings.len() * STACKS_PER_MAPPING;
        self.free.extend((self.is_guarded.len()..count).rev());
        self.is_guarded.resize(count, false);
        Ok(())
    }

    pub fn give_back(&mut self, stack: PooledStack) {
        self.free.push(stack.number);
    }

    /// Makes sure that a stack has a guard. This must come before each time that anything runs on it.
    pub fn guard(&mut self, number: usize) -> Result<()> {
        if self.is_guarded[number] {
            return Ok(());
        }
        // Each guard costs two mappings. That leaves a third for hosts' stacks, windows and the application.
        if GUARDS.load(Relaxed) >= mapping_limit() / 3
            && let Some(oldest) = self.guarded.pop_front()
        {
            GUARDS.fetch_sub(1, Relaxed);
            self.set_guard(oldest, false)?;
        }
        self.set_guard(number, true)?;
        self.guarded.push_back(number);
        GUARDS.fetch_add(1, Relaxed);
        Ok(())
    }

    fn set_guard(&mut self, number: usize, is_guarded: bool) -> Result<()> {
        let read_write = MprotectFlags::READ | MprotectFlags::WRITE;
        let access = if is_guarded { MprotectFlags::empty() } else { read_write };
        // SAFETY: this is the low end of one of the pool's stacks, which holds nothing.
        unsafe { mprotect(self.limit(number) as _, GUARD_BYTES, access) }.map_err(
            SetupError::during("guarding a kernel thread's stack (see `sysctl vm.max_map_count`)"),
        )?;
        self.is_guarded[number] = is_guarded;
        Ok(())
    }
}

impl Drop for Stacks {
    fn drop(&mut self) {
        GUARDS.fetch_sub(self.guarded.len(), Relaxed);
    }
}
