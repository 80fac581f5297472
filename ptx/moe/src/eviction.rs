//! Stops a masked member from writing rows here.
//!
//! A direct member writes its tokens straight into this rank's rows, and in decode it needs no
//! permission for that. One that was aborted, or that is masked while it still runs, may have a
//! dispatch queued that starts at any later time. So this rank sets a word in that member's state,
//! after which its kernels claim no rows. It then waits for a kernel that may have started before
//! that.

use crate::plan::{DIRECT, KernelPlan, Peer};
use crate::state::{IS_EVICTED, PHASE, phase};
use gin_device::prelude::*;

impl KernelPlan {
    /// The block evicts each direct member that has been masked since the last time.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(crate) fn evict_masked(&self, state: Window<u32>) -> Result<(), Fatal> {
        for member in self.gin.block().stride(self.shape.members) {
            let peer = self.peers.load(member)?;
            if peer.is_masked == 0 || peer.is_evicted != 0 || peer.forwarder != DIRECT {
                continue;
            }
            let its_state = self.view(peer.rank, state)?;
            let its_phase = its_state.atomic(PHASE, Scope::System)?;
            // Partner: the member enters a phase in one kernel, and `KernelPlan::route` loads the word in the
            // next. So either that load sees this store, or the load below sees the phase.
            its_state.atomic(IS_EVICTED, Scope::System)?.store(1, Ordering::SeqCst);
            let has_stopped =
                || !matches!(its_phase.load(Ordering::SeqCst), phase::SENDING | phase::FORWARDING);
            self.gin.wait_at_most(self.shape.eviction_ns, has_stopped)?;
            self.peers.store(member, Peer { is_evicted: 1, ..peer })?;
        }
        Ok(())
    }
}
