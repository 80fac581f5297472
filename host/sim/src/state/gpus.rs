//! The simulated GPUs: their streams, from the host's launch to the end of its last block.

use super::block::{Block, LaunchInfo};
use super::scheduler::{BlockId, Scheduler, Task, ThreadId};
use super::timeline::TimelineRecorder;
use crate::memory::allocate;
use crate::race::{Actor, Level, MemoryLabel, RaceChecker, ThreadClock, VectorClock};
use crate::settings::RunSettings;
use gin_base::error::Result;
use gin_cpu::{Kernel, SHARED_MEMORY_FILL};
use gin_device::Kernel as _;
use gin_device::abi::SharedHeader;
use gin_device::observe::SourceLine;
use gin_host_kernel::host_operations;
use gin_proxy::{Allocation, Memory};
use slab::Slab;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::sync::{Arc, OnceLock};

/// One launch or graph replay that a host has put on a stream.
pub struct Submission {
    /// Those that have not started.
    pub kernels: VecDeque<Kernel>,
    /// The host's clock at the call.
    pub host_clock: ThreadClock,
    pub called_from: Option<SourceLine>,
    /// Set when its last kernel has ended, to all that happened before that.
    pub ended: Arc<OnceLock<VectorClock>>,
}

/// The barrier behind `grid_sync`, as far as happens-before goes. The kernel does the waiting itself.
#[derive(Default)]
struct GridBarrier {
    arrived_blocks: usize,
    /// All that the blocks which have arrived knew.
    collected: VectorClock,
    /// What had been collected when it last opened.
    released: VectorClock,
}

/// The kernel that a stream is running.
struct Launch {
    info: Rc<LaunchInfo>,
    started_at: u64,
    /// The index of the block that starts first. The rest follow in order, and wrap around.
    first_block: usize,
    started_blocks: usize,
    /// Those that have started and not ended.
    live_blocks: usize,
    has_faulted: bool,
    /// The memory behind each live block's shared memory, by the block's key.
    shared_in_use: BTreeMap<usize, Arc<Allocation>>,
    /// That of ended blocks. Later blocks use it again, and it is not freed before the launch ends.
    spare_shared: Vec<Arc<Allocation>>,
    /// All that its ended blocks knew.
    ended_blocks: VectorClock,
    grid_barrier: GridBarrier,
}

/// A stream, which runs its kernels one after another.
struct Stream {
    member: usize,
    actor: Actor,
    /// All that happens before its running kernel, or else before its next.
    clock: VectorClock,
    launch: Option<Launch>,
    submissions: VecDeque<Submission>,
    /// The race checker's time at the start of each kernel so far, and that kernel's name.
    history: Vec<(u64, &'static str)>,
}

/// The streams and running blocks of all processes.
pub struct Gpus {
    streams: Vec<Stream>,
    blocks: Slab<Block>,
    /// By process, how many streams it has opened.
    streams_opened: Vec<usize>,
    /// The most blocks of a launch that run at once.
    resident_blocks: usize,
}

impl Gpus {
    pub fn new(settings: &RunSettings) -> Self {
        Self {
            streams: Vec::new(),
            blocks: Slab::new(),
            streams_opened: vec![0; settings.ranks],
            resident_blocks: settings.resident_blocks,
        }
    }

    /// Returns the new stream's index.
    pub fn open_stream(&mut self, member: usize, process: usize) -> usize {
        let actor = Actor::stream(process, self.streams_opened[process]);
        self.streams_opened[process] += 1;
        self.streams.push(Stream {
            member,
            actor,
            clock: VectorClock::default(),
            launch: None,
            submissions: VecDeque::new(),
            history: Vec::new(),
        });
        self.streams.len() - 1
    }

    pub fn process_of(&self, stream: usize) -> usize {
        self.streams[stream].actor.process()
    }

    /// Queues work on a stream, which must then be advanced.
    pub fn submit(&mut self, stream: usize, submission: Submission) {
        self.streams[stream].submissions.push_back(submission);
    }

