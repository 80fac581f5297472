//! The division of a block's threads among the members, in a call by packets.

use crate::spans::LINE_BYTES;
use crate::vectors::VECTOR_BYTES;
use bytemuck::{Pod, Zeroable};
use gin_device::prelude::*;

/// Each member has a *group* of consecutive threads, which sends to it and receives from it. So a thread
/// works out just one member's addresses. If a block has fewer threads than the team has members, a group
/// is one thread, and takes several members in turn.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct MemberGroups {
    /// The threads in a group.
    pub(crate) threads: u32,
    /// `1 << RECIPROCAL_SHIFT` divided by that, since a GPU divides slowly.
    reciprocal: u32,
    /// The groups in a block.
    count: u32,
}

/// It makes the division exact for up to 1,024 threads.
const RECIPROCAL_SHIFT: u32 = 20;
/// The threads whose vectors fill a line of the cache.
const LINE_THREADS: usize = LINE_BYTES / VECTOR_BYTES;

impl MemberGroups {
    /// The groups for `share` bytes of each of `members`, in a block of at most `most_threads`.
    pub fn new(members: usize, share: usize, most_threads: usize) -> Self {
        // A thread for each vector has all loads in flight at once. Whole warps do not diverge.
        let wanted = share.div_ceil(VECTOR_BYTES).next_multiple_of(32);
        let room = most_threads / members;
        let room = if room > LINE_THREADS { room - room % LINE_THREADS } else { room };
        let threads = wanted.min(room).max(1) as u32;
        let reciprocal = (1u32 << RECIPROCAL_SHIFT).div_ceil(threads);
        Self { threads, reciprocal, count: members.min(most_threads) as u32 }
    }

    /// The threads that a block must have.
    pub fn block_size(self) -> usize {
        (self.count * self.threads) as usize
    }

    /// The first member of the calling thread's group.
    #[inline(always)]
    pub(crate) fn first_member(self, block: Block) -> usize {
        ((block.member() as u32 * self.reciprocal) >> RECIPROCAL_SHIFT) as usize
    }

    /// The member that a group takes after `member`.
    #[inline(always)]
    pub(crate) fn next_member(self, member: usize) -> usize {
        (member as u32 + self.count) as usize
    }

    /// The calling thread's place in its group.
    #[inline(always)]
    pub(crate) fn place(self, block: Block) -> u32 {
        block.member() as u32 - self.first_member(block) as u32 * self.threads
    }
}
