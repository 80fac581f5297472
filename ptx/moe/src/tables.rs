//! The tables that go with the tokens in an ordered plan. They have an entry for each choice.
//!
//! A member has a table for its own tokens, and then one for each inbox, which arrives before the counts.
//! Direct members read them where they lie. A member can be one round ahead of another, so even and odd
//! rounds have a set of tables each.

use crate::plan::{KernelPlan, NONE};
use crate::state::ROUND;
use core::ops::Range;
use gin_device::prelude::*;

/// The words of an entry. Unless the plan sends weights, it has only the first.
pub mod entry {
    /// See `order`.
    pub const PLACE: usize = 0;
    pub const SLOT: usize = 1;
    pub const WEIGHT: usize = 2;
    pub const WORDS: usize = 3;
}

impl KernelPlan {
    /// The number of the latest round, for a kernel that takes no ticket.
    #[inline(always)]
    pub(crate) fn rounds_begun(&self) -> Result<u32, Fatal> {
        Ok(self.state.atomic(ROUND, Scope::Device)?.load(Ordering::Relaxed) as u32)
    }

    /// All the tables of `round`, on the member whose staging window is given.
    #[inline(always)]
    pub(crate) fn tables(&self, staging: Buffer<u8>, round: u32) -> Result<Buffer<u32>, Fatal> {
        Ok(self.shape.tables.of(staging)?.slice(self.words_of_round(round))?)
    }

    /// This rank's table `number` of `round`.
    #[inline(always)]
    pub(crate) fn table(&self, round: u32, number: usize) -> Result<Window<u32>, Fatal> {
        let tables = self.area(self.shape.tables)?.slice(self.words_of_round(round))?;
        Ok(tables.chunk(number, self.shape.choices() * self.shape.entry_words)?)
    }

    /// The block puts the entries of the program's tokens to its forwarders. The signal `COUNTS` covers
    /// them, and reports their loss.
    #[inline(always)]
    pub(crate) fn send_table(&self, round: u32) -> Result<(), Fatal> {
        let shape = &self.shape;
        let words = self.program.count as usize * shape.topk * shape.entry_words;
        for member in self.members_of_thread() {
            let peer = self.peer(member)?;
            if peer.link == NONE || peer.is_masked != 0 || words == 0 {
                continue;
            }
            let to = self.table(round, 1 + peer.inbox as usize)?.slice(..words)?;
            let from = self.table(round, 0)?.slice(..words)?;
            let gin = self.context_for(peer.rank)?.best_effort();
            gin.put(gin.thread(), peer.rank as usize, to, from)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn words_of_round(&self, round: u32) -> Range<usize> {
        let words = self.shape.tables.len / (2 * size_of::<u32>());
        let start = round as usize % 2 * words;
        start..start + words
    }
}
