//! The table of a communicator's failures, and the rule for which waits each of them ends.
//!
//! The host's failure handler decides that a rank has failed. The table is here because proxy threads
//! read it, and add one kind of failure themselves: a peer to which a request has failed.

use gin_device::abi::peer_state;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::{Duration, Instant, SystemTime};

/// A rank that exits this soon after a failed launch has given up because of it. If it exits later,
/// it had carried on, and its exit is a failure of its own.
const GIVE_UP_WINDOW: Duration = Duration::from_secs(10);
/// The top two bits of a mismatch's serial, which no other cause's has.
const MISMATCH_SERIAL: u64 = 0b10 << 62;

/// What has happened to a rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FailureKind {
    /// Its process ended without dropping its communicator.
    Died,
    /// It has stopped answering: it is frozen or cut off.
    Silent,
    /// Its communicator was aborted.
    Aborted,
    /// This rank's connection to it has failed. Other ranks may still reach it.
    Unreachable,
    /// It dropped its communicator, which is no error unless somebody waits for it.
    Left,
    /// One of its launches failed. It may carry on.
    Faulted,
    /// One of its waits timed out. That ends no other rank's waits, which have deadlines of their own.
    TimedOut,
}

impl FailureKind {
    /// Whether the rank is *gone*: it will never answer again.
    pub fn is_final(self) -> bool {
        !matches!(self, Self::Faulted | Self::TimedOut)
    }

    /// Whether the rank is gone, and did not just leave.
    pub fn is_fatal(self) -> bool {
        self.is_final() && self != Self::Left
    }
}

/// The first thing that went wrong, which stays the same however many ranks give up after it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cause {
    /// The rank that is to blame.
    pub culprit: usize,
    /// Tells the causes with one culprit apart. It is zero if the culprit is gone.
    pub serial: u64,
    /// What happened, for people.
    pub text: String,
    /// When it happened, by the clock of the rank that saw it.
    pub at: SystemTime,
}

impl Cause {
    /// A cause that was found just now.
    pub fn new(culprit: usize, serial: u64, text: impl fmt::Display) -> Self {
        Self { culprit, serial, text: text.to_string(), at: SystemTime::now() }
    }

    /// Collective calls that disagree. No one rank is to blame, so `member` only stands for the team.
    /// Ranks that find the same mismatch give the same `member` and `name`.
    pub fn of_mismatch(member: usize, name: u64, text: impl fmt::Display) -> Self {
        Self::new(member, MISMATCH_SERIAL | name >> 2, text)
    }

    /// Whether it was made by [`of_mismatch`](Self::of_mismatch).
    pub fn is_mismatch(&self) -> bool {
        self.serial >> 62 == MISMATCH_SERIAL >> 62
    }
}

/// What has happened to one rank, and why.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    /// The rank that has failed, which need not be the culprit.
    pub rank: usize,
    /// What has happened to it.
    pub kind: FailureKind,
    /// What led to that.
    pub cause: Cause,
    /// How many collective calls on the host the rank had finished or broken off. A fault is
    /// forgotten once all ranks have finished a later one.
    pub epoch: u64,
}

