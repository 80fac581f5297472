//! A simulated communicator's engines and windows.

use crate::communicator::connect::MemberHandle;
use crate::communicator::control::SimControl;
use crate::communicator::transport::SimTransport;
use crate::state::HostWait;
use crate::state::communicators::{Member, Region, Window};
use crate::world::World;
use gin_base::error::{Error, Result};
use gin_device::abi::WindowId;
use gin_host::internals::{Control, Network, Prepare, Step, drain_verdict};
use gin_proxy::failover::Failovers;
use gin_proxy::{Allocation, Dispatcher, Drain, Engine, Memory, Settings, Traffic};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

pub struct SimNetwork {
    pub me: MemberHandle,
    pub control: SimControl,
}

impl World {
    /// A context gets its engine when it is first used, since each has a lane to every rank.
    pub fn start_engine(&self, member: usize, context: u32) {
        let state = &mut *self.state();
        let Member { ref sockets, ref board, .. } = state.members[member];
        let Some(board) = board.clone().filter(|_| !sockets.contains_key(&context)) else { return };
        let socket = state.open_socket(member, Some(context));
        state.members[member].sockets.insert(context, socket);
        let &Member { rank, group, ref health, ref windows, .. } = &state.members[member];
        let config = &state.plan.config;
        let settings = Settings {
            rank,
            layout: state.groups[group].layout,
            contexts: vec![context as usize],
            max_message: config.max_message as u32,
            stall_limit: Duration::MAX, // Every request completes or fails.
        };
        let port = SimTransport::new(self.id(), socket, rank, config.queue_depth);
        let signals = state.groups[group].signals.clone();
        let mut dispatcher = Dispatcher::new(port, settings, health.clone(), signals, &[]);
        for window in windows.values() {
            install(&mut dispatcher, window);
        }
        self.engines
            .borrow_mut()
            .insert((member, context), Engine::new(dispatcher, board, config.first_ticket));
    }

    pub fn step_engine(&self, member: usize, context: u32) {
        self.state().members[member].woken.remove(&context);
        let now = Duration::from_nanos(self.state().now());
        let process = self.state().members[member].process;
        if self.state().processes[process].is_dead {
            return;
        }
        if let Some(engine) = self.engines.borrow_mut().get_mut(&(member, context)) {
            while engine.progress(now) {}
        }
        let mut state = self.state();
        if state.members[member].health.anyone_gone() {
            state.poll_handlers(process);
        }
        if let Some(board) = &state.members[member].board {
            let config = &state.plan.config;
            let consumed = board.progress(context as usize)[0].wrapping_sub(config.first_ticket);
            let have_room =
                (member, context, 0)..(member, context, consumed + config.ring_depth as u64);
            state.wake_posters(process, have_room, |_| true);
        }
        state.touch(process);
    }

    fn each_engine(&self, member: usize, mut action: impl FnMut(u32, &mut Engine<SimTransport>)) {
        let mut engines = self.engines.borrow_mut();
        for (key, engine) in engines.range_mut((member, 0)..(member + 1, 0)) {
            action(key.1, engine);
        }
    }
}

fn install(dispatcher: &mut Dispatcher<SimTransport>, Window { id, lens, region }: &Window) {
    dispatcher.add_window(*id, lens.clone(), Memory::Host, region.clone());
}

impl SimNetwork {
    fn await_rings(&self, world: &World, limit: Duration) -> Result<()> {
        let member = self.me.member;
        let mut drains = BTreeMap::<u32, Drain>::new();
        let health = world.state().members[member].health.clone();
        world.host_waits(HostWait::Operations, limit.as_nanos() as u64, |is_late| {
            let mut outcome = Some(Ok(()));
            world.each_engine(member, |context, engine| {
                let verdict = drain_verdict(
                    engine,
                    drains.entry(context).or_default(),
                    &health,
                    is_late.then_some(limit),
                );
                outcome = outcome.take().zip(verdict).map(|(others, own)| others.and(own));
            });
            outcome
        })
    }
}

