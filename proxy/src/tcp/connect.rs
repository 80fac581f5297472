//! Connecting a rank to its peers over TCP during set-up. Each rank connects to the lower ranks and
//! accepts the higher ones.

use super::handshake::{Hello, Incoming, Interface, Outgoing, Secret};
use crate::accept::PendingConnections;
use crate::error::SetupError;
use crate::health::Health;
use crate::os::fork::CloseOnFork;
use crate::os::open_files::is_out_of_descriptors;
use rustix::event::{Timespec, poll};
use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};
use socket2::SockRef;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

const MAX_SOCKETS_PER_PEER: usize = 16;
/// The longest that one `poll` waits, and so how soon an abort is noticed.
const POLL_TIMEOUT: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };
/// How long a rank whose connection was refused waits to hear whether the peer's own set-up has failed.
const WAIT_FOR_CAUSE: Duration = Duration::from_millis(500);
const HINT: &str = "if that is the wrong network, choose an interface with GIN_SOCKET_IFNAME";

/// What a peer needs in order to connect to a [`Listener`].
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Address {
    at: SocketAddr,
    secret: Secret,
    /// How many sockets the listening rank wants with that peer.
    sockets: usize,
}

/// What ends the wait for peers: a timeout, or an abort or failure of the communicator.
#[derive(Clone, Copy)]
pub struct ConnectLimits<'a> {
    pub timeout: Duration,
    pub health: &'a Health,
}

/// A listening socket that admits only the ranks which know its random secret.
pub struct Listener {
    socket: CloseOnFork<TcpListener>,
    at: SocketAddr,
    secret: Secret,
    /// By peer: how many sockets this rank wants with it.
    wanted: Vec<usize>,
    /// If there is one, both incoming and outgoing connections keep to it.
    interface: Option<Interface>,
}

impl Listener {
    /// Listens on a free port of `ip`. `wanted` has the number of sockets for each peer.
    pub fn bind(ip: IpAddr, wanted: Vec<usize>) -> Result<Self, SetupError> {
        let bind = || {
            let socket = TcpListener::bind((ip, 0))?;
            socket.set_nonblocking(true)?;
            // All peers may connect before this rank accepts any.
            rustix::net::listen(&socket, i32::MAX)?;
            let mut secret = Secret::default();
            getrandom(&mut secret, GetRandomFlags::empty())?;
            io::Result::Ok(Self {
                at: socket.local_addr()?,
                socket: CloseOnFork::new(socket),
                secret,
                wanted,
                interface: None,
            })
        };
        bind().map_err(|why| socket_error(format_args!("listening at {ip}"), why))
    }

    /// As `bind`, for connections that keep to `interface`, whose address is `ip`.
    pub fn bind_to_interface(
        interface: &str,
        ip: IpAddr,
        wanted: Vec<usize>,
    ) -> Result<Self, SetupError> {
        let listener = Self::bind(ip, wanted)?;
        SockRef::from(&listener.socket)
            .bind_device(Some(interface.as_bytes()))
            .map_err(SetupError::during("SO_BINDTODEVICE"))?;
        Ok(Self { interface: Some(Interface { name: interface.into(), ip }), ..listener })
    }

    /// The address to give to `peer`, unless this rank wants no socket with it.
    pub fn address_for(&self, peer: usize) -> Option<Address> {
        let sockets = self.wanted[peer];
        (sockets > 0).then_some(Address { at: self.at, secret: self.secret, sockets })
    }

    /// An address that any rank can use, for one socket.
    pub fn address(&self) -> Address {
        Address { at: self.at, secret: self.secret, sockets: 1 }
    }

    /// Connects `rank` with the `peers` that have an address, and then stops listening. Returns each
    /// peer's sockets.
    pub fn connect(
        self,
        rank: usize,
        peers: &[Option<Address>],
        limits: ConnectLimits,
    ) -> Result<Vec<Vec<TcpStream>>, SetupError> {
        self.connect_while(rank, peers, limits, || Ok(()))
    }

