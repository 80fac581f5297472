//! A running block: what the simulator knows of its threads, and the clocks of its barriers.
//!
//! Who waits for whom is the CPU backend's [`BlockState`]. This adds happens-before: threads that leave a
//! barrier know all that any of them knew when they entered.

use super::scheduler::{BlockId, RingTicket, Scheduler};
use super::timeline::{ArrowStart, TimelineRecorder, source_suffix};
use crate::race::{Actor, BarrierClock, Level, SignalUpdate, ThreadClock, VectorClock};
use gin_cpu::{BlockState, Kernel};
use gin_device::Fault;
use gin_device::arch::{GroupCall, WARP};
use gin_device::observe::SourceLine;
use gin_proxy::Allocation;
use std::rc::Rc;
use std::sync::Arc;

/// A thread's wait for a signal, a counter, a flush, or a barrier between blocks or ranks.
#[derive(Clone, Copy)]
pub struct Wait {
    /// The fault that its timeout would raise, which says what it waits for.
    pub fault: Fault,
    pub is_barrier: bool,
    pub at: SourceLine,
    /// The time of its first failed poll.
    pub since: u64,
}

/// The ways in which a thread waits for the rest of its warp or block.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum GroupWait {
    /// A shuffle or a vote, which orders no accesses.
    Shuffle,
    WarpBarrier,
    BlockBarrier,
}

/// What remains to be passed on of a thread's latest operation, to its descriptor or its direct addition.
#[derive(Default)]
pub struct IssuedOperation {
    /// The process at the other end.
    pub peer: usize,
    pub update: Option<Rc<SignalUpdate>>,
    pub arrow: Option<ArrowStart>,
}

/// What the simulator knows of one kernel thread.
pub struct Thread {
    pub clock: ThreadClock,
    pub clock_at_last_fence: Option<ThreadClock>,
    pub has_exited: bool,
    pub wait: Option<Wait>,
    /// Set while it waits for its warp or block.
    pub group_wait: Option<GroupWait>,
    /// The place of its latest group call of each kind, indexed by [`GroupWait`].
    pub group_calls: [Option<SourceLine>; 3],
    /// The place of its latest call that a loop of its own might poll with.
    pub polled_at: Option<SourceLine>,
    /// The address and value of its latest atomic write.
    pub last_atomic_write: (u64, u64),
    /// The address of its latest load or store.
    pub last_address: u64,
    /// How many times in a row it has loaded that address again.
    pub repeated_loads: u64,
    /// The call in the kernel's source on whose behalf its next access is made.
    pub acts_for: Option<SourceLine>,
    pub issued: IssuedOperation,
    /// The ticket for which it has yet to write a descriptor.
    pub ticket: Option<RingTicket>,
}

impl Thread {
    fn new(clock: ThreadClock) -> Self {
        Self {
            clock,
            clock_at_last_fence: None,
            has_exited: false,
            wait: None,
            group_wait: None,
            group_calls: [None; 3],
            polled_at: None,
            last_atomic_write: (0, 0),
            last_address: 0,
            repeated_loads: 0,
            acts_for: None,
            issued: IssuedOperation::default(),
            ticket: None,
        }
    }

    /// Ends its wait, if it is in one, and puts that on the timeline.
    pub fn end_wait(&mut self, timeline: &mut TimelineRecorder) {
        if let Some(Wait { fault, at, since, .. }) = self.wait.take() {
            let name = || format!("{fault:#}{}", source_suffix(Some(at)));
            timeline.span(self.clock.actor, since, name);
        }
    }
}

/// What all the blocks of one launch have in common.
pub struct LaunchInfo {
    pub kernel: Kernel,
    /// The index of its stream.
    pub stream: usize,
    /// The stream, as the race checker names it.
    pub actor: Actor,
    /// The member that has launched it.
    pub member: usize,
    /// For the kernel behind the host's stream operations, the host's call. Reports show that in place of the
    /// kernel's own lines, which would tell a user nothing.
    pub host_call: Option<SourceLine>,
}

