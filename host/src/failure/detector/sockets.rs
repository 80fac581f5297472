//! Heartbeats and gossip over TCP, among ranks that are processes.

use super::dialer::{DialOutcome, Dialer};
use super::fence::Fence;
use super::limits::SilenceLimits;
use super::neighbour::{Frame, Neighbour};
use super::thread::Links;
use crate::bootstrap::MessageSocket;
use crate::failure::gossip::Gossip;
use crate::failure::handler::{FailureHandler, LinkEvent, Liveness, Peers};
use rustix::event::{PollFd, PollFlags};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// How long a rank that leaves waits for its neighbours' hosts to acknowledge its goodbye.
const LINGER: Duration = Duration::from_secs(2);

/// One rank's sockets to its neighbours. It reports what happens on them to [`Liveness`].
pub struct SocketLinks {
    liveness: Liveness,
    mesh: Mesh,
    limits: SilenceLimits,
    last_progress: Instant,
    last_heartbeat: Instant,
}

/// The connections themselves, and the flooding of gossip through them.
struct Mesh {
    rank: usize,
    neighbours: Vec<Neighbour>,
    dialer: Dialer,
    fence: Fence,
    /// By origin, the number of its latest gossip.
    latest: Vec<u64>,
}

impl Mesh {
    /// Sends a frame of gossip to every neighbour.
    fn flood(&mut self, origin: usize, frame: &Frame) {
        self.dialer.remember(origin, frame);
        for neighbour in &mut self.neighbours {
            neighbour.post(frame);
        }
    }

    fn neighbour(&mut self, rank: usize) -> Option<&mut Neighbour> {
        self.neighbours.iter_mut().find(|neighbour| neighbour.rank == rank)
    }
}

impl Peers for Mesh {
    fn broadcast(&mut self, gossip: &Gossip) {
        let origin = self.rank;
        self.latest[origin] += 1;
        let number = self.latest[origin];
        self.flood(origin, &Frame::Gossip { origin, number, gossip: gossip.clone() });
    }

    fn kill(&mut self, rank: usize) -> bool {
        self.fence.kill(rank)
    }
}

impl SocketLinks {
    /// `hosts` has the name of each rank's host, and `sockets` a connection to each neighbour.
    pub fn new(
        handler: &Arc<FailureHandler>,
        hosts: Vec<String>,
        sockets: Vec<(usize, MessageSocket)>,
        dialer: Dialer,
        fence: Fence,
        limits: SilenceLimits,
        now: Instant,
    ) -> Self {
        let neighbours =
            sockets.into_iter().map(|(rank, socket)| Neighbour::new(rank, socket, now));
        let mesh = Mesh {
            rank: handler.rank(),
            neighbours: neighbours.collect(),
            dialer,
            fence,
            latest: vec![0; hosts.len()],
        };
        let liveness = Liveness::new(handler.clone(), hosts);
        Self { liveness, mesh, limits, last_progress: now, last_heartbeat: now }
    }

    fn report(&mut self, rank: usize, event: LinkEvent) {
        self.liveness.on_event(rank, event, &mut self.mesh);
    }

    fn take_new_connections(&mut self, now: Instant) {
        for (rank, outcome) in self.mesh.dialer.take_outcomes(now) {
            let DialOutcome::Connected(socket) = outcome else {
                self.report(rank, LinkEvent::DialRefused);
                continue;
            };
            if let Some(neighbour) = self.mesh.neighbour(rank) {
                neighbour.add(socket);
            } else if rank < self.mesh.latest.len() && rank != self.mesh.rank {
                self.mesh.neighbours.push(Neighbour::unconfirmed(rank, socket, now));
                self.report(rank, LinkEvent::Connected);
            }
        }
    }

    /// If this rank was stopped itself, the others' silence meanwhile proves nothing.
    fn discount_own_pause(&mut self, now: Instant) {
        if now - self.last_progress > self.limits.cut_off / 2 {
            for neighbour in &mut self.mesh.neighbours {
                neighbour.restart_timers(now);
            }
            self.mesh.dialer.restart_timer(now);
        }
        self.last_progress = now;
    }

