//! Combines the verbs and TCP streams into the one set that a staging agent uses.

use super::verbs::VerbsStreams;
use crate::error::ErrorStatus;
use crate::error::Route;
use crate::staging::Streams;
use crate::tcp::TcpStreams;
use std::io::{IoSlice, IoSliceMut};

/// One agent's streams: over verbs to each peer that has such a stream, and over TCP to the others.
pub struct MixedStreams {
    pub tcp: TcpStreams,
    pub verbs: Option<VerbsStreams>,
    /// Whether anything can arrive over TCP at the moment. If not, `readable` makes no system call.
    pub listens_to_tcp: bool,
}

impl MixedStreams {
    fn verbs_to(&mut self, peer: usize) -> Option<&mut VerbsStreams> {
        self.verbs.as_mut().filter(|verbs| verbs.reaches(peer))
    }

    pub fn route(&self, peer: usize) -> Route {
        match self.verbs.as_ref().filter(|verbs| verbs.reaches(peer)) {
            Some(verbs) => verbs.route_to(peer),
            None => Route::named("tcp"),
        }
    }
}

impl Streams for MixedStreams {
    fn reaches(&self, peer: usize) -> bool {
        self.tcp.reaches(peer) || self.verbs.as_ref().is_some_and(|verbs| verbs.reaches(peer))
    }

    fn readable(&mut self, peers: &mut Vec<usize>) {
        if self.listens_to_tcp {
            self.tcp.readable(peers);
        }
        if let Some(verbs) = &mut self.verbs {
            verbs.readable(peers);
        }
    }

    fn read(&mut self, peer: usize, to: &mut [IoSliceMut]) -> Result<usize, ErrorStatus> {
        match self.verbs_to(peer) {
            Some(verbs) => verbs.read(peer, to),
            None => self.tcp.read(peer, to),
        }
    }

    fn write(&mut self, peer: usize, from: &[IoSlice]) -> usize {
        match self.verbs_to(peer) {
            Some(verbs) => verbs.write(peer, from),
            None => self.tcp.write(peer, from),
        }
    }

    fn splice(&mut self, peer: usize, from: &[u8]) -> usize {
        match self.verbs_to(peer) {
            Some(verbs) => verbs.write(peer, &[IoSlice::new(from)]),
            None => self.tcp.splice(peer, from),
        }
    }

    fn close(&mut self, peer: usize) {
        match self.verbs_to(peer) {
            Some(verbs) => verbs.close(peer),
            None => self.tcp.close(peer),
        }
    }

    fn is_flushed(&self) -> bool {
        self.tcp.is_flushed() && self.verbs.as_ref().is_none_or(|verbs| verbs.is_flushed())
    }
}
