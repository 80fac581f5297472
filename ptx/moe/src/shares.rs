//! How blocks wait for other members before they move rows, without keeping their SMs for long.
//!
//! Only one block of a launch, its *leader*, waits for as long as it takes. It then opens a *gate* for the
//! others. They wait for at most [`PATIENCE`], and then *leave* their shares and exit. So a rank whose peer
//! is late soon holds one SM, and two plans on different streams cannot keep each other off the GPU.
//!
//! The blocks that stay *adopt* the shares that were left, and the last block to finish does any that remain.

use crate::indices::every;
use crate::launch::{HAS_LEFT, Stage, note};
use crate::plan::{KernelPlan, NONE, work};
use crate::state::{GATE, MAX_BLOCKS};
use gin_device::collective::rarely_reached;
use gin_device::prelude::*;

/// The longest that a block which is not the leader waits for one thing.
pub(crate) const PATIENCE: Duration = Duration::from_millis(5);

/// The shares of one stage that a block does. The whole block calls its methods.
pub(crate) struct Shares {
    stage: Stage,
    next: Step,
    /// Whether blocks may have left their shares.
    follows_wait: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Step {
    OwnShare,
    /// The block has done a share, and may adopt another before it counts itself.
    Help,
    Leave,
    /// It was the last to count itself.
    DoTheRest,
}

impl Shares {
    /// For a stage that no wait precedes.
    #[inline(always)]
    pub(crate) fn at_once(stage: Stage) -> Self {
        Self { stage, next: Step::OwnShare, follows_wait: false }
    }

    /// For a block that has waited, and either `is_through` or has given up.
    #[inline(always)]
    pub(crate) fn after_wait(stage: Stage, is_through: bool) -> Self {
        Self {
            stage,
            next: if is_through { Step::OwnShare } else { Step::Leave },
            follows_wait: true,
        }
    }

    /// For a block that has been counted, and has seen the end of the wait.
    #[inline(always)]
    pub(crate) fn the_rest(stage: Stage) -> Self {
        Self { stage, next: Step::DoTheRest, follows_wait: true }
    }

    /// The number of the next share to do. When there is none, the block has been counted.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(crate) fn next(&mut self, plan: &KernelPlan) -> Result<Option<usize>, Fatal> {
        let block = plan.gin.block();
        if self.next == Step::OwnShare {
            self.next = Step::Help;
            return Ok(Some(block.index()));
        }
        loop {
            block.sync()?;
            if self.follows_wait && self.next != Step::Leave {
                let adopted = plan.adopt_share(self.stage)?;
                if adopted.is_some() || self.next == Step::DoTheRest {
                    return Ok(adopted);
                }
            }
            let is_last = match self.next {
                Step::Leave => plan.leave_share(self.stage)?,
                _ => plan.finish_stage(self.stage)?,
            };
            if !is_last {
                return Ok(None);
            }
            self.next = Step::DoTheRest;
            if !self.follows_wait || !plan.has_any_left()? {
                return Ok(None);
            }
        }
    }

    /// Once `next` has given nothing, whether this block was the last to finish. All shares are then done.
    #[inline(always)]
    pub(crate) fn was_last(&self) -> bool {
        self.next == Step::DoTheRest
    }
}

impl KernelPlan {
    /// The leader, whose wait has ended with a barrier, lets the other blocks start a `stage`. They wait for
    /// that, and then see all that the leader has seen.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub(crate) fn pass_gate(&self, stage: Stage, is_leader: bool) -> Result<Shares, Fatal> {
        let block = self.gin.block();
        if self.is_keeper() {
            let gate = self.state_word(GATE)?;
            let tag = (u64::from(self.call()?.number) + 1) << 1 | stage as u64;
            // The members may be waiting for rows from a block that has no room to start.
            let is_in_the_way = stage == Stage::Second
                && self.program.does(work::FIRST_STAGE)
                && !self.have_all_started()?;
            let mut is_through = is_leader;
            if is_leader {
                // Partner: the acquire below.
                gate.store(tag, Ordering::Release);
            } else if !is_in_the_way {
                let poll = || gate.load(Ordering::Acquire);
                is_through = self.gin.poll_at_most(PATIENCE, poll, |seen| seen == tag)?.is_some();
            }
            self.header()?.store(note::RESULT, is_through.into())?;
        }
        block.sync()?;
        Ok(Shares::after_wait(stage, self.note(note::RESULT)? != 0))
    }

    /// The block counts itself without doing its share of a `stage`, and returns whether it was the last.
    #[inline(always)]
    pub(crate) fn leave_share(&self, stage: Stage) -> Result<bool, Fatal> {
        rarely_reached();
        let share = self.gin.block().index();
        if self.is_keeper() {
            let word = self.left_shares(stage)?.atomic(share / 32, Scope::Device)?;
            word.fetch_or(1 << (share % 32), Ordering::Relaxed);
        }
        // Partners: the other blocks' additions, and the load in `take_left_share`.
        self.count_block(stage, 1 + HAS_LEFT, Ordering::AcqRel)?;
        self.was_last()
    }

    /// In the last block to finish a stage, whether any block has left its share.
    #[inline(always)]
    pub(crate) fn has_any_left(&self) -> Result<bool, Fatal> {
        Ok(self.note(note::FINISHED)? >= HAS_LEFT)
    }

    /// The block takes one of the shares that were left, if there is one. It has just passed a barrier.
    #[inline(always)]
    fn adopt_share(&self, stage: Stage) -> Result<Option<usize>, Fatal> {
        if self.is_keeper() {
            self.header()?.store(note::RESULT, self.take_left_share(stage)?)?;
        }
        self.gin.block().sync()?;
        let share = self.note(note::RESULT)?;
        Ok((share != NONE).then_some(share as usize))
    }

    /// Clears the bit of a share that was left and returns its number, or else returns `NONE`.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn take_left_share(&self, stage: Stage) -> Result<u32, Fatal> {
        // Partner: the release in `leave_share`.
        if self.finished(stage)?.load(Ordering::Acquire) < HAS_LEFT {
            return Ok(NONE);
        }
        rarely_reached();
        // Each block starts at its own bit, so that few try for the same one.
        let own = self.gin.block().index();
        let words = self.left_shares(stage)?;
        for turn in every(0, 1, words.len()) {
            let index = (own / 32 + turn) % (MAX_BLOCKS / 32);
            let word = words.atomic(index, Scope::Device)?;
            let mut bits = word.load(Ordering::Relaxed);
            while bits != 0 {
                let bit = (bits.rotate_right(own as u32).trailing_zeros() + own as u32) % 32;
                bits = word.fetch_and(!(1 << bit), Ordering::Relaxed);
                if bits >> bit & 1 != 0 {
                    return Ok(32 * index as u32 + bit);
                }
            }
        }
        Ok(NONE)
    }

    #[inline(always)]
    fn left_shares(&self, stage: Stage) -> Result<Buffer<u32>, Fatal> {
        Ok(*self.area(self.shape.left_shares)?.chunk(stage as usize, MAX_BLOCKS / 32)?)
    }
}
