//! Runs one launch on the calling OS thread, by giving its threads' coroutines turns in a round robin.
//!
//! A running block occupies a *slot*. When it ends, the grid's next block takes that slot.

use crate::block::BlockState;
use crate::coroutine::{Suspender, ThreadCoroutine};
use crate::kernel::{Kernel, SHARED_MEMORY_FILL};
use crate::stacks::IDLE_STACKS;
use corosensei::Coroutine;
use corosensei::stack::DefaultStack;
use gin_base::error::Result;
use gin_device::abi::Line;
use gin_device::arch::{self, GroupCall, Position, WARP, WarpCall};
use gin_proxy::SetupError;
use std::cell::{Cell, RefCell, RefMut};
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::LazyLock;
use std::time::Instant;

/// A thread that may be polling gives way after this many atomics or clock readings.
const PREEMPT_EVERY: u32 = 64;

/// A block's shared memory, in aligned lines.
type SharedMemory = Box<[Line<Cell<[u8; 128]>>]>;

/// An entry of the run queue.
#[derive(Clone, Copy)]
enum Task {
    /// Give a thread a turn.
    Resume { slot: usize, thread: usize },
    /// Every lane of a warp has had its chance to join a `lanes_together`, so answer those that have.
    EndCoalescing { slot: usize, warp: usize },
}

/// The block in one slot.
struct Block {
    /// Its linear index in the grid.
    index: usize,
    state: BlockState,
    /// The slot's next block uses it again, so it is never freed before the launch ends.
    shared: SharedMemory,
}

/// The part of a running launch that its threads reach, through [`arch::Scheduler`].
///
/// No borrow of a field is held while a coroutine is resumed or suspended.
struct RunningLaunch {
    kernel: Kernel,
    /// By slot.
    blocks: RefCell<Vec<Block>>,
    run_queue: RefCell<VecDeque<Task>>,
    /// The running thread's slot, and its index in its block.
    running: Cell<(usize, usize)>,
    /// The running thread's.
    position: Cell<Position>,
    suspender: Suspender,
    /// The calls of `preempt` so far.
    preemptions: Cell<u32>,
    /// Whether a thread has paused in this round of the run queue.
    has_paused: Cell<bool>,
}

impl RunningLaunch {
    fn block(&self, slot: usize) -> RefMut<'_, Block> {
        RefMut::map(self.blocks.borrow_mut(), |blocks| &mut blocks[slot])
    }

    fn enqueue(&self, task: Task) {
        self.run_queue.borrow_mut().push_back(task);
    }

    /// Makes a thread the one whose position kernel code sees.
    fn switch_to(&self, slot: usize, thread: usize) {
        self.running.set((slot, thread));
        self.position.set(self.kernel.position(self.block(slot).index, thread));
    }

    /// Changes a block's state, and queues the threads that this wakes. If the calling thread is one of
    /// them, it is not queued, and this returns true.
    fn update_block(&self, slot: usize, change: impl FnOnce(&mut BlockState)) -> bool {
        let caller = self.suspender.is_inside().then(|| self.running.get().1);
        let mut block = self.block(slot);
        change(&mut block.state);
        let mut caller_is_woken = false;
        for thread in block.state.woken.drain(..) {
            if Some(thread) == caller {
                caller_is_woken = true;
            } else {
                self.enqueue(Task::Resume { slot, thread });
            }
        }
        caller_is_woken
    }

    /// Enters the running thread in a barrier, shuffle or vote, and waits for its answer.
    fn wait_for_group(&self, enter: impl FnOnce(&mut BlockState, usize)) -> u32 {
        let (slot, thread) = self.running.get();
        if !self.update_block(slot, |state| enter(state, thread)) {
            self.suspender.suspend();
        }
        self.block(slot).state.answer(thread)
    }
}

// SAFETY: positions come from the launch's shape, whose shared memory includes the header. That memory
// is made of aligned lines, and is not freed before the launch ends.
unsafe impl arch::Scheduler for RunningLaunch {
    fn position(&self) -> Position {
        self.position.get()
    }

    fn shared_memory(&self) -> (*mut u8, usize) {
        let (slot, _) = self.running.get();
        (self.block(slot).shared.as_ptr().cast_mut().cast(), self.kernel.shape.shared_bytes)
    }

    fn now_ns(&self) -> u64 {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        // Kernels take zero for a clock that they have not read.
        START.elapsed().as_nanos() as u64 + 1
    }

    fn pause(&self) {
        let (slot, thread) = self.running.get();
        self.enqueue(Task::Resume { slot, thread });
        self.has_paused.set(true);
        self.suspender.suspend();
    }

    fn preempt(&self) {
        self.preemptions.set(self.preemptions.get().wrapping_add(1));
        if self.preemptions.get().is_multiple_of(PREEMPT_EVERY) {
            self.pause();
        }
    }

    fn lanes_together(&self, key: u32) -> u32 {
        let (slot, _) = self.running.get();
        self.wait_for_group(|state, thread| {
            if state.coalesce(thread, key) {
                self.enqueue(Task::EndCoalescing { slot, warp: thread / WARP as usize });
            }
        })
    }

    fn begin_group_call(&self, call: &GroupCall) {
        let (slot, thread) = self.running.get();
        let agrees = self.block(slot).state.begin_group_call(thread, call);
        if !agrees {
            self.suspender.suspend(); // The scheduler ends this thread.
        }
    }

