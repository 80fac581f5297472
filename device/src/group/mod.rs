//! Cooperative groups: a thread, a warp or a block that makes a call together.

mod block;
mod call;
mod share;
mod thread;
mod warp;

pub use block::Block;
pub(crate) use call::no_arguments;
pub use thread::Thread;
pub use warp::{EachLane, Warp};

use crate::call::{Argument, Call, CallSite, GroupCall};
use crate::copy::CopyGroup;
use crate::fault::{Fault, FaultKind};
use crate::memory::{Buffer, same_length};
use bytemuck::Pod;
use core::ops::Add;

/// The members of a group that reached a synchronisation. The others have returned from the kernel.
#[derive(Clone, Copy)]
pub struct Participants {
    /// Whether the caller is the lowest member present, which acts for the group.
    pub(crate) is_leader: bool,
    /// Whether all members are present.
    pub(crate) is_complete: bool,
    /// The lanes present in the caller's warp.
    lanes: u32,
    /// The warps of the block that have a member present.
    warps: u32,
}

impl Participants {
    /// The caller's share of `0..len`. If members are missing, the leader takes all of it.
    #[inline(always)]
    pub(crate) fn share(self, group: impl Group, len: usize) -> Stride {
        if self.is_complete {
            group.stride(len)
        } else {
            Stride::new(0, 1, if self.is_leader { len } else { 0 })
        }
    }
}

/// The primitives that each kind of group implements. Users cannot name this trait, so `Group` is
/// sealed.
pub trait GroupOps: Copy {
    /// Whether the group is a single thread.
    const IS_ONE: bool = false;
    const IS_BLOCK: bool = false;

    /// Begins a group call with a [`synchronize`](Self::synchronize). `describe` lists the
    /// arguments that all members must give alike. On the CPU, a member that differs from the first
    /// to arrive is ended with a fault.
    #[inline(always)]
    fn enter(
        self,
        site: CallSite,
        describe: impl FnOnce(&mut GroupCall) -> &mut GroupCall,
    ) -> Result<Participants, Fault> {
        Self::describe_call(site, describe);
        self.synchronize(site)
    }

    /// Tells the CPU's scheduler which call this thread's next synchronisation belongs to.
    #[inline(always)]
    #[allow(unused_variables)]
    fn describe_call(site: CallSite, describe: impl FnOnce(&mut GroupCall) -> &mut GroupCall) {
        #[cfg(not(target_arch = "nvptx64"))]
        if !Self::IS_ONE {
            crate::arch::begin_group_call(describe(&mut GroupCall::new(site, Self::IS_BLOCK)));
        }
    }

    /// Synchronises the group. It fails for everyone if a member is missing after a fault.
    fn synchronize(self, site: CallSite) -> Result<Participants, Fault>;
    /// Synchronises the group, and tells everyone whether all members are present.
    fn synchronize_all(self) -> bool;
    /// Synchronises a group whose members are known to be present.
    fn barrier(self);
    /// Synchronises the group and gives everyone the lowest member's fault, if any has one.
    fn share_outcome(self, site: CallSite, mine: Result<(), Fault>) -> Result<(), Fault>;
    /// Combines the values of those present, lowest member first.
    fn combine<T: Pod>(self, present: Participants, value: T, op: impl Fn(T, T) -> T) -> T;
    /// The value of member `from`.
    fn pick<T: Pod>(self, present: Participants, value: T, from: usize) -> T;
}

/// A [`Thread`], [`Warp`] or [`Block`].
///
/// Every member that has not returned from the kernel must make the same calls on the group in the
/// same order, and all get the same result. The CPU backend and the simulator check this, and end a
/// member that differs with [`FaultKind::Divergence`] or [`FaultKind::ArgumentMismatch`]. After a
/// member faults, the others' calls fail with [`FaultKind::Cancelled`].
pub trait Group: GroupOps {
    /// The number of threads in this group.
    fn size(self) -> usize;
    /// The calling thread's place in this group, below [`size`](Self::size).
    fn member(self) -> usize;
    /// This group's place among the launch's groups of its kind, below [`count`](Self::count).
    fn index(self) -> usize;
    /// The number of groups of this kind in the launch.
    fn count(self) -> usize;

    /// The calling thread's share of `0..len`, interleaved so that neighbouring threads touch
    /// neighbouring elements.
    #[inline(always)]
    fn stride(self, len: usize) -> Stride {
        Stride::new(self.member(), self.size(), len)
    }

    /// Waits for the other members, and makes each one's earlier writes visible to the rest.
    #[inline(always)]
    #[track_caller]
    fn sync(self) -> Result<(), Fault> {
        self.enter(Call::Sync.here(), no_arguments).map(drop)
    }

