//! Rank 0's side of the bootstrap: it admits the ranks of its job, or tells them all why the job
//! cannot start.

use super::deadline::Deadline;
use super::handshake::{Answer, Claim};
use super::message_socket::MessageSocket;
use super::reply::{send_error, to_root_error};
use super::root_listener::{Authenticated, RootListener};
use gin_base::error::{Error, Result, fail};
use gin_base::job::Job;
use gin_base::outcome::check_same_as_rank_0;
use gin_base::rank_names::name_ranks;
use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, Instant};

/// How long rank 0 stays after a failure, to tell the ranks that have not arrived yet.
const LINGER: Duration = Duration::from_secs(1);

/// Waits for ranks 1 and up, and returns their connections in order.
pub fn admit(job: &Job, deadline: &Deadline) -> Result<Vec<MessageSocket>> {
    let mut listener = RootListener::open(job, deadline)?;
    let mut admission = Admission {
        job,
        deadline,
        admitted: BTreeMap::new(),
        expected: job.world - 1,
        failure: None,
        told_of_failure: HashSet::new(),
    };
    while !admission.is_over() {
        if let Err(error) = deadline.check() {
            let missing = admission.missing_ranks();
            let what = format!(
                "waiting at {} for {}{}",
                job.root,
                name_ranks(&missing),
                listener.remarks()
            );
            admission.fail(error.during(what).awaiting(missing));
            break;
        }
        match listener.poll(job.world - 1 - admission.admitted.len()) {
            Ok(clients) => {
                for client in clients {
                    admission.answer(client);
                }
            }
            Err(error) => admission.fail(error),
        }
    }
    match admission.failure {
        Some(failure) => Err(failure.error),
        None => Ok(admission.admitted.into_values().map(|client| client.socket).collect()),
    }
}

/// The state of [`admit`]: which ranks have arrived, and whether the job has failed to start.
struct Admission<'a> {
    job: &'a Job,
    deadline: &'a Deadline<'a>,
    /// By rank. It is emptied at a failure.
    admitted: BTreeMap<usize, Authenticated>,
    /// How many ranks there are besides rank 0. If the ranks disagree on the world size, the largest
    /// counts, so that all of them are told.
    expected: usize,
    failure: Option<Failure>,
    /// The rank and the instance of each client that has been sent the failure.
    told_of_failure: HashSet<(usize, [u8; 16])>,
}

/// Why the job cannot start.
struct Failure {
    error: Error,
    /// Ranks that arrive before this are told of it.
    linger_until: Instant,
}

impl Admission<'_> {
    /// Whether all ranks have been admitted, or there is nobody left to tell of the failure.
    fn is_over(&mut self) -> bool {
        if let Some(failure) = &self.failure {
            return self.told_of_failure.len() >= self.expected
                || Instant::now() >= failure.linger_until;
        }
        if self.admitted.len() == self.expected {
            // Wait on for a rank that has gone meanwhile. It may be restarted, or try again.
            self.admitted.retain(|_, client| !client.socket.has_hung_up());
        }
        self.admitted.len() == self.expected
    }

    fn missing_ranks(&self) -> Vec<usize> {
        let is_missing =
            |rank: &usize| self.admitted.get(rank).is_none_or(|client| client.socket.has_hung_up());
        (1..self.job.world).filter(is_missing).collect()
    }

    /// Finishes a client's handshake: admits it, or tells it why the job cannot start.
    fn answer(&mut self, mut client: Authenticated) {
        let Claim { rank, instance, world, .. } = client.claim;
        if self.admitted.get(&rank).is_some_and(|earlier| earlier.socket.has_hung_up()) {
            self.admitted.remove(&rank);
        }
        // A rank that has its answer already is early for the job's next communicator, or has come by
        // two addresses. Hang up on it: it connects again if it needs to.
        let is_admitted =
            self.admitted.get(&rank).is_some_and(|earlier| earlier.claim.instance == instance);
        if is_admitted || self.told_of_failure.contains(&(rank, instance)) {
            return;
        }

        self.expected = self.expected.max(world.saturating_sub(1));
        if let Err(error) = self.check_claim(&client.claim) {
            self.fail(error);
        }
        let verdict = match &self.failure {
            Some(failure) => Err(to_root_error(&failure.error)),
            None => Ok(()),
        };
        let answer = Answer::Authenticated { signature: client.signature, verdict };
        let sent = client.socket.send_now(&answer);
        if self.failure.is_some() {
            self.told_of_failure.insert((rank, instance));
        } else if sent.is_ok() {
            self.admitted.insert(rank, client);
        }
    }

    fn check_claim(&self, &Claim { ref version, world, rank, .. }: &Claim) -> Result<()> {
        check_same_as_rank_0("the version of gin-rt", env!("CARGO_PKG_VERSION"), rank, version)?;
        check_same_as_rank_0("the world size", self.job.world, rank, world)?;
        if !(1..world).contains(&rank) || self.admitted.contains_key(&rank) {
            fail!(Mismatch, "two processes say that they are rank {rank}");
        }
        Ok(())
    }

    /// Records the failure, unless there is an earlier one, and sends it to the admitted ranks.
    fn fail(&mut self, error: Error) {
        let linger_until = Instant::now() + LINGER;
        let failure = self.failure.get_or_insert(Failure { error, linger_until });
        for (rank, mut client) in std::mem::take(&mut self.admitted) {
            send_error(&mut client.socket, &failure.error, self.deadline);
            self.told_of_failure.insert((rank, client.claim.instance));
        }
    }
}