impl Failure {
    /// A rank that is gone, and is itself the culprit.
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

/// What one rank knows of every rank's failures, its own included. [`Health`](crate::Health) keeps it
/// behind a lock.
#[derive(Default)]
pub struct FailureTable {
    /// The ranks that will never answer again.
    gone: BTreeMap<usize, Failure>,
    gone_at: BTreeMap<usize, Instant>,
    /// Each rank's latest fault or timeout since the last collective call on the host.
    faults: BTreeMap<usize, Failure>,
    faulted_at: BTreeMap<usize, Instant>,
    /// The cause of each rank's latest fault, if that was a mismatch. It outlasts collective calls on
    /// the host, since only it can explain a launch that the application waits for after one.
    mismatches: BTreeMap<usize, Cause>,
    /// The ranks that the application knows to be gone.
    acknowledged_ranks: BTreeSet<usize>,
    /// The causes that the application has been told of, by culprit and serial.
    acknowledged_causes: BTreeSet<(usize, u64)>,
    /// The ranks that are still there, but will come to no collective call on the host.
    pub withdrawn: BTreeSet<usize>,
    /// How many collective calls on the host this rank has finished.
    pub epoch: u64,
    /// Whether this rank has failed in such a call, after which it can finish no other.
    pub has_broken_off: bool,
}

impl FailureTable {
    /// The word that tells kernels about `rank`, which decides which of their waits end.
    ///
    /// The low bits are the culprit plus one. A word that is not zero ends the waits for that rank.
    /// `UNACKNOWLEDGED` also ends the waits that name no sender, and stays set until the application has
    /// acknowledged the failure.
    pub fn peer_state(&self, rank: usize) -> u64 {
        let Some(Failure { kind, cause, .. }) = self.of(rank) else { return 0 };
        let is_acknowledged = self.acknowledged_causes.contains(&(cause.culprit, cause.serial));
        // A mismatch is every party's own doing, so it also ends the waits that carry on after a failure.
        let culprit = if cause.is_mismatch() { rank } else { cause.culprit };
        let blame = culprit as u64 + 1;
        match kind {
            FailureKind::TimedOut => 0,
            FailureKind::Faulted if is_acknowledged => 0,
            FailureKind::Faulted => blame | peer_state::UNACKNOWLEDGED,
            FailureKind::Left if self.faults.contains_key(&rank) && !is_acknowledged => {
                blame | peer_state::LEFT | peer_state::UNACKNOWLEDGED
            }
            FailureKind::Left => blame | peer_state::LEFT,
            _ if self.acknowledged_ranks.contains(&rank) => blame | peer_state::FAILED,
            _ => blame | peer_state::FAILED | peer_state::UNACKNOWLEDGED,
        }
    }

    /// Why a collective call on the host that still waits for the `awaited` ranks cannot succeed.
    pub fn obstacle(&self, awaited: &[usize]) -> Option<Failure> {
        let has_failed =
            |gone: &&Failure| !matches!(gone.kind, FailureKind::Left | FailureKind::Unreachable);
        let failed = self.gone.values().filter(has_failed);
        if let Some(first) = failed.min_by_key(|gone| self.gone_at.get(&gone.rank)) {
            return Some(first.clone());
        }
        let &rank = awaited.iter().find(|rank| self.withdrawn.contains(rank))?;
        if let Some(failure) = self.of(rank) {
            return Some(failure.clone());
        }
        let text = format!("rank {rank} has called shrink, or given up a collective call");
        Some(Failure::of(rank, FailureKind::Faulted, text))
    }

    /// Adds a failure, and returns it as it was stored. Returns `None` if it adds nothing.
    pub fn record(&mut self, now: Instant, failure: Failure) -> Option<&Failure> {
        if failure.kind.is_final() {
            self.record_gone(now, failure)
        } else {
            self.record_fault(now, failure)
        }
    }

    fn record_fault(&mut self, now: Instant, failure: Failure) -> Option<&Failure> {
        let rank = failure.rank;
        // All ranks have since met in a collective call, so nobody waits for that launch any more.
        if failure.epoch < self.epoch {
            return None;
        }
        if failure.cause.is_mismatch() {
            self.mismatches.insert(rank, failure.cause.clone());
        } else {
            self.mismatches.remove(&rank);
        }
        self.faulted_at.insert(rank, now);
        self.faults.insert(rank, failure);
        self.faults.get(&rank)
    }

    fn record_gone(&mut self, now: Instant, mut failure: Failure) -> Option<&Failure> {
        use FailureKind::{Died, Left, Unreachable};
        let rank = failure.rank;
        // The first entry stands, except that a broken connection is only a symptom, and gives way to
        // the failure behind it.
        if let Some(known) = self.gone.get(&rank)
            && (known.kind != Unreachable || matches!(failure.kind, Unreachable | Left))
        {
            return None;
        }
        // A rank that exits just after a fault passes the blame on to that fault's cause.
        if matches!(failure.kind, Died | Left | Unreachable)
            && let Some(fault) = self.fault_around(rank, now)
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
        self.faults.get(&rank).filter(|_| at.max(moment) - at.min(moment) < GIVE_UP_WINDOW)
    }

