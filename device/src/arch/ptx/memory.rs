//! Loads, stores, atomics and fences. `core::sync::atomic` would lose their scopes.

use crate::arch::{Scope, Update};
use bytemuck::Pod;
use core::arch::asm;

/// Emits `$head.SCOPE$tail`. The scope is a constant at nearly every call, so one arm survives.
macro_rules! scoped {
    ($scope:expr, $head:literal, $tail:expr $(, $($operands:tt)*)?) => {
        match $scope {
            Scope::Block => asm!(concat!($head, ".cta", $tail), $($($operands)*,)? options(nostack)),
            Scope::Device => asm!(concat!($head, ".gpu", $tail), $($($operands)*,)? options(nostack)),
            Scope::System => asm!(concat!($head, ".sys", $tail), $($($operands)*,)? options(nostack)),
        }
    };
}
pub(super) use scoped;

/// # Safety
/// `from` is readable and aligned to `unit`, and `to` has room for `unit` bytes.
#[inline(always)]
pub unsafe fn load_unit(from: *const u8, to: *mut u8, unit: usize) {
    let (short, word, low, high): (u16, u32, u64, u64);
    // SAFETY: the caller's contract. The compiler cannot see into the load, so a race is no UB.
    unsafe {
        match unit {
            1 => {
                asm!("ld.u8 {}, [{}];", out(reg16) short, in(reg64) from, options(nostack));
                to.write(short as u8);
            }
            2 => {
                asm!("ld.u16 {}, [{}];", out(reg16) short, in(reg64) from, options(nostack));
                to.cast::<u16>().write_unaligned(short);
            }
            4 => {
                asm!("ld.u32 {}, [{}];", out(reg32) word, in(reg64) from, options(nostack));
                to.cast::<u32>().write_unaligned(word);
            }
            8 => {
                asm!("ld.u64 {}, [{}];", out(reg64) low, in(reg64) from, options(nostack));
                to.cast::<u64>().write_unaligned(low);
            }
            _ => {
                asm!("ld.v2.u64 {{{}, {}}}, [{}];", out(reg64) low, out(reg64) high,
                    in(reg64) from, options(nostack));
                to.cast::<[u64; 2]>().write_unaligned([low, high]);
            }
        }
    }
}

/// # Safety
/// `to` is writable and aligned to `unit`, and `from` holds `unit` bytes.
#[inline(always)]
pub unsafe fn store_unit(to: *mut u8, from: *const u8, unit: usize) {
    // SAFETY: the caller's contract. The compiler cannot see into the store, so a race is no UB.
    unsafe {
        match unit {
            1 => asm!("st.u8 [{}], {};", in(reg64) to, in(reg16) u16::from(from.read()),
                options(nostack)),
            2 => asm!("st.u16 [{}], {};", in(reg64) to,
                in(reg16) from.cast::<u16>().read_unaligned(), options(nostack)),
            4 => asm!("st.u32 [{}], {};", in(reg64) to,
                in(reg32) from.cast::<u32>().read_unaligned(), options(nostack)),
            8 => asm!("st.u64 [{}], {};", in(reg64) to,
                in(reg64) from.cast::<u64>().read_unaligned(), options(nostack)),
            _ => {
                let [low, high] = from.cast::<[u64; 2]>().read_unaligned();
                asm!("st.v2.u64 [{}], {{{}, {}}};", in(reg64) to, in(reg64) low, in(reg64) high,
                    options(nostack));
            }
        }
    }
}

/// Loads past the L1 cache, which may hold an old copy of a peer's data.
///
/// # Safety
/// `from` is readable, and aligned to `T`'s size of 1, 4, 8 or 16 bytes.
#[inline(always)]
pub unsafe fn load_fresh<T: Pod>(from: *const T) -> T {
    let low: u64;
    let mut high = 0u64;
    macro_rules! load {
        ($text:literal, $($register:ident),+) => {
            asm!(concat!("ld.cg", $text, ", [{}];"),
                $(out(reg64) $register,)+ in(reg64) from, options(nostack))
        };
    }
    // SAFETY: the caller's contract, and a `T` fits in the two words.
    unsafe {
        match size_of::<T>() {
            1 => load!(".u8 {}", low),
            4 => load!(".u32 {}", low),
            8 => load!(".u64 {}", low),
            _ => load!(".v2.u64 {{{}, {}}}", low, high),
        }
        core::mem::transmute_copy(&[low, high])
    }
}

/// A load that the compiler may share between uses and lift out of loops.
///
/// # Safety
/// `from` is readable, aligned global memory that the host wrote before the launch. No kernel writes it,
/// since the load may move above `await_previous_kernel`.
#[inline(always)]
#[expect(clippy::pointers_in_nomem_asm_block, reason = "the memory never changes")]
pub unsafe fn load_constant(from: *const u64) -> u64 {
    let value;
    // SAFETY: the caller's contract makes the value a function of its address.
    unsafe {
        asm!("{{ .reg .u64 at; cvta.to.global.u64 at, {1}; ld.global.nc.u64 {0}, [at]; }}",
            out(reg64) value, in(reg64) from, options(pure, nomem, nostack));
    }
    value
}

/// Two relaxed loads at system scope, in one instruction.
///
/// # Safety
/// `from` is readable global memory, aligned to 16.
#[inline(always)]
pub unsafe fn load_pair(from: *mut u64) -> [u64; 2] {
    let (first, second);
    // SAFETY: the caller's contract.
    unsafe {
        asm!("{{ .reg .u64 at; cvta.to.global.u64 at, {2}; ld.relaxed.sys.global.v2.u64 {{{0}, {1}}}, [at]; }}",
            out(reg64) first, out(reg64) second, in(reg64) from, options(nostack));
    }
    [first, second]
}

