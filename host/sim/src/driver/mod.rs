//! The event loop of one run. It is the only code that resumes a coroutine.

mod hosts;
mod stacks;
mod threads;

pub use hosts::HostBody;
pub use stacks::Stacks;

use crate::communicator::Engines;
use crate::finding::Finding;
use crate::injection::{InjectedFaultKind, StepCounts};
use crate::kernel::KernelHooks;
use crate::report::report_deadlock;
use crate::settings::RunSettings;
use crate::state::{Event, State, Task};
use crate::world::World;
use gin_base::error::Result;
use gin_device::arch::with_scheduler;
use gin_device::observe::with_observer;
use gin_proxy::Timeline;
use hosts::{HostPanic, HostRunner};
use threads::ThreadRunner;

/// How a run has ended. A closure that ended it by breaking has kept its own reason.
pub struct RunResult {
    pub finding: Option<Finding>,
    pub panic: Option<HostPanic>,
    /// By process.
    pub steps: Vec<StepCounts>,
    pub timeline: Option<Timeline>,
}

/// Runs `body` on every rank, under the settings' seed.
pub fn run(settings: RunSettings, stacks: &mut Stacks, body: HostBody) -> Result<RunResult> {
    World::with_new(settings, |world| {
        let engines = Engines::default();
        let hooks = KernelHooks { world: world.clone(), engines: engines.clone() };
        let mut driver = Driver {
            world,
            engines: &engines,
            hosts: HostRunner::new(world),
            threads: ThreadRunner::new(world, stacks),
        };
        with_scheduler(&hooks, || with_observer(&hooks, || driver.run(body)))?;
        let panic = driver.hosts.panic.take();
        drop(driver);

        let mut state = world.state();
        Ok(RunResult {
            finding: state.outcome.take_finding(panic.is_some()),
            panic,
            steps: state.injector.steps().to_vec(),
            timeline: state.timeline.take(),
        })
    })
}

/// The owner of a run's coroutines. Dropping it unwinds those that have not ended.
struct Driver<'a> {
    world: &'a World,
    engines: &'a Engines,
    hosts: HostRunner<'a>,
    threads: ThreadRunner<'a>,
}

impl<'a> Driver<'a> {
    fn run(&mut self, body: HostBody<'a>) -> Result<()> {
        let world = self.world;
        self.hosts.start_all(self.engines, body)?;
        loop {
            let Some(event) = next_event(&mut world.state()) else { return Ok(()) };
            match event {
                Event::Resume(Task::Host(process)) => self.hosts.resume(process)?,
                Event::Resume(Task::Thread(thread)) => self.threads.resume(thread)?,
                Event::Engine { member, context } => self.engines.step(world, member, context),
                Event::Wire(step) => world.state().take_wire_step(step),
                Event::Gossip { to, origin, gossip } => {
                    world.state().deliver_gossip(to, origin, *gossip);
                }
                Event::Inject { kind, process } => {
                    world.state().inject(kind, process);
                    if kind == InjectedFaultKind::Kill {
                        self.unwind_process(process);
                    }
                }
            }
        }
    }

    /// Unwinds a process's kernel threads, and then its host, which owns their memory. No task counts as
    /// running meanwhile, so each call that would wait fails.
    fn unwind_process(&mut self, process: usize) {
        self.threads.unwind_process(process);
        self.world.state().gpus.cancel_submissions(process);
        self.hosts.unwind(process);
    }
}

impl Drop for Driver<'_> {
    fn drop(&mut self) {
        self.world.state().outcome.has_ended = true;
        let processes = self.world.state().hosts.len();
        for process in 0..processes {
            self.unwind_process(process);
        }
        self.hosts.drop_communicators();
        self.engines.stop_all();
    }
}

/// The next event, or `None` once the run has ended. Rings alarms and finds deadlocks on the way.
fn next_event(state: &mut State) -> Option<Event> {
    while !state.outcome.has_ended {
        let reports_hangs = state.outcome.reports_hangs;
        if reports_hangs && state.scheduler.time_without_progress() > state.settings.timeout_ns() {
            report_deadlock(state); // Only polling loops are left.
            break;
        }
        if let Some(event) = state.scheduler.next_event() {
            return Some(event);
        }
        match state.scheduler.next_alarm() {
            // A `Monitor` can abort any rank, and tells the simulator nothing. So everyone gets another
            // look before a timeout.
            Some((_, alarm)) if alarm.means_hang && !state.scheduler.has_woken_all => {
                state.scheduler.has_woken_all = true;
                for process in 0..state.hosts.len() {
                    state.poll_handlers(process);
                    state.scheduler.wake(process, |_| true);
                }
            }
            Some((_, alarm)) if alarm.means_hang && reports_hangs => report_deadlock(state),
            Some((task, alarm)) => state.scheduler.ring_alarm(task, alarm),
            None if all_hosts_have_ended(state) => break,
            None => report_deadlock(state),
        }
    }
    None
}

fn all_hosts_have_ended(state: &State) -> bool {
    let mut hosts = state.hosts.iter().enumerate();
    hosts.all(|(process, host)| host.has_returned || state.injector.is_dead(process))
}
