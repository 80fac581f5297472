//! A simulated communicator's `Network`: registering windows, and waiting for its engines.

use super::control::SimControl;
use super::handle::MemberHandle;
use crate::state::{HostWait, Region, Window};
use crate::world::World;
use gin_base::error::{Error, Result};
use gin_device::abi::WindowId;
use gin_host::internals::{AddedWindow, Control, Network, Prepare, Step, drain_verdict};
use gin_proxy::failover::Failovers;
use gin_proxy::{Allocation, Drain, Traffic};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

/// One member's engines and allgather, as its communicator sees them.
pub struct SimNetwork {
    pub handle: MemberHandle,
    pub control: SimControl,
}

impl SimNetwork {
    /// Waits until the engines have completed or discarded all that is in their rings now.
    fn await_rings(&self, world: &World, limit: Duration) -> Result<()> {
        let MemberHandle { member, ref engines, .. } = self.handle;
        let health = world.state().communicators.member(member).health.clone();
        let mut drains = BTreeMap::<u32, Drain>::new();
        world.block_host(HostWait::Operations, limit.as_nanos() as u64, |is_late| {
            let mut all_have_ended = true;
            let mut first_error = Ok(());
            engines.with_each(member, |context, engine| {
                let drain = drains.entry(context).or_default();
                match drain_verdict(engine, drain, &health, is_late.then_some(limit)) {
                    None => all_have_ended = false,
                    Some(result) if first_error.is_ok() => first_error = result,
                    Some(_) => {}
                }
            });
            all_have_ended.then_some(first_error)
        })
    }

    /// The part of `add_window` during which this rank's copy is on offer to the others.
    fn register(
        &self,
        world: &World,
        id: WindowId,
        lens: &Arc<[u64]>,
        own: Result<Arc<Allocation>>,
        prepare: &mut Prepare,
    ) -> Result<Arc<Allocation>> {
        let member = self.handle.member;
        let own = self.control().confirm(Step::Window, own)?;
        let region: Region =
            world.state().communicators.shared(member).offered_copies.values().cloned().collect();
        let mut prepared = Ok(());
        // A rank that has failed since the last step has taken its offer back, and fails the next step.
        if region.len() == lens.len() {
            prepared = prepare(region.iter().cloned().map(Some).collect()).map(drop);
            let window = Window { id, lens: lens.clone(), region };
            self.handle.engines.add_window(member, &window);
            world.state().communicators.member_mut(member).windows.insert(id.slot(), window);
        }
        if let Err(error) = self.control().confirm(Step::Window, prepared) {
            _ = self.remove_window(id);
            return Err(error);
        }
        Ok(own)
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
    ) -> Result<AddedWindow> {
        let world = self.handle.world.get()?;
        let member = self.handle.member;
        let rank = world.state().communicators.member(member).rank;
        if let Ok(own) = &allocation {
            world.state().communicators.shared_mut(member).offered_copies.insert(rank, own.clone());
        }
        let registered = self.register(&world, id, lens, allocation, prepare);
        // It is dropped once the state is no longer borrowed, since it may be the application's memory.
        let _offer = world.state().communicators.shared_mut(member).offered_copies.remove(&rank);
        let registration = "simulated memory".into();
        Ok(AddedWindow { allocation: registered?, registration, is_mapped_by_direct_peers: true })
    }

    fn remove_window(&self, id: WindowId) -> Result<()> {
        let world = self.handle.world.get()?;
        let member = self.handle.member;
        // A put may be complete and still be in the network.
        let landed_by = world.state().wire.landed_by(member);
        world.pause_host(landed_by.saturating_sub(world.now()))?;

        let window = world.state().communicators.member_mut(member).windows.remove(&id.slot());
        let rank = world.state().communicators.member(member).rank;
        if let (Some(window), Some(checker)) = (&window, &mut world.state().checker) {
            checker.forget(&window.region[rank]);
        }
        self.handle
            .engines
            .with_each(member, |_, engine| drop(engine.dispatcher().remove_window(id)));
        Ok(())
    }

    fn drain(&self, limit: Duration) -> Result<()> {
        let world = self.handle.world.get()?;
        let mut result = self.await_rings(&world, limit);
        self.handle.engines.with_each(self.handle.member, |_, engine| {
            if let Some(cause) = engine.discarded() {
                result = Err(Error::from(&*cause));
            }
        });
        result
    }

    fn settle(&self) -> Result<()> {
        let world = self.handle.world.get()?;
        let limit = world.state().settings.config.timeout;
        self.await_rings(&world, limit)
    }

    fn traffic(&self, _: Duration) -> Option<Vec<Traffic>> {
        None
    }

    fn recover(&self, restarts: Vec<(usize, u64)>) -> Result<()> {
        self.handle.world.get()?; // Only the run's own OS thread may use its engines.
        let restarts = BTreeMap::from_iter(restarts);
        let ticket_of = |context| restarts.get(&context).copied();
        self.handle.engines.with_each(self.handle.member, |_, engine| engine.recover(ticket_of));
        Ok(())
    }
}

impl Drop for SimNetwork {
    fn drop(&mut self) {
        let Ok(world) = self.handle.world.get() else { return };
        let mut state = world.state();
        let member = state.communicators.member_mut(self.handle.member);
        let memory = (std::mem::take(&mut member.windows), member.control_block.take());
        // A window may be the application's memory, whose destructor may call anything.
        drop(state);
        drop(memory);
        self.handle.engines.stop(self.handle.member);
    }
}
