//! TCP connections between ranks that are made in the background, after set-up.

use super::connect::{Address, Listener};
use super::handshake::{Incoming, Outgoing};
use crate::accept::PendingConnections;
use rustix::event::PollFd;
use std::io;
use std::net::TcpStream;

/// A [`Listener`] that admits any rank which knows its secret, and that connects to other ranks on
/// request. None of its calls blocks. Dropping it stops listening.
pub struct Connector {
    listener: Listener,
    rank: usize,
    outgoing: Vec<Outgoing>,
    incoming: PendingConnections<Incoming>,
    /// The peers to which `dial` could not even start a connection, with the reasons.
    failed: Vec<(usize, io::Error)>,
}

impl Connector {
    pub fn new(listener: Listener, rank: usize) -> Self {
        let incoming = PendingConnections::default();
        Self { listener, rank, outgoing: Vec::new(), incoming, failed: Vec::new() }
    }

    /// Starts a connection to `peer`, whose outcome a later `take` returns.
    pub fn dial(&mut self, peer: usize, address: Address) {
        match self.listener.start_outgoing(self.rank, peer, address, 0) {
            Ok(connection) => self.outgoing.push(connection),
            Err(error) => self.failed.push((peer, error)),
        }
    }

    /// What to poll in order to call `take` as soon as an outgoing connection can make progress.
    pub fn pending(&self) -> impl Iterator<Item = PollFd<'_>> {
        self.outgoing.iter().map(Outgoing::poll_fd)
    }

    /// The connections that have been made and the outgoing ones that have failed since the last
    /// call, each with its peer. The peer of an incoming connection is what it claims to be, and may
    /// be out of range.
    pub fn take(&mut self) -> Vec<(usize, io::Result<TcpStream>)> {
        let mut outcomes = Vec::new();
        for (peer, error) in self.failed.drain(..) {
            outcomes.push((peer, Err(error)));
        }
        for mut connection in std::mem::take(&mut self.outgoing) {
            match connection.advance() {
                Ok(true) => outcomes.push((connection.peer, Ok(connection.stream))),
                Ok(false) => self.outgoing.push(connection),
                Err(error) => outcomes.push((connection.peer, Err(error))),
            }
        }
        // With no connection expected this cannot fail. If `accept` has, the next call tries again.
        let incoming = self.listener.advance_incoming(&mut self.incoming, 0).unwrap_or_default();
        for (connection, hello) in incoming {
            if let Some(stream) = connection.welcome() {
                outcomes.push((hello.rank as usize, Ok(stream)));
            }
        }
        outcomes
    }
}
