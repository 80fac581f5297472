//! The atomics and fences on which the runtime's own protocols are built. Loom replaces these.

use crate::arch::Scope;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
#[cfg(not(loom))]
use core::sync::atomic::{AtomicU64, fence};
#[cfg(loom)]
use loom::sync::atomic::{AtomicU64, fence};

#[inline]
pub fn fence_release(_: Scope) {
    fence(Release);
}

#[inline]
pub fn fence_acquire(_: Scope) {
    fence(Acquire);
}

#[inline]
pub fn fence_both_ways(_: Scope) {
    fence(AcqRel);
}

#[inline]
pub fn fence_sequential(_: Scope) {
    fence(SeqCst);
}

/// A word that the runtime shares between agents. Operations are relaxed unless named otherwise.
#[derive(Default)]
#[repr(transparent)]
pub struct Word(AtomicU64);

impl Word {
    #[inline]
    pub fn load(&self, _: Scope) -> u64 {
        self.0.load(Relaxed)
    }

    #[inline]
    pub fn load_acquire(&self, _: Scope) -> u64 {
        self.0.load(Acquire)
    }

    #[inline]
    pub fn store(&self, value: u64, _: Scope) {
        self.0.store(value, Relaxed);
    }

    #[inline]
    pub fn fetch_add(&self, value: u64, _: Scope) -> u64 {
        self.0.fetch_add(value, Relaxed)
    }

    #[inline]
    pub fn fetch_or(&self, value: u64, _: Scope) -> u64 {
        self.0.fetch_or(value, Relaxed)
    }

    #[inline]
    pub fn swap(&self, value: u64, _: Scope) -> u64 {
        self.0.swap(value, Relaxed)
    }

    /// The word as an ordinary atomic, for the host and the proxy.
    #[inline]
    pub fn atomic(&self) -> &AtomicU64 {
        &self.0
    }
}

/// Two words that a GPU reads with one load.
#[repr(C, align(16))]
pub struct Pair([Word; 2]);

impl Pair {
    #[inline]
    pub fn load(&self) -> [u64; 2] {
        self.0.each_ref().map(|word| word.load(Scope::System))
    }
}

/// Sixteen bytes of a descriptor or an inbox entry. A GPU stores them in one piece. A CPU stores the first word,
/// which carries the lap, last, so that a reader who finds it fresh finds both fresh.
#[cfg(not(loom))]
#[derive(Default)]
#[repr(C, align(16))]
pub struct Half([AtomicU64; 2]);

#[cfg(not(loom))]
impl Half {
    #[inline]
    pub fn store(&self, [first, second]: [u64; 2]) {
        self.0[1].store(second, Relaxed);
        self.0[0].store(first, Release); // Partner: the acquire in `load_acquire`.
    }

    #[inline]
    pub fn load_acquire(&self) -> [u64; 2] {
        let first = self.0[0].load(Acquire); // Partner: `store`, or the producer's release fence.
        [first, self.0[1].load(Relaxed)]
    }
}

impl Half {
    /// A kernel's load. It acquires here, since the two words are read apart.
    #[inline]
    pub fn load(&self) -> [u64; 2] {
        self.load_acquire()
    }
}

/// A model of the GPU's relaxed 128-bit store, which is weaker than the CPU's and so the one to
/// check. Loom has no such atomic, so it tracks an index into the list of all values stored.
#[cfg(loom)]
#[derive(Default)]
pub struct Half {
    stored: std::sync::Mutex<std::vec::Vec<[u64; 2]>>,
    latest: AtomicU64,
}

#[cfg(loom)]
impl Half {
    pub fn store(&self, words: [u64; 2]) {
        let count = {
            let mut stored = self.stored.lock().unwrap();
            stored.push(words);
            stored.len()
        };
        self.latest.store(count as u64, Relaxed);
    }

    pub fn load_acquire(&self) -> [u64; 2] {
        match self.latest.load(Acquire) as usize {
            0 => [0; 2],
            count => self.stored.lock().unwrap()[count - 1],
        }
    }
}
