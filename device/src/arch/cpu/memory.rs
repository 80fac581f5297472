//! Access to a kernel's data. Every access is atomic or hidden from the compiler, so a racing kernel
//! reads stale or mixed values and the compiler assumes nothing.

use crate::arch::{Scope, Update};
use bytemuck::Pod;
use core::ffi::c_void;
use core::sync::atomic::Ordering::{Acquire, Relaxed};
use core::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

/// Runs `$access` with the atomic and integer types of each piece of a unit, at offset `$at`.
macro_rules! for_each_piece {
    ($unit:expr, |$atomic:ident, $int:ident, $at:ident| $access:expr) => {{
        macro_rules! piece {
            ($atomic_type:ty, $int_type:ty, $offset:expr) => {{
                type $atomic = $atomic_type;
                type $int = $int_type;
                let $at = $offset;
                $access
            }};
        }
        match $unit {
            1 => piece!(AtomicU8, u8, 0),
            2 => piece!(AtomicU16, u16, 0),
            4 => piece!(AtomicU32, u32, 0),
            8 => piece!(AtomicU64, u64, 0),
            _ => {
                piece!(AtomicU64, u64, 0);
                piece!(AtomicU64, u64, 8)
            }
        }
    }};
}

/// # Safety
/// `from` is readable and aligned to `unit`, and `to` has room for `unit` bytes.
#[inline(always)]
pub unsafe fn load_unit(from: *const u8, to: *mut u8, unit: usize) {
    // SAFETY: the caller's contract.
    unsafe {
        for_each_piece!(unit, |Atomic, Int, at| {
            let value = (*from.add(at).cast::<Atomic>()).load(Relaxed);
            to.add(at).cast::<Int>().write_unaligned(value);
        })
    }
}

/// # Safety
/// `to` is writable and aligned to `unit`, and `from` holds `unit` bytes.
#[inline(always)]
pub unsafe fn store_unit(to: *mut u8, from: *const u8, unit: usize) {
    // SAFETY: the caller's contract.
    unsafe {
        for_each_piece!(unit, |Atomic, Int, at| {
            let value = from.add(at).cast::<Int>().read_unaligned();
            (*to.add(at).cast::<Atomic>()).store(value, Relaxed);
        })
    }
}

/// Copies `len` bytes at the speed of the C library's `memmove`. A race gives unspecified bytes, as if
/// each were copied by a relaxed atomic load and store. A byte may be stored more than once.
///
/// Rust has no atomics as wide as a vector register, and a race on a plain copy is undefined, because
/// the compiler may drop the copy and read its source again later. So this calls through a pointer that the
/// compiler cannot follow. As with inline assembly, only the machine's own loads and stores remain.
///
/// # Safety
/// `len` bytes are readable at `from` and writable at `to`. They may overlap.
#[inline]
pub unsafe fn copy_bytes(to: *mut u8, from: *const u8, len: usize) {
    unsafe extern "C" {
        fn memmove(to: *mut c_void, from: *const c_void, len: usize) -> *mut c_void;
    }
    static MEMMOVE: unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void =
        memmove;
    // SAFETY: a static is readable, and the ranges are the caller's contract.
    unsafe { (&raw const MEMMOVE).read_volatile()(to.cast(), from.cast(), len) };
}

/// Runs `body`. What is inlined into it is also compiled for AVX2 and AVX-512, and the widest that the CPU
/// has is used.
#[inline(always)]
pub fn with_wide_vectors<R>(body: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx512bw")]
        fn with_avx512<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        #[target_feature(enable = "avx2")]
        fn with_avx2<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        if std::is_x86_feature_detected!("avx512bw") {
            // SAFETY: the CPU has that feature.
            return unsafe { with_avx512(body) };
        } else if std::is_x86_feature_detected!("avx2") {
            // SAFETY: likewise.
            return unsafe { with_avx2(body) };
        }
    }
    body()
}

