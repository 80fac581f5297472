//! What a rank does with the news that it hears.

use super::news::News;
use super::roll::Roll;
use crate::failure::calls::CallLog;
use gin_base::job::ProcessId;
use gin_proxy::{Cause, Failure, FailureKind, Health};
use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

/// Where a rank's news ends up.
pub struct Inbox {
    pub rank: usize,
    pub world: usize,
    pub health: Arc<Health>,
    pub roll: Roll,
    pub calls: Arc<CallLog>,
    pub hook: OnceLock<Arc<dyn Fn() + Send + Sync>>,
    /// By rank, the other processes that map this rank's windows.
    pub mappers: OnceLock<BTreeMap<usize, ProcessId>>,
}

impl Inbox {
    pub fn new(rank: usize, world: usize, health: Arc<Health>) -> Self {
        Self {
            rank,
            world,
            health,
            roll: Roll::default(),
            calls: Arc::default(),
            hook: OnceLock::new(),
            mappers: OnceLock::new(),
        }
    }

    pub fn process_that_maps_our_memory(&self, rank: usize) -> Option<ProcessId> {
        self.mappers.get()?.get(&rank).copied()
    }

    pub fn hear(&self, news: News) {
        match news {
            News::Failure(failure) => _ = self.enter(failure),
            News::Lost { to, failure } => _ = to == self.rank && self.enter(failure),
            News::Withdrawn { rank } if rank < self.world => self.health.withdraw(rank),
            News::Volunteer { rank, round } if rank < self.world => {
                self.roll.add_volunteer(rank, round, &self.health)
            }
            News::Plan { round, members, root } if self.are_ranks_in_order(&members) => {
                self.roll.add_plan(round, members, root, &self.health)
            }
            News::Vote { rank, round, objection } if rank < self.world => {
                self.roll.state().ballot.add(rank, round, objection)
            }
            News::Fenced { rank } if rank < self.world => _ = self.roll.state().fenced.insert(rank),
            News::Stall(stall) => self.calls.hear_stall(stall),
            News::Call(call) => self.calls.hear_call(call),
            News::Withdrawn { .. } | News::Volunteer { .. } => {}
            News::Plan { .. } | News::Vote { .. } | News::Fenced { .. } => {}
            // These are for the sockets.
            News::Link { .. } | News::NewLink { .. } | News::Silent(_) => {}
        }
    }

    /// Why `rank` is gone. One that only this rank cannot reach is still there for the others.
    pub fn departure(&self, rank: usize) -> Option<Failure> {
        self.health.gone(rank).filter(|gone| gone.kind != FailureKind::Unreachable)
    }

    fn are_ranks_in_order(&self, members: &[usize]) -> bool {
        members.is_sorted_by(|a, b| a < b) && members.last().is_some_and(|&last| last < self.world)
    }

    /// Returns whether it was news.
    pub fn enter(&self, mut failure: Failure) -> bool {
        let Failure { rank, kind, .. } = failure;
        // A rank that cannot reach this one takes it for gone. Here that is the other's failure.
        let takes_us_for_gone = (failure.cause.culprit, failure.cause.serial) == (self.rank, 0);
        if kind == FailureKind::Faulted && takes_us_for_gone && !self.health.aborted() {
            failure.cause = Cause { culprit: rank, serial: u64::MAX, ..failure.cause };
        }
        if rank >= self.world
            || failure.cause.culprit >= self.world
            || !self.health.record_failure(failure.clone())
        {
            return false;
        }
        if kind.is_final() && kind != FailureKind::Left {
            tracing::error!(rank = self.rank, "{failure}");
            if rank == self.rank {
                self.health.abort(); // The others have given it up, and may have gone on without it.
            }
            // It may take long, and may be the last to hold the communicator.
            let spawn = |hook: Arc<dyn Fn() + Send + Sync>| {
                std::thread::Builder::new().spawn(move || hook())
            };
            drop(self.hook.get().cloned().map(spawn));
        }
        true
    }
}
