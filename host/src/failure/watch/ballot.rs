//! The survivors agree on whether their new communicator stands, so that all take it or none does.

use super::Watch;
use super::news::News;
use super::roll::Survivors;
use crate::bootstrap::Deadline;
use gin_base::error::{Error, ErrorKind, Result};
use gin_proxy::{Failure, FailureKind};
use std::collections::BTreeSet;
use std::time::{Duration, Instant};

/// A set-up can fail of a death before the watch has heard of it.
const AWAIT_REASON: Duration = Duration::from_secs(1);

/// Why a rank could not connect.
pub type Objection = (ErrorKind, String);

/// The votes of the latest round.
#[derive(Default)]
pub struct Ballot {
    round: u64,
    voters: BTreeSet<usize>,
    /// The first, with its rank.
    objection: Option<(usize, Objection)>,
}

impl Ballot {
    pub fn add(&mut self, rank: usize, round: u64, objection: Option<Objection>) {
        if round > self.round {
            *self = Self { round, ..Self::default() };
        }
        if round == self.round {
            self.voters.insert(rank);
            self.objection = self.objection.take().or(objection.map(|it| (rank, it)));
        }
    }

    pub fn objection(&self, round: u64) -> Option<(usize, Objection)> {
        self.objection.clone().filter(|_| round == self.round)
    }

    fn has_voted(&self, rank: usize, round: u64) -> bool {
        round == self.round && self.voters.contains(&rank)
    }
}

impl Watch {
    /// What dooms the survivors' set-up, if anything does, with its rank as they number it.
    pub fn setback(&self, Survivors { members, round, .. }: &Survivors) -> Option<Failure> {
        let objection = self.inbox.roll.state().ballot.objection(*round);
        members.iter().enumerate().find_map(|(place, &member)| {
            let gone = self.inbox.departure(member).map(|gone| gone.to_string());
            let objected = objection.clone().filter(|it| it.0 == member).map(|(_, (_, why))| why);
            Some(Failure::of(place, FailureKind::Aborted, gone.or(objected)?))
        })
    }

    /// Collective among the survivors. Succeeds if `connected` did on all that are still there.
    pub fn agree_on<T>(
        &self,
        &Survivors { ref members, round, .. }: &Survivors,
        connected: Result<T>,
        deadline: &Deadline,
    ) -> Result<T> {
        let inbox = &self.inbox;
        let started = Instant::now();
        let objection = connected.as_ref().err().map(|error| (error.kind(), error.to_string()));
        self.send(News::Vote { rank: inbox.rank, round, objection });
        loop {
            // Asked first, so that the vote of a rank that has gone since still counts.
            let present = self.present();
            let state = inbox.roll.state();
            let is_due = |&&rank: &&usize| !state.ballot.has_voted(rank, round);
            let due = members.iter().filter(is_due).find(|rank| present.contains(rank));
            let objection = state.ballot.objection(round);
            drop(state);
            let is_explained = members.iter().any(|member| !present.contains(member));
            let in_time = deadline.check_own();
            let is_over = is_explained || started.elapsed() >= AWAIT_REASON || in_time.is_err();
            match (objection, due) {
                (Some((rank, (kind, why))), _) if due.is_none() || is_over => {
                    let theirs = Error::new(kind, format_args!("rank {rank} failed: {why}"));
                    return if rank == inbox.rank { connected } else { Err(theirs) };
                }
                (None, None) => return connected,
                (None, Some(rank)) => in_time
                    .map_err(|error| error.during(format_args!("waiting for rank {rank}")))?,
                (Some(_), _) => {}
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Communicator, Config, run_local};

    /// Whether ranks 0 and 1, which have connected, keep that after what `last` does on rank 2.
    fn stands(last: fn(&Communicator) -> Option<Result<()>>) -> Vec<bool> {
        let survivors = Survivors { round: 1, members: vec![0, 1, 2], root: String::new() };
        let all_connected = std::sync::Barrier::new(3);
        let vote = |comm: &Communicator| {
            all_connected.wait();
            let runtime = comm.runtime();
            let deadline = Deadline::new(runtime.timeout, &runtime.monitor);
            let connected = if comm.rank() == 2 { last(comm) } else { Some(Ok(())) };
            let agreed = connected.map(|it| runtime.watch.agree_on(&survivors, it, &deadline));
            Result::<_>::Ok(agreed.is_some_and(|agreed| agreed.is_ok()))
        };
        run_local(3, &Config::default(), vote).unwrap()[..2].to_vec()
    }

    #[test]
    fn one_objection_fails_all_and_a_rank_that_has_gone_has_no_vote() {
        assert_eq!(stands(|_| Some(Err(Error::new(ErrorKind::Setup, "no")))), [false; 2]);
        let abort = |comm: &Communicator| {
            comm.monitor().abort();
            None
        };
        assert_eq!(stands(abort), [true; 2]);
    }
}
