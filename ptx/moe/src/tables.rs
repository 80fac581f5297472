//! The tables that go with the tokens in an ordered plan, and the notes that a dispatch takes for later.
//!
//! A table has an entry for each choice. A member has two for its own tokens, and then one for each inbox. Even and
//! odd rounds use one of the two each, since a dispatch fills its table before it knows that the last one has been sent.

use crate::plan::{KernelPlan, NONE, Shape};
use gin_device::prelude::*;

/// The words of an entry. Unless the plan sends weights, it has only the first.
pub mod entry {
    /// See `order`.
    pub const PLACE: usize = 0;
    pub const WEIGHT: usize = 1;
    pub const WORDS: usize = 2;
}

/// The words of the notes.
pub mod note {
    /// What the members compare when they exchange counts. See `saved`.
    pub const TAG: usize = 0;
    /// The hash of the expert map that the dispatch used.
    pub const MAP: usize = 1;
    /// The hash of the rows of the routing that it followed.
    pub const SAVED_ROWS: usize = 2;
    /// By rank, the number of rows that the dispatch before it left with ids.
    pub const STALE_ROWS: usize = 3;
    pub const WORDS: usize = 4;
}

impl Shape {
    #[inline(always)]
    pub fn sends_weights(&self) -> bool {
        self.entry_words == entry::WORDS
    }
}

impl KernelPlan {
    #[inline(always)]
    pub(crate) fn notes(&self) -> Result<Buffer<u32>, Fatal> {
        Ok(*self.area(self.shape.notes)?.slice(..note::WORDS)?)
    }

    /// The tables from this rank's own on, or from those `of_inboxes` on.
    #[inline(always)]
    pub(crate) fn tables(&self, of_inboxes: bool) -> Result<Window<u32>, Fatal> {
        let shape = &self.shape;
        let first = if of_inboxes { 2 } else { self.round()? as usize % 2 };
        let start = first * shape.choices() * shape.entry_words;
        Ok(self.area(shape.tables)?.slice(start..)?)
    }

    /// The block puts the entries of the program's tokens to its forwarders. The signal `SENT` covers
    /// them, and reports their loss.
    #[inline(always)]
    pub(crate) fn send_table(&self) -> Result<(), Fatal> {
        let shape = &self.shape;
        let words = self.program.count as usize * shape.topk * shape.entry_words;
        for member in self.members_of_thread() {
            let peer = self.peer(member)?;
            if peer.link == NONE || peer.is_masked != 0 || words == 0 {
                continue;
            }
            let start = peer.inbox as usize * shape.choices() * shape.entry_words;
            let to = self.tables(true)?.slice(start..start + words)?;
            let from = self.tables(false)?.slice(..words)?;
            let gin = self.context_for(peer.rank)?.best_effort();
            gin.put(gin.thread(), peer.rank as usize, to, from)?;
        }
        Ok(())
    }
}
