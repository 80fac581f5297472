//! A warp as a group, and its shuffles and votes.

use super::{Group, GroupOps, Participants, fold_bits, low_bits, no_arguments};
use crate::abi::{FAULT_WORDS, LaunchState};
use crate::arch::{self, Scope, WARP};
use crate::call::{Call, CallSite};
use crate::fault::{Fault, FaultKind};
use bytemuck::Pod;

/// The caller's warp: 32 consecutive threads of a block, or fewer at the block's end.
#[derive(Clone, Copy, Debug)]
pub struct Warp {
    pub(crate) state: *const LaunchState,
}

/// A warp whose lanes each issue an operation of their own. See [`Warp::each_lane`].
#[derive(Clone, Copy, Debug)]
pub struct EachLane {
    pub(crate) warp: Warp,
    pub(crate) active: bool,
}

impl Warp {
    /// Passed to a put, get or signal in place of a group, it lets each lane give its own arguments.
    /// The whole warp makes the call, and the arguments of lanes that are not `active` are ignored.
    ///
    /// The lanes share one claim on the ring and one fence, and help with each other's direct copies.
    /// If one lane's call is bad, no lane's is issued, and all get that fault.
    #[inline(always)]
    pub fn each_lane(self, active: bool) -> EachLane {
        EachLane { warp: self, active }
    }

    /// A mask of the lanes that this warp started with.
    #[inline(always)]
    pub(super) fn lanes(self) -> u32 {
        low_bits(self.size() as u32)
    }

    #[inline(always)]
    pub(super) fn launch_faulted(self) -> bool {
        // SAFETY: a group cannot outlive its launch.
        unsafe { &*self.state }.faulted.load(Scope::Device) != 0
    }

    /// This warp's place within its block.
    #[inline(always)]
    pub fn index_in_block(self) -> usize {
        (arch::position().thread_in_block() / WARP) as usize
    }

    /// The `value` of lane `from` modulo 32. Each lane may name a different one. The result is
    /// unspecified if that lane does not exist or has returned.
    #[inline(always)]
    #[track_caller]
    pub fn shuffle<T: Pod>(self, value: T, from: usize) -> T {
        const { assert!(size_of::<T>() > 0, "a shuffle needs a value") };
        Self::describe_call(Call::Shuffle.here(), no_arguments);
        self.value_of_lane(value, from)
    }

    /// A shuffle that is part of another group call, and so is not described to the scheduler.
    #[inline(always)]
    pub(crate) fn value_of_lane<T: Pod>(self, value: T, from: usize) -> T {
        arch::shuffle_value(self.lanes(), value, from as u32 % WARP)
    }

    /// A bit for each lane that voted true.
    #[inline(always)]
    #[track_caller]
    pub fn ballot(self, vote: bool) -> u32 {
        Self::describe_call(Call::Shuffle.here(), no_arguments);
        self.vote(vote)
    }

    /// A ballot that is part of another group call, and so is not described to the scheduler.
    #[inline(always)]
    pub(crate) fn vote(self, vote: bool) -> u32 {
        arch::ballot(self.lanes(), vote)
    }
}

impl Group for Warp {
    #[inline(always)]
    fn size(self) -> usize {
        if cfg!(all(target_arch = "nvptx64", feature = "whole-warps")) {
            return WARP as usize;
        }
        let at = arch::position();
        (at.block_size() - at.thread_in_block() / WARP * WARP).min(WARP) as usize
    }

    #[inline(always)]
    fn member(self) -> usize {
        arch::lane() as usize
    }

    #[inline(always)]
    fn index(self) -> usize {
        let at = arch::position();
        at.block_in_grid() as usize * at.block_size().div_ceil(WARP) as usize
            + self.index_in_block()
    }

    #[inline(always)]
    fn count(self) -> usize {
        let at = arch::position();
        at.blocks() as usize * at.block_size().div_ceil(WARP) as usize
    }
}

impl GroupOps for Warp {
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn synchronize(self, site: CallSite) -> Result<Participants, Fault> {
        arch::warp_sync(self.lanes());
        let lanes = self.vote(true);
        let is_complete = lanes == self.lanes();
        if !is_complete && self.vote(self.launch_faulted()) != 0 {
            return Err(site.fault(FaultKind::Cancelled, [0; 3]));
        }
        Ok(Participants {
            is_leader: arch::lane() == lanes.trailing_zeros(),
            is_complete,
            lanes,
            warps: 0,
        })
    }

    #[inline(always)]
    fn synchronize_all(self) -> bool {
        self.barrier();
        self.vote(true) == self.lanes()
    }

    #[inline(always)]
    fn barrier(self) {
        arch::warp_sync(self.lanes());
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn share_outcome(self, site: CallSite, mine: Result<(), Fault>) -> Result<(), Fault> {
        arch::warp_sync(self.lanes());
        let failed = self.vote(mine.is_err());
        if failed == 0 {
            return Ok(());
        }
        let words = mine.err().map_or([0; FAULT_WORDS], Fault::to_words);
        Err(site.receive(self.value_of_lane(words, failed.trailing_zeros() as usize)))
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn combine<T: Pod>(self, present: Participants, mut value: T, op: impl Fn(T, T) -> T) -> T {
        if present.lanes != u32::MAX {
            return fold_bits(present.lanes, |lane| self.value_of_lane(value, lane as usize), op);
        }
        let lane = arch::lane();
        for distance in [1, 2, 4, 8, 16] {
            let other = arch::shuffle_value(u32::MAX, value, lane ^ distance);
            let (low, high) = if lane & distance == 0 { (value, other) } else { (other, value) };
            value = op(low, high);
        }
        value
    }

    #[inline(always)]
    fn pick<T: Pod>(self, _: Participants, value: T, from: usize) -> T {
        self.value_of_lane(value, from)
    }
}
