//! The simulator's implementation of `gin-device`'s two hooks. All of a thread's suspensions are here.

use super::delays::delay_before;
use super::record::record;
use crate::communicator::Engines;
use crate::state::{Alarm, GroupWait, Task, ThreadId, WakeOn};
use crate::world::World;
use gin_cpu::BlockState;
use gin_device::arch::{GroupCall, Position, Scheduler, WARP, WarpCall};
use gin_device::observe::{EventIndex, KernelEvent, Observer};
use std::rc::Rc;

/// What kernel code reaches while a run is under way. Each call concerns the thread that is running.
pub struct KernelHooks {
    pub world: Rc<World>,
    pub engines: Engines,
}

impl KernelHooks {
    /// There is none while a coroutine is being unwound. Its calls then do nothing.
    fn running_thread(&self) -> Option<ThreadId> {
        match self.world.running.get() {
            Some(Task::Thread(thread)) if !std::thread::panicking() => Some(thread),
            _ => None,
        }
    }

    /// Lets the other tasks run for at least `delay_ns`.
    fn give_way(&self, thread: ThreadId, delay_ns: u64) {
        self.world.state().scheduler.schedule(Task::Thread(thread), delay_ns);
        self.world.suspender.suspend();
    }

    /// Enters the running thread in a barrier, shuffle or vote, and waits for its answer.
    fn wait_for_group(&self, kind: GroupWait, enter: impl FnOnce(&mut BlockState, usize)) -> u32 {
        let Some(ThreadId { block, index }) = self.running_thread() else { return 0 };
        {
            let state = &mut *self.world.state();
            let block = state.gpus.block_mut(block);
            block.wait_for_group(index, kind, |block| enter(block, index), &mut state.scheduler);
        }
        self.world.suspender.suspend();
        self.world.state().gpus.block(block).state.answer(index)
    }

    /// The running thread's bit in its warp's masks.
    fn own_lane(&self) -> u32 {
        1 << (self.position().thread_in_block() % WARP)
    }
}

// SAFETY: positions come from the launch's shape, whose shared memory includes the header. That memory
// is aligned to 256 bytes, and the launch keeps it until it ends.
unsafe impl Scheduler for KernelHooks {
    fn position(&self) -> Position {
        self.world.position.get()
    }

    fn shared_memory(&self) -> (*mut u8, usize) {
        let thread = self.running_thread().expect("only a kernel's threads have shared memory");
        let state = self.world.state();
        let memory = &state.gpus.block(thread.block).shared_memory;
        (memory.address() as *mut u8, memory.bytes() as usize)
    }

    fn now_ns(&self) -> u64 {
        self.world.now()
    }

    fn pause(&self) {
        self.preempt();
    }

    fn preempt(&self) {
        let delay_ns = self.world.state().scheduler.poll_delay();
        if let Some(thread) = self.running_thread() {
            self.give_way(thread, delay_ns);
        }
    }

    /// Lanes never post together here. That would happen to order them, and so hide races.
    fn lanes_together(&self, _: u32) -> u32 {
        self.own_lane()
    }

    fn begin_group_call(&self, call: &GroupCall) {
        let Some(ThreadId { block, index }) = self.running_thread() else { return };
        let agrees = self.world.state().gpus.block_mut(block).begin_group_call(index, call);
        if !agrees {
            self.world.suspender.suspend(); // The driver ends this thread.
        }
    }

    fn meet_warp(&self, mask: u32, call: WarpCall) -> u32 {
        if mask == self.own_lane() {
            return match call {
                WarpCall::Shuffle { value, .. } => value,
                WarpCall::Ballot(vote) => mask * u32::from(vote),
                WarpCall::Sync => 0,
            };
        }
        let kind = if call == WarpCall::Sync { GroupWait::WarpBarrier } else { GroupWait::Shuffle };
        self.wait_for_group(kind, |block, thread| block.enter_warp_call(thread, mask, call))
    }

    fn block_count(&self, vote: bool) -> u32 {
        self.wait_for_group(GroupWait::BlockBarrier, |block, thread| {
            block.enter_barrier(thread, vote)
        })
    }
}

impl Observer for KernelHooks {
    fn note(&self, note: KernelEvent) {
        let Some(thread) = self.running_thread() else { return };
        let delay_ns = delay_before(&mut self.world.state(), thread, &note);
        if let Some(delay_ns) = delay_ns {
            self.give_way(thread, delay_ns);
        }
        if let KernelEvent::Posts(context) = note {
            let member = self.world.state().gpus.block(thread.block).launch.member;
            self.engines.start(&self.world, member, context);
        }
        record(&mut self.world.state(), thread, note);
        if self.world.state().outcome.has_ended {
            self.world.suspender.suspend(); // The driver unwinds this thread.
        }
    }

    fn moment(&self) -> EventIndex {
        EventIndex(self.world.state().checker.as_ref().map_or(0, |checker| checker.time()))
    }

    fn sleep(&self, since_ns: u64, timeout_ns: u64) {
        let Some(thread) = self.running_thread() else { return };
        {
            let mut state = self.world.state();
            let means_hang = timeout_ns >= state.settings.timeout_ns();
            let alarm = Alarm { time: since_ns.saturating_add(timeout_ns), means_hang };
            let ticket = state.gpus.block(thread.block).threads[thread.index].ticket;
            let wake_on = ticket.map_or(WakeOn::Change, WakeOn::RingSpace);
            state.scheduler.sleep(Task::Thread(thread), wake_on, Some(alarm));
        }
        self.world.suspender.suspend();
    }
}
