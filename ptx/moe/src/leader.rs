//! How blocks wait for other members before they move rows, without keeping their SMs for long.
//!
//! Only the leader, which is the first block to start, waits for as long as it takes. The others, its
//! *followers*, wait for [`PATIENCE`] and then leave their shares to it. So a rank whose peer is late
//! soon holds one SM, and two plans on different streams cannot keep each other off the GPU.
//!
//! Each block has a *gate* word. The leader swaps the launch's tag into it once its wait has ended, and
//! a follower does so as it leaves. Whichever of the two comes second does the share.

use crate::launch::flag;
use crate::plan::{KernelPlan, rarely_reached};
use crate::state::phase;
use gin_device::Atomic;
use gin_device::collective::opaque;
use gin_device::prelude::*;

/// The longest that a follower waits for one thing.
pub(crate) const PATIENCE: Duration = Duration::from_millis(5);

/// The shares that a block has to do: its own, and in the leader those that followers have left.
pub(crate) struct Shares {
    /// Whether the block is a leader that has opened the gates.
    may_adopt: bool,
    /// In such a block, what the calling thread found in the gate of the block with its number.
    found: u32,
}

impl Shares {
    /// Only the block's own.
    pub(crate) const OWN: Self = Self { may_adopt: false, found: 0 };

    /// The next share that a follower has left. The whole block calls this.
    #[inline(always)]
    pub(crate) fn adopt_next(&mut self, plan: &KernelPlan) -> Result<Option<usize>, Fatal> {
        if !self.may_adopt {
            return Ok(None);
        }
        let block = plan.gin.block();
        // Each thread whose block has left offers that share, and the last to do so wins.
        let adopted = plan.header()?.atomic(flag::ADOPTED, Scope::Block)?;
        if self.found == plan.gate_tag()? {
            adopted.store(opaque(block.member() as u64) + 1, Ordering::Relaxed);
        }
        block.sync()?;
        let share = (adopted.load(Ordering::Relaxed) as usize).checked_sub(1);
        if share.is_some() {
            rarely_reached();
            block.sync()?;
            if share == Some(block.member()) {
                self.found = !self.found;
                adopted.store(0, Ordering::Relaxed);
            }
            block.sync()?;
        }
        Ok(share)
    }
}

impl KernelPlan {
    /// The leader lets its followers go on. It has passed a barrier since its waits. A launch has no
    /// more blocks than a block has threads.
    #[inline(always)]
    pub(crate) fn open_gates(&self) -> Result<Shares, Fatal> {
        let block = self.gin.block();
        let follower = block.member();
        let tag = self.gate_tag()?;
        let mut found = !tag;
        if follower < block.count() && follower != block.index() {
            // Partner: the acquires in `wait_for_leader`.
            found = self.gate(follower)?.swap(tag, Ordering::Release);
        }
        Ok(Shares { may_adopt: block.count() > 1, found })
    }

    /// A follower waits for its gate to open, and then sees all that the leader has seen. It returns
    /// false if it has left its share to the leader instead.
    #[inline(always)]
    pub(crate) fn wait_for_leader(&self) -> Result<bool, Fatal> {
        let block = self.gin.block();
        if block.member() == 0 {
            let tag = self.gate_tag()?;
            let gate = self.gate(block.index())?;
            // Partner: the release in `open_gates`.
            self.gin
                .wait_at_most(PATIENCE.as_nanos() as u64, || gate.load(Ordering::Relaxed) == tag)?;
            if gate.swap(tag, Ordering::Acquire) != tag {
                self.raise_flag(flag::HAS_LEFT)?;
            }
        }
        block.sync()?;
        Ok(!self.is_raised(flag::HAS_LEFT)?)
    }

    /// A number that differs from launch to launch. A dispatch and a combine use the gates once each.
    #[inline(always)]
    fn gate_tag(&self) -> Result<u32, Fatal> {
        Ok(self.round()? << 1 | u32::from(self.program.next == phase::IDLE))
    }

    #[inline(always)]
    fn gate(&self, block: usize) -> Result<Atomic<u32>, Fatal> {
        Ok(self.area::<u32>(self.shape.gates)?.atomic(block, Scope::Device)?)
    }
}
