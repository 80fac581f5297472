//! The connections to one neighbour. Each carries every frame, so any one of them is enough.

use super::limits::SilenceLimits;
use crate::bootstrap::MessageSocket;
use crate::failure::gossip::Gossip;
use serde::{Deserialize, Serialize};
use std::time::{Duration, Instant};

/// The longest frame. A plan to shrink the largest job fits.
pub const MAX_FRAME: usize = 1 << 20;
/// How many frames one call reads from a connection, so that one neighbour cannot starve the others.
const FRAMES_PER_RECEIVE: usize = 256;
/// Once one of a neighbour's connections has ended, it has hung up if the rest miss this many heartbeats.
const HEARTBEATS_AFTER_HANG_UP: u32 = 3;

/// What the failure detector sends on a connection.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Frame {
    Heartbeat,
    /// Each origin numbers its gossip. Connections keep their order, so a frame is a duplicate unless
    /// its number is the highest seen from that origin.
    Gossip {
        origin: usize,
        number: u64,
        gossip: Gossip,
    },
}

/// A rank to which the failure detector has connections of its own.
pub struct Neighbour {
    pub rank: usize,
    /// Whether it has been reported as silent.
    pub is_reported_silent: bool,
    /// Whether it is known to count this rank as its neighbour, and so to say goodbye before it leaves.
    pub owes_goodbye: bool,
    sockets: Vec<MessageSocket>,
    last_heard: Instant,
    /// When its process last closed a connection.
    hung_up_at: Option<Instant>,
}

impl Neighbour {
    /// A neighbour from set-up, which both sides have finished.
    pub fn new(rank: usize, socket: MessageSocket, now: Instant) -> Self {
        Self { owes_goodbye: true, ..Self::unconfirmed(rank, socket, now) }
    }

    /// A later neighbour, which may leave before it has noticed this connection.
    pub fn unconfirmed(rank: usize, socket: MessageSocket, now: Instant) -> Self {
        Self {
            rank,
            is_reported_silent: false,
            owes_goodbye: false,
            sockets: vec![socket],
            last_heard: now,
            hung_up_at: None,
        }
    }

    pub fn add(&mut self, socket: MessageSocket) {
        self.sockets.push(socket);
    }

    pub fn sockets(&self) -> &[MessageSocket] {
        &self.sockets
    }

    /// Sends `frame` on every connection, without waiting.
    pub fn post(&mut self, frame: &Frame) {
        for socket in &mut self.sockets {
            socket.post(frame);
        }
    }

    /// Sends more of what had found no room.
    pub fn flush(&mut self) {
        for socket in &mut self.sockets {
            socket.flush();
        }
    }

    /// The frames that have arrived, in the order of each connection. Connections that have ended
    /// are dropped.
    pub fn receive(&mut self, now: Instant, limits: SilenceLimits) -> Vec<Frame> {
        let mut frames = Vec::new();
        self.sockets.retain_mut(|socket| {
            for _ in 0..FRAMES_PER_RECEIVE {
                match socket.try_receive(MAX_FRAME) {
                    Ok(Some(frame)) => frames.push(frame),
                    Ok(None) => break,
                    Err(_) => {
                        // A reset after an outage is no sign of death. The neighbour may have declared
                        // this rank failed meanwhile, and be going on without it.
                        let was_idle =
                            socket.state().is_some_and(|it| it.idle > limits.cut_off / 2);
                        if !(socket.has_broken() && was_idle) {
                            self.hung_up_at = Some(now);
                        }
                        return false;
                    }
                }
            }
            true
        });
        if !frames.is_empty() {
            self.last_heard = now;
            self.owes_goodbye = true;
        }
        frames
    }

    /// Counts its silence from `now`.
    pub fn restart_timers(&mut self, now: Instant) {
        self.last_heard = now;
        self.hung_up_at = None;
    }

    /// Whether it has been silent for longer than the limit. That is the longer limit if its host
    /// still answers, since the process is then only paused.
    pub fn is_silent(&self, now: Instant, limits: SilenceLimits) -> bool {
        let silence = now - self.last_heard;
        let is_paused = || silence < limits.frozen && self.host_answers_within(limits.cut_off);
        self.sockets.is_empty() || silence >= limits.cut_off && !is_paused()
    }

    /// Whether its host's TCP stack has left nothing unacknowledged for `limit`, on some connection.
    pub fn host_answers_within(&self, limit: Duration) -> bool {
        self.sockets
            .iter()
            .filter_map(MessageSocket::state)
            .any(|it| !it.has_ended && it.unanswered < limit)
    }

    /// Whether its host has acknowledged all that was posted, which its process will then read.
    pub fn has_received_all(&self) -> bool {
        self.sockets.iter().any(MessageSocket::is_delivered)
    }

    /// Closes this rank's side. Returns whether the connections can be dropped with no loss.
    pub fn finish(&mut self) -> bool {
        for socket in &mut self.sockets {
            socket.finish();
        }
        self.has_received_all()
            || self.sockets.iter().filter_map(MessageSocket::state).all(|it| it.has_ended)
    }

    /// Whether its process has closed its sockets. That does not show on a connection whose NIC is
    /// lost, and such a connection may also end by itself. So if only some have ended, the others get
    /// time to bring a heartbeat.
    pub fn has_hung_up(&self, now: Instant, limits: SilenceLimits) -> bool {
        let Some(hung_up_at) = self.hung_up_at else { return false };
        let grace = limits.heartbeat() * HEARTBEATS_AFTER_HANG_UP;
        let fell_silent_then = self.last_heard < hung_up_at + grace;
        self.sockets.is_empty() || fell_silent_then && now >= self.last_heard + grace
    }
}