    fn receive_gossip(&mut self, now: Instant) {
        for index in 0..self.mesh.neighbours.len() {
            for frame in self.mesh.neighbours[index].receive(now, self.limits) {
                let Frame::Gossip { origin, number, gossip } = &frame else { continue };
                // Only this rank numbers its own gossip.
                let is_new = *origin != self.mesh.rank
                    && self.mesh.latest.get(*origin).is_some_and(|latest| number > latest);
                if is_new {
                    self.mesh.latest[*origin] = *number;
                    // It is passed on first, since it may make this rank give up and exit.
                    self.mesh.flood(*origin, &frame);
                    self.liveness.on_gossip(*origin, gossip.clone(), &mut self.mesh);
                }
            }
        }
    }

    /// Reports the neighbours that have hung up, fallen silent or spoken again.
    fn check_neighbours(&mut self, now: Instant) {
        for index in (0..self.mesh.neighbours.len()).rev() {
            let neighbour = &mut self.mesh.neighbours[index];
            let rank = neighbour.rank;
            if neighbour.has_hung_up(now, self.limits) {
                let owed_goodbye = neighbour.owes_goodbye;
                self.mesh.neighbours.swap_remove(index);
                self.report(rank, LinkEvent::HungUp { owed_goodbye });
                continue;
            }
            let is_silent = neighbour.is_silent(now, self.limits);
            if is_silent != neighbour.is_reported_silent {
                neighbour.is_reported_silent = is_silent;
                let event = if is_silent { LinkEvent::FellSilent } else { LinkEvent::HeardAgain };
                self.report(rank, event);
            }
        }
    }

    /// Dials the next rank that is still there, unless that is a neighbour already.
    fn connect_to_successor(&mut self, now: Instant) {
        if let Some(successor) = self.liveness.successor()
            && self.mesh.neighbour(successor).is_none()
            && self.mesh.dialer.dial_successor(successor, now) >= self.limits.frozen
        {
            self.report(successor, LinkEvent::DialTimedOut);
        }
    }

    /// Drops the neighbours that have been declared failed, all of which have been sent that message. One
    /// whose host still answers is kept until that host has acknowledged it.
    fn disconnect_expelled(&mut self) {
        for index in (0..self.mesh.neighbours.len()).rev() {
            let neighbour = &self.mesh.neighbours[index];
            let rank = neighbour.rank;
            if !self.liveness.is_expelled(rank) {
                continue;
            }
            if !neighbour.host_answers_within(self.limits.cut_off / 2) {
                self.mesh.neighbours.swap_remove(index);
            } else if neighbour.has_received_all() {
                self.mesh.neighbours.swap_remove(index);
                self.report(rank, LinkEvent::ExpulsionDelivered);
            }
        }
    }

    fn send_heartbeats(&mut self, now: Instant) {
        let is_due = now - self.last_heartbeat >= self.limits.heartbeat();
        if is_due {
            self.last_heartbeat = now;
        }
        for neighbour in &mut self.mesh.neighbours {
            if is_due {
                neighbour.post(&Frame::Heartbeat);
            }
            neighbour.flush();
        }
    }
}

impl Links for SocketLinks {
    fn broadcast(&mut self, gossip: &Gossip) {
        self.mesh.broadcast(gossip);
    }

    fn poll_fds(&self) -> Vec<PollFd<'_>> {
        let sockets = self.mesh.neighbours.iter().flat_map(Neighbour::sockets);
        let readable = sockets.map(|socket| PollFd::new(socket, PollFlags::IN));
        readable.chain(self.mesh.dialer.poll_fds()).collect()
    }

    fn progress(&mut self, now: Instant) {
        self.take_new_connections(now);
        self.discount_own_pause(now);
        self.receive_gossip(now);
        self.check_neighbours(now);
        self.liveness.decide(now, &mut self.mesh);
        self.connect_to_successor(now);
        for rank in self.mesh.fence.take_ended() {
            self.report(rank, LinkEvent::ProcessEnded);
        }
        self.disconnect_expelled();
        self.send_heartbeats(now);
    }

    /// Closing sooner would reset the connections that have input unread, and a neighbour that thus
    /// lost the goodbye would report a death.
    fn close(&mut self) {
        let deadline = Instant::now() + LINGER;
        loop {
            self.mesh.neighbours.retain_mut(|neighbour| !neighbour.finish());
            if self.mesh.neighbours.is_empty() || Instant::now() >= deadline {
                return;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

#[cfg(test)]
mod fuzz;
#[cfg(test)]
mod tests;
