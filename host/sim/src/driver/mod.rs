//! Runs one seed: it owns the coroutines, and takes the events in their order.

pub mod stacks;

use crate::communicator::connect::connect;
use crate::driver::stacks::{PooledStack, Stacks};
use crate::finding::Finding;
use crate::injection::Steps;
use crate::race::Actor;
use crate::settings::RunSettings;
use crate::state::timeline::place;
use crate::state::{Event, HostWait, Task};
use crate::world::World;
use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult};
use gin_base::error::Result;
use gin_cpu::{Stuck, coords, note_panic_places, raise_panic};
use gin_device::FaultKind;
use gin_device::abi::FaultRecord;
use gin_device::arch::{Position, with_scheduler};
use gin_device::observe::with_observer;
use gin_host::Communicator;
use gin_host::internals::error_of_record;
use gin_proxy::{SetupError, Timeline};
use std::any::Any;
use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use tracing::subscriber::{NoSubscriber, with_default};

/// As much as a main thread has. Only the pages that are touched cost memory.
const HOST_STACK_BYTES: usize = 8 << 20;

/// A rank's closure. It breaks to end the run.
pub type Body<'a> = &'a dyn Fn(&Communicator) -> ControlFlow<()>;

/// How a run ended, unless a closure broke.
pub struct RunResult {
    pub finding: Option<Finding>,
    /// A rank, and its host's panic.
    pub panic: Option<(usize, Box<dyn Any + Send>)>,
    pub steps: Vec<Steps>,
    pub timeline: Option<Timeline>,
}

type Host = Coroutine<(), (), Result<(ControlFlow<()>, Option<Communicator>)>>;

type Thread = Coroutine<(), (), (), PooledStack>;

struct Driver<'a> {
    world: &'a Rc<World>,
    stacks: &'a mut Stacks,
    /// By process, with the time since which each has been suspended.
    hosts: Vec<Option<(Host, u64)>>,
    /// By block and thread, with their stacks' numbers. A thread gets one at its first turn.
    threads: Vec<Vec<Option<(Thread, usize)>>>,
    /// Each outlives every rank's work, since a peer may still be using its windows.
    communicators: Vec<Communicator>,
    panic: Option<(usize, Box<dyn Any + Send>)>,
}

pub fn run(plan: RunSettings, stacks: &mut Stacks, body: Body) -> Result<RunResult> {
    note_panic_places();
    World::with_new(plan, |world| {
        let mut driver = Driver {
            world,
            stacks,
            hosts: Vec::new(),
            threads: Vec::new(),
            communicators: Vec::new(),
            panic: None,
        };
        let ran = with_scheduler(&**world, || with_observer(&**world, || driver.run(body)));
        let panic = driver.panic.take();
        drop(driver);
        let mut state = world.state();
        ran.map(|()| RunResult {
            finding: state.finding.take(),
            panic,
            steps: state.processes.iter().map(|process| process.steps).collect(),
            timeline: state.recorder.take().map(|recorder| recorder.timeline),
        })
    })
}

