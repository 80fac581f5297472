//! Fetches small tables into a GPU's L1 cache.
//!
//! A choice leads to its expert's member, that to a rank, and that to an address. Each step would miss
//! the cache, at about 0.25 µs. So warps that have nothing to do yet load the tables all at once.

use crate::launch::flag;
use crate::plan::KernelPlan;
use gin_device::prelude::*;

/// The first of the warps that prefetch. The earlier ones take the block's ticket and signal.
const FIRST_WARP: usize = 2;

impl KernelPlan {
    /// Fetches the first KiB of `table`, the first members' entries, and the addresses of `windows`
    /// on the 32 ranks around this one. Each takes a warp.
    #[inline(always)]
    pub(crate) fn prefetch<const N: usize>(
        &self,
        table: Buffer<u32>,
        windows: [Window<u8>; N],
    ) -> Result<(), Fatal> {
        let warp = self.gin.warp();
        let lane = warp.member();
        let turn = warp.index_in_block().wrapping_sub(FIRST_WARP);
        if !cfg!(target_arch = "nvptx64") || turn >= N + 2 {
            return Ok(());
        }
        let mut value = 0;
        if turn >= N {
            // A lane's load fetches the 32 bytes around its word.
            let words = if turn == N { table } else { self.peers.cast()? };
            if 8 * lane < words.len() {
                value = words.load(8 * lane)?.into();
            }
        } else {
            let mut window = windows[0];
            for (index, other) in windows.into_iter().enumerate() {
                window = if turn == index { other } else { window };
            }
            let rank = self.gin.rank() / 32 * 32 + lane;
            if rank < self.gin.world_size()
                && let Some(view) = self.gin.peer_view(rank, window.slice(..0)?)?
            {
                value = view.as_ptr() as u64;
            }
        }
        // The assembler would remove a load whose value is not used.
        Ok(self.header()?.store(flag::UNUSED, value)?)
    }
}