/// Two relaxed stores at system scope, in one instruction.
///
/// # Safety
/// `to` is writable global memory, aligned to 16.
#[inline(always)]
pub unsafe fn store_pair(to: *mut u64, [first, second]: [u64; 2]) {
    // SAFETY: the caller's contract.
    unsafe {
        asm!("{{ .reg .u64 at; cvta.to.global.u64 at, {0}; st.relaxed.sys.global.v2.u64 [at], {{{1}, {2}}}; }}",
            in(reg64) to, in(reg64) first, in(reg64) second, options(nostack));
    }
}

/// As [`load_pair`], in any memory.
///
/// # Safety
/// `from` is readable, and aligned to 16.
#[inline(always)]
pub unsafe fn load_generic_pair(from: *mut u64) -> [u64; 2] {
    let (first, second);
    // SAFETY: the caller's contract.
    unsafe {
        asm!("ld.relaxed.sys.v2.u64 {{{0}, {1}}}, [{2}];",
            out(reg64) first, out(reg64) second, in(reg64) from, options(nostack));
    }
    [first, second]
}

/// As [`store_pair`], in any memory.
///
/// # Safety
/// `to` is writable, and aligned to 16.
#[inline(always)]
pub unsafe fn store_generic_pair(to: *mut u64, [first, second]: [u64; 2]) {
    // SAFETY: the caller's contract.
    unsafe {
        asm!("st.relaxed.sys.v2.u64 [{0}], {{{1}, {2}}};",
            in(reg64) to, in(reg64) first, in(reg64) second, options(nostack));
    }
}

/// Relaxed atomics of one width. Each function needs `at` to be live and aligned.
macro_rules! atomics {
    ($module:ident, $int:ty, $reg:ident, $bits:literal) => {
        #[allow(clippy::missing_safety_doc)]
        pub mod $module {
            use super::*;

            #[inline(always)]
            pub unsafe fn load(at: *mut $int, scope: Scope) -> $int {
                let value;
                // SAFETY: `at` is live and aligned.
                unsafe {
                    scoped!(scope, "ld.relaxed", concat!(".b", $bits, " {}, [{}];"),
                        out($reg) value, in(reg64) at)
                };
                value
            }

            #[inline(always)]
            pub unsafe fn load_acquire(at: *mut $int, scope: Scope) -> $int {
                let value;
                // SAFETY: `at` is live and aligned.
                unsafe {
                    scoped!(scope, "ld.acquire", concat!(".b", $bits, " {}, [{}];"),
                        out($reg) value, in(reg64) at)
                };
                value
            }

            #[inline(always)]
            pub unsafe fn store(at: *mut $int, value: $int, scope: Scope) {
                // SAFETY: `at` is live and aligned.
                unsafe {
                    scoped!(scope, "st.relaxed", concat!(".b", $bits, " [{}], {};"),
                        in(reg64) at, in($reg) value)
                };
            }

            #[inline(always)]
            pub unsafe fn update(at: *mut $int, how: Update, value: $int, scope: Scope) -> $int {
                let old;
                macro_rules! atom {
                    ($op:literal) => {
                        scoped!(scope, "atom.relaxed", concat!($op, $bits, " {}, [{}], {};"),
                            out($reg) old, in(reg64) at, in($reg) value)
                    };
                }
                // SAFETY: `at` is live and aligned.
                unsafe {
                    match how {
                        Update::Swap => atom!(".exch.b"),
                        Update::Add => atom!(".add.u"),
                        Update::AddFloat => atom!(".add.f"),
                        Update::And => atom!(".and.b"),
                        Update::Or => atom!(".or.b"),
                        Update::Xor => atom!(".xor.b"),
                        Update::Min => atom!(".min.u"),
                        Update::Max => atom!(".max.u"),
                        Update::MinSigned => atom!(".min.s"),
                        Update::MaxSigned => atom!(".max.s"),
                    }
                }
                old
            }

            #[inline(always)]
            pub unsafe fn compare_swap(at: *mut $int, expected: $int, new: $int, scope: Scope) -> $int {
                let old;
                // SAFETY: `at` is live and aligned.
                unsafe {
                    scoped!(scope, "atom.relaxed", concat!(".cas.b", $bits, " {}, [{}], {}, {};"),
                        out($reg) old, in(reg64) at, in($reg) expected, in($reg) new)
                };
                old
            }
        }
    };
}

atomics!(atomic32, u32, reg32, "32");
atomics!(atomic64, u64, reg64, "64");

#[inline(always)]
pub fn fence_release(scope: Scope) {
    // SAFETY: a fence only orders accesses.
    unsafe {
        #[cfg(gin_sm90)]
        scoped!(scope, "fence.release", ";");
        #[cfg(not(gin_sm90))]
        scoped!(scope, "fence.acq_rel", ";");
    }
}

/// On sm_90 this only drops the L1 cache, where the two-way fence waits for memory.
#[inline(always)]
pub fn fence_acquire(scope: Scope) {
    // SAFETY: a fence only orders accesses.
    unsafe {
        #[cfg(gin_sm90)]
        scoped!(scope, "fence.acquire", ";");
        #[cfg(not(gin_sm90))]
        scoped!(scope, "fence.acq_rel", ";");
    }
}

#[inline(always)]
pub fn fence_both_ways(scope: Scope) {
    // SAFETY: a fence only orders accesses.
    unsafe { scoped!(scope, "fence.acq_rel", ";") }
}

#[inline(always)]
pub fn fence_sequential(scope: Scope) {
    // SAFETY: a fence only orders accesses.
    unsafe { scoped!(scope, "fence.sc", ";") }
}