    /// Starts what can start on a stream, and ends what has ended.
    pub fn advance(
        &mut self,
        index: usize,
        scheduler: &mut Scheduler,
        mut checker: Option<&mut RaceChecker>,
        timeline: &mut TimelineRecorder,
    ) -> Result<()> {
        loop {
            let stream = &mut self.streams[index];
            let Some(launch) = &mut stream.launch else {
                if stream.submissions.is_empty() {
                    return Ok(());
                }
                stream.advance_submission(index, scheduler, checker.as_deref());
                continue;
            };
            let kernel = &launch.info.kernel;
            let has_room = launch.live_blocks < kernel.blocks_at_once().min(self.resident_blocks);
            if has_room && launch.started_blocks < kernel.shape.block_count() {
                let checker = checker.as_deref_mut();
                launch.start_block(&stream.clock, &mut self.blocks, scheduler, checker)?;
            } else if launch.live_blocks == 0 {
                timeline
                    .span(stream.actor, launch.started_at, || format!("kernel {}", kernel.name));
                stream.clock = std::mem::take(&mut launch.ended_blocks);
                stream.launch = None;
            } else {
                return Ok(());
            }
        }
    }

    /// Ends a process's submissions unfinished, which frees any other OS thread that waits for them.
    pub fn cancel_submissions(&mut self, process: usize) {
        for stream in self.streams.iter_mut().filter(|stream| stream.actor.process() == process) {
            for submission in stream.submissions.drain(..) {
                submission.ended.get_or_init(VectorClock::default);
            }
        }
    }

    /// The name of the kernel that a thread was running at the race checker's `time`. If its stream has run
    /// that kernel more than once, also which launch that was, from 1.
    pub fn kernel_at(&self, thread: Actor, time: u64) -> (&'static str, Option<usize>) {
        let stream = self.streams.iter().find(|stream| stream.actor == thread.group(Level::Stream));
        let history = stream.map_or(&[][..], |stream| &stream.history);
        let so_far = &history[..history.partition_point(|&(started, _)| started < time)];
        let kernel = so_far.last().map_or("", |&(_, name)| name);
        let launches =
            |list: &[(u64, &str)]| list.iter().filter(|&&(_, name)| name == kernel).count();
        (kernel, (launches(history) > 1).then(|| launches(so_far)))
    }
}

/// Running blocks.
impl Gpus {
    pub fn block(&self, id: BlockId) -> &Block {
        &self.blocks[id.key]
    }

    pub fn block_mut(&mut self, id: BlockId) -> &mut Block {
        &mut self.blocks[id.key]
    }

    pub fn blocks(&self) -> impl Iterator<Item = &Block> {
        self.blocks.iter().map(|(_, block)| block)
    }

    /// Whether the driver has seen a fault in this block's launch.
    pub fn has_faulted(&mut self, id: BlockId) -> &mut bool {
        &mut launch_of(&mut self.streams, &self.blocks[id.key]).has_faulted
    }

    /// A block has reached its grid's barrier. Returns whether it was the last.
    pub fn arrive_at_grid_barrier(&mut self, id: BlockId) -> bool {
        let block = &self.blocks[id.key];
        let barrier = &mut launch_of(&mut self.streams, block).grid_barrier;
        block.release(&mut barrier.collected);
        barrier.arrived_blocks += 1;
        let is_last = barrier.arrived_blocks == block.launch.kernel.shape.block_count();
        if is_last {
            barrier.arrived_blocks = 0;
            barrier.released = barrier.collected.clone();
        }
        is_last
    }

    /// A thread has found its grid's barrier open.
    pub fn leave_grid_barrier(&mut self, thread: ThreadId) {
        let block = &mut self.blocks[thread.block.key];
        let barrier = &launch_of(&mut self.streams, block).grid_barrier;
        block.threads[thread.index].clock.acquire(&barrier.released);
    }