/// A block that has started and not ended.
pub struct Block {
    pub id: BlockId,
    pub launch: Rc<LaunchInfo>,
    pub state: BlockState,
    pub threads: Vec<Thread>,
    /// The race checker forgets the accesses to it once this is dropped.
    pub shared_memory: Arc<Allocation>,
    block_barrier: BarrierClock,
    warp_barriers: Vec<BarrierClock>,
}

impl Block {
    /// A block whose threads start after the events in `before`.
    pub fn new(
        id: BlockId,
        launch: Rc<LaunchInfo>,
        shared_memory: Arc<Allocation>,
        before: &VectorClock,
    ) -> Self {
        let size = launch.kernel.shape.block_size();
        let clock =
            |thread| ThreadClock::new(launch.actor.thread(id.index, thread), before.clone());
        let warps = size.div_ceil(WARP as usize);
        Self {
            id,
            state: BlockState::new(size),
            threads: (0..size).map(|thread| Thread::new(clock(thread))).collect(),
            shared_memory,
            block_barrier: BarrierClock::default(),
            warp_barriers: (0..warps).map(|_| BarrierClock::default()).collect(),
            launch,
        }
    }

    /// Returns false if the thread's group is in another call, or gave other arguments.
    pub fn begin_group_call(&mut self, thread: usize, call: &GroupCall) -> bool {
        let kind = if call.is_of_block() {
            GroupWait::BlockBarrier
        } else if call.is_shuffle() {
            GroupWait::Shuffle
        } else {
            GroupWait::WarpBarrier
        };
        self.threads[thread].group_calls[kind as usize] = Some(call.line());
        // The only lane of a warp never enters a warp call, so nothing would end one that it had begun.
        let is_only_lane = thread + 1 == self.threads.len() && thread.is_multiple_of(WARP as usize);
        if (is_only_lane && kind != GroupWait::BlockBarrier)
            || self.state.begin_group_call(thread, call)
        {
            return true;
        }
        self.threads[thread].group_wait = Some(kind);
        false
    }

    /// Has a thread wait for its group. `enter` must tell the block's state so.
    pub fn wait_for_group(
        &mut self,
        thread: usize,
        kind: GroupWait,
        enter: impl FnOnce(&mut BlockState),
        scheduler: &mut Scheduler,
    ) {
        self.threads[thread].group_wait = Some(kind);
        let clock = &self.threads[thread].clock;
        match kind {
            GroupWait::Shuffle => {}
            GroupWait::WarpBarrier => self.warp_barriers[thread / WARP as usize].arrive(clock),
            GroupWait::BlockBarrier => self.block_barrier.arrive(clock),
        }
        enter(&mut self.state);
        self.resume_woken(scheduler);
    }

    /// A thread has ended. It counts as having arrived at all later barriers, with all that it did.
    pub fn exit_thread(&mut self, thread: usize, scheduler: &mut Scheduler) {
        self.threads[thread].has_exited = true;
        let clock = &self.threads[thread].clock;
        self.warp_barriers[thread / WARP as usize].arrive(clock);
        self.block_barrier.arrive(clock);
        scheduler.note_progress();
        self.state.exit(thread);
        self.resume_woken(scheduler);
    }

    /// Gives the threads whose group is complete their barrier's clock, and a turn.
    fn resume_woken(&mut self, scheduler: &mut Scheduler) {
        for &index in &self.state.woken {
            let Thread { clock, group_wait, .. } = &mut self.threads[index];
            match group_wait.take() {
                None | Some(GroupWait::Shuffle) => {}
                Some(GroupWait::WarpBarrier) => {
                    self.warp_barriers[index / WARP as usize].leave(clock, Level::Warp);
                }
                Some(GroupWait::BlockBarrier) => self.block_barrier.leave(clock, Level::Block),
            }
        }
        scheduler.schedule_threads(self.id, &mut self.state.woken);
        self.state.woken.clear();
    }

    /// Adds to `to` all that its threads knew at the block's last barrier, or at their exits.
    ///
    /// One entry stands for the whole stream, so no one may acquire `to` before every other block of the
    /// launch has done the same.
    pub fn release(&self, to: &mut VectorClock) {
        self.block_barrier.release(self.launch.actor, to);
    }
}