    /// Copies `from` to `to`, which have one length and do not overlap, in 16-byte accesses however
    /// they are aligned. It synchronises the group before and after.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    #[track_caller]
    fn copy<T: Pod>(self, to: Buffer<T>, from: Buffer<T>) -> Result<(), Fault> {
        let site = Call::Copy.here();
        same_length(site, to.len(), from.len())?;
        let present = self.enter(site, |call| {
            call.with(Argument::To, to.as_ptr() as u64)
                .with(Argument::From, from.as_ptr() as u64)
                .with(Argument::ToLen, to.len() as u64)
        })?;
        if present.is_leader && !to.is_empty() {
            from.access(site, 0, from.len(), false)?;
            to.access(site, 0, to.len(), true)?;
        }
        if present.is_complete || present.is_leader {
            let whole = CopyGroup { member: self.member() as u32, size: self.size() as u32 };
            let copy_group = if present.is_complete { whole } else { CopyGroup::ALONE };
            // SAFETY: both buffers have that many bytes.
            unsafe {
                copy_group.copy(to.as_ptr() as u64, from.as_ptr() as u64, to.len() * size_of::<T>())
            };
        }
        self.share_outcome(site, Ok(()))
    }

    /// Gives every member the `value`, of at most 16 bytes, of member `from`. It is unspecified if
    /// that member has returned.
    #[inline(always)]
    #[track_caller]
    fn broadcast<T: Pod>(self, value: T, from: usize) -> Result<T, Fault> {
        const { assert!(size_of::<T>() <= 16, "a group shares values of at most 16 bytes") };
        let site = Call::Sync.here();
        if from >= self.size() {
            let range = [from as u64, (from as u64).saturating_add(1), self.size() as u64];
            return Err(site.fault(FaultKind::OutOfBounds, range));
        }
        let present = self.enter(site, |call| call.with(Argument::Root, from as u64))?;
        Ok(self.pick(present, value, from))
    }

    /// Combines the members' values, of at most 16 bytes, with an associative `op`. The order is
    /// fixed, so every member, run and backend gets the same bits.
    #[inline(always)]
    #[track_caller]
    fn reduce<T: Pod>(self, value: T, op: impl Fn(T, T) -> T) -> Result<T, Fault> {
        const { assert!(size_of::<T>() <= 16, "a group shares values of at most 16 bytes") };
        Ok(self.combine(self.enter(Call::Sync.here(), no_arguments)?, value, op))
    }

    /// The sum of the members' values.
    #[inline(always)]
    #[track_caller]
    fn sum<T: Pod + Add<Output = T>>(self, value: T) -> Result<T, Fault> {
        self.reduce(value, |a, b| a + b)
    }

    /// The least of the members' values.
    #[inline(always)]
    #[track_caller]
    fn min<T: Pod + PartialOrd>(self, value: T) -> Result<T, Fault> {
        self.reduce(value, |a, b| if b < a { b } else { a })
    }

    /// The greatest of the members' values.
    #[inline(always)]
    #[track_caller]
    fn max<T: Pod + PartialOrd>(self, value: T) -> Result<T, Fault> {
        self.reduce(value, |a, b| if b > a { b } else { a })
    }
}

/// One thread's share of a range of indices. See [`Group::stride`].
#[derive(Clone, Debug)]
pub struct Stride {
    next: usize,
    step: usize,
    end: usize,
}

impl Stride {
    #[inline(always)]
    pub(crate) fn new(next: usize, step: usize, end: usize) -> Self {
        Self { next, step, end }
    }
}

impl Iterator for Stride {
    type Item = usize;

    #[inline(always)]
    fn next(&mut self) -> Option<usize> {
        let index = self.next;
        self.next = index.saturating_add(self.step);
        (index < self.end).then_some(index)
    }
}

/// A mask of the `count` lowest bits, for a count from 1 to 32.
#[inline(always)]
fn low_bits(count: u32) -> u32 {
    u32::MAX >> (32 - count)
}

/// Folds `value_of` over the set bits of a non-empty `mask`, lowest first.
#[inline(always)]
fn fold_bits<T>(mask: u32, value_of: impl Fn(u32) -> T, op: impl Fn(T, T) -> T) -> T {
    let mut total = value_of(mask.trailing_zeros());
    let mut rest = mask & mask.wrapping_sub(1);
    while rest != 0 {
        total = op(total, value_of(rest.trailing_zeros()));
        rest &= rest - 1;
    }
    total
}
