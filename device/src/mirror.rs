//! Reading and refreshing a [`Mirror`], the copy in device memory of a word that the host writes.

use crate::abi::Mirror;
use crate::arch::{self, Scope, Word};

impl Mirror {
    /// Reads the copy, which is some past value of the host's word.
    #[inline(always)]
    pub(crate) fn load_acquire(&self) -> u64 {
        self.copy.load_acquire(Scope::Device) // Partner: the release fence in `refresh`.
    }

    /// Copies `source`, unless another thread is doing so.
    ///
    /// The lock only limits PCIe traffic. A late store can set the copy back to an older value,
    /// which is safe, and the next refresh corrects it.
    #[inline(always)]
    pub(crate) fn refresh(&self, source: &Word) {
        if self.refreshing.load(Scope::Device) != 0 || self.refreshing.swap(1, Scope::Device) != 0 {
            return;
        }
        let value = source.load_acquire(Scope::System); // Partner: the host's releasing store.
        arch::fence_release(Scope::Device); // Partner: each reader's acquire of the copy.
        self.copy.store(value, Scope::Device);
        self.refreshing.swap(0, Scope::Device);
    }
}
