//! Takes turns among a launch's coroutines.

use super::block::BlockState;
use super::faults::{note_panic_places, raise_panic};
use super::stacks::IDLE_STACKS;
use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult, Yielder};
use gin_base::backend::Shape;
use gin_base::error::Result;
use gin_device::abi::{FaultRecord, LaunchView, Line};
use gin_device::arch::{self, GroupCall, Position, WARP, WarpCall};
use gin_proxy::SetupError;
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::LazyLock;
use std::time::Instant;

/// The threads that run at once in a launch of independent blocks.
pub const INDEPENDENT_THREADS: usize = 1024;
/// A thread that may be polling gives way after this many atomics or clock readings.
const PREEMPT_EVERY: u32 = 64;

type SharedMemory = Box<[Line<Cell<[u8; 128]>>]>;
type Thread = Coroutine<(), (), ()>;

/// `seat` is a block's place among those that are running.
#[derive(Clone, Copy)]
enum Task {
    Resume { seat: usize, thread: usize },
    EndGathering { seat: usize, warp: usize },
}

struct Block {
    coords: [u32; 3],
    state: BlockState,
    shared: SharedMemory,
}

/// What kernel code sees. No borrow is held while a coroutine runs or is suspended.
struct Turns {
    shape: Shape,
    seats: RefCell<Vec<Option<Block>>>,
    queue: RefCell<VecDeque<Task>>,
    /// The seat and index of the running thread.
    running: Cell<(usize, usize)>,
    position: Cell<Position>,
    /// The running thread's way back to the scheduler. It is null between turns.
    yielder: Cell<*const Yielder<(), ()>>,
    preemptions: Cell<u32>,
    /// Whether a thread has waited in this round.
    waiting: Cell<bool>,
}

pub fn coords(index: usize, [x, y, _]: [u32; 3]) -> [u32; 3] {
    let index = index as u32;
    [index % x, index / x % y, index / x / y]
}

impl Turns {
    fn with_block<R>(&self, seat: usize, action: impl FnOnce(&mut Block) -> R) -> R {
        action(
            self.seats.borrow_mut()[seat]
                .as_mut()
                .expect("tasks and threads belong to seated blocks"),
        )
    }

    fn switch_to(&self, seat: usize, thread: usize) {
        let Shape { threads, blocks, .. } = self.shape;
        let block = self.with_block(seat, |block| block.coords);
        self.running.set((seat, thread));
        self.position.set(Position {
            thread: coords(thread, threads),
            block_dims: threads,
            block,
            grid_dims: blocks,
        });
    }

    /// Changes a block's state and queues the threads that this wakes, but for the running one.
    /// Returns whether that one was woken.
    fn update(&self, seat: usize, change: impl FnOnce(&mut BlockState)) -> bool {
        let running = (!self.yielder.get().is_null()).then(|| self.running.get().1);
        self.with_block(seat, |block| {
            change(&mut block.state);
            let carries_on = running.is_some_and(|thread| block.state.woken.contains(&thread));
            let others = block.state.woken.drain(..).filter(|&thread| Some(thread) != running);
            self.queue.borrow_mut().extend(others.map(|thread| Task::Resume { seat, thread }));
            carries_on
        })
    }

    fn suspend(&self) {
        let yielder = self.yielder.replace(std::ptr::null());
        // SAFETY: a yielder lives as long as its coroutine, which is the one that is running.
        unsafe { yielder.as_ref() }.expect("only a kernel's threads wait").suspend(());
        self.yielder.set(yielder);
    }

    /// Makes the running thread's call, and waits for its answer.
    fn call(&self, call: impl FnOnce(&mut BlockState, usize)) -> u32 {
        let (seat, thread) = self.running.get();
        if !self.update(seat, |state| call(state, thread)) {
            self.suspend();
        }
        self.with_block(seat, |block| block.state.answer(thread))
    }
}

// SAFETY: positions come from the launch's shape, whose shared memory includes the header. That memory
// is made of aligned lines, and is not freed before the launch ends.
unsafe impl arch::Scheduler for Turns {
    fn position(&self) -> Position {
        self.position.get()
    }

    fn shared_memory(&self) -> (*mut u8, usize) {
        (
            self.with_block(self.running.get().0, |block| block.shared.as_ptr().cast_mut().cast()),
            self.shape.shared_bytes,
        )
    }

    fn now_ns(&self) -> u64 {
        static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
        EPOCH.elapsed().as_nanos() as u64 + 1
    }

    fn pause(&self) {
        let (seat, thread) = self.running.get();
        self.queue.borrow_mut().push_back(Task::Resume { seat, thread });
        self.waiting.set(true);
        self.suspend();
    }

    fn preempt(&self) {
        self.preemptions.set(self.preemptions.get().wrapping_add(1));
        if self.preemptions.get().is_multiple_of(PREEMPT_EVERY) {
            self.pause();
        }
    }

    fn lanes_together(&self, key: u32) -> u32 {
        self.call(|state, thread| {
            if state.gather(thread, key) {
                let task =
                    Task::EndGathering { seat: self.running.get().0, warp: thread / WARP as usize };
                self.queue.borrow_mut().push_back(task);
            }
        })
    }

    fn begin_group_call(&self, call: &GroupCall) {
        let (seat, thread) = self.running.get();
        if !self.with_block(seat, |block| block.state.begin(thread, call)) {
            self.suspend(); // The scheduler ends this thread.
        }
    }

    fn meet_warp(&self, mask: u32, call: WarpCall) -> u32 {
        self.call(|state, thread| state.meet(thread, mask, call))
    }

