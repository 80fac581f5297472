//! What one rank knows of the others' failures, and whose waits each of them ends.

use gin_device::abi::peer_state;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::{Duration, Instant, SystemTime};

/// A rank that goes this soon after a failed launch has given up. Later, it had carried on.
const GIVING_UP: Duration = Duration::from_secs(10);
/// The top two bits of a mismatch's serial, which no other cause's has.
const MISMATCH_SERIAL: u64 = 0b10 << 62;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FailureKind {
    /// Its process ended without dropping its communicator.
    Died,
    /// It has stopped answering: it is frozen or cut off.
    Silent,
    Aborted,
    /// This rank's connection to it has failed.
    Unreachable,
    /// It dropped its communicator, which is no error unless somebody waits for it.
    Left,
    /// One of its launches failed. It may carry on.
    Faulted,
    /// One of its waits timed out. That ends no other rank's, which have deadlines of their own.
    TimedOut,
}

impl FailureKind {
    pub fn is_final(self) -> bool {
        !matches!(self, Self::Faulted | Self::TimedOut)
    }
}

/// The first thing that went wrong, which stays the same however many ranks give up after it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cause {
    pub culprit: usize,
    /// Tells the causes with one culprit apart. It is zero if the culprit is gone for good.
    pub serial: u64,
    pub text: String,
    /// By the clock of the rank that saw it.
    pub at: SystemTime,
}

impl Cause {
    pub fn new(culprit: usize, serial: u64, text: impl fmt::Display) -> Self {
        Self { culprit, serial, text: text.to_string(), at: SystemTime::now() }
    }

    /// Collective calls that disagree. No one rank is to blame, so `member` only stands for the team.
    /// Ranks that find the same mismatch give the same `member` and `name`.
    pub fn of_mismatch(member: usize, name: u64, text: impl fmt::Display) -> Self {
        Self::new(member, MISMATCH_SERIAL | name >> 2, text)
    }

    pub fn is_mismatch(&self) -> bool {
        self.serial >> 62 == MISMATCH_SERIAL >> 62
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    pub rank: usize,
    pub kind: FailureKind,
    pub cause: Cause,
    /// The host collectives that the rank had finished or broken off.
    pub epoch: u64,
}

impl Failure {
    /// A rank that is gone for good, for a reason of its own.
    pub fn of(rank: usize, kind: FailureKind, text: impl fmt::Display) -> Self {
        Self { rank, kind, cause: Cause::new(rank, 0, text), epoch: 0 }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.cause.text)?;
        if self.cause.culprit != self.rank {
            write!(f, ", and rank {} gave up after that", self.rank)?;
        } else if self.kind == FailureKind::Died && self.cause.serial != 0 {
            write!(f, ", and rank {} exited after that", self.rank)?;
        }
        Ok(())
    }
}

#[derive(Default)]
pub struct Ledger {
    gone: BTreeMap<usize, Failure>,
    gone_at: BTreeMap<usize, Instant>,
    /// Each rank's latest fault or timeout since the last host collective.
    faults: BTreeMap<usize, Failure>,
    faulted_at: BTreeMap<usize, Instant>,
    /// The cause of each rank's latest fault, if that was a mismatch. It outlasts host collectives,
    /// since only it can explain a launch that the application waits for after one.
    mismatches: BTreeMap<usize, Cause>,
    /// The ranks that the application knows to be gone.
    mourned: BTreeSet<usize>,
    /// The causes that the application has been told of, by culprit and serial.
    acknowledged: BTreeSet<(usize, u64)>,
    /// The ranks that are there, and will come to no collective call on the host.
    pub withdrawn: BTreeSet<usize>,
    pub epoch: u64,
    /// This rank has failed in a host collective, and can finish no other.
    pub has_broken_off: bool,
}

impl Ledger {
    #[cfg(test)]
    fn enter(&mut self, failure: Failure) -> Option<&Failure> {
        self.enter_at(Instant::now(), failure)
    }

    /// Returns the failure as it was entered, unless it is old news.
    pub fn enter_at(&mut self, now: Instant, mut failure: Failure) -> Option<&Failure> {
        let rank = failure.rank;
        if !failure.kind.is_final() {
            // Every rank has since met it in a collective call, so nobody waits for that launch.
            if failure.epoch < self.epoch {
                return None;
            }
            match failure.cause.is_mismatch() {
                true => self.mismatches.insert(rank, failure.cause.clone()),
                false => self.mismatches.remove(&rank),
            };
            self.faulted_at.insert(rank, now);
            self.faults.insert(rank, failure);
            return self.faults.get(&rank);
        }
        // A broken connection is only a symptom, and gives way to what the rank or its neighbours say.
        let known = self.gone.get(&rank).map(|known| known.kind);
        if known.is_some_and(|known| {
            known != FailureKind::Unreachable
                || failure.kind == known
                || failure.kind == FailureKind::Left
        }) {
            return None;
        }
        if let Some(fault) = self.fault_around(rank, now)
            && matches!(
                failure.kind,
                FailureKind::Died | FailureKind::Left | FailureKind::Unreachable
            )
        {
            failure.cause = fault.cause.clone();
        }
        self.gone_at.entry(rank).or_insert(now);
        self.gone.insert(rank, failure);
        self.gone.get(&rank)
    }

