//! Steps of the direct path that are single pieces of assembly on a GPU.

use crate::arch::{self, Scope, TILE_UNITS};
use bytemuck::Pod;

/// Of the `TILE_UNITS` units of 16 bytes that are `pitch` apart, copies those that start before `end`.
///
/// # Safety
/// Those units are aligned, readable at `from` and writable at `start + offset`.
#[inline]
pub unsafe fn copy_tile([start, offset]: [u64; 2], from: u64, pitch: u32, end: u32) {
    for at in (0..u64::from(end.min(TILE_UNITS * pitch))).step_by(pitch as usize) {
        // SAFETY: the caller's contract.
        unsafe {
            arch::store(
                (start + offset + at) as _,
                arch::load_fresh::<[u64; 2]>((from + at) as _),
                16,
            )
        };
    }
}

/// # Safety
/// `word` is live and aligned.
#[inline]
pub unsafe fn add_global_release(word: *mut u64, amount: u64) {
    arch::fence_release(Scope::System);
    // SAFETY: the caller's contract.
    unsafe { arch::add_global(word, amount) };
}

/// # Safety
/// `T` has 8 or 16 bytes. If the condition holds, `from` is readable and aligned to that.
#[inline]
pub unsafe fn load_if<T: Pod>(condition: bool, from: u64) -> T {
    // SAFETY: the caller's contract.
    if condition { unsafe { arch::load_fresh(from as _) } } else { T::zeroed() }
}

/// # Safety
/// `T` has 8 or 16 bytes. If the condition holds, `to` is writable and aligned to that.
#[inline]
pub unsafe fn store_if<T: Pod>(condition: bool, to: u64, value: T) {
    if condition {
        // SAFETY: the caller's contract.
        unsafe { arch::store(to as _, value, size_of::<T>()) };
    }
}