    fn block_count(&self, vote: bool) -> u32 {
        self.call(|state, thread| state.arrive(thread, vote))
    }
}

struct Scheduler {
    /// By seat and thread. A thread gets its coroutine at its first turn.
    threads: Vec<Vec<Option<Thread>>>,
    turns: Rc<Turns>,
    view: LaunchView,
    body: Rc<dyn Fn()>,
    spare_stacks: Vec<DefaultStack>,
    /// The shared memory of ended blocks is used again and never freed before the launch ends.
    spare_shared: Vec<SharedMemory>,
    next_block: usize,
}

/// Runs all the threads of a launch to their end.
///
/// # Safety
/// The view's memory lives until this returns.
pub unsafe fn run(shape: Shape, view: LaunchView, body: Box<dyn Fn() + Send>) -> Result<()> {
    note_panic_places();
    let at_once =
        if shape.resident { usize::MAX } else { INDEPENDENT_THREADS / shape.block_size() };
    let seats = at_once.min(shape.block_count());
    let turns = Rc::new(Turns {
        shape,
        seats: RefCell::new((0..seats).map(|_| None).collect()),
        queue: RefCell::default(),
        running: Cell::default(),
        position: Cell::default(),
        yielder: Cell::new(std::ptr::null()),
        preemptions: Cell::default(),
        waiting: Cell::default(),
    });
    arch::with_scheduler(&*turns, || {
        let threads = (0..seats).map(|_| (0..shape.block_size()).map(|_| None).collect()).collect();
        let body: Box<dyn Fn()> = body;
        let mut scheduler = Scheduler {
            threads,
            turns: turns.clone(),
            view,
            body: body.into(),
            spare_stacks: Vec::new(),
            spare_shared: Vec::new(),
            next_block: 0,
        };
        for seat in 0..seats {
            scheduler.seat_next_block(seat);
        }
        scheduler.run_rounds().map(|()| IDLE_STACKS.keep(&mut scheduler.spare_stacks))
    })
}

impl Scheduler {
    fn run_rounds(&mut self) -> Result<()> {
        loop {
            let tasks = self.turns.queue.borrow().len();
            if tasks == 0 {
                return Ok(());
            }
            for _ in 0..tasks {
                let task = self.turns.queue.borrow_mut().pop_front();
                match task {
                    Some(Task::Resume { seat, thread }) => self.resume(seat, thread)?,
                    Some(Task::EndGathering { seat, warp }) => {
                        _ = self.turns.update(seat, |state| state.end_gathering(warp))
                    }
                    None => {}
                }
            }
            // What a thread waits for may need this core: the proxy, or another rank.
            if self.turns.waiting.take() {
                std::thread::yield_now();
            }
        }
    }

    fn seat_next_block(&mut self, seat: usize) {
        let shape = self.turns.shape;
        let ended = self.turns.seats.borrow_mut()[seat].take();
        self.spare_shared.extend(ended.map(|block| block.shared));
        if self.next_block == shape.block_count() {
            return;
        }
        // Not zeros, since a GPU gives none and a kernel must not come to rely on them.
        let fresh = || {
            (0..shape.shared_bytes.div_ceil(128)).map(|_| Line(Cell::new([0xa5; 128]))).collect()
        };
        let shared = self.spare_shared.pop().unwrap_or_else(fresh);
        let block = Block {
            coords: coords(self.next_block, shape.blocks),
            state: BlockState::new(shape.block_size()),
            shared,
        };
        self.turns.seats.borrow_mut()[seat] = Some(block);
        self.turns
            .queue
            .borrow_mut()
            .extend((0..shape.block_size()).map(|thread| Task::Resume { seat, thread }));
        self.next_block += 1;
    }

    fn new_thread(&mut self) -> Result<Thread> {
        let stack = self.spare_stacks.pop().map_or_else(|| IDLE_STACKS.take(), Ok);
        let stack = stack.map_err(SetupError::during(
            "mapping a kernel thread's stack (see `sysctl vm.max_map_count`)",
        ))?;
        let turns = self.turns.clone();
        let body = self.body.clone();
        Ok(Coroutine::with_stack(stack, move |yielder, ()| {
            turns.yielder.set(yielder);
            body();
        }))
    }

    fn resume(&mut self, seat: usize, thread: usize) -> Result<()> {
        let mut coroutine =
            self.threads[seat][thread].take().map_or_else(|| self.new_thread(), Ok)?;
        self.turns.switch_to(seat, thread);
        let outcome = catch_unwind(AssertUnwindSafe(|| coroutine.resume(())));
        self.turns.yielder.set(std::ptr::null());
        if let Err(panic) = &outcome {
            // SAFETY: promised to `run`.
            unsafe { raise_panic(&self.view, &**panic) };
        }
        if let Ok(CoroutineResult::Yield(())) = outcome {
            self.threads[seat][thread] = Some(coroutine);
        } else {
            self.spare_stacks.push(coroutine.into_stack());
            self.turns.update(seat, |state| state.exit(thread));
        }

        while let Some(stuck) = self.turns.with_block(seat, |block| block.state.take_stuck(thread))
        {
            self.turns.switch_to(seat, stuck.thread);
            // SAFETY: promised to `run`.
            unsafe { FaultRecord::raise_returned(self.view.record, self.view.state, stuck.fault) };
            self.threads[seat][stuck.thread] = None; // Dropping a coroutine unwinds it.
            self.turns.update(seat, |state| state.exit(stuck.thread));
        }
        if self.turns.with_block(seat, |block| block.state.has_ended()) {
            self.seat_next_block(seat);
        }
        Ok(())
    }
}
