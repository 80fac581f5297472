//! Launches, from the host's call to their last block's end.

use crate::race::{Actor, ThreadClock, VectorClock};
use crate::state::{HostWait, State, Task};
use crate::world::{World, WorldId};
use gin_base::backend::Running;
use gin_base::error::Result;
use gin_cpu::{INDEPENDENT_THREADS, Kernel, Runner};
use gin_device::Kernel as _;
use gin_device::observe::{Flush, Line};
use gin_host_kernel::host_operations;
use gin_proxy::Allocation;
use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

/// The kernels of one launch or replay that have not started.
struct Job {
    kernels: VecDeque<Kernel>,
    host: ThreadClock,
    called_from: Option<Line>,
    outcome: Arc<SimRunning>,
}

/// The kernel that a stream is running.
pub struct Launch {
    pub kernel: Kernel,
    /// For the kernel behind the host's operations, whose own lines would tell a user nothing.
    pub stands_for: Option<Line>,
    pub has_faulted: bool,
    /// Of ended blocks. It is used again, and never freed before the launch ends.
    pub spare_shared: Vec<Arc<Allocation>>,
    /// All that its ended blocks knew.
    pub ending: VectorClock,
    pub grid_barrier: GridBarrier,
    pub live_blocks: usize,
    started_at: u64,
    started_blocks: usize,
    /// The block that starts first.
    rotation: usize,
}

#[derive(Default)]
pub struct GridBarrier {
    pub arrived: usize,
    pub gathered: VectorClock,
    /// What was gathered when it last opened.
    pub opened: VectorClock,
}

pub struct Stream {
    pub member: usize,
    pub process: usize,
    pub agent: Actor,
    /// What happened before its running kernel, or else its next.
    pub clock: VectorClock,
    pub launch: Option<Launch>,
    /// Its kernels' names, each with the checker's time at its start.
    pub history: Vec<(u64, &'static str)>,
    jobs: VecDeque<Job>,
}

pub struct SimRunner {
    pub world: WorldId,
    pub stream: usize,
}

struct SimRunning {
    world: WorldId,
    member: usize,
    /// All that happened before its end.
    ended: OnceLock<VectorClock>,
}

impl Runner for SimRunner {
    unsafe fn start(&self, kernels: Vec<Kernel>) -> Result<Arc<dyn Running>> {
        let world = self.world.get()?;
        let process = world.host()?;
        let state = &mut *world.state();
        let stream = &mut state.streams[self.stream];
        let host = &state.processes[process];
        let outcome = Arc::new(SimRunning {
            world: self.world,
            member: stream.member,
            ended: OnceLock::new(),
        });
        let job = Job {
            kernels: kernels.into(),
            host: host.view.clone(),
            called_from: host.called_from,
            outcome: outcome.clone(),
        };
        stream.jobs.push_back(job);
        state.make_progress();
        state.advance_stream(self.stream);
        Ok(outcome)
    }
}

impl SimRunning {
    /// Whether it has ended, which the host then knows.
    fn is_known_to_have_ended(&self, world: &World, process: usize) -> bool {
        self.ended
            .get()
            .inspect(|clock| world.state().processes[process].view.acquire(clock))
            .is_some()
    }
}

impl Running for SimRunning {
    fn is_finished(&self) -> bool {
        let poll = |world: &World| {
            let delay = world.state().poll_delay();
            world
                .host_pauses(delay)
                .and(world.host())
                .map(|process| self.is_known_to_have_ended(world, process))
        };
        self.world.get().and_then(|world| poll(&world)).unwrap_or(self.ended.get().is_some())
    }

    fn wait(&self) -> Result<()> {
        let Ok(world) = self.world.get() else {
            // The kernel's memory must outlive it, and only its own thread can run it.
            self.ended.wait();
            return Ok(());
        };
        let process = world.host()?;
        world.host_waits(HostWait::Launch, u64::MAX, |_| {
            self.is_known_to_have_ended(&world, process).then_some(Ok(()))
        })?;
        // The host goes on to wait for the operations, as a flush of every context would.
        let state = &mut *world.state();
        if let Some(checker) = &mut state.checker {
            let flush = Flush {
                first: 0,
                end: u32::MAX,
                peer: None,
                is_quiet: false,
                started: checker.moment(),
            };
            checker.flush(&mut state.processes[process].view, self.member, flush);
        }
        Ok(())
    }
}

impl State {
    pub fn open_stream(&mut self, member: usize) -> usize {
        let process = self.members[member].process;
        let agent = Actor::stream(process, self.processes[process].streams);
        self.processes[process].streams += 1;
        let history = Vec::new();
        let jobs = VecDeque::new();
        self.streams.push(Stream {
            member,
            process,
            agent,
            clock: VectorClock::default(),
            launch: None,
            history,
            jobs,
        });
        self.streams.len() - 1
    }

    /// Starts what can start, and ends what has ended.
    pub fn advance_stream(&mut self, index: usize) {
        loop {
            let stream = &mut self.streams[index];
            let Some(launch) = &mut stream.launch else {
                if self.start_next_kernel(index) {
                    continue;
                }
                return;
            };
            let shape = launch.kernel.shape;
            let count = launch.kernel.shape.block_count();
            let at_once =
                if shape.resident { count } else { INDEPENDENT_THREADS / shape.block_size() };
            if launch.started_blocks < count
                && launch.live_blocks < at_once.min(self.plan.resident_blocks)
            {
                let block = (launch.rotation + launch.started_blocks) % count;
                (launch.started_blocks, launch.live_blocks) =
                    (launch.started_blocks + 1, launch.live_blocks + 1);
                self.start_block(index, block);
            } else if launch.live_blocks == 0 {
                let agent = stream.agent;
                let since = launch.started_at;
                let name = launch.kernel.name;
                stream.clock = std::mem::take(&mut launch.ending);
                stream.launch = None;
                self.record_span(agent, since, || format!("kernel {name}"));
            } else {
                return;
            }
        }
    }

    /// Returns whether there was anything to do.
    fn start_next_kernel(&mut self, index: usize) -> bool {
        let stream = &mut self.streams[index];
        let Some(job) = stream.jobs.front_mut() else { return false };
        job.host.release(&mut stream.clock);
        let Some(kernel) = job.kernels.pop_front() else {
            job.outcome.ended.get_or_init(|| stream.clock.clone());
            stream.jobs.pop_front();
            let process = stream.process;
            self.wake(process, |task| task == Task::Host(process));
            return true;
        };
        stream
            .history
            .extend(self.checker.as_ref().map(|checker| (checker.moment().0, kernel.name)));
        stream.launch = Some(Launch {
            stands_for: job.called_from.filter(|_| kernel.name == host_operations::NAME),
            has_faulted: false,
            spare_shared: Vec::new(),
            ending: stream.clock.clone(),
            grid_barrier: GridBarrier::default(),
            live_blocks: 0,
            started_at: self.agenda.now(),
            started_blocks: 0,
            rotation: self.whims.random.usize(..kernel.shape.block_count()),
            kernel,
        });
        true
    }

    /// Lets go of whoever waits for a process's launches on another OS thread. They never run again.
    pub fn cancel_launches(&mut self, process: usize) {
        let streams = self.streams.iter_mut().filter(|stream| stream.process == process);
        streams
            .flat_map(|stream| stream.jobs.drain(..))
            .for_each(|job| _ = job.outcome.ended.get_or_init(VectorClock::default));
    }
}
