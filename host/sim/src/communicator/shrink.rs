//! Runs the host's own `shrink` protocol in virtual time.

use super::connect::connect;
use super::engines::Engines;
use super::handle::MemberHandle;
use crate::state::{Alarm, GOSSIP_NS, HostWait};
use crate::world::World;
use gin_base::error::{Error, ErrorKind, Result, aborted};
use gin_host::Communicator;
use gin_host::internals::{
    self, FailureHandler, Quorum, Runtime, ShrinkEnvironment, ShrinkPlan, Shrinker,
};
use std::time::Duration;

impl Shrinker for MemberHandle {
    fn shrink(&self, runtime: &Runtime, quorum: Quorum) -> Result<Communicator> {
        let world = self.world.get()?;
        let failures = &*runtime.failures;
        let mut environment =
            SimEnvironment { world: &world, engines: &self.engines, member: self.member, failures };
        internals::shrink(failures, &mut environment, quorum, runtime.timeout)
    }
}

/// The simulator's sleeps and set-up, for one member of the old communicator.
struct SimEnvironment<'a> {
    world: &'a World,
    engines: &'a Engines,
    member: usize,
    failures: &'a FailureHandler,
}

impl SimEnvironment<'_> {
    /// Stands for the bootstrap: waits until every member of the plan has come to connect.
    fn await_members(&self, plan: &ShrinkPlan, new_member: usize) -> Result<()> {
        let timeout_ns = {
            let state = &mut *self.world.state();
            let shared = state.communicators.shared_mut(new_member);
            shared.arrived.insert(self.failures.rank());
            if shared.arrived.len() == plan.members.len() {
                for &process in shared.processes.iter() {
                    state.scheduler.notify(process);
                }
            }
            state.settings.timeout_ns()
        };
        let outcome = self.world.block_host(HostWait::Shrink(self.member), timeout_ns, |is_late| {
            let mut state = self.world.state();
            let mut absent = plan.members.clone();
            absent.retain(|rank| !state.communicators.shared(new_member).arrived.contains(rank));
            if absent.is_empty() {
                return Some(Ok(()));
            }
            state.communicators.member_mut(self.member).awaited_in_shrink = absent;
            if self.failures.health().aborted() {
                Some(Err(aborted()))
            } else if let Some(failure) = self.failures.shrink_obstacle(plan) {
                Some(Err(Error::new(ErrorKind::PeerFailed, failure)))
            } else if is_late {
                Some(Err(Error::new(ErrorKind::Timeout, "some ranks have not come to connect")))
            } else {
                None
            }
        });
        if outcome.is_err() {
            self.world
                .state()
                .communicators
                .shared_mut(new_member)
                .arrived
                .remove(&self.failures.rank());
        }
        outcome
    }
}

impl ShrinkEnvironment for SimEnvironment<'_> {
    type Communicator = Communicator;

    fn wait(&mut self, limit: Duration, awaited: &[usize]) -> Result<()> {
        let alarm = {
            let mut state = self.world.state();
            state.communicators.member_mut(self.member).awaited_in_shrink = awaited.to_vec();
            let time = state.scheduler.now().saturating_add(limit.as_nanos() as u64);
            Alarm { time, means_hang: !awaited.is_empty() }
        };
        self.world.sleep_host(HostWait::Shrink(self.member), Some(alarm))?;
        // A real rank polls. So it too takes many ranks' gossip at once, which large jobs need.
        self.world.pause_host(GOSSIP_NS)
    }

    /// The address of a new communicator is the number of its first member.
    fn listen(&mut self, plan: &ShrinkPlan) -> Result<String> {
        let mut state = self.world.state();
        let old = &state.communicators.shared(self.member).processes;
        let processes = plan.members.iter().map(|&rank| old[rank]).collect();
        Ok(state.add_communicator(processes)?.to_string())
    }

    fn connect(&mut self, plan: &ShrinkPlan, rank: usize) -> Result<Communicator> {
        let first_member: usize = plan.root.parse().expect("`listen` has written it");
        self.await_members(plan, first_member + rank)?;
        let communicator =
            connect(self.world, self.engines, first_member + rank, plan.members.clone())?;
        // As the last exchange of a real set-up does, this orders the ranks' earlier work.
        communicator.host_barrier()?;
        Ok(communicator)
    }
}