    /// Removes a block whose threads have all exited. Returns its stream, which must then be advanced.
    pub fn end_block(&mut self, id: BlockId) -> usize {
        let block = self.blocks.remove(id.key);
        let launch = launch_of(&mut self.streams, &block);
        block.release(&mut launch.ended_blocks);
        launch.spare_shared.extend(launch.shared_in_use.remove(&id.key));
        launch.live_blocks -= 1;
        block.launch.stream
    }
}

fn launch_of<'a>(streams: &'a mut [Stream], block: &Block) -> &'a mut Launch {
    streams[block.launch.stream].launch.as_mut().expect("a block belongs to a running launch")
}

impl Stream {
    /// Starts the next kernel of its first submission, or ends that if it has no more. `index` is its own.
    fn advance_submission(
        &mut self,
        index: usize,
        scheduler: &mut Scheduler,
        checker: Option<&RaceChecker>,
    ) {
        let Some(submission) = self.submissions.front_mut() else { return };
        submission.host_clock.release(&mut self.clock);
        let Some(kernel) = submission.kernels.pop_front() else {
            submission.ended.get_or_init(|| self.clock.clone());
            self.submissions.pop_front();
            let process = self.actor.process();
            scheduler.wake(process, |task| task == Task::Host(process));
            return;
        };
        if let Some(checker) = checker {
            self.history.push((checker.time(), kernel.name));
        }
        let first_block = scheduler.bias.random.usize(..kernel.shape.block_count());
        let host_call = submission.called_from.filter(|_| kernel.name == host_operations::NAME);
        let info =
            LaunchInfo { kernel, stream: index, actor: self.actor, member: self.member, host_call };
        self.launch = Some(Launch {
            info: Rc::new(info),
            started_at: scheduler.now(),
            first_block,
            started_blocks: 0,
            live_blocks: 0,
            has_faulted: false,
            shared_in_use: BTreeMap::new(),
            spare_shared: Vec::new(),
            ended_blocks: self.clock.clone(),
            grid_barrier: GridBarrier::default(),
        });
    }
}

impl Launch {
    /// Starts its next block, whose threads know the events in `before`.
    fn start_block(
        &mut self,
        before: &VectorClock,
        blocks: &mut Slab<Block>,
        scheduler: &mut Scheduler,
        checker: Option<&mut RaceChecker>,
    ) -> Result<()> {
        let shape = self.info.kernel.shape;
        let id = BlockId {
            key: blocks.vacant_key(),
            process: self.info.actor.process(),
            index: (self.first_block + self.started_blocks) % shape.block_count(),
        };
        let shared_memory = self.new_shared_memory(id)?;
        if let Some(checker) = checker {
            let label = MemoryLabel { what: "shared memory", process: id.process, made_at: None };
            checker.track(&shared_memory, size_of::<SharedHeader>() as u64, label);
        }
        blocks.insert(Block::new(id, self.info.clone(), shared_memory, before));
        self.started_blocks += 1;
        self.live_blocks += 1;
        for index in 0..shape.block_size() {
            scheduler.schedule(Task::Thread(ThreadId { block: id, index }), 0);
        }
        Ok(())
    }

    /// Shared memory for a block. It is an allocation of its own even if its bytes have served an earlier
    /// block, so that the race checker does not compare the two blocks' accesses.
    fn new_shared_memory(&mut self, block: BlockId) -> Result<Arc<Allocation>> {
        let bytes = self.info.kernel.shape.shared_bytes;
        let memory = match self.spare_shared.pop() {
            Some(memory) => memory,
            None => Arc::new(allocate(bytes as u64)?),
        };
        memory.write_host(0, &vec![SHARED_MEMORY_FILL; bytes]);
        self.shared_in_use.insert(block.key, memory.clone());
        let address = memory.address();
        // SAFETY: these are the bytes of `memory`, which the new allocation keeps alive.
        Ok(Arc::new(unsafe {
            Allocation::new(address, address, bytes as u64, Memory::Host, memory)
        }))
    }
}
