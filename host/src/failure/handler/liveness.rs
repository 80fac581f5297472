//! Decides that another rank has died, is frozen or cut off, or has left.
//!
//! The failure detector only reports what happens on its links, as [`LinkEvent`]s. The rules are:
//!
//! | A rank is | When |
//! |---|---|
//! | `Died` | Its process closes its sockets without a goodbye. |
//! | `Silent` | No chain of working links leads to it. So one broken link expels nobody. |
//! | `Left` | It says goodbye, or nothing listens at its address and no chain of links leads to it. |
//!
//! A silent rank that has this rank's windows mapped is killed first. It counts as failed only once
//! its process has ended, so that nothing writes to the windows after an error has named it.

use super::reachability::LinkGraph;
use super::state::FailureHandler;
use crate::failure::gossip::{Gossip, LinkState};
use gin_proxy::{Failure, FailureKind};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// How long to wait for gossip that explains why a rank no longer listens.
const EXPLANATION_DELAY: Duration = Duration::from_millis(500);

/// What the failure detector has seen of one other rank.
#[derive(Clone, Copy, Debug)]
pub enum LinkEvent {
    /// It was not a neighbour, and now there is a connection to it.
    Connected,
    /// It has been silent for longer than the limit.
    FellSilent,
    /// It speaks again after `FellSilent`.
    HeardAgain,
    /// Its process has closed its connections. It `owed_goodbye` if it knew of them.
    HungUp { owed_goodbye: bool },
    /// Its host says that nothing listens at its address.
    DialRefused,
    /// It has been dialled in vain for as long as a rank may be silent.
    DialTimedOut,
    /// Its process has ended, after [`Peers::kill`].
    ProcessEnded,
    /// It was declared failed, and its host has received that message. So it aborts as soon as it wakes.
    ExpulsionDelivered,
}

/// What [`Liveness`] can do to the other ranks.
pub trait Peers {
    /// Sends this rank's gossip to all of them.
    fn broadcast(&mut self, gossip: &Gossip);

    /// Kills the process of `rank` if it has this rank's windows mapped. Returns whether it has.
    fn kill(&mut self, rank: usize) -> bool;
}

/// One rank's view of which other processes are alive. Ranks that are threads of one process need none.
pub struct Liveness {
    handler: Arc<FailureHandler>,
    /// The name of each rank's host.
    hosts: Vec<String>,
    links: LinkGraph,
    /// The ranks that have said goodbye.
    left: BTreeSet<usize>,
    /// The ranks that have refused a connection, but to which other links still lead. A firewall may
    /// have refused it. If they are gone, their neighbours will say so.
    refused: BTreeSet<usize>,
    /// The ranks that have refused a connection and to which no link leads, and since when.
    vanished: BTreeMap<usize, Instant>,
    /// The failures to record once those ranks' killed processes have ended.
    being_killed: BTreeMap<usize, Failure>,
    /// Whether anything has happened since the last search for silent ranks.
    has_changed: bool,
}

impl Liveness {
    pub fn new(handler: Arc<FailureHandler>, hosts: Vec<String>) -> Self {
        Self {
            links: LinkGraph::new(handler.world_size),
            handler,
            hosts,
            left: BTreeSet::new(),
            refused: BTreeSet::new(),
            vanished: BTreeMap::new(),
            being_killed: BTreeMap::new(),
            has_changed: false,
        }
    }

    /// Acts on what the failure detector has seen of `rank`.
    pub fn on_event(&mut self, rank: usize, event: LinkEvent, peers: &mut dyn Peers) {
        let link = |state| Gossip::Link { neighbour: rank, state };
        let is_reported_silent = self.links.is_silent(self.handler.rank, rank);
        match event {
            LinkEvent::Connected => {
                self.announce(link(LinkState::Opened), peers);
                if is_reported_silent {
                    self.announce(link(LinkState::Heard), peers);
                }
            }
            LinkEvent::FellSilent => self.announce(link(LinkState::Silent), peers),
            LinkEvent::HeardAgain => self.announce(link(LinkState::Heard), peers),
            LinkEvent::HungUp { owed_goodbye: true } => self.declare_dead(rank, peers),
            LinkEvent::HungUp { owed_goodbye: false } => {
                self.announce(link(LinkState::Closed), peers)
            }
            LinkEvent::DialRefused => {
                self.refused.insert(rank);
                self.has_changed = true;
            }
            LinkEvent::DialTimedOut if is_reported_silent => {}
            // It counts as one more silent link, so the rank stays if any other leads to it.
            LinkEvent::DialTimedOut => {
                self.announce(link(LinkState::Opened), peers);
                self.announce(link(LinkState::Silent), peers);
            }
            LinkEvent::ProcessEnded => {
                if let Some(failure) = self.being_killed.remove(&rank) {
                    self.announce(Gossip::Fenced { rank }, peers);
                    self.handler.record(failure);
                }
            }
            LinkEvent::ExpulsionDelivered => self.announce(Gossip::Fenced { rank }, peers),
        }
    }