impl Driver<'_> {
    fn run(&mut self, body: Body) -> Result<()> {
        let world = self.world;
        let ranks = self.world.state().plan.ranks;
        world.state().found_group((0..ranks).collect())?;
        for rank in 0..ranks {
            let stack = DefaultStack::new(HOST_STACK_BYTES)
                .map_err(SetupError::during("mapping a host's stack"))?;
            // SAFETY: the driver's drop unwinds it, before `body` and the world are gone.
            let host = unsafe {
                Coroutine::with_stack_unchecked(stack, move |yielder, ()| {
                    world.yielder.set(yielder);
                    let comm = connect(world, rank, (0..ranks).collect())?;
                    let flow = body(&comm);
                    // After a failure, a rank that gives up goes, which ends the waits for it.
                    let is_kept = !world.state().has_struck;
                    Ok((flow, is_kept.then_some(comm)))
                })
            };
            self.hosts.push(Some((host, 0)));
            world.state().schedule(Task::Host(rank), 0);
        }
        while let Some(event) = self.next_event() {
            match event {
                Event::Resume(Task::Host(process)) => self.resume_host(process)?,
                Event::Resume(Task::Thread(block, thread)) => self.resume_thread(block, thread)?,
                Event::Engine(member, context) => world.step_engine(member, context),
                Event::Wire(step) => world.state().take_wire_step(*step),
                Event::Gossip(member, message) => {
                    let (origin, gossip) = *message;
                    world.state().deliver_gossip(member, origin, gossip);
                }
                Event::Strike(blow, process) => {
                    world.state().strike(blow, process);
                    if world.state().processes[process].is_dead {
                        self.bury(process);
                    }
                }
            }
        }
        Ok(())
    }

    fn next_event(&mut self) -> Option<Event> {
        let state = &mut *self.world.state();
        while !state.has_ended {
            let alarm = state.next_alarm();
            if state.reports_hangs && state.now() - state.progressed_at > state.plan.timeout_ns() {
                state.report_standstill();
            } else if let Some(event) =
                state.agenda.next_by(alarm.map_or(u64::MAX, |(_, alarm)| alarm.time))
            {
                return Some(event);
            } else if alarm.is_some_and(|(_, alarm)| alarm.is_last_resort)
                && !std::mem::replace(&mut state.is_swept, true)
            {
                // A monitor can abort any rank, and tells the simulator nothing.
                for process in 0..state.processes.len() {
                    state.poll_handlers(process);
                    state.wake(process, |_| true);
                }
            } else {
                match alarm {
                    None if state
                        .processes
                        .iter()
                        .all(|process| process.has_returned || process.is_dead) =>
                    {
                        return None;
                    }
                    Some((task, alarm)) if !(alarm.is_last_resort && state.reports_hangs) => {
                        state.agenda.skip_to(alarm.time);
                        state.wake(state.process_of(task), |sleeper| sleeper == task);
                    }
                    _ => state.report_standstill(),
                }
            }
        }
        None
    }

    fn resume_host(&mut self, process: usize) -> Result<()> {
        let world = self.world;
        let Some((host, since)) = &mut self.hosts[process] else { return Ok(()) };
        let (wait, at) = {
            let host = &world.state().processes[process];
            (host.host_wait, host.called_from)
        };
        if let Some(wait) = wait {
            let what = match wait {
                HostWait::Launch => "a launch",
                HostWait::Operations => "its operations",
                HostWait::Collective(_) | HostWait::Shrink(_) => "the other hosts",
            };
            world.state().record_span(Actor::host(process), *since, || {
                format!("waiting for {what}{}", place(at))
            });
        }
        world.running.set(Some(Task::Host(process)));
        let outcome = catch_unwind(AssertUnwindSafe(|| host.resume(())));
        world.running.set(None);
        *since = world.state().now();
        if !matches!(outcome, Ok(CoroutineResult::Yield(()))) {
            self.hosts[process] = None;
            world.state().processes[process].has_returned = true;
        }
        let mut state = world.state();
        match outcome {
            Ok(CoroutineResult::Yield(())) => {}
            Ok(CoroutineResult::Return(returned)) => {
                let (flow, comm) = returned?;
                self.communicators.extend(comm);
                state.has_ended |= flow.is_break();
            }
            Err(panic) => (self.panic, state.has_ended) = (Some((process, panic)), true),
        }
        // It may have aborted, or acknowledged a failure.
        state.poll_handlers(process);
        state.wake(process, |task| task != Task::Host(process));
        Ok(())
    }

    fn resume_thread(&mut self, key: usize, index: usize) -> Result<()> {
        let world = self.world;
        let (view, process) = {
            let mut state = world.state();
            let block = &state.blocks[key];
            let process = block.process;
            let position = block.position;
            if state.processes[process].is_dead {
                return Ok(());
            }
            world.position.set(Position { thread: coords(index, position.block_dims), ..position });
            self.threads.resize_with(self.threads.len().max(key + 1), Vec::new);
            let size = self.threads[key].len().max(block.threads.len());
            self.threads[key].resize_with(size, || None);
            let kernel = &state.launch_of(key).kernel;
            if self.threads[key][index].is_none() {
                let stack = self.stacks.take()?;
                let body = kernel.body.clone();
                let world = world.clone();
                let number = stack.number;
                let coroutine = Coroutine::with_stack(stack, move |yielder, ()| {
                    world.yielder.set(yielder);
                    body();
                });
                self.threads[key][index] = Some((coroutine, number));
            }
            (kernel.view, process)
        };
        let Some((coroutine, stack)) = &mut self.threads[key][index] else { return Ok(()) };
        self.stacks.guard(*stack)?;
        world.running.set(Some(Task::Thread(key, index)));
        let outcome = catch_unwind(AssertUnwindSafe(|| coroutine.resume(())));
        world.running.set(None);
        if let Err(panic) = &outcome {
            // SAFETY: the launch has not ended.
            unsafe { raise_panic(&view, &**panic) };
        }
        if !matches!(outcome, Ok(CoroutineResult::Yield(()))) {
            self.unwind_thread(key, index);
            world.state().exit_thread(key, index);
        }
        while !world.state().has_ended {
            let Some(stuck) = world.state().blocks[key].state.take_stuck(index) else { break };
            self.end_stuck_thread(key, stuck);
        }
        let mut state = world.state();
        // SAFETY: the launch has not ended.
        let has_faulted = unsafe { &*view.state }.faulted.load(gin_device::Scope::Device) != 0;
        if has_faulted && !std::mem::replace(&mut state.launch_of(key).has_faulted, true) {
            // SAFETY: as above, and no thread is running.
            let record = unsafe { &*view.record };
            let kernel = state.launch_of(key).kernel.name;
            state.first_fault =
                state.first_fault.take().or_else(|| error_of_record(process, kernel, record, None));
            // The fault poller returns a fault when it sees it for the second time.
            for _ in 0..2 {
                state.poll_handlers(process);
            }
            state.touch(process);
        }
        if !state.has_ended && state.blocks[key].state.has_ended() {
            state.end_block(key);
        }
        Ok(())
    }

    /// Reports a divergence as a finding, or else ends the thread with its fault as the CPU backend does.
    fn end_stuck_thread(&mut self, key: usize, Stuck { thread, other, fault }: Stuck) {
        let mut state = self.world.state();
        let is_finding = state.reports_hangs && fault.kind() == FaultKind::Divergence;
        if is_finding && !state.launch_of(key).has_faulted {
            return state.report_meeting(key, [other, thread]);
        }
        let position = state.blocks[key].position;
        let view = state.launch_of(key).kernel.view;
        drop(state);
        self.world
            .position
            .set(Position { thread: coords(thread, position.block_dims), ..position });
        // SAFETY: the launch has not ended.
        unsafe { FaultRecord::raise_returned(view.record, view.state, fault) };
        self.unwind_thread(key, thread);
        self.world.state().exit_thread(key, thread);
    }

    fn unwind_thread(&mut self, key: usize, index: usize) {
        let Some((mut coroutine, stack)) = self.threads[key][index].take() else { return };
        if self.stacks.guard(stack).is_err() {
            return std::mem::forget(coroutine); // Nothing may run on that stack.
        }
        coroutine.force_unwind();
        self.stacks.give_back(coroutine.into_stack());
    }

    /// Unwinds all of a process. No task is running meanwhile, so each call that would wait fails.
    fn bury(&mut self, process: usize) {
        let blocks = Vec::from_iter(
            self.world
                .state()
                .blocks
                .iter()
                .filter(|(_, block)| block.process == process)
                .map(|(key, _)| key),
        );
        for key in blocks {
            let size = self.world.state().blocks[key].threads.len();
            for index in 0..self.threads.get(key).map_or(0, Vec::len).min(size) {
                self.world.state().end_wait(key, index);
                self.unwind_thread(key, index);
            }
        }
        self.world.state().cancel_launches(process);
        // What is dropped would log that it was cut short.
        with_default(NoSubscriber::new(), || {
            drop(self.hosts.get_mut(process).and_then(Option::take))
        });
    }
}

impl Drop for Driver<'_> {
    fn drop(&mut self) {
        self.world.state().has_ended = true;
        let processes = self.world.state().processes.len();
        for process in 0..processes {
            self.bury(process);
        }
        with_default(NoSubscriber::new(), || self.communicators.clear());
    }
}
