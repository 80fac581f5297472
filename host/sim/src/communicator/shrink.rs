//! Runs the host's own `shrink` protocol in virtual time.

use crate::communicator::connect::{MemberHandle, connect};
use crate::state::communicators::GOSSIP_NS;
use crate::state::{Alarm, HostWait};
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
        let mut environment = SimEnvironment { world: &world, member: self.member, failures };
        internals::shrink(failures, &mut environment, quorum, runtime.timeout)
    }
}

/// The simulator's sleeps and set-up, for one member of the old communicator.
struct SimEnvironment<'a> {
    world: &'a World,
    member: usize,
    failures: &'a FailureHandler,
}

impl SimEnvironment<'_> {
    /// Stands for the bootstrap: waits until every member of the plan has come to connect.
    fn await_members(&self, plan: &ShrinkPlan, new_member: usize) -> Result<()> {
        let timeout_ns = {
            let mut state = self.world.state();
            let group = state.group_of(new_member);
            group.arrived.insert(self.failures.rank());
            if group.arrived.len() == plan.members.len() {
                for process in group.processes.clone() {
                    state.touch(process);
                }
            }
            state.plan.timeout_ns()
        };
        let outcome = self.world.host_waits(HostWait::Shrink(self.member), timeout_ns, |is_late| {
            let mut state = self.world.state();
            let mut absent = plan.members.clone();
            absent.retain(|rank| !state.group_of(new_member).arrived.contains(rank));
            if absent.is_empty() {
                return Some(Ok(()));
            }
            state.members[self.member].awaited_in_shrink = absent;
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
            self.world.state().group_of(new_member).arrived.remove(&self.failures.rank());
        }
        outcome
    }
}

impl ShrinkEnvironment for SimEnvironment<'_> {
    type Communicator = Communicator;

    fn wait(&mut self, limit: Duration, awaited: &[usize]) -> Result<()> {
        let alarm = {
            let mut state = self.world.state();
            state.members[self.member].awaited_in_shrink = awaited.to_vec();
            let time = state.now().saturating_add(limit.as_nanos() as u64);
            Alarm { time, is_last_resort: !awaited.is_empty() }
        };
        self.world.host_sleeps(HostWait::Shrink(self.member), Some(alarm))?;
        // A real rank polls. So it too takes many ranks' gossip at once, which large jobs need.
        self.world.host_pauses(GOSSIP_NS)
    }

    /// The address of a new communicator is the number of its first member.
    fn listen(&mut self, members: &[usize]) -> Result<String> {
        let mut state = self.world.state();
        let old = &state.group_of(self.member).processes;
        let processes = members.iter().map(|&rank| old[rank]).collect();
        Ok(state.found_group(processes)?.to_string())
    }

    fn connect(&mut self, plan: &ShrinkPlan, rank: usize) -> Result<Communicator> {
        let first_member: usize = plan.root.parse().expect("`listen` has written it");
        self.await_members(plan, first_member + rank)?;
        let communicator = connect(self.world, first_member + rank, plan.members.clone())?;
        // As the last exchange of a real set-up does, this orders the ranks' earlier work.
        communicator.host_barrier()?;
        Ok(communicator)
    }
}
