//! Accepting connections and running their handshakes, without ever waiting for one client.
//!
//! Anyone who can reach a listening socket can connect and then stay silent. So each listener in
//! gin-rt keeps its new connections in a [`PendingConnections`], which advances them all side by
//! side and bounds how many there are. The protocol is the caller's, as a [`Handshake`].

use crate::error::SetupError;
use crate::os::open_files::is_out_of_descriptors;
use rustix::event::{PollFd, PollFlags};
use socket2::{SockRef, Socket};
use std::cmp::Reverse;
use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

/// How many handshakes may be pending beyond the connections that the caller expects.
const MAX_UNEXPECTED: usize = 64;
/// How many connections are accepted before the pending ones are advanced again.
const ACCEPT_BATCH: usize = 64;
/// How long a handshake may take before it is closed to free a file descriptor for the next.
const GRACE_PERIOD: Duration = Duration::from_millis(250);

/// The server's side of one connection's handshake, on a non-blocking socket.
pub trait Handshake: AsFd {
    /// What a finished handshake has learned from the client.
    type Output;

    /// The readiness that lets [`advance`](Self::advance) make progress.
    const WAITS_FOR: PollFlags = PollFlags::IN;

    /// Does what can be done without blocking. Returns `None` until the handshake has finished.
    /// After an error the connection is closed.
    fn advance(&mut self) -> io::Result<Option<Self::Output>>;
}

/// A listener's connections that have been accepted and have not finished their handshake.
///
/// It may close a genuine client's connection to make room, so clients must connect again.
pub struct PendingConnections<H> {
    /// The oldest comes first.
    pending: Vec<Pending<H>>,
    accept_error: Option<io::Error>,
}

/// One unfinished handshake.
struct Pending<H> {
    handshake: H,
    /// The client's address, or `None` on a Unix socket.
    source: Option<IpAddr>,
    accepted_at: Instant,
}

impl<H> Default for PendingConnections<H> {
    fn default() -> Self {
        Self { pending: Vec::new(), accept_error: None }
    }
}

impl<H: Handshake> PendingConnections<H> {
    /// Accepts from the non-blocking `listener`, advances every handshake, and returns those that
    /// have finished, oldest first. It never blocks.
    ///
    /// `start` begins the handshake on a new socket, or refuses the client by failing. `expected` is
    /// the number of genuine connections that the caller still waits for.
    ///
    /// It fails only if some are expected, the process has no file descriptor left, and there is no
    /// pending connection whose closing would free one.
    pub fn advance(
        &mut self,
        listener: &impl AsFd,
        expected: usize,
        start: impl FnMut(Socket, Option<IpAddr>) -> io::Result<H>,
    ) -> Result<Vec<(H, H::Output)>, SetupError> {
        self.accept_error = self.accept_batch(&SockRef::from(listener), start).err();
        if expected > 0
            && self.pending.is_empty()
            && let Some(error) = self.accept_error.take_if(|error| is_out_of_descriptors(error))
        {
            return Err(SetupError::during("accepting a rank's connection")(error));
        }

        let mut finished = Vec::new();
        for mut connection in std::mem::take(&mut self.pending) {
            match connection.handshake.advance() {
                Ok(Some(output)) => finished.push((connection.handshake, output)),
                Ok(None) => self.pending.push(connection),
                Err(_) => {} // The client has hung up, or does not speak the protocol.
            }
        }

        while self.pending.len() > expected + MAX_UNEXPECTED {
            self.evict_one();
        }
        let is_overdue = |oldest: &Pending<H>| oldest.accepted_at.elapsed() >= GRACE_PERIOD;
        if self.accept_error.is_some() && self.pending.first().is_some_and(is_overdue) {
            self.evict_one();
        }
        Ok(finished)
    }

    /// What to poll in order to call [`advance`](Self::advance) as soon as it can make progress.
    /// Unless it [is idle](Self::is_idle), the poll also needs a timeout.
    pub fn poll_fds<'a>(&'a self, listener: &'a impl AsFd) -> Vec<PollFd<'a>> {
        let mut fds = Vec::new();
        for connection in &self.pending {
            fds.push(PollFd::new(&connection.handshake, H::WAITS_FOR));
        }
        // A listener that cannot accept stays readable, so polling it would spin.
        if self.accept_error.is_none() {
            fds.push(PollFd::new(listener, PollFlags::IN));
        }
        fds
    }

    /// Whether there is nothing to do until the next client connects.
    pub fn is_idle(&self) -> bool {
        self.pending.is_empty() && self.accept_error.is_none()
    }

    /// Why the last [`advance`](Self::advance) could not accept, if it could not. The next tries again.
    pub fn accept_error(&self) -> Option<&io::Error> {
        self.accept_error.as_ref()
    }

