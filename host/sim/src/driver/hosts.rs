//! The coroutines that run the test's closure, one for each rank.

use crate::communicator::{Engines, connect};
use crate::race::Actor;
use crate::state::{HostWait, Task, source_suffix};
use crate::world::World;
use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult};
use gin_base::error::Result;
use gin_host::Communicator;
use gin_proxy::SetupError;
use std::any::Any;
use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use tracing::subscriber::{NoSubscriber, with_default};

/// As much stack as a main thread has. Only the pages that are touched cost memory.
const HOST_STACK_BYTES: usize = 8 << 20;

/// What each rank's host runs. It breaks to end the whole run.
pub type HostBody<'a> = &'a dyn Fn(&Communicator) -> ControlFlow<()>;

/// A rank, and the payload of its host's panic.
pub type HostPanic = (usize, Box<dyn Any + Send>);

/// What a host's coroutine returns.
struct HostExit {
    flow: ControlFlow<()>,
    /// Its communicator, unless it has dropped that.
    communicator: Option<Communicator>,
}

/// A host that has not ended.
struct SuspendedHost {
    coroutine: Coroutine<(), (), Result<HostExit>>,
    /// The end of its last turn.
    since: u64,
}

/// Gives the hosts their turns.
pub struct HostRunner<'a> {
    world: &'a World,
    /// By process.
    hosts: Vec<Option<SuspendedHost>>,
    /// Those of hosts that have returned. Each outlives every rank's work, since a peer may still be using
    /// its windows.
    communicators: Vec<Communicator>,
    pub panic: Option<HostPanic>,
}

impl<'a> HostRunner<'a> {
    pub fn new(world: &'a World) -> Self {
        Self { world, hosts: Vec::new(), communicators: Vec::new(), panic: None }
    }

    /// Makes the job's first communicator, and for each rank a host that connects to it and runs `body`.
    pub fn start_all(&mut self, engines: &'a Engines, body: HostBody<'a>) -> Result<()> {
        let world = self.world;
        let ranks = world.state().settings.ranks;
        world.state().add_communicator((0..ranks).collect())?;
        for rank in 0..ranks {
            let host = move || {
                let communicator = connect(world, engines, rank, (0..ranks).collect())?;
                let flow = body(&communicator);
                // After a failure, a rank that gives up leaves, which ends the others' waits for it.
                let stays = !world.state().injector.has_injected();
                Ok(HostExit { flow, communicator: stays.then_some(communicator) })
            };
            let stack = DefaultStack::new(HOST_STACK_BYTES)
                .map_err(SetupError::during("mapping a host's stack"))?;
            // SAFETY: the coroutine borrows only what lives for `'a`, and the driver unwinds it before that ends.
            let coroutine = unsafe {
                Coroutine::with_stack_unchecked(stack, move |yielder, ()| {
                    world.suspender.enter(yielder, host)
                })
            };
            self.hosts.push(Some(SuspendedHost { coroutine, since: 0 }));
            world.state().scheduler.schedule(Task::Host(rank), 0);
        }
        Ok(())
    }

    /// Gives a host one turn, unless it has been killed.
    pub fn resume(&mut self, process: usize) -> Result<()> {
        let world = self.world;
        let Some(host) = &mut self.hosts[process] else { return Ok(()) };
        record_wait(world, process, host.since);
        world.running.set(Some(Task::Host(process)));
        let turn = catch_unwind(AssertUnwindSafe(|| host.coroutine.resume(())));
        world.running.set(None);
        host.since = world.now();

        match turn {
            Ok(CoroutineResult::Yield(())) => {}
            Ok(CoroutineResult::Return(exit)) => {
                self.remove(process);
                let HostExit { flow, communicator } = exit?;
                self.communicators.extend(communicator);
                world.state().outcome.has_ended |= flow.is_break();
            }
            Err(payload) => {
                self.remove(process);
                self.panic = Some((process, payload));
                world.state().outcome.has_ended = true;
            }
        }
        // The host may have aborted, or acknowledged a failure, which its kernels and its peers must see.
        let mut state = world.state();
        state.poll_handlers(process);
        state.scheduler.wake(process, |task| task != Task::Host(process));
        Ok(())
    }

    /// Frees the stack of a host whose coroutine has ended.
    fn remove(&mut self, process: usize) {
        self.hosts[process] = None;
        self.world.state().hosts[process].has_returned = true;
    }

    /// Unwinds a host, if it has not ended.
    pub fn unwind(&mut self, process: usize) {
        drop_silently(self.hosts.get_mut(process).and_then(Option::take));
    }

    /// Drops the communicators of the hosts that have returned.
    pub fn drop_communicators(&mut self) {
        drop_silently(std::mem::take(&mut self.communicators));
    }
}

/// Puts the sleep from which a host is waking, if it has slept, on the timeline.
fn record_wait(world: &World, process: usize, since: u64) {
    let state = &mut *world.state();
    let host = &state.hosts[process];
    let what = match host.wait {
        None => return,
        Some(HostWait::Launch) => "a launch",
        Some(HostWait::Operations) => "its operations",
        Some(HostWait::Collective(_) | HostWait::Shrink(_)) => "the other hosts",
    };
    let name = || format!("waiting for {what}{}", source_suffix(host.called_from));
    state.timeline.span(Actor::host(process), since, name);
}

/// Drops `value` with logging off, since its launches and streams would log that they were cut short.
fn drop_silently<T>(value: T) {
    with_default(NoSubscriber::new(), || drop(value));
}
