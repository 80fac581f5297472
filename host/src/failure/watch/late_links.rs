//! Connections that the watch makes after set-up, without waiting for them.
//!
//! - A *spare* to a neighbour on another host is tied to one interface. That may lead nowhere, and
//!   set-up must not wait to find out.
//! - A rank whose successor has gone connects to the next that has not. The ranks that are left thus
//!   always form a ring, and news reaches them all however many have gone.

use super::news::Frame;
use crate::bootstrap::Wire;
use gin_proxy::tcp::{Address, Connector};
use rustix::event::PollFd;
use std::collections::{BTreeMap, VecDeque};
use std::io::ErrorKind;
use std::time::{Duration, Instant};

/// How much of each rank's news is kept for the connections that are still to come.
const HISTORY: usize = 32;
/// The pause before a rank is dialled again whose host could not be reached.
const REDIAL: Duration = Duration::from_secs(1);

/// What has become of a connection.
pub enum Outcome {
    Connected(Wire),
    /// Its host says that nothing listens at the successor's address any more.
    Refused,
}

/// The successor that is being dialled.
struct Attempt {
    rank: usize,
    since: Instant,
    /// When to dial. It is empty while a dial is under way.
    due: Option<Instant>,
}

/// The listeners and dials behind those connections.
#[derive(Default)]
pub struct LateLinks {
    /// There if some rank is not a neighbour. It comes with every rank's address.
    ring: Option<(Connector, Vec<Option<Address>>)>,
    attempt: Option<Attempt>,
    /// They are dropped at that time.
    spares: Option<(Vec<Connector>, Instant)>,
    /// By origin. A new connection starts with it, or later news could overtake it there.
    history: BTreeMap<usize, VecDeque<Frame>>,
}

impl LateLinks {
    pub fn new(
        ring: Option<(Connector, Vec<Option<Address>>)>,
        spares: Vec<Connector>,
        spares_until: Instant,
    ) -> Self {
        let spares = (!spares.is_empty()).then_some((spares, spares_until));
        Self { ring, spares, ..Self::default() }
    }

    pub fn remember(&mut self, origin: usize, news: &Frame) {
        if self.ring.is_some() || self.spares.is_some() {
            let history = self.history.entry(origin).or_default();
            if history.len() == HISTORY {
                history.pop_front();
            }
            history.push_back(news.clone());
        }
    }

    pub fn pending(&self) -> impl Iterator<Item = PollFd<'_>> {
        self.ring.iter().flat_map(|(connector, _)| connector.pending())
    }

    /// Keeps dialling `successor`, and returns for how long that has gone on.
    pub fn reach(&mut self, successor: usize, now: Instant) -> Duration {
        let Some((connector, addresses)) = &mut self.ring else { return Duration::ZERO };
        self.attempt.take_if(|attempt| attempt.rank != successor);
        let first = Attempt { rank: successor, since: now, due: Some(now) };
        let attempt = self.attempt.get_or_insert(first);
        if attempt.due.take_if(|due| *due <= now).is_some()
            && let Some(address) = addresses[successor]
        {
            connector.dial(successor, address);
        }
        now - attempt.since
    }

    /// The time for which this rank was stopped itself does not count against its successor.
    pub fn excuse(&mut self, now: Instant) {
        if let Some(attempt) = &mut self.attempt {
            attempt.since = now;
        }
    }

    /// What has happened since the last call, by rank.
    pub fn take(&mut self, now: Instant) -> Vec<(usize, Outcome)> {
        let mut outcomes = Vec::new();
        let mut streams = Vec::new();
        for (rank, connection) in self.ring.iter_mut().flat_map(|(connector, _)| connector.take()) {
            let attempt = self.attempt.as_mut().filter(|attempt| attempt.rank == rank);
            match (connection, attempt) {
                (Ok(stream), _) => {
                    self.attempt.take_if(|attempt| attempt.rank == rank);
                    streams.push((rank, stream));
                }
                (Err(why), _) if why.kind() == ErrorKind::ConnectionRefused => {
                    outcomes.push((rank, Outcome::Refused));
                }
                (Err(_), Some(attempt)) => attempt.due = Some(now + REDIAL),
                (Err(_), None) => {}
            }
        }
        for connector in self.spares.iter_mut().flat_map(|(connectors, _)| connectors) {
            for (rank, connection) in connector.take() {
                match connection {
                    Ok(stream) => streams.push((rank, stream)),
                    Err(why) => tracing::info!("the watch has no spare to rank {rank}: {why}"),
                }
            }
        }
        for (rank, stream) in streams {
            let Ok(mut wire) = Wire::new(stream.into()) else { continue };
            wire.post(&Frame::Heartbeat);
            for news in self.history.values().flatten() {
                wire.post(news);
            }
            outcomes.push((rank, Outcome::Connected(wire)));
        }
        self.spares.take_if(|(_, until)| now >= *until);
        outcomes
    }
}
