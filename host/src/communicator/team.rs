//! Sets of ranks, as the host knows them.

use crate::launch::{Arg, Binder};
use crate::memory::Buffer;
use crate::runtime::Runtime;
use gin_base::backend::Device;
use gin_base::error::{Result, fail};
use std::sync::Arc;

/// Some of a communicator's ranks, this one among them, numbered from zero in the order in which
/// they were listed. Making one involves no other rank. A kernel takes it as a `Team`.
#[derive(Clone)]
pub struct Team {
    ranks: Arc<[usize]>,
    rank: usize,
    on_device: Arc<Buffer<u32>>,
    /// The distance between the members' world ranks, if they rise evenly.
    stride: Option<usize>,
    communicator: u64,
}

impl Team {
    #[track_caller]
    pub(crate) fn new(runtime: &Runtime, ranks: Vec<usize>) -> Result<Self> {
        let own = runtime.rank();
        let world = runtime.world_size();
        let mut sorted = ranks.clone();
        sorted.sort_unstable();
        if let Some(rank) = sorted.last().filter(|&&rank| rank >= world) {
            fail!(InvalidInput, "a team names rank {rank}, but there are {world} ranks");
        } else if let Some(pair) = sorted.windows(2).find(|pair| pair[0] == pair[1]) {
            fail!(InvalidInput, "a team names rank {} twice", pair[0]);
        }
        let Some(rank) = ranks.iter().position(|&member| member == own) else {
            fail!(InvalidInput, "rank {own} is not in its own team, {ranks:?}");
        };
        Self::on(&runtime.device, runtime.serial, ranks, rank)
    }

    #[track_caller]
    fn on(
        device: &Arc<dyn Device>,
        communicator: u64,
        ranks: Vec<usize>,
        rank: usize,
    ) -> Result<Self> {
        let narrow: Vec<_> = ranks.iter().map(|&rank| rank as u32).collect();
        let on_device = Buffer::from_values(device, &narrow)?.into();
        let stride = ranks.get(1).map_or(Some(1), |second| second.checked_sub(ranks[0]));
        let stride = stride.filter(|stride| ranks.windows(2).all(|it| it[0] + stride == it[1]));
        Ok(Self { ranks: ranks.into(), rank, on_device, stride, communicator })
    }

    pub(crate) fn check_owner(&self, communicator: u64) -> Result<()> {
        if self.communicator != communicator {
            fail!(InvalidInput, "the team belongs to another communicator");
        }
        Ok(())
    }

    /// The number of members.
    pub fn size(&self) -> usize {
        self.ranks.len()
    }

    /// This rank's number in the team.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The members' world ranks, in order.
    pub fn world_ranks(&self) -> &[usize] {
        &self.ranks
    }

    /// The number in this team of `world_rank`, if it is a member.
    pub fn rank_of(&self, world_rank: usize) -> Option<usize> {
        self.ranks.iter().position(|&member| member == world_rank)
    }

    /// This rank's row when the members are laid out in rows of `width`. The last may be shorter.
    #[track_caller]
    pub fn row(&self, width: usize) -> Result<Self> {
        self.split(width, |member| member / width)
    }

    /// This rank's column when the members are laid out in rows of `width`.
    #[track_caller]
    pub fn column(&self, width: usize) -> Result<Self> {
        self.split(width, |member| member % width)
    }

    #[track_caller]
    fn split(&self, width: usize, colour: impl Fn(usize) -> usize) -> Result<Self> {
        if width == 0 {
            fail!(InvalidInput, "a team cannot be laid out in rows of no members");
        }
        let members = (0..self.size()).filter(|&member| colour(member) == colour(self.rank));
        let rank = members.clone().filter(|&member| member < self.rank).count();
        let ranks = members.map(|member| self.ranks[member]).collect();
        Self::on(&self.on_device.storage.device, self.communicator, ranks, rank)
    }
}

impl Arg<gin_device::Team> for &Team {
    fn bind(self, binder: &mut Binder) -> Result<gin_device::Team> {
        self.check_owner(binder.communicator)?;
        let size = self.size() as u32;
        let rank = self.rank as u32;
        // Reading the list would put a load before each of a kernel's first operations with a member.
        if let Some(stride) = self.stride {
            let start = self.ranks[0] as u32;
            // SAFETY: these are the ranks of the list, which was checked when the team was made.
            return Ok(unsafe { gin_device::Team::from_stride(start, stride as u32, size, rank) });
        }
        let ranks: gin_device::Buffer<u32> = (&*self.on_device).bind(binder)?;
        // SAFETY: the list was checked when it was made, nothing else has it, and the launch keeps it.
        Ok(unsafe { gin_device::Team::from_raw_parts(ranks.as_ptr(), size, rank) })
    }
}

impl std::fmt::Debug for Team {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Team({})", crate::name_ranks(&self.ranks))
    }
}
