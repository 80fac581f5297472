//! Connections that the failure detector makes after set-up, in the background.
//!
//! - A *spare* connection to a neighbour on another host is tied to one interface. That may lead
//!   nowhere, and set-up must not wait to find out.
//! - A rank whose *successor* has gone connects to the next rank that has not. The ranks that are left
//!   thus always form a ring, and gossip reaches them all however many have gone.

use super::neighbour::Frame;
use crate::bootstrap::MessageSocket;
use gin_proxy::tcp::{Address, Connector};
use rustix::event::PollFd;
use std::collections::{BTreeMap, VecDeque};
use std::io::ErrorKind;
use std::time::{Duration, Instant};

/// How many messages of each origin are kept for the connections that are still to come.
const HISTORY: usize = 32;
/// The pause before a rank is dialled again whose host could not be reached.
const REDIAL_DELAY: Duration = Duration::from_secs(1);

/// What has become of a dial, or of another rank's.
pub enum DialOutcome {
    Connected(MessageSocket),
    /// The successor's host says that nothing listens at its address any more.
    Refused,
}

/// The attempts to reach one successor.
struct SuccessorDial {
    rank: usize,
    since: Instant,
    /// When to dial next. It is `None` while a dial is under way.
    due: Option<Instant>,
}

/// The listeners and dials behind those connections. The default has none.
#[derive(Default)]
pub struct Dialer {
    /// For successors and predecessors. It is `None` if all ranks are neighbours anyway.
    ring: Option<Connector>,
    /// Where each rank's `ring` listens.
    addresses: Vec<Option<Address>>,
    successor: Option<SuccessorDial>,
    spares: Vec<Connector>,
    /// When the spares that have not connected are given up.
    spares_deadline: Option<Instant>,
    /// The latest gossip, by origin. A new connection starts with it. Otherwise later gossip could
    /// overtake it there, and it would then count as a duplicate.
    history: BTreeMap<usize, VecDeque<Frame>>,
}

impl Dialer {
    /// Lets this rank dial any other at its address, and be dialled by any.
    pub fn keep_listening(&mut self, connector: Connector, addresses: Vec<Option<Address>>) {
        self.ring = Some(connector);
        self.addresses = addresses;
    }

    /// Takes the connections that `spares` make until `deadline`.
    pub fn await_spares(&mut self, spares: Vec<Connector>, deadline: Instant) {
        self.spares = spares;
        self.spares_deadline = Some(deadline);
    }

    /// Keeps a frame of gossip for later connections, if there can be any.
    pub fn remember(&mut self, origin: usize, frame: &Frame) {
        if self.ring.is_some() || !self.spares.is_empty() {
            let history = self.history.entry(origin).or_default();
            if history.len() == HISTORY {
                history.pop_front();
            }
            history.push_back(frame.clone());
        }
    }

    pub fn poll_fds(&self) -> impl Iterator<Item = PollFd<'_>> {
        self.ring.iter().flat_map(Connector::pending)
    }

    /// Keeps dialling `rank`, and returns for how long that has gone on.
    pub fn dial_successor(&mut self, rank: usize, now: Instant) -> Duration {
        let Some(connector) = &mut self.ring else { return Duration::ZERO };
        self.successor.take_if(|dial| dial.rank != rank);
        let dial = self.successor.get_or_insert(SuccessorDial { rank, since: now, due: Some(now) });
        if dial.due.take_if(|due| *due <= now).is_some()
            && let Some(address) = self.addresses[rank]
        {
            connector.dial(rank, address);
        }
        now - dial.since
    }

    /// Counts the time spent dialling from `now`.
    pub fn restart_timer(&mut self, now: Instant) {
        if let Some(dial) = &mut self.successor {
            dial.since = now;
        }
    }

    /// What has happened since the last call, each with the other rank.
    pub fn take_outcomes(&mut self, now: Instant) -> Vec<(usize, DialOutcome)> {
        let mut outcomes = Vec::new();
        let mut streams = Vec::new();
        for (rank, connection) in self.ring.iter_mut().flat_map(Connector::take) {
            match connection {
                Ok(stream) => {
                    self.successor.take_if(|dial| dial.rank == rank);
                    streams.push((rank, stream));
                }
                Err(why) if why.kind() == ErrorKind::ConnectionRefused => {
                    outcomes.push((rank, DialOutcome::Refused));
                }
                Err(_) => {
                    if let Some(dial) = self.successor.as_mut().filter(|dial| dial.rank == rank) {
                        dial.due = Some(now + REDIAL_DELAY);
                    }
                }
            }
        }
        for (rank, connection) in self.spares.iter_mut().flat_map(Connector::take) {
            match connection {
                Ok(stream) => streams.push((rank, stream)),
                Err(why) => {
                    tracing::info!("the failure detector has no spare link to rank {rank}: {why}");
                }
            }
        }
        for (rank, stream) in streams {
            let Ok(mut socket) = MessageSocket::new(stream.into()) else { continue };
            socket.post(&Frame::Heartbeat);
            for frame in self.history.values().flatten() {
                socket.post(frame);
            }
            outcomes.push((rank, DialOutcome::Connected(socket)));
        }
        if self.spares_deadline.is_some_and(|deadline| now >= deadline) {
            self.spares.clear();
        }
        outcomes
    }
}
