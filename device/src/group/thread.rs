//! A single thread as a group.

use super::{Group, GroupOps, Participants, Stride};
use crate::arch;
use crate::call::CallSite;
use crate::fault::Fault;
use bytemuck::Pod;
use core::marker::PhantomData;

/// The calling thread, as a group of one. Its [`index`](Group::index) counts across the launch.
#[derive(Clone, Copy, Debug)]
pub struct Thread(pub(crate) PhantomData<*const ()>);

impl Thread {
    /// This thread's `[x, y, z]` within its block.
    #[inline(always)]
    pub fn coords(self) -> [usize; 3] {
        arch::position().thread.map(|at| at as usize)
    }

    /// This thread's share of `0..len` when all threads of the launch divide it.
    #[inline(always)]
    pub fn grid_stride(self, len: usize) -> Stride {
        Stride::new(self.index(), self.count(), len)
    }
}

impl Group for Thread {
    #[inline(always)]
    fn size(self) -> usize {
        1
    }

    #[inline(always)]
    fn member(self) -> usize {
        0
    }

    #[inline(always)]
    fn index(self) -> usize {
        let at = arch::position();
        at.block_in_grid() as usize * at.block_size() as usize + at.thread_in_block() as usize
    }

    #[inline(always)]
    fn count(self) -> usize {
        let at = arch::position();
        at.blocks() as usize * at.block_size() as usize
    }
}

impl GroupOps for Thread {
    const IS_ONE: bool = true;

    #[inline(always)]
    fn synchronize(self, _: CallSite) -> Result<Participants, Fault> {
        Ok(Participants { is_leader: true, is_complete: true, lanes: 0, warps: 0 })
    }

    #[inline(always)]
    fn synchronize_all(self) -> bool {
        true
    }

    #[inline(always)]
    fn barrier(self) {}

    #[inline(always)]
    fn share_outcome(self, _: CallSite, mine: Result<(), Fault>) -> Result<(), Fault> {
        mine
    }

    #[inline(always)]
    fn combine<T: Pod>(self, _: Participants, value: T, _: impl Fn(T, T) -> T) -> T {
        value
    }

    #[inline(always)]
    fn pick<T: Pod>(self, _: Participants, value: T, _: usize) -> T {
        value
    }
}