    /// The fault of `rank`, if it came so close to `moment` that the rank was giving up then.
    fn fault_around(&self, rank: usize, moment: Instant) -> Option<&Failure> {
        let at = *self.faulted_at.get(&rank)?;
        self.faults.get(&rank).filter(|_| at.max(moment) - at.min(moment) < GIVING_UP)
    }

    /// The cause behind an error of rank `asker` that blames `blamed`, which may have only given up.
    pub fn first_cause(&self, blamed: usize, asker: usize) -> Option<&Cause> {
        let latest = self.of(blamed).map(|it| &it.cause).or(self.mismatches.get(&blamed));
        if latest.is_some_and(Cause::is_mismatch) {
            return latest;
        }
        // A connection can break before the news of why has arrived.
        let broken = self.gone(blamed).filter(|gone| gone.kind == FailureKind::Unreachable);
        let late = broken.and_then(|_| self.fault_around(blamed, *self.gone_at.get(&blamed)?));
        let mut causes = self.gone(blamed).into_iter().chain(late).map(|failure| &failure.cause);
        // One that leads back to the asker is the echo of its own error.
        causes.find(|cause| ![blamed, asker].contains(&cause.culprit)).or_else(|| {
            let mut causes = self.of(blamed).into_iter().chain(self.all()).map(|it| &it.cause);
            causes.find(|cause| cause.culprit == blamed)
        })
    }

    /// Why `rank`, which is this one, stops work at `now`, unless it has carried on since every failure.
    pub fn reason_to_give_up(&self, rank: usize, now: Instant) -> Option<&Cause> {
        let is_fresh = |gone: &&Failure| {
            self.gone_at.get(&gone.rank).is_some_and(|&at| now - at < GIVING_UP)
                && gone.kind != FailureKind::Left
        };
        let is_news = |failure: &&Failure| self.state(failure.rank) & peer_state::NEWS != 0;
        let others = self.gone.values().filter(is_fresh).chain(self.all().filter(is_news));
        let failure =
            self.fault_around(rank, now).or_else(|| others.min_by_key(|it| it.cause.at))?;
        let earlier = self.first_cause(failure.cause.culprit, rank);
        Some(earlier.filter(|it| it.culprit != failure.cause.culprit).unwrap_or(&failure.cause))
    }

    /// Why a collective call on the host that still waits for the `awaited` cannot end well.
    pub fn obstacle(&self, awaited: &[usize]) -> Option<Failure> {
        let has_failed =
            |gone: &&Failure| !matches!(gone.kind, FailureKind::Left | FailureKind::Unreachable);
        let first =
            self.gone.values().filter(has_failed).min_by_key(|it| self.gone_at.get(&it.rank));
        first.cloned().or_else(|| {
            let &rank = awaited.iter().find(|rank| self.withdrawn.contains(rank))?;
            let text = format!("rank {rank} has called shrink, or given up a collective call");
            let unexplained = || Failure::of(rank, FailureKind::Faulted, text);
            Some(self.of(rank).cloned().unwrap_or_else(unexplained))
        })
    }

    pub fn gone(&self, rank: usize) -> Option<&Failure> {
        self.gone.get(&rank)
    }

    /// What is known against `rank`.
    pub fn of(&self, rank: usize) -> Option<&Failure> {
        self.gone.get(&rank).or(self.faults.get(&rank))
    }

    pub fn all(&self) -> impl Iterator<Item = &Failure> {
        self.gone.values().chain(self.faults.values())
    }

    /// The application now knows what these ranks did, so what it launches next is meant to carry on.
    pub fn acknowledge(&mut self, ranks: &[usize]) {
        let causes = self.all().map(|failure| (failure.cause.culprit, failure.cause.serial));
        let mut causes = Vec::from_iter(causes);
        causes.retain(|(culprit, _)| ranks.contains(culprit));
        self.acknowledged.extend(causes);
        self.mourned.extend(ranks.iter().filter(|rank| self.gone.contains_key(rank)));
    }

    /// Returns the ranks whose state may have changed.
    pub fn finish_collective(&mut self) -> Vec<usize> {
        self.epoch += 1;
        self.acknowledged.retain(|&(_, serial)| serial == 0);
        let ranks = self.faults.keys().copied().collect();
        self.faults.retain(|_, fault| fault.epoch >= self.epoch);
        ranks
    }

