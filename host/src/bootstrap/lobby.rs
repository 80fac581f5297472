//! Rank 0's callers, until they show that they know the token. Nothing here waits for a caller, and
//! what a caller can make rank 0 hold or log is bounded.

use super::handshake::{Answer, Challenge, Claim, Hello, MAX_FRAME};
use super::sockets::Listener;
use super::wire::{Deadline, Wire, await_input};
use gin_base::error::Result;
use gin_base::job::{Digest, Job};
use gin_base::logging::warn;
use gin_proxy::SetupError;
use gin_proxy::descriptors::is_out_of_descriptors;
use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

/// Connections that may be open beyond the ranks that are still expected.
const STRANGERS: usize = 64;
/// Connections that are accepted before those that are open get their turn.
const BATCH: usize = 16;
/// How long a caller has to say who it is, before it must give its descriptor to the next.
const TIME_TO_ANSWER: Duration = Duration::from_millis(250);

pub struct Lobby<'a> {
    job: &'a Job,
    listener: Listener,
    /// The oldest comes first.
    callers: Vec<Caller>,
    wrong_tokens: usize,
    /// Why the last attempt to accept failed.
    trouble: Option<io::Error>,
}

struct Caller {
    wire: Wire,
    from: Option<IpAddr>,
    challenge: Challenge,
    since: Instant,
}

/// A caller who knows the token, and waits for an answer with rank 0's `signature`.
pub struct Member {
    pub wire: Wire,
    pub claim: Claim,
    pub signature: Digest,
}

impl<'a> Lobby<'a> {
    pub fn open(job: &'a Job, deadline: &Deadline) -> Result<Self> {
        let listener = Listener::open(job, deadline)?;
        if job.token.is_guessable() && listener.faces_the_network() {
            warn(format_args!(
                "GIN_TOKEN is not set, so anyone who reaches {} can guess this job's token and \
                 join it; give every rank the same secret in GIN_TOKEN",
                job.root
            ));
        }
        Ok(Self { job, listener, callers: Vec::new(), wrong_tokens: 0, trouble: None })
    }

    /// Waits briefly for more of the `expected` members.
    pub fn next_members(&mut self, expected: usize) -> Result<Vec<Member>> {
        // A listener that cannot accept stays readable.
        let listener = self.trouble.is_none().then(|| self.listener.socket.as_fd());
        await_input(self.callers.iter().map(|caller| caller.wire.as_fd()).chain(listener));
        let callers = std::mem::take(&mut self.callers);
        let was_empty = callers.is_empty();
        let members = callers.into_iter().filter_map(|caller| self.hear(caller)).collect();
        self.accept()?;
        // With no caller to make room, the members alone have used up the descriptors.
        if was_empty
            && self.callers.is_empty()
            && let Some(why) = self.trouble.take_if(|why| is_out_of_descriptors(why))
        {
            return Err(SetupError::during("accepting a rank's connection")(why).into());
        }
        let excess = self.callers.len().saturating_sub(expected + STRANGERS);
        // Accepting may have failed for lack of descriptors.
        let is_overdue = |caller: &Caller| caller.since.elapsed() >= TIME_TO_ANSWER;
        let needs_room = self.trouble.is_some() && self.callers.first().is_some_and(is_overdue);
        for _ in 0..excess.max(needs_room.into()) {
            self.evict();
        }
        Ok(members)
    }

    /// What may explain why a rank has not come.
    pub fn remarks(&self) -> String {
        let mut remarks = String::new();
        if self.wrong_tokens > 0 {
            remarks += &format!(" (calls with another GIN_TOKEN: {})", self.wrong_tokens);
        }
        if let Some(why) = &self.trouble {
            remarks += &format!(" (accept: {why})");
        }
        remarks
    }

    fn accept(&mut self) -> Result<()> {
        self.trouble = None;
        for _ in 0..BATCH {
            match self.listener.accept() {
                Ok(Some((socket, from))) => {
                    let challenge = Challenge::new()?;
                    if let Ok(mut wire) = Wire::new(socket)
                        && wire.send_now(&challenge).is_ok()
                    {
                        self.callers.push(Caller { wire, from, challenge, since: Instant::now() });
                    }
                }
                Ok(None) => {}
                Err(why) if why.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(why) => {
                    self.trouble = Some(why).filter(|why| why.kind() != io::ErrorKind::WouldBlock);
                    break;
                }
            }
        }
        Ok(())
    }

    /// Keeps a caller who has not said who it is yet.
    fn hear(&mut self, mut caller: Caller) -> Option<Member> {
        let Some(hello) = caller.wire.try_receive::<Hello>(MAX_FRAME).ok()? else {
            self.callers.push(caller);
            return None;
        };
        let signature = caller.challenge.countersign(self.job, self.listener.choice, &hello);
        if signature.is_none() {
            if self.wrong_tokens == 0 {
                let from =
                    caller.from.map_or("this host".into(), |from| from.to_canonical().to_string());
                warn(format_args!(
                    "turned away a call from {from} with another token; more are not logged"
                ));
            }
            self.wrong_tokens += 1;
            let _ = caller.wire.send_now(&Answer::OtherToken);
        }
        Some(Member { wire: caller.wire, claim: hello.claim, signature: signature? })
    }

    /// A member that is dropped all the same calls again.
    fn evict(&mut self) {
        if let Some(index) = oldest_of_busiest(self.callers.iter().map(|caller| caller.from)) {
            self.callers.remove(index);
        }
    }
}

/// The first caller from the address that has the most, so that a flood pushes out only itself.
fn oldest_of_busiest(sources: impl Iterator<Item = Option<IpAddr>>) -> Option<usize> {
    let mut by_source = HashMap::new();
    for (index, source) in sources.enumerate() {
        by_source.entry(source).or_insert((0, std::cmp::Reverse(index))).0 += 1;
    }
    by_source.into_values().max().map(|(_, oldest)| oldest.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_from_one_address_pushes_out_only_its_own_connections() {
        let evicted = |hosts: &[u8]| {
            oldest_of_busiest(hosts.iter().map(|&host| Some(IpAddr::from([127, 0, 0, host]))))
        };
        assert_eq!(evicted(&[1, 2, 9, 1, 9, 9]), Some(2));
        assert_eq!(evicted(&[1, 2, 3]), Some(0));
        assert_eq!(evicted(&[]), None);
    }
}
