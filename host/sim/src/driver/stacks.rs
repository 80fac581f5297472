//! Stacks for more kernel threads than a process can have guard pages.
//!
//! A guard page splits a mapping in two, and Linux allows a process about 65,000 mappings. So stacks
//! are cut from large mappings, and a guard is moved to one that lacks it before its thread runs.

use corosensei::stack::{Stack, StackPointer};
use gin_base::error::Result;
use gin_cpu::{STACK_BYTES, mapping_limit};
use gin_proxy::SetupError;
use memmap2::{Advice, MmapOptions, MmapRaw};
use rustix::mm::{MprotectFlags, mprotect};
use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const STACKS_PER_MAPPING: usize = 64;
/// A whole number of pages on every system.
const GUARD_BYTES: usize = 64 << 10;

/// Those of all the simulations in this process.
static GUARDS: AtomicUsize = AtomicUsize::new(0);

pub struct PooledStack {
    pub number: usize,
    limit: StackPointer,
}

// SAFETY: it is aligned and large enough, and the driver guards it before each use.
unsafe impl Stack for PooledStack {
    fn base(&self) -> StackPointer {
        // Staggered, so that the stacks' tops do not compete for the same sets of a cache.
        self.limit.saturating_add(STACK_BYTES - self.number % 16 * 128)
    }

    fn limit(&self) -> StackPointer {
        self.limit
    }
}

/// It must outlive the coroutines on its stacks.
#[derive(Default)]
pub struct Stacks {
    mappings: Vec<MmapRaw>,
    free: Vec<usize>,
    is_guarded: Vec<bool>,
    /// Oldest first.
    guarded: VecDeque<usize>,
}

impl Stacks {
    fn limit(&self, number: usize) -> usize {
        self.mappings[number / STACKS_PER_MAPPING].as_ptr() as usize
            + number % STACKS_PER_MAPPING * STACK_BYTES
    }

    pub fn take(&mut self) -> Result<PooledStack> {
        let Some(number) = self.free.pop() else {
            let mapping = sparse_mapping(STACKS_PER_MAPPING * STACK_BYTES);
            self.mappings
                .push(mapping.map_err(SetupError::during("mapping kernel threads' stacks"))?);
            let count = self.mappings.len() * STACKS_PER_MAPPING;
            self.free.extend((self.is_guarded.len()..count).rev());
            self.is_guarded.resize(count, false);
            return self.take();
        };
        self.guard(number)?;
        Ok(PooledStack {
            number,
            limit: StackPointer::new(self.limit(number)).unwrap_or(StackPointer::MAX),
        })
    }

    pub fn give_back(&mut self, stack: PooledStack) {
        self.free.push(stack.number);
    }

    /// Must come before anything runs on that stack.
    pub fn guard(&mut self, number: usize) -> Result<()> {
        if self.is_guarded[number] {
            return Ok(());
        }
        // The rest is for hosts' stacks, windows and the application.
        if GUARDS.load(Relaxed) >= mapping_limit() / 3
            && let Some(oldest) = self.guarded.pop_front()
        {
            GUARDS.fetch_sub(1, Relaxed);
            self.protect(oldest, false)?;
        }
        self.protect(number, true)?;
        self.guarded.push_back(number);
        GUARDS.fetch_add(1, Relaxed);
        Ok(())
    }

    fn protect(&mut self, number: usize, is_guard: bool) -> Result<()> {
        let access = if is_guard {
            MprotectFlags::empty()
        } else {
            MprotectFlags::READ | MprotectFlags::WRITE
        };
        // SAFETY: the low end of one of these stacks, which holds nothing.
        unsafe { mprotect(self.limit(number) as _, GUARD_BYTES, access) }.map_err(
            SetupError::during("guarding a kernel thread's stack (see `sysctl vm.max_map_count`)"),
        )?;
        self.is_guarded[number] = is_guard;
        Ok(())
    }
}

impl Drop for Stacks {
    fn drop(&mut self) {
        GUARDS.fetch_sub(self.guarded.len(), Relaxed);
    }
}

/// Zeroed memory of which only the small pages that are touched cost anything.
pub fn sparse_mapping(bytes: usize) -> std::io::Result<MmapRaw> {
    let mapping = MmapRaw::from(MmapOptions::new().len(bytes).no_reserve_swap().map_anon()?);
    let _ = mapping.advise(Advice::NoHugePage); // It fails where there are none.
    Ok(mapping)
}
