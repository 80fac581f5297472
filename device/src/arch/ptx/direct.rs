//! Steps of the direct path that take fewer instructions as assembly than as the compilers would make them.

use crate::arch::TILE_UNITS;
use bytemuck::Pod;
use core::arch::asm;

/// Of the `TILE_UNITS` units of 16 bytes that are `pitch` apart, copies those that start before `end`. All loads
/// go past the L1 cache, and start before the two parts of the destination's address are needed.
///
/// It is one piece of assembly, since LLVM would turn the predicates into nested branches, with three
/// times the instructions.
///
/// # Safety
/// Those units are aligned, readable at `from` and writable at `start + offset`.
#[inline(always)]
pub unsafe fn copy_tile([start, offset]: [u64; 2], from: u64, pitch: u32, end: u32) {
    macro_rules! copy {
        ($($n:literal)+) => {
            asm!(
                "{{ .reg .pred inside<7>; .reg .u32 skipped; .reg .u64 to, at, low<7>, high<7>;",
                $(
                    concat!("mul.lo.u32 skipped, {pitch}, ", $n, ";"),
                    concat!("setp.lt.u32 inside", $n, ", skipped, {end};"),
                    concat!("mad.wide.u32 at, {pitch}, ", $n, ", {from};"),
                    // Otherwise ptxas reserves these registers from the start of the kernel.
                    concat!("mov.u64 low", $n, ", 0; mov.u64 high", $n, ", 0;"),
                    concat!("@inside", $n, " ld.cg.v2.u64 {{low", $n, ", high", $n, "}}, [at];"),
                )+
                "pmevent 15;", // As in `keep_order`.
                "add.u64 to, {start}, {offset};",
                $(
                    concat!("mad.wide.u32 at, {pitch}, ", $n, ", to;"),
                    concat!("@inside", $n, " st.v2.u64 [at], {{low", $n, ", high", $n, "}};"),
                )+
                "}}",
                start = in(reg64) start, offset = in(reg64) offset, from = in(reg64) from,
                pitch = in(reg32) pitch, end = in(reg32) end,
                options(nostack),
            )
        };
    }
    const { assert!(TILE_UNITS == 7) };
    // SAFETY: the caller's contract.
    unsafe { copy!(0 1 2 3 4 5 6) };
}

/// A release fence and an addition at system scope, which the thread does not wait for. As one instruction,
/// ptxas puts nothing between the two.
///
/// # Safety
/// `word` is live, aligned global memory.
#[inline(always)]
pub unsafe fn add_global_release(word: *mut u64, amount: u64) {
    // SAFETY: the caller's contract.
    unsafe {
        asm!("{{ .reg .u64 at; cvta.to.global.u64 at, {}; red.release.sys.global.add.u64 [at], {}; }}",
            in(reg64) word, in(reg64) amount, options(nostack));
    }
}

/// `load_fresh` if `condition` holds, and otherwise zero, with no branch.
///
/// # Safety
/// `T` has 8 or 16 bytes. If the condition holds, `from` is readable and aligned to that.
#[inline(always)]
pub unsafe fn load_if<T: Pod>(condition: bool, from: u64) -> T {
    let mut words = [0u64; 2];
    macro_rules! load {
        ($text:literal, $($word:literal),+) => {
            asm!(concat!("{{ .reg .pred loads; setp.ne.u32 loads, {}, 0; @loads ld.cg", $text, ", [{}]; }}"),
                in(reg32) u32::from(condition), $(inout(reg64) words[$word],)+ in(reg64) from, options(nostack))
        };
    }
    // SAFETY: the caller's contract, and a `T` fits in the two words.
    unsafe {
        match size_of::<T>() {
            8 => load!(".u64 {}", 0),
            _ => load!(".v2.u64 {{{}, {}}}", 0, 1),
        }
        core::mem::transmute_copy(&words)
    }
}

/// Stores `value` if `condition` holds, with no branch.
///
/// # Safety
/// `T` has 8 or 16 bytes. If the condition holds, `to` is writable and aligned to that.
#[inline(always)]
pub unsafe fn store_if<T: Pod>(condition: bool, to: u64, value: T) {
    let mut words = [0u64; 2];
    macro_rules! store {
        ($text:literal, $($word:literal),+) => {
            asm!(concat!("{{ .reg .pred stores; setp.ne.u32 stores, {}, 0; @stores st", $text, "; }}"),
                in(reg32) u32::from(condition), in(reg64) to, $(in(reg64) words[$word],)+ options(nostack))
        };
    }
    // SAFETY: the caller's contract, and a `T` fits in the two words.
    unsafe {
        words.as_mut_ptr().cast::<T>().write_unaligned(value);
        match size_of::<T>() {
            8 => store!(".u64 [{}], {}", 0),
            _ => store!(".v2.u64 [{}], {{{}, {}}}", 0, 1),
        }
    }
}