impl Network for SimNetwork {
    fn control(&self) -> &dyn Control {
        &self.control
    }

    fn failovers(&self) -> Failovers {
        Failovers::default()
    }

    fn add_window(
        &self,
        id: WindowId,
        lens: &Arc<[u64]>,
        allocation: Result<Arc<Allocation>>,
        prepare: &mut Prepare,
    ) -> Result<(Arc<Allocation>, String)> {
        let world = self.me.world.get()?;
        let member = self.me.member;
        let rank = world.state().members[member].rank;
        let offered = allocation
            .inspect(|own| _ = world.state().group_of(member).offers.insert(rank, own.clone()));
        let made = self.control().confirm(Step::Window, offered).and_then(|own| {
            let region: Region = world.state().group_of(member).offers.values().cloned().collect();
            // A rank that has failed since has taken its offer back, and fails the next step.
            let is_whole = region.len() == lens.len();
            let prepared =
                if is_whole { prepare(region.iter().cloned().map(Some).collect()) } else { Ok(()) };
            if is_whole {
                let window = Window { id, lens: lens.clone(), region };
                world.each_engine(member, |_, engine| install(engine.dispatcher(), &window));
                world.state().members[member].windows.insert(id.slot(), window);
            }
            self.control()
                .confirm(Step::Window, prepared)
                .map(|()| own)
                .inspect_err(|_| _ = self.remove_window(id))
        });
        let _offer = world.state().group_of(member).offers.remove(&rank);
        Ok((made?, "simulated memory".into()))
    }

    fn remove_window(&self, id: WindowId) -> Result<()> {
        let world = self.me.world.get()?;
        let member = self.me.member;
        // A put may be complete and still in the network.
        let delay = {
            let state = world.state();
            state.lands_by(member).saturating_sub(state.now())
        };
        world.host_pauses(delay)?;
        let window = world.state().members[member].windows.remove(&id.slot());
        if let Some(Window { region, .. }) = &window {
            let state = &mut *world.state();
            let own = &region[state.members[member].rank];
            if let Some(checker) = &mut state.checker {
                checker.forget(own);
            }
        }
        world.each_engine(member, |_, engine| drop(engine.dispatcher().remove_window(id)));
        Ok(())
    }

    fn drain(&self, limit: Duration) -> Result<()> {
        let world = self.me.world.get()?;
        let mut outcome = self.await_rings(&world, limit);
        world.each_engine(self.me.member, |_, engine| {
            for cause in engine.discarded().iter() {
                outcome = Err(Error::from(&**cause));
            }
        });
        outcome
    }

    fn settle(&self) -> Result<()> {
        let world = self.me.world.get()?;
        let limit = world.state().plan.config.timeout;
        self.await_rings(&world, limit)
    }

    fn traffic(&self, _: Duration) -> Option<Vec<Traffic>> {
        None
    }

    fn recover(&self, restarts: Vec<(usize, u64)>) -> Result<()> {
        let restart_at =
            |context| restarts.iter().find(|restart| restart.0 == context).map(|restart| restart.1);
        self.me.world.get()?.each_engine(self.me.member, |_, engine| engine.recover(restart_at));
        Ok(())
    }
}

impl Drop for SimNetwork {
    fn drop(&mut self) {
        let (Ok(world), member) = (self.me.world.get(), self.me.member) else { return };
        let contexts = Vec::from_iter(world.state().members[member].sockets.keys().copied());
        // Dropped only once nothing is borrowed, since they may hold the application's memory.
        let _engines = Vec::from_iter(
            contexts.iter().map(|&context| world.engines.borrow_mut().remove(&(member, context))),
        );
        let _windows = std::mem::take(&mut world.state().members[member].windows);
        world.state().members[member].board = None;
    }
}