    /// As `connect`, but it goes on listening, and an error from `check` ends the wait.
    pub fn connect_while(
        &self,
        rank: usize,
        peers: &[Option<Address>],
        limits: ConnectLimits,
        mut check: impl FnMut() -> Result<(), SetupError>,
    ) -> Result<Vec<Vec<TcpStream>>, SetupError> {
        let started = Instant::now();
        let mut check_peers = || match limits.health.first_error() {
            Some(error) => Err(SetupError(error.to_string())),
            None => check(),
        };
        let mut mesh = PartialMesh::new(self, rank, peers)?;
        mesh.start_outgoing().map_err(|failed| failed.explain(&mut check_peers))?;
        loop {
            mesh.advance_outgoing().map_err(|failed| failed.explain(&mut check_peers))?;
            mesh.advance_incoming()?;
            let Some((peer, address)) = mesh.first_missing_peer() else {
                return Ok(mesh.into_sockets());
            };
            check_peers()?;
            if limits.health.aborted() {
                return Err(SetupError("the communicator was aborted".into()));
            }
            if started.elapsed() >= limits.timeout {
                return Err(mesh.timeout_error(peer, address, limits.timeout));
            }
            mesh.wait();
        }
    }

    /// Starts connection number `socket` from `rank`, which owns this listener, to `peer`.
    pub(super) fn start_outgoing(
        &self,
        rank: usize,
        peer: usize,
        address: Address,
        socket: usize,
    ) -> io::Result<Outgoing> {
        let hello = Hello { secret: address.secret, rank: rank as u32, socket: socket as u32 };
        Outgoing::start(peer, address.at, self.interface.clone(), hello)
    }

    /// Returns the incoming connections that have now shown the secret. See
    /// [`PendingConnections::advance`].
    pub(super) fn advance_incoming(
        &self,
        incoming: &mut PendingConnections<Incoming>,
        expected: usize,
    ) -> Result<Vec<(Incoming, Hello)>, SetupError> {
        incoming.advance(&self.socket, expected, |socket, _| Incoming::new(socket, self.secret))
    }
}

/// The connections to all peers while [`Listener::connect`] is making them.
struct PartialMesh<'a> {
    listener: &'a Listener,
    rank: usize,
    peers: &'a [Option<Address>],
    /// By peer and index. An entry is `None` until that connection has been made.
    sockets: Vec<Vec<Option<TcpStream>>>,
    outgoing: Vec<Outgoing>,
    incoming: PendingConnections<Incoming>,
}

impl<'a> PartialMesh<'a> {
    /// Each pair of ranks gets the lesser of the numbers of sockets that the two want.
    fn new(
        listener: &'a Listener,
        rank: usize,
        peers: &'a [Option<Address>],
    ) -> Result<Self, SetupError> {
        let mut sockets = Vec::new();
        for (peer, (&ours, address)) in listener.wanted.iter().zip(peers).enumerate() {
            let theirs = address.map_or(0, |address| address.sockets);
            if ours > 0 && theirs == 0 {
                let message = format!("rank {peer} has chosen another path to this rank");
                return Err(SetupError(message));
            }
            let count = ours.min(theirs).min(MAX_SOCKETS_PER_PEER);
            sockets.push((0..count).map(|_| None).collect());
        }
        let incoming = PendingConnections::default();
        Ok(Self { listener, rank, peers, sockets, outgoing: Vec::new(), incoming })
    }

    /// Starts the connections to the lower ranks.
    fn start_outgoing(&mut self) -> Result<(), FailedConnect> {
        for (peer, sockets) in self.sockets.iter().enumerate().take(self.rank) {
            let Some(address) = self.peers[peer] else { continue };
            for socket in 0..sockets.len() {
                match self.listener.start_outgoing(self.rank, peer, address, socket) {
                    Ok(connection) => self.outgoing.push(connection),
                    Err(error) => return Err(FailedConnect { peer, to: address.at, error }),
                }
            }
        }
        Ok(())
    }

