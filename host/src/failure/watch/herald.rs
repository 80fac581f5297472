//! What a rank tells the others of itself, whatever carries that.

use super::inbox::Inbox;
use super::news::News;
use crate::failure::calls::Announcement;
use gin_proxy::{Cause, Failure, FailureKind, Health, TransferError};
use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};

/// Returns this rank's faults that have not been told yet.
pub type Lookout = Box<dyn Fn() -> Vec<Failure> + Send + Sync>;
/// Sends news to all other ranks.
type Flood<'a> = &'a mut dyn FnMut(&News);

pub struct Herald {
    pub(super) inbox: Arc<Inbox>,
    pub(super) lookout: Arc<OnceLock<Lookout>>,
    told_of_abort: bool,
    /// The peers that have been told that work for them was lost.
    told_of_loss: BTreeSet<usize>,
}

impl Herald {
    pub fn new(rank: usize, world: usize, health: Arc<Health>) -> Self {
        Self::of(Arc::new(Inbox::new(rank, world, health)))
    }

    pub(super) fn of(inbox: Arc<Inbox>) -> Self {
        Self { inbox, lookout: Arc::default(), told_of_abort: false, told_of_loss: BTreeSet::new() }
    }

    pub fn hear(&self, news: News) {
        self.inbox.hear(news);
    }

    pub fn tell(&self, news: News, flood: Flood) {
        flood(&news);
        self.hear(news);
    }

    pub fn goodbye(&self) -> News {
        let rank = self.inbox.rank;
        News::Failure(Failure::of(
            rank,
            FailureKind::Left,
            format_args!("rank {rank} has dropped its communicator"),
        ))
    }

    /// Tells what has gone wrong on this rank since the last time.
    pub fn look_around(&mut self, flood: Flood) {
        let rank = self.inbox.rank;
        let health = self.inbox.health.clone();
        for failure in self.lookout.get().map(|lookout| lookout()).unwrap_or_default() {
            self.tell(News::Failure(failure), flood);
        }
        for announcement in self.inbox.calls.review(health.epoch()) {
            match announcement {
                Announcement::Stall(stall) => flood(&News::Stall(stall)),
                Announcement::Call(call) => flood(&News::Call(call)),
                Announcement::Failure(failure) => self.tell(News::Failure(failure), flood),
            }
        }
        if health.aborted() && !std::mem::replace(&mut self.told_of_abort, true) {
            let cause = match health.first_error().as_deref() {
                Some(error @ TransferError::Internal(_)) => {
                    Cause::new(rank, 0, format_args!("rank {rank} was aborted after `{error}`"))
                }
                _ => health.reason_to_give_up(rank).unwrap_or_else(|| {
                    Cause::new(rank, 0, format_args!("rank {rank} was aborted"))
                }),
            };
            flood(&News::Failure(Failure { rank, kind: FailureKind::Aborted, cause, epoch: 0 }));
        }
        for lost in if health.anyone_gone() { health.failures() } else { Vec::new() } {
            if lost.kind == FailureKind::Unreachable && self.told_of_loss.insert(lost.rank) {
                let cause = Cause { culprit: rank, serial: u64::MAX, ..lost.cause };
                let failure =
                    Failure { rank, kind: FailureKind::Faulted, cause, epoch: health.epoch() };
                flood(&News::Lost { to: lost.rank, failure });
            }
        }
    }
}