    fn meet_warp(&self, mask: u32, call: WarpCall) -> u32 {
        self.wait_for_group(|state, thread| state.enter_warp_call(thread, mask, call))
    }

    fn block_count(&self, vote: bool) -> u32 {
        self.wait_for_group(|state, thread| state.enter_barrier(thread, vote))
    }
}

/// The owner of a launch's coroutines, which takes their turns from the run queue.
struct Scheduler {
    /// By slot and thread. A thread gets its coroutine at its first turn.
    threads: Vec<Vec<Option<ThreadCoroutine<DefaultStack>>>>,
    launch: Rc<RunningLaunch>,
    /// The stacks of threads that have ended.
    spare_stacks: Vec<DefaultStack>,
    /// The index of the first block that has not started.
    next_block: usize,
}

/// Runs all the threads of a launch to their end.
///
/// # Safety
/// The launch's memory lives until this returns.
pub unsafe fn run(kernel: Kernel) -> Result<()> {
    let slots = kernel.blocks_at_once();
    let launch = Rc::new(RunningLaunch {
        kernel,
        blocks: RefCell::new(Vec::with_capacity(slots)),
        run_queue: RefCell::default(),
        running: Cell::default(),
        position: Cell::default(),
        suspender: Suspender::default(),
        preemptions: Cell::default(),
        has_paused: Cell::default(),
    });
    arch::with_scheduler(&*launch, || {
        let mut scheduler = Scheduler {
            threads: Vec::with_capacity(slots),
            launch: launch.clone(),
            spare_stacks: Vec::new(),
            next_block: 0,
        };
        for _ in 0..slots {
            scheduler.add_slot();
        }
        scheduler.run_to_end()?;
        IDLE_STACKS.keep(&mut scheduler.spare_stacks);
        Ok(())
    })
}

impl Scheduler {
    /// Makes a slot, and starts the next block in it.
    fn add_slot(&mut self) {
        let shape = self.launch.kernel.shape;
        let lines = 0..shape.shared_bytes.div_ceil(128);
        let shared = lines.map(|_| Line(Cell::new([SHARED_MEMORY_FILL; 128]))).collect();
        self.launch.blocks.borrow_mut().push(Block { index: 0, state: BlockState::new(0), shared });
        self.threads.push((0..shape.block_size()).map(|_| None).collect());
        self.start_next_block(self.threads.len() - 1);
    }

    /// Starts the grid's next block in `slot`, if there is one.
    fn start_next_block(&mut self, slot: usize) {
        let shape = self.launch.kernel.shape;
        if self.next_block == shape.block_count() {
            return;
        }
        let mut block = self.launch.block(slot);
        block.index = self.next_block;
        block.state = BlockState::new(shape.block_size());
        self.next_block += 1;
        for thread in 0..shape.block_size() {
            self.launch.enqueue(Task::Resume { slot, thread });
        }
    }

    fn run_to_end(&mut self) -> Result<()> {
        loop {
            let round = self.launch.run_queue.borrow().len();
            if round == 0 {
                return Ok(());
            }
            for _ in 0..round {
                let task = self.launch.run_queue.borrow_mut().pop_front();
                match task {
                    Some(Task::Resume { slot, thread }) => self.resume(slot, thread)?,
                    Some(Task::EndCoalescing { slot, warp }) => {
                        self.launch.update_block(slot, |state| state.end_coalescing(warp));
                    }
                    None => {}
                }
            }
            // What a thread waits for may need this core: the proxy, or another rank.
            if self.launch.has_paused.take() {
                std::thread::yield_now();
                gin_base::interrupt::poll();
            }
        }
    }

    fn new_coroutine(&mut self) -> Result<ThreadCoroutine<DefaultStack>> {
        let stack = match self.spare_stacks.pop() {
            Some(stack) => stack,
            None => IDLE_STACKS.take().map_err(SetupError::during(
                "mapping a kernel thread's stack (see `sysctl vm.max_map_count`)",
            ))?,
        };
        let launch = self.launch.clone();
        Ok(Coroutine::with_stack(stack, move |yielder, ()| {
            launch.suspender.enter(yielder, &*launch.kernel.body);
        }))
    }

    /// Gives a thread one turn.
    fn resume(&mut self, slot: usize, thread: usize) -> Result<()> {
        let mut coroutine = match self.threads[slot][thread].take() {
            Some(coroutine) => coroutine,
            None => self.new_coroutine()?,
        };
        let launch = &*self.launch;
        launch.switch_to(slot, thread);
        // SAFETY: the caller of `run` keeps the launch's memory.
        let has_ended = unsafe { launch.kernel.resume(&mut coroutine) };
        if has_ended {
            self.spare_stacks.push(coroutine.into_stack());
            launch.update_block(slot, |state| state.exit(thread));
        } else {
            self.threads[slot][thread] = Some(coroutine);
        }

        loop {
            let Some(stuck) = launch.block(slot).state.take_stuck(thread) else { break };
            launch.switch_to(slot, stuck.thread);
            // SAFETY: as above.
            unsafe { launch.kernel.raise(stuck.fault) };
            self.threads[slot][stuck.thread] = None; // Dropping a coroutine unwinds it.
            launch.update_block(slot, |state| state.exit(stuck.thread));
        }
        if launch.block(slot).state.has_ended() {
            self.start_next_block(slot);
        }
        Ok(())
    }
}
