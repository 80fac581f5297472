//! Stops a masked member from writing rows here.
//!
//! A direct member writes its tokens straight into this rank's rows, and in decode it needs no
//! permission for that. One that was aborted, or that is masked while it still runs, may have a
//! dispatch queued that starts at any later time. The same goes for the outputs that it pushes. So
//! this rank sets a bit in that member's state, after which its blocks write nothing here. It then
//! waits for a launch that started before that to stop writing.

use crate::plan::{DIRECT, KernelPlan};
use crate::state::TICKETS;
use crate::state::tickets::{EVICTED, WRITERS};
use gin_device::prelude::*;

impl KernelPlan {
    /// The block evicts each direct member that has been masked since the last time.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(crate) fn evict_masked(&self) -> Result<(), Fatal> {
        for member in self.members_of_thread() {
            let peer = self.peers.load(member)?;
            let evicted = self.area::<u32>(self.shape.evicted)?;
            if peer.is_masked == 0 || peer.forwarder != DIRECT || evicted.load(member)? != 0 {
                continue;
            }
            let its_state = self.view(peer.rank, self.state)?.cast::<u32>()?;
            let its_tickets = its_state.atomic(2 * TICKETS, Scope::System)?;
            // Each of its blocks adds to this word as it starts. So either the block sees the bit, or
            // the loads below see the block.
            its_tickets.fetch_or(EVICTED, Ordering::Relaxed);
            // Partner: `KernelPlan::stop_writing`.
            let poll = || its_tickets.load(Ordering::Acquire);
            let timeout = Duration::from_nanos(self.shape.eviction_ns);
            self.gin.poll_at_most(timeout, poll, |tickets| tickets & WRITERS == 0)?;
            evicted.store(member, 1)?;
        }
        Ok(self.gin.block().sync()?)
    }
}
