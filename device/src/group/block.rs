//! A thread block as a group.

use super::{Group, GroupOps, Participants, Warp, fold_bits, low_bits};
use crate::abi::{FAULT_WORDS, SharedHeader};
use crate::arch::{self, WARP, widest_unit};
use crate::call::CallSite;
use crate::fault::{Fault, FaultKind};
use crate::memory::Buffer;
use bytemuck::Pod;

/// The caller's thread block.
#[derive(Clone, Copy, Debug)]
pub struct Block {
    pub(crate) warp: Warp,
}

impl Block {
    /// This block's `[x, y, z]` within the grid.
    #[inline(always)]
    pub fn coords(self) -> [usize; 3] {
        arch::position().block.map(|at| at as usize)
    }

    /// The block's extent in threads.
    #[inline(always)]
    pub fn dims(self) -> [usize; 3] {
        arch::position().block_dims.map(|at| at as usize)
    }

    /// The grid's extent in blocks.
    #[inline(always)]
    pub fn grid_dims(self) -> [usize; 3] {
        arch::position().grid_dims.map(|at| at as usize)
    }

    /// All the shared memory that the launch asked for. It starts with unspecified contents.
    /// Divide it with [`Buffer::slice`] and [`Buffer::cast`].
    #[inline(always)]
    pub fn shared<T: Pod>(self) -> Buffer<T> {
        const { assert!(size_of::<T>() > 0 && align_of::<T>() <= align_of::<SharedHeader>()) };
        let (start, bytes) = arch::dynamic_shared_memory();
        // SAFETY: the memory is aligned as the header is, and is the block's for as long as it runs.
        unsafe { Buffer::from_raw_parts(start.cast(), bytes / size_of::<T>()) }
    }

    /// A mask of the warps in which some thread votes true. It takes one barrier for each warp, so
    /// it is only for the rare synchronisations that find a thread missing or failed.
    #[inline(always)]
    fn warps_voting(self, vote: bool) -> u32 {
        let mine = self.warp.index_in_block() as u32;
        let mut warps = 0;
        for warp in 0..arch::position().block_size().div_ceil(WARP) {
            warps |= u32::from(arch::block_count(vote && warp == mine) != 0) << warp;
        }
        warps
    }

    /// The masks of the lanes present in the caller's warp and of the warps present. Both are zero
    /// if the launch has faulted.
    #[cold]
    #[inline(always)]
    fn find_present(self) -> (u32, u32) {
        if arch::block_count(self.warp.launch_faulted()) != 0 {
            return (0, 0);
        }
        (self.warp.vote(true), self.warps_voting(true))
    }

    /// Broadcasts the fault of the lowest thread that has one. The other threads pass zeros.
    #[cold]
    #[inline(always)]
    fn lowest_fault(self, words: [u64; FAULT_WORDS]) -> [u64; FAULT_WORDS] {
        let failed = words[0] != 0;
        let tells = self.is_lowest(self.warps_voting(failed), self.warp.vote(failed));
        self.through_scratch(tells, 0, words, |cell| cell(0))
    }

    /// Whether the caller is the lowest of `lanes` in the lowest of `warps`.
    #[inline(always)]
    fn is_lowest(self, warps: u32, lanes: u32) -> bool {
        self.warp.index_in_block() as u32 == warps.trailing_zeros()
            && arch::lane() == lanes.trailing_zeros()
    }

    /// Exchanges values through shared memory. Each thread for which `writes` is true stores
    /// `value` in scratch `cell`. After a barrier, every thread calls `read` with a function that
    /// loads a cell.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn through_scratch<T: Pod>(
        self,
        writes: bool,
        cell: u32,
        value: T,
        read: impl FnOnce(&dyn Fn(u32) -> T) -> T,
    ) -> T {
        let unit = widest_unit(size_of::<T>());
        let scratch = SharedHeader::of_block().cast::<[u64; 2]>();
        let at = |cell: u32| scratch.wrapping_add((cell % WARP) as usize).cast::<T>();
        if writes {
            // SAFETY: cells are aligned to 16, and callers put only what fits in the header.
            unsafe { arch::store(at(cell), value, unit) };
        }
        arch::block_count(false);
        // SAFETY: as for the store.
        let result = read(&|cell| unsafe { arch::load(at(cell), unit) });
        arch::block_count(false); // The next call may overwrite the cells.
        result
    }
}

impl Group for Block {
    #[inline(always)]
    fn size(self) -> usize {
        arch::position().block_size() as usize
    }

    #[inline(always)]
    fn member(self) -> usize {
        arch::position().thread_in_block() as usize
    }

    #[inline(always)]
    fn index(self) -> usize {
        arch::position().block_in_grid() as usize
    }

    #[inline(always)]
    fn count(self) -> usize {
        arch::position().blocks() as usize
    }
}

impl GroupOps for Block {
    const IS_BLOCK: bool = true;

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn synchronize(self, site: CallSite) -> Result<Participants, Fault> {
        let size = arch::position().block_size();
        // A faulted thread exits, so a full count also shows that none here has faulted.
        if arch::block_count(true) == size {
            let lanes = self.warp.lanes();
            let warps = low_bits(size.div_ceil(WARP));
            return Ok(Participants {
                is_leader: self.member() == 0,
                is_complete: true,
                lanes,
                warps,
            });
        }
        let is_compact = cfg!(all(target_arch = "nvptx64", feature = "compact-faults"));
        let (lanes, warps) = if is_compact { (0, 0) } else { self.find_present() };
        if warps == 0 {
            return Err(site.fault(FaultKind::Cancelled, [0; 3]));
        }
        Ok(Participants {
            is_leader: self.is_lowest(warps, lanes),
            is_complete: false,
            lanes,
            warps,
        })
    }

    #[inline(always)]
    fn synchronize_all(self) -> bool {
        arch::block_count(true) == arch::position().block_size()
    }

    #[inline(always)]
    fn barrier(self) {
        arch::block_count(false);
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn share_outcome(self, site: CallSite, mine: Result<(), Fault>) -> Result<(), Fault> {
        if arch::block_count(mine.is_err()) == 0 {
            return Ok(());
        }
        Err(site.receive(self.lowest_fault(mine.err().map_or([0; FAULT_WORDS], Fault::to_words))))
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn combine<T: Pod>(self, present: Participants, value: T, op: impl Fn(T, T) -> T) -> T {
        let of_warp = self.warp.combine(present, value, &op);
        let writes = arch::lane() == present.lanes.trailing_zeros();
        let cell = self.warp.index_in_block() as u32;
        self.through_scratch(writes, cell, of_warp, |cell| fold_bits(present.warps, cell, &op))
    }

    #[inline(always)]
    fn pick<T: Pod>(self, _: Participants, value: T, from: usize) -> T {
        self.through_scratch(self.member() == from, 0, value, |cell| cell(0))
    }
}