    /// The cause behind an error of rank `asker` that blames `blamed`, which may have only given up.
    pub fn first_cause(&self, blamed: usize, asker: usize) -> Option<&Cause> {
        let latest = self.of(blamed).map(|failure| &failure.cause).or(self.mismatches.get(&blamed));
        if latest.is_some_and(Cause::is_mismatch) {
            return latest;
        }
        // A cause that leads back to the asker is only the echo of its own error.
        let blames_a_third = |failure: &Failure| ![blamed, asker].contains(&failure.cause.culprit);
        if let Some(gone) = self.gone(blamed) {
            if blames_a_third(gone) {
                return Some(&gone.cause);
            }
            // A connection can break before the gossip of why has arrived.
            if gone.kind == FailureKind::Unreachable
                && let Some(&gone_at) = self.gone_at.get(&blamed)
                && let Some(fault) = self.fault_around(blamed, gone_at)
                && blames_a_third(fault)
            {
                return Some(&fault.cause);
            }
        }
        let failures = self.of(blamed).into_iter().chain(self.all());
        failures.map(|failure| &failure.cause).find(|cause| cause.culprit == blamed)
    }

    /// Why `rank`, which is this one, stops work at `now`. It is `None` if the rank has carried on
    /// since every failure.
    pub fn reason_to_give_up(&self, rank: usize, now: Instant) -> Option<&Cause> {
        let failure = self.fault_around(rank, now).or_else(|| self.earliest_open_failure(now))?;
        match self.first_cause(failure.cause.culprit, rank) {
            Some(earlier) if earlier.culprit != failure.cause.culprit => Some(earlier),
            _ => Some(&failure.cause),
        }
    }

    /// The earliest of the failures that are recent, or that the application has not acknowledged.
    fn earliest_open_failure(&self, now: Instant) -> Option<&Failure> {
        let recent = self.gone.values().filter(|gone| {
            let at = self.gone_at.get(&gone.rank);
            gone.kind.is_fatal() && at.is_some_and(|&at| now - at < GIVE_UP_WINDOW)
        });
        let unacknowledged = self
            .all()
            .filter(|failure| self.peer_state(failure.rank) & peer_state::UNACKNOWLEDGED != 0);
        recent.chain(unacknowledged).min_by_key(|failure| failure.cause.at)
    }

    /// Why `rank` will never answer again, if that is known.
    pub fn gone(&self, rank: usize) -> Option<&Failure> {
        self.gone.get(&rank)
    }

    /// Why `rank` is gone, or else its latest fault.
    pub fn of(&self, rank: usize) -> Option<&Failure> {
        self.gone.get(&rank).or(self.faults.get(&rank))
    }

    /// The ranks that are gone, and then the faults.
    pub fn all(&self) -> impl Iterator<Item = &Failure> {
        self.gone.values().chain(self.faults.values())
    }

    /// Notes that the application knows of the failures so far whose culprits are these ranks.
    pub fn acknowledge(&mut self, ranks: &[usize]) {
        for Failure { cause, .. } in self.gone.values().chain(self.faults.values()) {
            if ranks.contains(&cause.culprit) {
                self.acknowledged_causes.insert((cause.culprit, cause.serial));
            }
        }
        self.acknowledged_ranks.extend(ranks.iter().filter(|rank| self.gone.contains_key(rank)));
    }

    /// Counts a collective call on the host, and forgets the faults before it. Returns the ranks whose
    /// state may have changed.
    pub fn finish_collective(&mut self) -> Vec<usize> {
        self.epoch += 1;
        self.acknowledged_causes.retain(|&(_, serial)| serial == 0);
        let ranks = self.faults.keys().copied().collect();
        self.faults.retain(|_, fault| fault.epoch >= self.epoch);
        ranks
    }
}

#[cfg(test)]
mod tests {
    use super::FailureKind::*;
    use super::*;
    use peer_state::{FAILED, UNACKNOWLEDGED};

    impl FailureTable {
        fn record_now(&mut self, failure: Failure) -> Option<&Failure> {
            self.record(Instant::now(), failure)
        }
    }

    fn fault(rank: usize, cause: (usize, u64), epoch: u64) -> Failure {
        Failure { rank, kind: Faulted, cause: Cause::new(cause.0, cause.1, "the cause"), epoch }
    }

