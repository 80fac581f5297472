//! Rank 0 seats the members of its job, or tells them all why it cannot start.

use super::handshake::{Answer, Claim};
use super::message_list::MessageList;
use super::message_socket::{Deadline, MessageSocket};
use super::root_listener::{Member, RootListener};
use gin_base::error::{Error, ErrorKind, Result, fail};
use gin_base::job::Job;
use gin_base::outcome::check_same_as_rank_0;
use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, Instant};

/// How long a job that cannot start stays to tell the ranks that have not arrived yet.
const LINGER: Duration = Duration::from_secs(1);

/// What rank 0 answers: each rank's message for this one, or why the job cannot go on.
pub type Reply = Result<MessageList, (ErrorKind, String)>;

/// Tells a rank why it is not getting its messages. It may be gone, and then it needs no telling.
pub fn refuse(wire: &mut MessageSocket, error: &Error, deadline: &Deadline) {
    let _ = wire.send(&Reply::Err((error.kind(), error.to_string())), deadline);
}

/// Waits for ranks 1 and up, and returns their connections in order.
pub fn admit(job: &Job, deadline: &Deadline) -> Result<Vec<MessageSocket>> {
    let mut lobby = RootListener::open(job, deadline)?;
    let mut table = Admission {
        job,
        deadline,
        seats: BTreeMap::new(),
        told: HashSet::new(),
        expected: job.world - 1,
        verdict: None,
    };
    while !table.is_settled() {
        if let Err(error) = deadline.check() {
            let absent = table.absent();
            let what = format!("waiting at {} for {}{}", job.root, list(&absent), lobby.remarks());
            table.close(error.during(what).awaiting(absent));
            break;
        }
        match lobby.next_members(job.world - 1 - table.seats.len()) {
            Ok(members) => {
                for member in members {
                    table.greet(member);
                }
            }
            Err(error) => table.close(error),
        }
    }
    match table.verdict {
        Some((error, _)) => Err(error),
        None => Ok(table.seats.into_values().map(|seat| seat.wire).collect()),
    }
}

fn list(ranks: &[usize]) -> String {
    let named: Vec<_> = ranks.iter().take(8).map(|rank| format!("rank {rank}")).collect();
    match ranks.len() - named.len() {
        0 => named.join(", "),
        more => format!("{} and {more} more", named.join(", ")),
    }
}

struct Admission<'a> {
    job: &'a Job,
    deadline: &'a Deadline<'a>,
    seats: BTreeMap<usize, Member>,
    /// The rank and instance of each member that has heard the verdict.
    told: HashSet<(usize, [u8; 16])>,
    /// The most ranks besides rank 0 that any member believes there are.
    expected: usize,
    /// Why the job cannot start, and until when latecomers are told.
    verdict: Option<(Error, Instant)>,
}

impl Admission<'_> {
    fn is_settled(&mut self) -> bool {
        if let Some((_, until)) = &self.verdict {
            return self.told.len() >= self.expected || Instant::now() >= *until;
        }
        if self.seats.len() == self.expected {
            // A rank that has gone meanwhile may be restarted, or try again.
            self.seats.retain(|_, seat| !seat.wire.has_hung_up());
        }
        self.seats.len() == self.expected
    }

    fn absent(&self) -> Vec<usize> {
        let is_absent =
            |rank: &usize| self.seats.get(rank).is_none_or(|seat| seat.wire.has_hung_up());
        (1..self.job.world).filter(is_absent).collect()
    }

    fn greet(&mut self, mut member: Member) {
        let Claim { rank, instance, world, .. } = member.claim;
        if self.seats.get(&rank).is_some_and(|seat| seat.wire.has_hung_up()) {
            self.seats.remove(&rank);
        }
        // It is early for the next meeting, or came by two addresses. It calls again if it needs to.
        let seated = self.seats.get(&rank).is_some_and(|seat| seat.claim.instance == instance);
        if seated || self.told.contains(&(rank, instance)) {
            return;
        }
        self.expected = self.expected.max(world.saturating_sub(1));
        if let Err(error) = self.check(&member.claim) {
            self.close(error);
        }
        let verdict = match &self.verdict {
            Some((error, _)) => Err((error.kind(), error.to_string())),
            None => Ok(()),
        };
        let sent = member.wire.send_now(&Answer::Member { signature: member.signature, verdict });
        if self.verdict.is_some() {
            self.told.insert((rank, instance));
        } else if sent.is_ok() {
            self.seats.insert(rank, member);
        }
    }

    fn check(&self, &Claim { ref version, world, rank, .. }: &Claim) -> Result<()> {
        check_same_as_rank_0("the version of gin-rt", env!("CARGO_PKG_VERSION"), rank, version)?;
        check_same_as_rank_0("the world size", self.job.world, rank, world)?;
        if !(1..world).contains(&rank) || self.seats.contains_key(&rank) {
            fail!(Mismatch, "two processes say that they are rank {rank}");
        }
        Ok(())
    }

    fn close(&mut self, error: Error) {
        let (error, _) = self.verdict.get_or_insert((error, Instant::now() + LINGER));
        for (rank, mut seat) in std::mem::take(&mut self.seats) {
            refuse(&mut seat.wire, error, self.deadline);
            self.told.insert((rank, seat.claim.instance));
        }
    }
}
