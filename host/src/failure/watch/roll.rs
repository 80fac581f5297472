//! The survivors agree on who they are. The lowest of them decides, once all have volunteered.

use super::Watch;
use super::ballot::Ballot;
use super::news::News;
use super::quorum::Quorum;
use crate::bootstrap::Deadline;
use gin_base::error::Result;
use gin_proxy::{Failure, FailureKind, Health};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

#[derive(Default)]
pub struct Roll(Mutex<State>);

#[derive(Default)]
pub struct State {
    /// The last round whose plan this rank took. One that timed out is repeated, to stay in step.
    round: u64,
    /// The round that each rank has volunteered for.
    volunteers: BTreeMap<usize, u64>,
    /// The first for the latest round.
    plan: Option<Survivors>,
    pub ballot: Ballot,
    /// The silent ranks that are known not to be going on by themselves.
    pub fenced: BTreeSet<usize>,
}

#[derive(Clone)]
pub struct Survivors {
    pub round: u64,
    pub members: Vec<usize>,
    pub root: String,
}

impl State {
    /// A plan that has failed while this rank was elsewhere is not worth following.
    fn next_round(&mut self) -> u64 {
        if self.ballot.objection(self.round.saturating_add(1)).is_some() {
            self.round = self.round.saturating_add(1);
        }
        self.round.saturating_add(1)
    }
}

impl Roll {
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Until there is a plan, a volunteer waits for the others and comes to no other collective call.
    pub fn add_volunteer(&self, rank: usize, round: u64, health: &Health) {
        let mut state = self.state();
        state.volunteers.insert(rank, round);
        if state.plan.as_ref().is_none_or(|known| known.round < round) {
            health.withdraw(rank);
        }
    }

    pub fn add_plan(&self, round: u64, members: Vec<usize>, root: String, health: &Health) {
        let mut state = self.state();
        if state.plan.as_ref().is_none_or(|known| known.round < round) {
            state.plan = Some(Survivors { round, members, root });
            health.readmit_all();
        }
    }
}

impl Watch {
    /// If a failure is why this rank shrinks, those who wait for it need not go on, and know whom to blame.
    pub fn give_up(&self) {
        let rank = self.inbox.rank;
        let health = &self.inbox.health;
        let first = || health.first_cause(health.first_error()?.peer()?, rank);
        if let Some(cause) = health.reason_to_give_up(rank).or_else(first) {
            self.tell(Failure { rank, kind: FailureKind::Faulted, cause, epoch: health.epoch() });
        }
    }

    /// The ranks that have not failed or left.
    pub fn present(&self) -> Vec<usize> {
        (0..self.inbox.world).filter(|&rank| self.inbox.departure(rank).is_none()).collect()
    }

    /// Collective among the ranks that are left. On the one that decides, `listen` gives the root.
    pub fn gather_survivors(
        &self,
        quorum: Quorum,
        deadline: &Deadline,
        mut listen: impl FnMut() -> Result<String>,
    ) -> Result<Survivors> {
        let inbox = &self.inbox;
        let roll = &self.inbox.roll;
        let round = roll.state().next_round();
        self.send(News::Volunteer { rank: inbox.rank, round });
        let mut has_decided = false;
        loop {
            let members = self.present_with(quorum)?;
            let mut state = roll.state();
            if let Some(plan) = state.plan.clone().filter(|plan| plan.round >= round) {
                state.round = plan.round;
                return Ok(plan);
            }
            let absent: Vec<_> = members
                .iter()
                .copied()
                .filter(|rank| state.volunteers.get(rank) < Some(&round))
                .collect();
            drop(state);
            if absent.is_empty() && members.first() == Some(&inbox.rank) && !has_decided {
                has_decided = true;
                self.send(News::Plan { round, members, root: listen()? });
                continue;
            }
            let late = if absent.is_empty() {
                &members[..members.len().min(1)]
            } else {
                &absent[..absent.len().min(8)]
            };
            deadline.check_own().map_err(|error| {
                error
                    .during(format_args!("waiting for ranks {late:?} to shrink"))
                    .awaiting(late.to_vec())
            })?;
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}

#[cfg(test)]
mod fuzz;
