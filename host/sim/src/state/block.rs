//! Running blocks: their threads, and the barriers at which those learn of each other's accesses.

use crate::finding::FindingKind;
use crate::memory::allocate;
use crate::race::{BarrierClock, Label, SignalUpdate, ThreadClock};
use crate::state::gpus::Launch;
use crate::state::timeline::ArrowStart;
use crate::state::{Post, State, Task};
use gin_cpu::{BlockState, coords};
use gin_device::Fault;
use gin_device::abi::SharedHeader;
use gin_device::arch::{GroupCall, Position, WARP};
use gin_device::observe::Line;
use gin_proxy::{Allocation, Memory};
use std::rc::Rc;
use std::sync::Arc;

/// A group's level in a `ThreadClock`.
pub const WARP_LEVEL: usize = 1;
pub const BLOCK_LEVEL: usize = 2;

#[derive(Clone, Copy)]
pub struct Wait {
    /// What its timeout would be.
    pub fault: Fault,
    pub is_barrier: bool,
    pub at: Line,
    pub since: u64,
}

/// What is left to hand on of a thread's latest operation.
#[derive(Default)]
pub struct Issued {
    /// A process.
    pub peer: usize,
    pub update: Option<Rc<SignalUpdate>>,
    pub origin: Option<ArrowStart>,
}

pub struct Thread {
    pub view: ThreadClock,
    /// Its view at its last fence.
    pub fenced: Option<ThreadClock>,
    pub has_exited: bool,
    pub wait: Option<Wait>,
    /// Its latest call that a loop of its own might poll with.
    pub polled_at: Option<Line>,
    /// The address and value of its latest atomic write.
    pub wrote: (u64, u64),
    /// The address of its latest access, and how often in a row it has loaded that again.
    pub loaded: (u64, u64),
    pub acts_for: Option<Line>,
    pub issued: Issued,
    /// While it holds a ticket.
    pub post: Option<Post>,
    /// By level, its latest group call.
    pub calls: [Option<Line>; 3],
    /// While it waits for its warp or block: that level, or 0 if no accesses are ordered.
    pub joins: Option<usize>,
}

/// A warp's or the block's barrier.
#[derive(Default)]
struct Barrier {
    gathering: BarrierClock,
}

pub struct Block {
    pub stream: usize,
    pub process: usize,
    /// In its grid.
    pub index: usize,
    pub position: Position,
    pub state: BlockState,
    pub threads: Vec<Thread>,
    /// Its owner is the memory itself, which outlives the block.
    pub shared: Arc<Allocation>,
    memory: Arc<Allocation>,
    /// The block's, and then each warp's.
    barriers: Vec<Barrier>,
}

fn barrier_of(thread: usize, level: usize) -> usize {
    if level == BLOCK_LEVEL { 0 } else { 1 + thread / WARP as usize }
}

impl Block {
    pub fn gathering(&self) -> &BarrierClock {
        &self.barriers[0].gathering
    }
}

impl State {
    pub fn launch_of(&mut self, block: usize) -> &mut Launch {
        self.streams[self.blocks[block].stream]
            .launch
            .as_mut()
            .expect("a block belongs to a running launch")
    }

    pub fn start_block(&mut self, stream_index: usize, index: usize) {
        let stream = &mut self.streams[stream_index];
        let Some(launch) = &mut stream.launch else { return };
        let shape = launch.kernel.shape;
        let process = stream.process;
        let memory = launch
            .spare_shared
            .pop()
            .map_or_else(|| allocate(shape.shared_bytes as u64).map(Arc::new), Ok);
        let memory = match memory {
            Ok(memory) => memory,
            Err(error) => return self.report_error(process, &error),
        };
        // Not zeros, since a GPU gives none.
        memory.write_host(0, &vec![0xa5; shape.shared_bytes]);
        let address = memory.address();
        let bytes = memory.bytes();
        // SAFETY: the same memory, which it keeps.
        let shared = Arc::new(unsafe {
            Allocation::new(address, address, bytes, Memory::Host, memory.clone())
        });
        let label = Label { what: "shared memory", process, made_at: None };
        if let Some(checker) = &mut self.checker {
            checker.watch(&shared, size_of::<SharedHeader>() as u64, label);
        }
        let thread = |thread| Thread {
            view: ThreadClock::new(stream.agent.thread(index, thread), stream.clock.clone()),
            fenced: None,
            has_exited: false,
            wait: None,
            polled_at: None,
            wrote: (0, 0),
            loaded: (0, 0),
            acts_for: None,
            issued: Issued::default(),
            post: None,
            calls: [None; 3],
            joins: None,
        };
        let size = shape.block_size();
        let key = self.blocks.insert(Block {
            stream: stream_index,
            process,
            index,
            position: Position {
                thread: [0; 3],
                block_dims: shape.threads,
                block: coords(index, shape.blocks),
                grid_dims: shape.blocks,
            },
            state: BlockState::new(size),
            threads: (0..size).map(thread).collect(),
            shared,
            memory,
            barriers: (0..=size.div_ceil(WARP as usize)).map(|_| Barrier::default()).collect(),
        });
        for thread in 0..size {
            self.schedule(Task::Thread(key, thread), 0);
        }
    }

