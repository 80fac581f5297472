//! The atomics on which the runtime's own protocols are built. All are in global memory, and the
//! instructions say so: a 64-bit atomic on a generic address stalls its thread until the address is
//! known not to be in shared memory.

use super::memory::scoped;
use crate::arch::Scope;
use core::arch::asm;
use core::cell::UnsafeCell;

/// Converts a generic address to one in the global state space.
#[inline(always)]
fn global<T>(word: &UnsafeCell<T>) -> u64 {
    let address;
    // SAFETY: only computes an address.
    unsafe {
        asm!("cvta.to.global.u64 {}, {};", out(reg64) address, in(reg64) word.get() as u64,
            options(pure, nomem, nostack));
    }
    address
}

/// A relaxed addition at system scope, which the thread does not wait for.
///
/// # Safety
/// `word` is live, aligned global memory.
#[inline(always)]
pub unsafe fn add_global(word: *mut u64, amount: u64) {
    // SAFETY: the caller's contract.
    unsafe {
        asm!("red.relaxed.sys.global.add.u64 [{}], {};",
            in(reg64) global(&*word.cast::<UnsafeCell<u64>>()), in(reg64) amount, options(nostack));
    }
}

/// A word that the runtime shares between agents. Operations are relaxed unless named otherwise.
#[repr(transparent)]
pub struct Word(UnsafeCell<u64>);

impl Word {
    #[inline(always)]
    pub fn load(&self, scope: Scope) -> u64 {
        let at = global(&self.0);
        let value;
        // SAFETY: a reference is live and aligned.
        unsafe {
            scoped!(scope, "ld.relaxed", ".global.b64 {}, [{}];", out(reg64) value, in(reg64) at)
        };
        value
    }

    #[inline(always)]
    pub fn load_acquire(&self, scope: Scope) -> u64 {
        let at = global(&self.0);
        let value;
        // SAFETY: a reference is live and aligned.
        unsafe {
            scoped!(scope, "ld.acquire", ".global.b64 {}, [{}];", out(reg64) value, in(reg64) at)
        };
        value
    }

    #[inline(always)]
    pub fn store(&self, value: u64, scope: Scope) {
        let at = global(&self.0);
        // SAFETY: a reference is live and aligned.
        unsafe {
            scoped!(scope, "st.relaxed", ".global.b64 [{}], {};", in(reg64) at, in(reg64) value)
        };
    }

    #[inline(always)]
    pub fn fetch_add(&self, value: u64, scope: Scope) -> u64 {
        let at = global(&self.0);
        let old;
        // SAFETY: a reference is live and aligned.
        unsafe {
            scoped!(scope, "atom.relaxed", ".global.add.u64 {}, [{}], {};",
                out(reg64) old, in(reg64) at, in(reg64) value)
        };
        old
    }

    #[inline(always)]
    pub fn fetch_or(&self, value: u64, scope: Scope) -> u64 {
        let at = global(&self.0);
        let old;
        // SAFETY: a reference is live and aligned.
        unsafe {
            scoped!(scope, "atom.relaxed", ".global.or.b64 {}, [{}], {};",
                out(reg64) old, in(reg64) at, in(reg64) value)
        };
        old
    }

    #[inline(always)]
    pub fn swap(&self, value: u64, scope: Scope) -> u64 {
        let at = global(&self.0);
        let old;
        // SAFETY: a reference is live and aligned.
        unsafe {
            scoped!(scope, "atom.relaxed", ".global.exch.b64 {}, [{}], {};",
                out(reg64) old, in(reg64) at, in(reg64) value)
        };
        old
    }
}

/// Two words that are read with one load.
#[repr(C, align(16))]
pub struct Pair(UnsafeCell<[u64; 2]>);

impl Pair {
    #[inline(always)]
    pub fn load(&self) -> [u64; 2] {
        let (first, second);
        // SAFETY: a reference is live and aligned.
        unsafe {
            asm!("ld.relaxed.sys.global.v2.u64 {{{}, {}}}, [{}];", out(reg64) first, out(reg64) second,
                in(reg64) global(&self.0), options(nostack));
        }
        [first, second]
    }
}

/// Sixteen bytes that pass between the GPU and the host in one piece.
#[repr(C, align(16))]
pub struct Half(UnsafeCell<[u64; 2]>);

impl Half {
    #[inline(always)]
    pub fn load(&self) -> [u64; 2] {
        let (first, second);
        // SAFETY: a reference is live and aligned.
        unsafe {
            asm!(
                "{{ .reg .b128 half; ld.relaxed.sys.global.b128 half, [{2}]; mov.b128 {{{0}, {1}}}, half; }}",
                out(reg64) first, out(reg64) second, in(reg64) global(&self.0),
                options(nostack),
            );
        }
        [first, second]
    }

    #[inline(always)]
    pub fn store(&self, [first, second]: [u64; 2]) {
        // SAFETY: a reference is live and aligned.
        unsafe {
            asm!(
                "{{ .reg .b128 half; mov.b128 half, {{{}, {}}}; st.relaxed.sys.global.b128 [{}], half; }}",
                in(reg64) first, in(reg64) second, in(reg64) global(&self.0),
                options(nostack),
            );
        }
    }
}