    /// The word that tells kernels about `rank`.
    pub fn state(&self, rank: usize) -> u64 {
        let Some(Failure { kind, cause, .. }) = self.of(rank) else { return 0 };
        let known = self.acknowledged.contains(&(cause.culprit, cause.serial));
        // A mismatch is every party's own doing, so it also ends the waits that carry on after a failure.
        let blame = if cause.is_mismatch() { rank } else { cause.culprit } as u64 + 1;
        match kind {
            FailureKind::TimedOut => 0,
            FailureKind::Faulted if known => 0,
            FailureKind::Faulted => blame | peer_state::NEWS,
            FailureKind::Left => {
                let gave_up = self.faults.contains_key(&rank) && !known;
                blame | peer_state::LEFT | if gave_up { peer_state::NEWS } else { 0 }
            }
            _ if self.mourned.contains(&rank) => blame | peer_state::FAILED,
            _ => blame | peer_state::FAILED | peer_state::NEWS,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::FailureKind::*;
    use super::*;
    use peer_state::{FAILED, NEWS};

    fn fault(rank: usize, cause: (usize, u64), epoch: u64) -> Failure {
        Failure { rank, kind: Faulted, cause: Cause::new(cause.0, cause.1, "the cause"), epoch }
    }

    #[test]
    fn a_rank_that_gives_up_and_exits_passes_the_blame_on() {
        let mut ledger = Ledger::default();
        ledger.enter(fault(1, (2, 0), 0));
        let entered = ledger.enter(Failure::of(1, Died, "rank 1 died")).unwrap();
        assert_eq!(entered.to_string(), "the cause, and rank 1 gave up after that");
        assert_eq!(ledger.state(1), 3 | FAILED | NEWS);
    }

    #[test]
    fn a_rank_that_gives_up_and_leaves_is_marked_as_gone_though_another_is_to_blame() {
        let mut ledger = Ledger::default();
        ledger.enter(fault(1, (2, 0), 0));
        ledger.enter(Failure::of(1, Left, ""));
        assert_eq!(ledger.state(1), 3 | peer_state::LEFT | NEWS);
    }

    #[test]
    fn a_cause_ends_waits_only_until_the_application_knows_of_it() {
        let mut ledger = Ledger::default();
        ledger.enter(Failure::of(2, Died, ""));
        ledger.acknowledge(&[2]);
        ledger.enter(fault(1, (2, 0), 0));
        assert_eq!([1, 2].map(|rank| ledger.state(rank)), [0, 3 | FAILED]);
        ledger.enter(fault(1, (1, 7), 0));
        assert_eq!(ledger.state(1), 2 | NEWS);
    }

    #[test]
    fn a_second_death_is_news_and_after_a_while_has_its_own_cause() {
        for (after, culprit) in [(Duration::ZERO, 2), (GIVING_UP, 1)] {
            let mut ledger = Ledger::default();
            let start = Instant::now();
            ledger.enter_at(start, Failure::of(2, Died, ""));
            ledger.enter_at(start, fault(1, (2, 0), 0));
            ledger.acknowledge(&[2]);
            ledger.enter_at(start + after, Failure::of(1, Died, ""));
            assert_eq!(ledger.state(1), (culprit + 1) | FAILED | NEWS);
        }
    }

    #[test]
    fn a_rank_that_exits_after_its_own_fault_is_not_said_to_have_died() {
        let mut ledger = Ledger::default();
        ledger.enter(fault(1, (1, 7), 0));
        let entered = ledger.enter(Failure::of(1, Died, "rank 1 died")).unwrap();
        assert_eq!(entered.to_string(), "the cause, and rank 1 exited after that");
    }

    #[test]
    fn a_broken_connection_is_traced_to_news_that_comes_after_it_but_not_to_its_own_echo() {
        for (reason, culprit) in [(2, 2), (0, 1)] {
            let mut ledger = Ledger::default();
            ledger.enter(Failure::of(1, Unreachable, ""));
            ledger.enter(fault(1, (reason, 7), 0));
            assert_eq!(ledger.first_cause(1, 0).unwrap().culprit, culprit);
        }
    }

    #[test]
    fn a_failure_that_was_survived_is_no_reason_to_give_up_later() {
        let mut ledger = Ledger::default();
        let start = Instant::now();
        ledger.enter_at(start, Failure::of(2, Died, ""));
        ledger.enter_at(start, fault(0, (2, 0), 0));
        let reason =
            |ledger: &Ledger, after| Some(ledger.reason_to_give_up(0, start + after)?.culprit);
        assert_eq!(reason(&ledger, GIVING_UP), Some(2));
        ledger.acknowledge(&[2]);
        assert_eq!(
            [Duration::ZERO, GIVING_UP].map(|after| reason(&ledger, after)),
            [Some(2), None]
        );
    }

    #[test]
    fn a_collective_call_clears_the_faults_before_it_and_no_others() {
        let mut ledger = Ledger::default();
        ledger.enter(fault(1, (1, 1), 0));
        ledger.enter(fault(2, (2, 1), 1));
        assert_eq!(ledger.finish_collective(), [1, 2]);
        assert!(ledger.enter(fault(3, (3, 1), 0)).is_none());
        assert_eq!([1, 2, 3].map(|rank| ledger.state(rank)), [0, 3 | NEWS, 0]);
    }
}