    fn advance_outgoing(&mut self) -> Result<(), FailedConnect> {
        for mut connection in std::mem::take(&mut self.outgoing) {
            let Outgoing { peer, to, hello, .. } = connection;
            match connection.advance() {
                Ok(true) => self.sockets[peer][hello.socket as usize] = Some(connection.stream),
                Ok(false) => self.outgoing.push(connection),
                Err(error) => return Err(FailedConnect { peer, to, error }),
            }
        }
        Ok(())
    }

    /// Admits the connections from higher ranks that are still missing, and closes any others.
    fn advance_incoming(&mut self) -> Result<(), SetupError> {
        let from_higher_ranks = self.sockets[self.rank..].iter().flatten();
        let expected = from_higher_ranks.filter(|socket| socket.is_none()).count();
        for (connection, hello) in self.listener.advance_incoming(&mut self.incoming, expected)? {
            let peer = hello.rank as usize;
            if peer > self.rank
                && let Some(sockets) = self.sockets.get_mut(peer)
                && let Some(missing @ None) = sockets.get_mut(hello.socket as usize)
            {
                *missing = connection.welcome();
            }
        }
        Ok(())
    }

    fn first_missing_peer(&self) -> Option<(usize, Address)> {
        let peer = self.sockets.iter().position(|sockets| sockets.iter().any(Option::is_none))?;
        Some((peer, self.peers[peer]?))
    }

    /// Waits briefly for any connection to be able to make progress.
    fn wait(&self) {
        let mut fds = self.incoming.poll_fds(&self.listener.socket);
        fds.extend(self.outgoing.iter().map(Outgoing::poll_fd));
        // Whatever ends the poll, the caller tries all connections again.
        let _ = poll(&mut fds, Some(&POLL_TIMEOUT));
    }

    fn timeout_error(&self, peer: usize, address: Address, timeout: Duration) -> SetupError {
        let what = if peer < self.rank {
            format!("rank {peer} at {} did not answer within {timeout:?}", address.at)
        } else {
            let accept_error = match self.incoming.accept_error() {
                Some(error) => format!(" (accept: {error})"),
                None => String::new(),
            };
            format!(
                "rank {peer} at {} did not connect to {} within {timeout:?}{accept_error}",
                address.at.ip(),
                self.listener.at
            )
        };
        SetupError(format!("{what}; {HINT}"))
    }

    fn into_sockets(self) -> Vec<Vec<TcpStream>> {
        self.sockets.into_iter().map(|sockets| sockets.into_iter().flatten().collect()).collect()
    }
}

/// An outgoing connection that has failed.
struct FailedConnect {
    peer: usize,
    to: SocketAddr,
    error: io::Error,
}

impl FailedConnect {
    /// The error to report. A peer whose own set-up has failed stops listening, so after a refusal
    /// this waits a little for `check_peers` to give that peer's error, which says more.
    fn explain(self, mut check_peers: impl FnMut() -> Result<(), SetupError>) -> SetupError {
        let Self { peer, to, error } = self;
        if error.kind() == ErrorKind::ConnectionRefused {
            let refused_at = Instant::now();
            while refused_at.elapsed() < WAIT_FOR_CAUSE {
                if let Err(cause) = check_peers() {
                    return cause;
                }
                std::thread::sleep(Duration::from_millis(5));
            }
        }
        socket_error(format_args!("connecting to rank {peer} at {to}"), error)
    }
}

/// Adds the likely remedy: a higher limit on open files, or another interface.
fn socket_error(what: impl std::fmt::Display, why: io::Error) -> SetupError {
    if is_out_of_descriptors(&why) {
        SetupError::during(what)(why)
    } else {
        SetupError(format!("{what}: {why}; {HINT}"))
    }
}
