//! The coroutines of kernel threads.

use super::stacks::{PooledStack, Stacks};
use crate::report::report_divergence;
use crate::state::{BlockId, Task, ThreadId};
use crate::world::World;
use corosensei::Coroutine;
use gin_base::error::Result;
use gin_cpu::{Kernel, StuckThread, ThreadCoroutine};
use gin_device::FaultKind;
use gin_host::internals::error_of_record;
use std::rc::Rc;

/// A thread that has had a turn, and has not ended.
struct StartedThread {
    coroutine: ThreadCoroutine<PooledStack>,
    /// The number of the stack that the coroutine owns.
    stack: usize,
}

/// Gives kernel threads their turns.
pub struct ThreadRunner<'a> {
    world: &'a Rc<World>,
    stacks: &'a mut Stacks,
    /// By the block's key and the thread's index. A thread gets its coroutine at its first turn.
    threads: Vec<Vec<Option<StartedThread>>>,
}

impl<'a> ThreadRunner<'a> {
    pub fn new(world: &'a Rc<World>, stacks: &'a mut Stacks) -> Self {
        Self { world, stacks, threads: Vec::new() }
    }

    /// The place of a thread's coroutine.
    fn entry(&mut self, ThreadId { block, index }: ThreadId) -> &mut Option<StartedThread> {
        if self.threads.len() <= block.key {
            self.threads.resize_with(block.key + 1, Vec::new);
        }
        let threads = &mut self.threads[block.key];
        if threads.len() <= index {
            threads.resize_with(index + 1, || None);
        }
        &mut threads[index]
    }

    fn start(&mut self, kernel: &Kernel) -> Result<StartedThread> {
        let stack = self.stacks.take()?;
        let number = stack.number;
        let body = kernel.body.clone();
        let world = self.world.clone();
        let coroutine =
            Coroutine::with_stack(stack, move |yielder, ()| world.suspender.enter(yielder, &*body));
        Ok(StartedThread { coroutine, stack: number })
    }

    /// Gives a thread one turn, unless its process has been killed.
    pub fn resume(&mut self, id: ThreadId) -> Result<()> {
        let world = self.world;
        let block = id.block;
        if world.state().injector.is_dead(block.process) {
            return Ok(());
        }
        let launch = world.state().gpus.block(block).launch.clone();
        let kernel = &launch.kernel;
        match self.entry(id) {
            Some(StartedThread { stack, .. }) => {
                let stack = *stack;
                self.stacks.guard(stack)?;
            }
            None => *self.entry(id) = Some(self.start(kernel)?),
        }
        let thread = self.entry(id).as_mut().expect("it has been started");
        world.position.set(kernel.position(block.index, id.index));
        world.running.set(Some(Task::Thread(id)));
        // SAFETY: a host keeps its launch's memory until the last block has ended, or until it is unwound,
        // after which none of its threads has a turn.
        let has_ended = unsafe { kernel.resume(&mut thread.coroutine) };
        world.running.set(None);
        if has_ended {
            self.exit(id);
        }

        while !world.state().outcome.has_ended {
            let stuck = world.state().gpus.block_mut(block).state.take_stuck(id.index);
            let Some(stuck) = stuck else { break };
            self.end_stuck_thread(block, kernel, stuck);
        }
        self.notice_fault(block, kernel);
        let mut state = world.state();
        if !state.outcome.has_ended && state.gpus.block(block).state.has_ended() {
            let stream = state.gpus.end_block(block);
            state.advance_stream(stream);
        }
        Ok(())
    }

    /// Reports a divergence as a finding, or else ends the thread with its fault, as the CPU backend does.
    fn end_stuck_thread(&mut self, block: BlockId, kernel: &Kernel, stuck: StuckThread) {
        let mut state = self.world.state();
        // After a fault, some threads have left calls that the others still make.
        if stuck.fault.kind() == FaultKind::Divergence
            && state.outcome.reports_hangs
            && !*state.gpus.has_faulted(block)
        {
            return report_divergence(&mut state, block, [stuck.other, stuck.thread]);
        }
        drop(state);
        self.world.position.set(kernel.position(block.index, stuck.thread));
        // SAFETY: the block has not ended, so its launch's memory is alive.
        unsafe { kernel.raise(stuck.fault) };
        self.exit(ThreadId { block, index: stuck.thread });
    }

    /// Has the failure handlers see a launch's first fault, if it is new.
    fn notice_fault(&self, block: BlockId, kernel: &Kernel) {
        // SAFETY: the block has not been removed, so its launch's memory is alive, and no thread is running.
        let Some(record) = (unsafe { kernel.fault_record() }) else { return };
        let mut state = self.world.state();
        if std::mem::replace(state.gpus.has_faulted(block), true) {
            return;
        }
        if state.outcome.first_fault.is_none() {
            state.outcome.first_fault = error_of_record(block.process, kernel.name, record, None);
        }
        // The fault poller returns a fault when it sees it for the second time.
        state.poll_handlers(block.process);
        state.poll_handlers(block.process);
        state.scheduler.notify(block.process);
    }

    /// Ends a thread, and tells its block.
    fn exit(&mut self, id: ThreadId) {
        self.unwind(id);
        let state = &mut *self.world.state();
        state.gpus.block_mut(id.block).exit_thread(id.index, &mut state.scheduler);
    }

    /// Unwinds a thread's coroutine, unless that has returned, and frees its stack.
    fn unwind(&mut self, id: ThreadId) {
        let Some(StartedThread { mut coroutine, stack }) = self.entry(id).take() else { return };
        if self.stacks.guard(stack).is_err() {
            return std::mem::forget(coroutine); // Nothing may run on a stack with no guard page.
        }
        coroutine.force_unwind();
        self.stacks.give_back(coroutine.into_stack());
    }

    /// Unwinds all the threads of a process. Their blocks never end.
    pub fn unwind_process(&mut self, process: usize) {
        let mut blocks = Vec::new();
        for block in self.world.state().gpus.blocks().filter(|block| block.id.process == process) {
            blocks.push((block.id, block.threads.len()));
        }
        for (block, size) in blocks {
            for index in 0..size {
                {
                    let state = &mut *self.world.state();
                    state.gpus.block_mut(block).threads[index].end_wait(&mut state.timeline);
                }
                self.unwind(ThreadId { block, index });
            }
        }
    }
}
