//! The real proxy engines, which the driver steps in place of proxy threads.

use super::transport::SimTransport;
use crate::state::{Member, RingTicket, Window};
use crate::world::World;
use gin_proxy::{Dispatcher, Engine, Memory, Settings};
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

type EngineMap = BTreeMap<(usize, u32), Engine<SimTransport>>;

/// The engines of a run, by member and context. Clones share them.
///
/// They are kept apart from the run's state, because an engine's transport borrows that while the engine
/// steps. Only the run's own OS thread takes the lock, which is there to make a communicator `Send`.
#[derive(Clone, Default)]
pub struct Engines(Arc<Mutex<EngineMap>>);

impl Engines {
    fn lock(&self) -> MutexGuard<'_, EngineMap> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Gives a context its engine, unless it has one. That waits until the context is first used, since an
    /// engine has a lane to every rank.
    pub fn start(&self, world: &World, member: usize, context: u32) {
        let (control_block, queue_depth) = {
            let state = world.state();
            match &state.communicators.member(member).control_block {
                Some(block) if !state.wire.has_engine(member, context) => {
                    (block.clone(), state.settings.config.queue_depth)
                }
                _ => return,
            }
        };
        let transport = SimTransport::attach(world, member, Some(context), queue_depth);

        let state = world.state();
        let config = &state.settings.config;
        let Member { rank, health, windows, .. } = state.communicators.member(member);
        let shared = state.communicators.shared(member);
        let settings = Settings {
            rank: *rank,
            layout: shared.layout,
            contexts: vec![context as usize],
            max_message: config.max_message as u32,
            stall_limit: Duration::MAX, // On the simulated wire, every request completes or fails.
        };
        let mut dispatcher =
            Dispatcher::new(transport, settings, health.clone(), shared.signals.clone(), &[]);
        for window in windows.values() {
            add_window(&mut dispatcher, window);
        }
        let engine = Engine::new(dispatcher, control_block, config.first_ticket);
        self.lock().insert((member, context), engine);
    }

    /// Steps a context's engine until it is idle, and wakes the tasks that may be waiting for it.
    pub fn step(&self, world: &World, member: usize, context: u32) {
        let process = world.state().communicators.member(member).process;
        if world.state().injector.is_dead(process) {
            return;
        }
        let now = Duration::from_nanos(world.now());
        if let Some(engine) = self.lock().get_mut(&(member, context)) {
            while engine.progress(now) {}
        }

        let state = &mut *world.state();
        if state.communicators.member(member).health.anyone_gone() {
            state.poll_handlers(process);
        }
        if let Some(control_block) = &state.communicators.member(member).control_block {
            let config = &state.settings.config;
            let [consumed_ticket, ..] = control_block.progress(context as usize);
            let number =
                consumed_ticket.wrapping_sub(config.first_ticket) + config.ring_depth as u64;
            state.scheduler.notify_ring_space(process, RingTicket { member, context, number });
        }
        state.scheduler.notify(process);
    }

    /// Calls `action` with each of a member's engines and its context.
    pub fn with_each(&self, member: usize, mut action: impl FnMut(u32, &mut Engine<SimTransport>)) {
        for (&(_, context), engine) in self.lock().range_mut((member, 0)..(member + 1, 0)) {
            action(context, engine);
        }
    }

    /// Lets a member's engines use a new window.
    pub fn add_window(&self, member: usize, window: &Window) {
        self.with_each(member, |_, engine| add_window(engine.dispatcher(), window));
    }

    /// Drops a member's engines.
    pub fn stop(&self, member: usize) {
        let mut engines = self.lock();
        let keys: Vec<_> =
            engines.range((member, 0)..(member + 1, 0)).map(|(&key, _)| key).collect();
        let stopped: Vec<_> = keys.iter().map(|key| engines.remove(key)).collect();
        // An engine may hold the application's memory, whose destructor may call anything.
        drop(engines);
        drop(stopped);
    }

    /// Drops all engines, even those of a communicator that outlives the run.
    pub fn stop_all(&self) {
        let stopped = std::mem::take(&mut *self.lock());
        drop(stopped); // As in `stop`, with the lock released.
    }
}

fn add_window(dispatcher: &mut Dispatcher<SimTransport>, Window { id, lens, region }: &Window) {
    dispatcher.add_window(*id, lens.clone(), Memory::Host, region.clone());
}
