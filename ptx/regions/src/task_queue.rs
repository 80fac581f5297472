//! The queue that hands a launch's tasks to its blocks, so that the launch finishes however few of
//! them fit on the GPU at once.
//!
//! Each block gets one first task, in the order in which the blocks start. Those tasks wait for
//! nothing but the peers' first blocks. The later tasks are drawn in order, and may wait for
//! earlier ones. So a block draws a later task only once all blocks have started. Otherwise it
//! exits, to make room for them.

use gin_device::Atomic;
use gin_device::prelude::*;

/// The fields of the 64-bit counter, from the lowest up. This one counts the blocks that have
/// started.
const STARTED: u64 = 1;
/// Set once all blocks have started.
const ALL_STARTED: u64 = 1 << 15;
/// Counts the tasks that are done.
const DONE: u64 = 1 << 16;
/// Counts the later tasks that have been drawn.
const DRAWN: u64 = 1 << 40;

/// How often a block looks whether the others have started, before it leaves: about 10 µs on a GPU.
const POLLS_BEFORE_LEAVING: u32 = 32;

/// A plan's task queue, which is a single counter. It is zero between launches, unless one has
/// failed.
#[derive(Clone, Copy)]
pub struct TaskQueue {
    pub gin: Gin,
    pub counter: Atomic<u64>,
}

/// What a block learns when it has done a task.
#[derive(Clone, Copy)]
pub struct Progress {
    /// The launch's tasks that are done, the block's own included.
    pub done: u32,
    /// The block's next task, if the launch has so many.
    pub next: u32,
}

impl TaskQueue {
    /// The thread that acts for the block. Its warp has the fewest jobs.
    #[inline(always)]
    fn leader(self) -> usize {
        self.gin.block().size() - 1
    }

    /// The block's first task, or nothing if an earlier launch has not finished. A launch that
    /// `has_last_task` ends with [`reset`](Self::reset), and any other with [`leave`](Self::leave).
    #[inline(always)]
    pub fn first_task(self, has_last_task: bool) -> Result<Option<usize>, Fatal> {
        let block = self.gin.block();
        let blocks = block.count() as u64;
        let mut task = ALL_STARTED;
        if block.member() == self.leader() {
            let before = self.counter.fetch_add(STARTED, Ordering::Relaxed);
            // A launch that failed has left `ALL_STARTED` set, or has left the counter negative by
            // the tasks that it did not do.
            if before & ALL_STARTED != 0 || (before as i64) < 0 {
                self.counter.add_without_waiting(STARTED.wrapping_neg());
            } else {
                task = before % ALL_STARTED;
            }
            if task + 1 == blocks {
                let reset = (blocks * (STARTED + DONE)).wrapping_neg();
                self.counter.add_without_waiting(if has_last_task { ALL_STARTED } else { reset });
            }
        }
        task = block.broadcast(task, self.leader())?;
        Ok((task != ALL_STARTED).then_some(task as usize))
    }

    /// The block has done its only task, in a launch where none needs to know that it was the last.
    /// The counter is zero again once all have.
    #[inline(always)]
    pub fn leave(self) -> Result<(), Fatal> {
        let block = self.gin.block();
        block.sync()?;
        if block.member() == self.leader() {
            self.counter.add_without_waiting(DONE);
        }
        Ok(())
    }

    /// The block has done its first task. It draws another if there `are_more` and it may stay.
    #[inline(always)]
    pub fn finish_first(self, are_more: bool) -> Result<Progress, Fatal> {
        let block = self.gin.block();
        let mut stays = false;
        if are_more && block.count() > 1 && block.member() == self.leader() {
            let mut polls = 0;
            while !stays && polls < POLLS_BEFORE_LEAVING {
                stays = self.counter.load(Ordering::Relaxed) % ALL_STARTED >= block.count() as u64;
                polls += 1;
            }
        }
        // A lone block's later tasks synchronise it where they need that.
        if !are_more || block.count() > 1 {
            block.sync()?;
        }
        self.finish(0, stays)
    }

    /// The block has done a later `task`, and draws another.
    #[inline(always)]
    pub fn finish_later(self, task: u32) -> Result<Progress, Fatal> {
        self.gin.block().sync()?;
        self.finish(task, true)
    }

    #[inline(always)]
    fn finish(self, task: u32, draws: bool) -> Result<Progress, Fatal> {
        let block = self.gin.block();
        if block.count() == 1 {
            return Ok(Progress { done: task + 1, next: task + 1 });
        }
        let mut words = [0; 2];
        if block.member() == self.leader() {
            // Partners: `await_tasks`, and this same call in the block that does the last task.
            let before = self.counter.fetch_add(DONE + u64::from(draws) * DRAWN, Ordering::AcqRel);
            let next =
                if draws { block.count() as u32 + (before / DRAWN) as u32 } else { u32::MAX };
            words = [(before % DRAWN / DONE) as u32 + 1, next];
        }
        let [done, next] = block.broadcast(words, self.leader())?;
        Ok(Progress { done, next })
    }

    /// The block waits until the first `tasks` are done. No later one may be done before them.
    #[inline(always)]
    pub fn await_tasks(self, tasks: u32, timeout: Duration) -> Result<(), Fatal> {
        if self.gin.block().count() == 1 {
            return Ok(self.gin.block().sync()?);
        }
        let done = || self.counter.load(Ordering::Acquire) % DRAWN / DONE;
        Ok(self.gin.with_timeout(timeout).wait_for_blocks(done, tasks.into())?)
    }

    /// For the block that has done the launch's last task: makes the counter ready for the next launch.
    #[inline(always)]
    pub fn reset(self) {
        if self.gin.block().member() == self.leader() {
            self.counter.store(0, Ordering::Relaxed);
        }
    }
}