    /// Acts on a message from rank `origin`, and passes it on to the handler.
    pub fn on_gossip(&mut self, origin: usize, gossip: Gossip, peers: &mut dyn Peers) {
        self.has_changed = true;
        match &gossip {
            &Gossip::Link { neighbour, state } => self.links.update(origin, neighbour, state),
            Gossip::Silent(ranks) => self.declare_silent(ranks, peers),
            // Others see its sockets close before its last thread and kernel have ended.
            Gossip::Failure(failure) if self.being_killed.contains_key(&failure.rank) => return,
            Gossip::Failure(failure) if failure.kind == FailureKind::Left => {
                self.left.insert(failure.rank);
            }
            _ => {}
        }
        self.handler.on_gossip(origin, gossip);
    }

    /// Makes the decisions that follow from the events and gossip so far.
    pub fn decide(&mut self, now: Instant, peers: &mut dyn Peers) {
        if self.handler.health.aborted() {
            return;
        }
        if std::mem::take(&mut self.has_changed) {
            self.find_vanished(now);
            let silent = self.links.silent_ranks(self.handler.rank, |rank| self.fate(rank));
            // Every rank works this out for itself. Their neighbours also say so, since that is how
            // the silent ranks learn of it if they wake.
            let neighbours = self.links.neighbours(self.handler.rank);
            if silent.iter().any(|rank| neighbours.contains(rank)) {
                peers.broadcast(&Gossip::Silent(silent.clone()));
            }
            self.declare_silent(&silent, peers);
        }
        self.declare_left(now, peers);
    }

    /// The next rank after this one that is still there. While every rank has a link to its
    /// successor, gossip reaches them all however many have gone.
    pub fn successor(&self) -> Option<usize> {
        if self.handler.health.aborted() {
            return None;
        }
        let own = self.handler.rank;
        let mut later = (own + 1..self.handler.world_size).chain(0..own);
        later.find(|&rank| self.fate(rank).is_none() && !self.refused.contains(&rank))
    }

    /// Whether `rank` has been declared failed as frozen or cut off.
    pub fn is_expelled(&self, rank: usize) -> bool {
        self.handler.departure(rank).is_some_and(|gone| gone.kind == FailureKind::Silent)
    }

    /// Why `rank` is out of the job or about to be, if it is.
    fn fate(&self, rank: usize) -> Option<FailureKind> {
        if self.left.contains(&rank) || self.vanished.contains_key(&rank) {
            Some(FailureKind::Left)
        } else if self.being_killed.contains_key(&rank) {
            Some(FailureKind::Silent)
        } else {
            Some(self.handler.departure(rank)?.kind)
        }
    }

    fn announce(&mut self, gossip: Gossip, peers: &mut dyn Peers) {
        peers.broadcast(&gossip);
        self.on_gossip(self.handler.rank, gossip, peers);
    }

    fn declare_dead(&mut self, rank: usize, peers: &mut dyn Peers) {
        let is_explained = self.left.contains(&rank)
            || self.being_killed.contains_key(&rank)
            || self.handler.departure(rank).is_some();
        // A rank that has been declared failed sees its neighbours hang up, which is not their failure.
        if is_explained || self.handler.health.aborted() {
            return;
        }
        let host = &self.hosts[rank];
        let text = format!("rank {rank} on {host} died, or exited with its communicator open");
        self.announce(Gossip::Failure(Failure::of(rank, FailureKind::Died, text)), peers);
    }

    fn declare_silent(&mut self, ranks: &[usize], peers: &mut dyn Peers) {
        // A rank that has been declared failed itself has no say over the others' processes.
        let may_kill = !ranks.contains(&self.handler.rank) && !self.handler.health.aborted();
        for &rank in ranks {
            if rank >= self.handler.world_size || self.fate(rank).is_some() {
                continue;
            }
            let has_stopped_answering = self.links.is_silent_to_anyone(rank);
            let why = if has_stopped_answering {
                "has stopped answering"
            } else {
                "was heard only through ranks that are lost"
            };
            let host = &self.hosts[rank];
            let text = format!("rank {rank} on {host} {why}, so it is frozen or cut off");
            let failure = Failure::of(rank, FailureKind::Silent, text);
            if has_stopped_answering && may_kill && peers.kill(rank) {
                tracing::warn!(
                    "{failure}; killing its process, which could still write to the windows here"
                );
                self.being_killed.insert(rank, failure);
            } else {
                self.handler.record(failure);
            }
        }
    }

    fn find_vanished(&mut self, now: Instant) {
        if self.refused.is_empty() {
            return;
        }
        let heard = self.links.heard_by(self.handler.rank, |rank| self.fate(rank).is_some());
        for rank in std::mem::take(&mut self.refused) {
            if self.fate(rank).is_some() {
                continue;
            }
            if heard.contains(&rank) || self.links.is_silent_to_anyone(rank) {
                self.refused.insert(rank);
            } else {
                self.vanished.insert(rank, now);
            }
        }
    }

    /// A rank that went together with all its neighbours has left nobody to say how.
    fn declare_left(&mut self, now: Instant, peers: &mut dyn Peers) {
        for (rank, since) in std::mem::take(&mut self.vanished) {
            if now - since < EXPLANATION_DELAY {
                self.vanished.insert(rank, since);
            } else if self.fate(rank).is_none() {
                let text = format!("rank {rank} has dropped its communicator or exited");
                self.announce(Gossip::Failure(Failure::of(rank, FailureKind::Left, text)), peers);
            }
        }
    }
}