    /// Returns false if the thread's group is in another call, or gave other arguments.
    pub fn begin_group_call(&mut self, key: usize, index: usize, call: &GroupCall) -> bool {
        let Block { threads, state, .. } = &mut self.blocks[key];
        let level = match (call.is_of_block(), call.is_shuffle()) {
            (true, _) => BLOCK_LEVEL,
            (false, false) => WARP_LEVEL,
            (false, true) => 0,
        };
        threads[index].calls[level] = Some(call.line());
        // A warp of one lane has no meetings.
        let is_alone = level != BLOCK_LEVEL
            && index + 1 == threads.len()
            && index.is_multiple_of(WARP as usize);
        if is_alone || state.begin(index, call) {
            return true;
        }
        threads[index].joins = Some(level);
        false
    }

    /// Brings a thread to a barrier of its warp or block, or with `level` 0 to a shuffle or a vote.
    pub fn arrive(
        &mut self,
        key: usize,
        index: usize,
        level: usize,
        call: impl FnOnce(&mut BlockState),
    ) {
        let Block { threads, barriers, .. } = &mut self.blocks[key];
        let thread = &mut threads[index];
        thread.joins = Some(level);
        if level != 0 {
            barriers[barrier_of(index, level)].gathering.arrive(&thread.view);
        }
        self.update_block(key, call);
    }

    /// Changes a block's state, and gives turns to the threads that this wakes.
    fn update_block(&mut self, key: usize, change: impl FnOnce(&mut BlockState)) {
        let Block { threads, barriers, state, .. } = &mut self.blocks[key];
        change(state);
        let mut woken = std::mem::take(&mut state.woken);
        for &index in &woken {
            if let Some(level @ 1..) = threads[index].joins.take() {
                let barrier = &mut barriers[barrier_of(index, level)];
                barrier.gathering.dismiss(&mut threads[index].view, level);
            }
        }
        self.schedule_threads(key, &mut woken);
        woken.clear();
        self.blocks[key].state.woken = woken;
    }

    /// A thread that has exited counts as arrived, with all that it did.
    pub fn exit_thread(&mut self, key: usize, index: usize) {
        let Block { threads, barriers, .. } = &mut self.blocks[key];
        threads[index].has_exited = true;
        for level in [WARP_LEVEL, BLOCK_LEVEL] {
            barriers[barrier_of(index, level)].gathering.arrive(&threads[index].view);
        }
        self.make_progress();
        self.update_block(key, |state| state.exit(index));
    }

    pub fn end_block(&mut self, key: usize) {
        let Block { stream: index, memory, barriers, threads, .. } = self.blocks.remove(key);
        let stream = &mut self.streams[index];
        if let Some(launch) = &mut stream.launch {
            // Those that were cut short have not brought their views yet.
            for thread in threads.iter().filter(|thread| !thread.has_exited) {
                thread.view.release(&mut launch.ending);
            }
            // No one sees this before all the other blocks have ended too.
            barriers[0].gathering.release(stream.agent, &mut launch.ending);
            launch.spare_shared.push(memory);
            launch.live_blocks -= 1;
        }
        self.advance_stream(index);
    }

    /// Two threads of a block wait for each other in different calls.
    pub fn report_meeting(&mut self, key: usize, threads: [usize; 2]) {
        let party = |index: usize| {
            let thread = &self.blocks[key].threads[index];
            let level = thread.joins.unwrap_or(0);
            let deed = [
                "is in a shuffle or vote of its warp",
                "is in a call of its warp",
                "is in a call of its block",
            ][level];
            self.party(thread.view.agent, u64::MAX, thread.calls[level], deed.into())
        };
        let parties = threads.map(party).into();
        self.report(self.finding(
            FindingKind::PartialBarrier,
            "these threads wait for each other in different calls".into(),
            parties,
        ));
    }
}
