//! Which side of a split network may shrink.
//!
//! The ranks that a side cannot reach may be alive, and shrinking too. So a side goes on only if it
//! outnumbers them, or has as many ranks and among them the lowest. Each side counts all of the other
//! as unreachable, so at most one can pass. Ranks that are known to be out of the job count for neither.

use super::Watch;
use gin_base::error::{Error, ErrorKind, Result};
use gin_base::rank_names::name_ranks;
use gin_proxy::FailureKind;
use std::time::{Duration, Instant};

/// How long the news may take that a silent rank has been fenced.
const AWAIT_FENCING: Duration = Duration::from_secs(2);

/// Whether `shrink` needs a quorum.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Quorum {
    Required,
    Waived,
}

/// Both lists are sorted.
fn outvotes(present: &[usize], unreachable: &[usize]) -> bool {
    present.len() > unreachable.len()
        || present.len() == unreachable.len() && present.first() < unreachable.first()
}

impl Watch {
    /// The ranks that have been given up, and that may be going on without this one.
    fn unreachable(&self) -> Vec<usize> {
        let failures = self.inbox.health.failures().into_iter();
        let silent = failures.filter(|failure| failure.kind == FailureKind::Silent);
        let state = self.inbox.roll.state();
        silent.map(|failure| failure.rank).filter(|rank| !state.fenced.contains(rank)).collect()
    }

    /// The ranks that have not failed or left, if they may go on.
    pub fn present_with(&self, quorum: Quorum) -> Result<Vec<usize>> {
        self.await_quorum(quorum, &[])
    }

    /// Fails unless `members`, who have all voted to go on together, still may. Those that were
    /// quicker than this rank may have dropped the old communicator, and still count.
    pub fn confirm_quorum(&self, quorum: Quorum, members: &[usize]) -> Result<()> {
        self.await_quorum(quorum, members).map(drop)
    }

    /// The ranks that are present, and those of `agreed` that have left, if they have a quorum.
    fn await_quorum(&self, quorum: Quorum, agreed: &[usize]) -> Result<Vec<usize>> {
        let started = Instant::now();
        loop {
            // Asked first, so that a rank which is given up in between counts against this side too.
            let mut voters = Vec::new();
            for rank in 0..self.inbox.world {
                let departure = self.inbox.departure(rank);
                if departure.is_none_or(|it| it.kind == FailureKind::Left && agreed.contains(&rank))
                {
                    voters.push(rank);
                }
            }
            let unreachable = self.unreachable();
            voters.retain(|rank| !unreachable.contains(rank));
            if quorum == Quorum::Waived || unreachable.is_empty() || outvotes(&voters, &unreachable)
            {
                return Ok(voters);
            } else if self.inbox.health.aborted() {
                return Err(gin_base::error::aborted());
            } else if started.elapsed() >= AWAIT_FENCING {
                let message = format!(
                    "{} cannot be reached and may be going on, so there is no quorum for {}; \
                     `shrink_without_quorum` goes on all the same",
                    name_ranks(&unreachable),
                    name_ranks(&voters)
                );
                return Err(Error::new(ErrorKind::PeerFailed, message).blaming(unreachable[0]));
            }
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each of six ranks is on one side, on the other, or known to be dead.
    #[test]
    fn exactly_one_side_of_any_split_has_a_quorum() {
        for case in 0..3_usize.pow(6) {
            let side = |side| {
                Vec::from_iter((0..6).filter(|&rank| case / 3_usize.pow(rank as u32) % 3 == side))
            };
            let [a, b] = [0, 1].map(side);
            if !(a.is_empty() && b.is_empty()) {
                assert_ne!(outvotes(&a, &b), outvotes(&b, &a), "{a:?} and {b:?}");
            }
        }
    }
}