/// # Safety
/// `from` is readable, and aligned to `T`'s size of 1, 4, 8 or 16 bytes.
#[inline(always)]
pub unsafe fn load_fresh<T: Pod>(from: *const T) -> T {
    // SAFETY: the caller's contract.
    unsafe { crate::arch::load(from, size_of::<T>()) }
}

/// # Safety
/// `from` is readable and aligned, and nothing writes it while the launch runs.
#[inline(always)]
pub unsafe fn load_constant(from: *const u64) -> u64 {
    // SAFETY: the caller's contract.
    unsafe { from.read() }
}

/// Two relaxed loads.
///
/// # Safety
/// `from` is readable, and aligned to 16.
#[inline(always)]
pub unsafe fn load_pair(from: *mut u64) -> [u64; 2] {
    // SAFETY: the caller's contract.
    unsafe { crate::arch::load(from.cast(), 8) }
}

/// Two relaxed stores.
///
/// # Safety
/// `to` is writable, and aligned to 16.
#[inline(always)]
pub unsafe fn store_pair(to: *mut u64, words: [u64; 2]) {
    // SAFETY: the caller's contract.
    unsafe { crate::arch::store(to.cast(), words, 8) }
}

/// Relaxed atomics of one width. Each function needs `at` to be live and aligned.
macro_rules! atomics {
    ($module:ident, $atomic:ty, $int:ty, $signed:ty, $float:ty) => {
        #[allow(clippy::missing_safety_doc)]
        pub mod $module {
            use super::*;

            #[inline]
            pub unsafe fn load(at: *mut $int, _: Scope) -> $int {
                // SAFETY: `at` is live and aligned.
                unsafe { <$atomic>::from_ptr(at) }.load(Relaxed)
            }

            #[inline]
            pub unsafe fn load_acquire(at: *mut $int, _: Scope) -> $int {
                // SAFETY: `at` is live and aligned.
                unsafe { <$atomic>::from_ptr(at) }.load(Acquire)
            }

            #[inline]
            pub unsafe fn store(at: *mut $int, value: $int, _: Scope) {
                // SAFETY: `at` is live and aligned.
                unsafe { <$atomic>::from_ptr(at) }.store(value, Relaxed)
            }

            #[inline]
            pub unsafe fn update(at: *mut $int, how: Update, value: $int, _: Scope) -> $int {
                let apply = |old: $int| match how {
                    Update::Swap => value,
                    Update::Add => old.wrapping_add(value),
                    Update::AddFloat => {
                        (<$float>::from_bits(old) + <$float>::from_bits(value)).to_bits()
                    }
                    Update::And => old & value,
                    Update::Or => old | value,
                    Update::Xor => old ^ value,
                    Update::Min => old.min(value),
                    Update::Max => old.max(value),
                    Update::MinSigned => (old as $signed).min(value as $signed) as $int,
                    Update::MaxSigned => (old as $signed).max(value as $signed) as $int,
                };
                // SAFETY: `at` is live and aligned.
                let atomic = unsafe { <$atomic>::from_ptr(at) };
                let (Ok(old) | Err(old)) =
                    atomic.fetch_update(Relaxed, Relaxed, |old| Some(apply(old)));
                old
            }

            #[inline]
            pub unsafe fn compare_swap(at: *mut $int, expected: $int, new: $int, _: Scope) -> $int {
                // SAFETY: `at` is live and aligned.
                let atomic = unsafe { <$atomic>::from_ptr(at) };
                let (Ok(old) | Err(old)) = atomic.compare_exchange(expected, new, Relaxed, Relaxed);
                old
            }
        }
    };
}

atomics!(atomic32, AtomicU32, u32, i32, f32);
atomics!(atomic64, AtomicU64, u64, i64, f64);

/// # Safety
/// `word` is live and aligned.
#[inline]
pub unsafe fn add_global(word: *mut u64, amount: u64) {
    // SAFETY: the caller's contract.
    unsafe { atomic64::update(word, Update::Add, amount, Scope::System) };
}