    #[test]
    fn a_rank_that_gives_up_and_exits_passes_the_blame_on() {
        let mut table = FailureTable::default();
        table.record_now(fault(1, (2, 0), 0));
        let recorded = table.record_now(Failure::of(1, Died, "rank 1 died")).unwrap();
        assert_eq!(recorded.to_string(), "the cause, and rank 1 gave up after that");
        assert_eq!(table.peer_state(1), 3 | FAILED | UNACKNOWLEDGED);
    }

    #[test]
    fn a_rank_that_gives_up_and_leaves_is_marked_as_gone_though_another_is_to_blame() {
        let mut table = FailureTable::default();
        table.record_now(fault(1, (2, 0), 0));
        table.record_now(Failure::of(1, Left, ""));
        assert_eq!(table.peer_state(1), 3 | peer_state::LEFT | UNACKNOWLEDGED);
    }

    #[test]
    fn a_cause_ends_waits_only_until_the_application_knows_of_it() {
        let mut table = FailureTable::default();
        table.record_now(Failure::of(2, Died, ""));
        table.acknowledge(&[2]);
        table.record_now(fault(1, (2, 0), 0));
        assert_eq!([1, 2].map(|rank| table.peer_state(rank)), [0, 3 | FAILED]);
        table.record_now(fault(1, (1, 7), 0));
        assert_eq!(table.peer_state(1), 2 | UNACKNOWLEDGED);
    }

    #[test]
    fn a_second_death_is_news_and_after_a_while_has_its_own_cause() {
        for (after, culprit) in [(Duration::ZERO, 2), (GIVE_UP_WINDOW, 1)] {
            let mut table = FailureTable::default();
            let start = Instant::now();
            table.record(start, Failure::of(2, Died, ""));
            table.record(start, fault(1, (2, 0), 0));
            table.acknowledge(&[2]);
            table.record(start + after, Failure::of(1, Died, ""));
            assert_eq!(table.peer_state(1), (culprit + 1) | FAILED | UNACKNOWLEDGED);
        }
    }

    #[test]
    fn a_rank_that_exits_after_its_own_fault_is_not_said_to_have_died() {
        let mut table = FailureTable::default();
        table.record_now(fault(1, (1, 7), 0));
        let recorded = table.record_now(Failure::of(1, Died, "rank 1 died")).unwrap();
        assert_eq!(recorded.to_string(), "the cause, and rank 1 exited after that");
    }

    #[test]
    fn a_broken_connection_is_traced_to_gossip_that_comes_after_it_but_not_to_its_own_echo() {
        for (reason, culprit) in [(2, 2), (0, 1)] {
            let mut table = FailureTable::default();
            table.record_now(Failure::of(1, Unreachable, ""));
            table.record_now(fault(1, (reason, 7), 0));
            assert_eq!(table.first_cause(1, 0).unwrap().culprit, culprit);
        }
    }

    #[test]
    fn a_failure_that_was_survived_is_no_reason_to_give_up_later() {
        let mut table = FailureTable::default();
        let start = Instant::now();
        table.record(start, Failure::of(2, Died, ""));
        table.record(start, fault(0, (2, 0), 0));
        let reason =
            |table: &FailureTable, after| Some(table.reason_to_give_up(0, start + after)?.culprit);
        assert_eq!(reason(&table, GIVE_UP_WINDOW), Some(2));
        table.acknowledge(&[2]);
        assert_eq!(
            [Duration::ZERO, GIVE_UP_WINDOW].map(|after| reason(&table, after)),
            [Some(2), None]
        );
    }

    #[test]
    fn a_collective_call_clears_the_faults_before_it_and_no_others() {
        let mut table = FailureTable::default();
        table.record_now(fault(1, (1, 1), 0));
        table.record_now(fault(2, (2, 1), 1));
        assert_eq!(table.finish_collective(), [1, 2]);
        assert!(table.record_now(fault(3, (3, 1), 0)).is_none());
        assert_eq!([1, 2, 3].map(|rank| table.peer_state(rank)), [0, 3 | UNACKNOWLEDGED, 0]);
    }
}
