//! [`Team`], a subset of the ranks, as a kernel sees it.

use crate::abi::TeamView;
use crate::arch;
use crate::call::{Argument, Call, CallSite, GroupCall};
use crate::fault::{Fault, FaultKind};
use crate::gin::{Gin, below};

/// Some of the job's ranks, this one among them, numbered from zero.
///
/// A team that the host made from a list keeps that list's order, and a split keeps its parent's.
///
/// A team is a plain value: making one involves no other rank. Operations always take world ranks,
/// which [`world_rank`](Self::world_rank) gives.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Team {
    /// The list that `start` and `stride` step through, or null for all ranks.
    list: *const u32,
    start: u32,
    stride: u32,
    size: u32,
    rank: u32,
}

impl Gin {
    /// All ranks.
    #[inline(always)]
    pub fn world(self) -> Team {
        let size = self.view.layout.senders;
        let rank = self.view.rank;
        Team::of(TeamView { ranks: core::ptr::null(), size, rank })
    }

    /// The ranks on this rank's node.
    #[inline(always)]
    pub fn node(self) -> Team {
        Team::of(self.view.node)
    }

    /// The ranks that have the same place on their node as this one, one from each node that has it.
    #[inline(always)]
    pub fn rail(self) -> Team {
        Team::of(self.view.rail)
    }
}

impl Team {
    /// # Safety
    /// Until the launch ends, `ranks` points to `size` different ranks of the job, and this one is at `rank`.
    #[doc(hidden)]
    pub unsafe fn from_raw_parts(ranks: *const u32, size: u32, rank: u32) -> Self {
        Self::of(TeamView { ranks, size, rank })
    }

    /// The team of the world ranks `start`, `start + stride` and so on, which needs no list in memory.
    ///
    /// # Safety
    /// Those are `size` different ranks of the job, and this one is member `rank`.
    #[doc(hidden)]
    pub unsafe fn from_stride(start: u32, stride: u32, size: u32, rank: u32) -> Self {
        Self { list: core::ptr::null(), start, stride, size, rank }
    }

    #[inline(always)]
    fn of(TeamView { ranks, size, rank }: TeamView) -> Self {
        Self { list: ranks, start: 0, stride: 1, size, rank }
    }

    /// The number of members.
    #[inline(always)]
    pub fn size(self) -> usize {
        self.size as usize
    }

    /// This rank's number in the team.
    #[inline(always)]
    pub fn rank(self) -> usize {
        self.rank as usize
    }

    /// The world rank of `member`, which must be below the size.
    #[inline(always)]
    pub(crate) fn at(self, member: usize) -> usize {
        let place = (self.start + member as u32 * self.stride) as usize;
        if self.list.is_null() {
            return place;
        }
        // SAFETY: every split lies within its parent, and so within the list.
        unsafe { arch::load(self.list.add(place), 4) as usize }
    }

    /// Adds what tells this team from another to `call`.
    pub(crate) fn list_arguments(self, call: &mut GroupCall) -> &mut GroupCall {
        call.with(Argument::Team, self.list as u64)
            .with(Argument::Team, self.start.into())
            .with(Argument::Team, self.stride.into())
            .with(Argument::Team, self.size.into())
    }

    /// The world rank of the team's `member`.
    #[inline(always)]
    #[track_caller]
    pub fn world_rank(self, member: usize) -> Result<usize, Fault> {
        below(Call::Team.here(), FaultKind::BadRank, member, self.size())?;
        Ok(self.at(member))
    }

    /// The members' world ranks, in order.
    #[inline(always)]
    pub fn world_ranks(self) -> impl Iterator<Item = usize> + Clone {
        (0..self.size()).map(move |member| self.at(member))
    }

    /// The number in this team of `world_rank`, if it is a member.
    #[inline(always)]
    pub fn rank_of(self, world_rank: usize) -> Option<usize> {
        if !self.list.is_null() {
            return self.world_ranks().position(|member| member == world_rank);
        }
        let distance = u32::try_from(world_rank).ok()?.checked_sub(self.start)?;
        let member = distance.checked_div(self.stride)?;
        (member * self.stride == distance && member < self.size).then_some(member as usize)
    }

    /// The `size` members `start`, `start + stride` and so on, or nothing if this rank is not one.
    #[inline(always)]
    #[track_caller]
    pub fn strided(self, start: usize, stride: usize, size: usize) -> Result<Option<Self>, Fault> {
        let last = stride.saturating_mul(size.wrapping_sub(1)).saturating_add(start);
        if stride == 0 || last >= self.size() {
            return Err(self.bad_split(Call::Team.here(), stride, size));
        }
        let start = start as u32;
        let stride = stride.min(self.size()) as u32;
        let size = size as u32;
        let distance = self.rank.wrapping_sub(start);
        let member =
            self.rank >= start && distance.is_multiple_of(stride) && distance / stride < size;
        Ok(member.then(|| self.split(start, stride, size)))
    }

    /// This rank's row when the members are laid out in rows of `width`. The last may be shorter.
    #[inline(always)]
    #[track_caller]
    pub fn row(self, width: usize) -> Result<Self, Fault> {
        let width = self.check_width(Call::Team.here(), width)?;
        let start = self.rank / width * width;
        Ok(self.split(start, 1, width.min(self.size - start)))
    }

    /// This rank's column when the members are laid out in rows of `width`.
    #[inline(always)]
    #[track_caller]
    pub fn column(self, width: usize) -> Result<Self, Fault> {
        let width = self.check_width(Call::Team.here(), width)?;
        let start = self.rank % width;
        Ok(self.split(start, width, (self.size - start).div_ceil(width)))
    }

    #[inline(always)]
    fn check_width(self, site: CallSite, width: usize) -> Result<u32, Fault> {
        if width == 0 { Err(self.bad_split(site, 1, 0)) } else { Ok(width.min(self.size()) as u32) }
    }

    #[inline(always)]
    fn bad_split(self, site: CallSite, stride: usize, size: usize) -> Fault {
        site.fault(FaultKind::BadTeam, [stride as u64, size as u64, self.size.into()])
    }

    /// The members `start`, `start + stride` and so on. They must lie within this team and include
    /// this rank.
    #[inline(always)]
    fn split(self, start: u32, stride: u32, size: u32) -> Self {
        Self {
            list: self.list,
            start: self.start + start * self.stride,
            // A team of one never steps, and repeated splits must not overflow.
            stride: if size == 1 { 1 } else { stride * self.stride },
            size,
            rank: (self.rank - start) / stride,
        }
    }
}
