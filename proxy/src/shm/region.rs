//! A window as the shm transport reaches it.

use crate::memory::Allocation;
use std::sync::Arc;

/// The ranks' copies of one window that are mapped into this process.
#[derive(Clone)]
pub struct Region {
    ranks: Arc<[Option<Arc<Allocation>>]>,
}

impl Region {
    pub(crate) fn new(ranks: Vec<Option<Arc<Allocation>>>) -> Self {
        Self { ranks: ranks.into() }
    }

    /// Returns `rank`'s copy, if it is mapped.
    #[inline(always)]
    pub(crate) fn of(&self, rank: usize) -> Option<&Arc<Allocation>> {
        self.ranks.get(rank)?.as_ref()
    }
}
