//! The connections to one neighbour. Each carries every frame, so any one of them is enough.

use super::limits::SilenceLimits;
use super::news::Frame;
use crate::bootstrap::Wire;
use std::time::{Duration, Instant};

/// A plan for the largest job fits.
pub const MAX_FRAME: usize = 1 << 20;
/// So that one neighbour cannot keep the watch from the others.
const FRAMES_PER_TURN: usize = 256;
/// Once one of a neighbour's connections has ended, it has died if the rest miss this many.
const HEARTBEATS_AFTER_HANG_UP: u32 = 3;

/// A rank to which the watch has connections of its own.
pub struct Neighbour {
    pub rank: usize,
    /// Whether the others have been told that it is silent.
    pub is_missed: bool,
    /// Whether it is known to count this rank as its neighbour, and so to say goodbye before it leaves.
    pub owes_goodbye: bool,
    wires: Vec<Wire>,
    heard: Instant,
    /// When its process last closed a connection.
    hung_up: Option<Instant>,
}

impl Neighbour {
    /// One from set-up, which both sides have finished.
    pub fn new(rank: usize, wire: Wire, now: Instant) -> Self {
        Self { owes_goodbye: true, ..Self::unconfirmed(rank, wire, now) }
    }

    /// One that may leave without having seen this connection come about.
    pub fn unconfirmed(rank: usize, wire: Wire, now: Instant) -> Self {
        let wires = vec![wire];
        Self { rank, is_missed: false, owes_goodbye: false, wires, heard: now, hung_up: None }
    }

    pub fn add(&mut self, wire: Wire) {
        self.wires.push(wire);
    }

    pub fn wires(&self) -> &[Wire] {
        &self.wires
    }

    pub fn post(&mut self, frame: &Frame) {
        for wire in &mut self.wires {
            wire.post(frame);
        }
    }

    pub fn flush(&mut self) {
        self.wires.iter_mut().for_each(Wire::flush);
    }

    /// What has arrived, in the order of each connection.
    pub fn receive(&mut self, now: Instant, limits: SilenceLimits) -> Vec<Frame> {
        let mut frames = Vec::new();
        self.wires.retain_mut(|wire| {
            for _ in 0..FRAMES_PER_TURN {
                match wire.try_receive(MAX_FRAME) {
                    Ok(Some(frame)) => frames.push(frame),
                    Ok(None) => break,
                    Err(_) => {
                        // A reset after an outage is no sign of death. The neighbour may have given
                        // this rank up meanwhile, and be going on without it.
                        let was_idle = wire.state().is_some_and(|it| it.idle > limits.cut_off / 2);
                        if !(wire.has_broken() && was_idle) {
                            self.hung_up = Some(now);
                        }
                        return false;
                    }
                }
            }
            true
        });
        if !frames.is_empty() {
            self.heard = now;
            self.owes_goodbye = true;
        }
        frames
    }

    /// Its silence so far proves nothing.
    pub fn excuse(&mut self, now: Instant) {
        (self.heard, self.hung_up) = (now, None);
    }

    /// Whether it has spoken lately, or is only paused: silent on a host that still answers.
    pub fn is_heard(&self, now: Instant, limits: SilenceLimits) -> bool {
        let silence = now - self.heard;
        let is_paused = || silence < limits.frozen && self.host_answers_within(limits.cut_off);
        !self.wires.is_empty() && (silence < limits.cut_off || is_paused())
    }

    pub fn host_answers_within(&self, limit: Duration) -> bool {
        self.wires.iter().filter_map(Wire::state).any(|it| !it.has_ended && it.unanswered < limit)
    }

    /// Whether its host has acknowledged all that was posted, which its process will then read.
    pub fn has_received_all(&self) -> bool {
        self.wires.iter().any(Wire::is_delivered)
    }

    /// Closes this rank's side. Returns whether the connections can be dropped with no loss.
    pub fn finish(&mut self) -> bool {
        for wire in &mut self.wires {
            wire.finish();
        }
        self.has_received_all() || self.wires.iter().filter_map(Wire::state).all(|it| it.has_ended)
    }

    /// Whether its process has closed its sockets. That does not show on a connection whose NIC is
    /// lost, and such a connection may end by itself, so the others get some time to speak.
    pub fn has_hung_up(&self, now: Instant, limits: SilenceLimits) -> bool {
        let Some(hung_up) = self.hung_up else { return false };
        let patience = limits.heartbeat() * HEARTBEATS_AFTER_HANG_UP;
        self.wires.is_empty() || self.heard < hung_up + patience && now >= self.heard + patience
    }
}