    fn accept_batch(
        &mut self,
        listener: &Socket,
        mut start: impl FnMut(Socket, Option<IpAddr>) -> io::Result<H>,
    ) -> io::Result<()> {
        for _ in 0..ACCEPT_BATCH {
            let (socket, address) = match listener.accept() {
                Ok(accepted) => accepted,
                Err(error) => match error.kind() {
                    ErrorKind::WouldBlock => break,
                    ErrorKind::ConnectionAborted | ErrorKind::Interrupted => continue,
                    _ => return Err(error),
                },
            };
            socket.set_nonblocking(true)?;
            let source = address.as_socket().map(|address| address.ip().to_canonical());
            if let Ok(handshake) = start(socket, source) {
                self.pending.push(Pending { handshake, source, accepted_at: Instant::now() });
            }
        }
        Ok(())
    }

    fn evict_one(&mut self) {
        let sources = self.pending.iter().map(|connection| connection.source);
        if let Some(index) = oldest_of_busiest_source(sources) {
            self.pending.remove(index);
        }
    }
}

/// The index of the first connection from the address that has the most. Closing that one means
/// that a flood from one host pushes out only its own connections.
fn oldest_of_busiest_source(sources: impl Iterator<Item = Option<IpAddr>>) -> Option<usize> {
    let mut by_source = HashMap::new();
    for (index, source) in sources.enumerate() {
        let (count, _) = by_source.entry(source).or_insert((0, Reverse(index)));
        *count += 1;
    }
    let (_, Reverse(oldest)) = by_source.into_values().max()?;
    Some(oldest)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::{Read, Write};
    use std::os::fd::BorrowedFd;
    use std::os::linux::net::SocketAddrExt;
    use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

    /// A handshake in which the client sends one byte.
    struct OneByte(Socket);

    impl AsFd for OneByte {
        fn as_fd(&self) -> BorrowedFd<'_> {
            self.0.as_fd()
        }
    }

    impl Handshake for OneByte {
        type Output = u8;

        fn advance(&mut self) -> io::Result<Option<u8>> {
            let mut byte = [0];
            match self.0.read_exact(&mut byte) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
                read => read.map(|()| Some(byte[0])),
            }
        }
    }

    /// A listener on a Unix socket, where connections and bytes arrive before their call returns.
    struct Server {
        listener: UnixListener,
        pending: PendingConnections<OneByte>,
    }

    impl Server {
        fn new() -> Self {
            let name = format!("gin-accept-test-{}", fastrand::u64(..));
            let address = SocketAddr::from_abstract_name(name).unwrap();
            let listener = UnixListener::bind_addr(&address).unwrap();
            listener.set_nonblocking(true).unwrap();
            Self { listener, pending: PendingConnections::default() }
        }

        fn connect(&self) -> UnixStream {
            let client = UnixStream::connect_addr(&self.listener.local_addr().unwrap()).unwrap();
            client.set_nonblocking(true).unwrap();
            client
        }

        fn advance(&mut self, expected: usize) -> Vec<u8> {
            let start = |socket, _| Ok(OneByte(socket));
            let finished = self.pending.advance(&self.listener, expected, start).unwrap();
            finished.into_iter().map(|(_, byte)| byte).collect()
        }
    }

    fn is_closed(mut client: &UnixStream) -> bool {
        client.read(&mut [0]).is_ok_and(|count| count == 0)
    }

    #[test]
    fn a_silent_client_holds_up_nobody_and_may_still_finish() {
        let mut server = Server::new();
        let mut silent = server.connect();
        drop(server.connect());
        let mut prompt = server.connect();
        prompt.write_all(&[1]).unwrap();
        assert_eq!(server.advance(0), [1]);
        assert!(!server.pending.is_idle());

        silent.write_all(&[2]).unwrap();
        assert_eq!(server.advance(0), [2]);
        assert!(server.pending.is_idle());
    }

    #[test]
    fn only_the_newest_64_silent_clients_beyond_the_expected_are_kept() {
        let mut server = Server::new();
        let mut clients = Vec::new();
        for _ in 0..100 {
            clients.push(server.connect());
            assert_eq!(server.advance(6), [0u8; 0]);
        }
        let closed: Vec<_> = (0..100).filter(|&index| is_closed(&clients[index])).collect();
        assert_eq!(closed, Vec::from_iter(0..30));
    }

    #[test]
    fn a_flood_from_one_address_pushes_out_only_its_own_connections() {
        let evicted = |hosts: &[u8]| {
            let sources = hosts.iter().map(|&host| Some(IpAddr::from([127, 0, 0, host])));
            oldest_of_busiest_source(sources)
        };
        assert_eq!(evicted(&[1, 2, 9, 1, 9, 9]), Some(2));
        assert_eq!(evicted(&[1, 2, 3]), Some(0));
        assert_eq!(evicted(&[]), None);
    }
}
