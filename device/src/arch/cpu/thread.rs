//! Thread identity, barriers and shuffles on the CPU. All are delegated to the [`Scheduler`] that
//! is running the kernel's threads.

use crate::arch::{BLOCK_HEADER_BYTES, Position, WARP};
pub use crate::call::GroupCall;
use core::cell::Cell;
use core::ops::ControlFlow;
use core::ptr::NonNull;
#[cfg(loom)]
use loom::thread_local;
#[cfg(not(loom))]
use std::thread_local;

/// One lane's part in a warp-synchronous instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WarpCall {
    /// Answered with the `value` of lane `from`.
    Shuffle {
        value: u32,
        from: u32,
    },
    /// Answered with the lanes that voted true.
    Ballot(bool),
    Sync,
}

/// Runs a kernel's threads on the CPU. Each call concerns the thread that is running.
///
/// # Safety
/// Safe kernel code trusts the answers. `position` lies within its own dimensions, which are those
/// of the launch. `shared_memory` is aligned for a `SharedHeader`, is at least that long, and stays
/// valid until the launch ends. The answers of warp and block calls are those that a GPU would give.
pub unsafe trait Scheduler {
    fn position(&self) -> Position;
    /// The start and length of the block's shared memory: the header, and then the dynamic part.
    fn shared_memory(&self) -> (*mut u8, usize);
    fn now_ns(&self) -> u64;
    /// The thread is waiting and has nothing to do.
    fn pause(&self);
    /// The thread might be in a polling loop of its own, so the scheduler should switch now and
    /// then.
    fn preempt(&self);
    /// The mask of lanes that execute this call together with the same `key`, as `match.any.sync`
    /// gives.
    fn lanes_together(&self, key: u32) -> u32;
    /// The thread's next `meet_warp` or `block_count` starts `call`. A scheduler that finds the
    /// rest of the group in another call need not return.
    fn begin_group_call(&self, _call: &GroupCall) {}
    /// Waits for the lanes in `mask`, and returns the answer to `call`.
    fn meet_warp(&self, mask: u32, call: WarpCall) -> u32;
    /// A block barrier that returns how many threads voted true.
    fn block_count(&self, vote: bool) -> u32;
}

thread_local! {
    #[allow(clippy::missing_const_for_thread_local)] // Loom's macro takes no `const` block.
    static SCHEDULER: Cell<Option<NonNull<dyn Scheduler>>> = Cell::new(None);
}

/// Makes `scheduler` serve the kernel code that `body` runs on this OS thread.
pub fn with_scheduler<R>(scheduler: &(dyn Scheduler + 'static), body: impl FnOnce() -> R) -> R {
    /// Puts the previous scheduler back when dropped.
    struct Restore(Option<NonNull<dyn Scheduler>>);
    impl Drop for Restore {
        fn drop(&mut self) {
            SCHEDULER.with(|current| current.set(self.0));
        }
    }
    let _restore = Restore(SCHEDULER.with(|current| current.replace(Some(scheduler.into()))));
    body()
}

/// Calls the scheduler of this OS thread.
#[inline]
fn ask<R>(question: impl FnOnce(&dyn Scheduler) -> R) -> R {
    let scheduler = SCHEDULER.with(Cell::get).expect("a kernel's handle outlived its launch");
    // SAFETY: `with_scheduler` removes the pointer before the scheduler's borrow ends.
    question(unsafe { scheduler.as_ref() })
}

#[inline]
pub fn position() -> Position {
    ask(|scheduler| scheduler.position())
}

#[inline]
pub fn lane() -> u32 {
    position().thread_in_block() % WARP
}

#[inline]
pub fn block_header() -> *mut u8 {
    ask(|scheduler| scheduler.shared_memory()).0
}

#[inline]
pub fn dynamic_shared_memory() -> (*mut u8, usize) {
    let (start, bytes) = ask(|scheduler| scheduler.shared_memory());
    (start.wrapping_add(BLOCK_HEADER_BYTES), bytes - BLOCK_HEADER_BYTES)
}

#[inline]
pub(crate) fn keep_rolled() {}

#[inline]
pub fn opaque(value: u64) -> u64 {
    value
}

#[inline]
pub(crate) fn keep_order() {}

#[inline]
pub(crate) fn lane_bit() -> u32 {
    1 << lane()
}

/// The lanes that were executing one call together. On the CPU that is the caller alone.
#[derive(Clone, Copy)]
pub(crate) struct ActiveLanes {
    pub mask: u32,
}

#[inline]
pub(crate) fn active_lanes() -> ActiveLanes {
    ActiveLanes { mask: lane_bit() }
}

impl ActiveLanes {
    #[inline]
    pub fn of_first(self, value: [u64; 2]) -> [u64; 2] {
        value
    }

    #[inline]
    pub fn sync(self) {}
}

#[inline]
pub fn lanes_together(key: u32) -> Option<u32> {
    Some(ask(|scheduler| scheduler.lanes_together(key))).filter(|lanes| !lanes.is_power_of_two())
}

#[inline]
pub(crate) fn begin_group_call(call: &GroupCall) {
    ask(|scheduler| scheduler.begin_group_call(call));
}

#[inline]
pub fn shuffle(mask: u32, value: u32, from: u32) -> u32 {
    ask(|scheduler| scheduler.meet_warp(mask, WarpCall::Shuffle { value, from: from % WARP }))
}

#[inline]
pub fn ballot(mask: u32, vote: bool) -> u32 {
    ask(|scheduler| scheduler.meet_warp(mask, WarpCall::Ballot(vote)))
}

#[inline]
pub fn warp_sync(mask: u32) {
    ask(|scheduler| scheduler.meet_warp(mask, WarpCall::Sync));
}

#[inline]
pub fn block_count(vote: bool) -> u32 {
    ask(|scheduler| scheduler.block_count(vote))
}

#[inline]
pub fn now_ns() -> u64 {
    ask(|scheduler| scheduler.now_ns())
}

#[inline]
pub fn pause(_long_wait: bool) {
    ask(|scheduler| scheduler.pause());
}

#[inline]
pub(crate) fn sleep_one_round_trip() {}

#[inline]
pub fn preempt() {
    ask(|scheduler| scheduler.preempt());
}

/// If `word` is not null and holds an address, stores `value` there and tells the caller to return.
///
/// # Safety
/// `word` is null or readable. It holds zero, or an aligned address that is writable or unmapped.
#[inline]
pub(crate) unsafe fn stop_if_redirected(word: *const u64, value: u64) -> ControlFlow<()> {
    // SAFETY: the caller's contract.
    let to = if word.is_null() { 0 } else { unsafe { crate::arch::load(word, 8) } };
    if to == 0 {
        return ControlFlow::Continue(());
    }
    // SAFETY: the caller's contract.
    unsafe { crate::arch::store(to as *mut u64, value, 8) };
    ControlFlow::Break(())
}

pub fn print(line: &core::ffi::CStr) {
    std::println!("{}", line.to_string_lossy());
}
