//! Each rank dials the lower ranks and lets in the higher ones, and nobody else.

use crate::error::SetupError;
use crate::health::Health;
use crate::os::fork::CloseOnFork;
use crate::os::open_files::is_out_of_descriptors;
use bytemuck::{Pod, Zeroable};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SendFlags, SocketFlags, SocketType};
use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};
use socket2::SockRef;
use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

const MAX_SOCKETS: usize = 16;
/// Connections that may be open beyond those that are still expected.
pub(super) const STRANGERS: usize = 64;
const WELCOME: u8 = b'+';
const ABORT_CHECK: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };
/// How long a rank whose connection was refused waits to hear whether the peer's own set-up has failed.
const AWAIT_REASON: Duration = Duration::from_millis(500);
const HINT: &str = "if that is the wrong network, choose an interface with GIN_SOCKET_IFNAME";

/// How to reach a listener, and how many sockets its rank would like to have with the receiver.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Address {
    at: SocketAddr,
    secret: [u8; 16],
    sockets: usize,
}

/// A dialler's first bytes. The answer is `WELCOME`, or the end of the connection.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Hello {
    secret: [u8; 16],
    rank: u32,
    socket: u32,
}

/// What ends a wait for peers.
#[derive(Clone, Copy)]
pub struct Patience<'a> {
    pub timeout: Duration,
    pub health: &'a Health,
}

/// A socket that lets in only the ranks which know its random secret.
pub struct Listener {
    socket: CloseOnFork<TcpListener>,
    at: SocketAddr,
    secret: [u8; 16],
    /// How many sockets this rank would like with each peer.
    wanted: Vec<usize>,
    /// The one that all its connections use, whatever the routing table prefers.
    interface: Option<String>,
}

impl Listener {
    pub fn bind(ip: IpAddr, wanted: Vec<usize>) -> Result<Self, SetupError> {
        let bind = || {
            let socket = TcpListener::bind((ip, 0))?;
            socket.set_nonblocking(true)?;
            net::listen(&socket, i32::MAX)?; // All peers may dial before this rank accepts.
            let mut secret = [0; 16];
            getrandom(&mut secret, GetRandomFlags::empty())?;
            io::Result::Ok(Self {
                at: socket.local_addr()?,
                socket: CloseOnFork::new(socket),
                secret,
                wanted,
                interface: None,
            })
        };
        bind().map_err(|why| failure(format_args!("listening at {ip}"), why))
    }

    /// As `bind`, for connections that keep to `interface`, which has `ip`.
    pub fn bind_to_interface(
        interface: &str,
        ip: IpAddr,
        wanted: Vec<usize>,
    ) -> Result<Self, SetupError> {
        let listener = Self::bind(ip, wanted)?;
        let tied = SockRef::from(&listener.socket).bind_device(Some(interface.as_bytes()));
        tied.map_err(SetupError::during("SO_BINDTODEVICE"))?;
        Ok(Self { interface: Some(interface.into()), ..listener })
    }

    pub fn address_for(&self, peer: usize) -> Option<Address> {
        let sockets = self.wanted[peer];
        (sockets > 0).then_some(Address { at: self.at, secret: self.secret, sockets })
    }

    /// Its address for any rank, with one socket.
    pub fn address(&self) -> Address {
        Address { at: self.at, secret: self.secret, sockets: 1 }
    }

    /// Returns each peer's sockets, and stops listening.
    pub fn connect(
        self,
        rank: usize,
        peers: &[Option<Address>],
        patience: Patience,
    ) -> Result<Vec<Vec<TcpStream>>, SetupError> {
        self.connect_while(rank, peers, patience, || Ok(()))
    }

    /// As `connect`, but it goes on listening, and an error from `check` ends the wait.
    pub fn connect_while(
        &self,
        rank: usize,
        peers: &[Option<Address>],
        Patience { timeout, health }: Patience,
        mut check: impl FnMut() -> Result<(), SetupError>,
    ) -> Result<Vec<Vec<TcpStream>>, SetupError> {
        let started = Instant::now();
        let declines = |&peer: &usize| {
            self.wanted[peer] > 0 && peers[peer].is_none_or(|address| address.sockets == 0)
        };
        if let Some(peer) = (0..self.wanted.len().min(peers.len())).find(declines) {
            return Err(SetupError(format!("rank {peer} has chosen another path to this rank")));
        }
        let mut meeting = Meeting::new(self, rank, peers);
        let mut check_on_peers = || match health.first_error() {
            Some(error) => Err(SetupError(error.to_string())),
            None => check(),
        };
        let mut dialled = meeting.dial();
        loop {
            if let Err((peer, at, why)) = dialled.and_then(|()| meeting.follow_dials()) {
                // A peer whose set-up has failed stops listening, and its own error says more.
                let refused_at = Instant::now();
                while why.kind() == ErrorKind::ConnectionRefused
                    && refused_at.elapsed() < AWAIT_REASON
                {
                    check_on_peers()?;
                    std::thread::sleep(Duration::from_millis(5));
                }
                return Err(failure(format_args!("connecting to rank {peer} at {at}"), why));
            }
            dialled = Ok(());
            let trouble = meeting.accept()?;
            let Some((peer, address)) = meeting.first_missing() else {
                let filled = |seats: Vec<_>| seats.into_iter().flatten().collect();
                return Ok(meeting.seats.into_iter().map(filled).collect());
            };
            check_on_peers()?;
            if health.aborted() {
                return Err(SetupError("the communicator was aborted".into()));
            } else if started.elapsed() >= timeout {
                let theirs = address.at;
                let ours = meeting.listener.at;
                let trouble = trouble.map_or(String::new(), |why| format!(" (accept: {why})"));
                return Err(SetupError(match peer < rank {
                    true => {
                        format!("rank {peer} at {theirs} did not answer within {timeout:?}; {HINT}")
                    }
                    false => format!(
                        "rank {peer} at {} did not connect to {ours} within {timeout:?}{trouble}; {HINT}",
                        theirs.ip()
                    ),
                }));
            }
            meeting.wait(trouble.is_none());
        }
    }

    /// The next caller, if one is waiting.
    pub(super) fn accept(&self) -> io::Result<Option<Caller>> {
        let stream = match self.socket.accept() {
            Ok((stream, _)) => stream,
            Err(why) if is_transient(&why) => return Ok(None),
            Err(why) => return Err(why),
        };
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;
        Ok(Some(Caller { stream, hello: Hello::zeroed(), heard: 0 }))
    }

    fn open_connection(&self, to: SocketAddr) -> io::Result<TcpStream> {
        let family = if to.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = net::socket_with(family, SocketType::STREAM, flags, None)?;
        net::sockopt::set_tcp_nodelay(&socket, true)?;
        if let Some(interface) = &self.interface {
            SockRef::from(&socket).bind_device(Some(interface.as_bytes()))?;
            net::bind(&socket, &SocketAddr::new(self.at.ip(), 0))?;
        }
        match net::connect(&socket, &to) {
            Ok(()) | Err(Errno::INPROGRESS) => Ok(socket.into()),
            Err(error) => Err(error.into()),
        }
    }
}

/// A connection to another rank that has not been welcomed yet.
pub(super) struct Dial {
    pub stream: TcpStream,
    pub peer: usize,
    at: SocketAddr,
    hello: Hello,
    sent: usize,
}

impl Dial {
    /// `rank` is the dialler's, and `socket` the connection's number among those of the pair.
    pub fn start(
        from: &Listener,
        peer: usize,
        Address { at, secret, .. }: Address,
        (rank, socket): (usize, usize),
    ) -> io::Result<Self> {
        let hello = Hello { secret, rank: rank as u32, socket: socket as u32 };
        Ok(Self { stream: from.open_connection(at)?, peer, at, hello, sent: 0 })
    }

    /// Returns whether the peer has let this connection in.
    pub fn advance(&mut self, from: &Listener) -> io::Result<bool> {
        match self.greet() {
            Ok(()) => Ok(true),
            Err(why) if is_transient(&why) => Ok(false),
            // A crowd of strangers has pushed it out. If the listener is gone, this is refused.
            Err(why)
                if matches!(why.kind(), ErrorKind::ConnectionReset | ErrorKind::BrokenPipe) =>
            {
                std::thread::sleep(Duration::from_millis(1));
                self.stream = from.open_connection(self.at)?;
                self.sent = 0;
                Ok(false)
            }
            Err(why) => Err(why),
        }
    }

    fn greet(&mut self) -> io::Result<()> {
        while self.sent < size_of::<Hello>() {
            let rest = &bytemuck::bytes_of(&self.hello)[self.sent..];
            self.sent += net::send(&self.stream, rest, SendFlags::NOSIGNAL)?;
        }
        let mut answer = [0];
        match self.stream.read(&mut answer)? {
            0 => Err(ErrorKind::ConnectionReset.into()),
            _ if answer == [WELCOME] => Ok(()),
            _ => Err(io::Error::other("something else answers there")),
        }
    }

    pub fn poll_fd(&self) -> PollFd<'_> {
        let next = if self.sent < size_of::<Hello>() { PollFlags::OUT } else { PollFlags::IN };
        PollFd::new(&self.stream, next)
    }
}

/// The rank and address of a dial that has failed, and why.
type FailedDial = (usize, SocketAddr, io::Error);

fn failure(what: impl std::fmt::Display, why: io::Error) -> SetupError {
    if is_out_of_descriptors(&why) {
        SetupError::during(what)(why)
    } else {
        SetupError(format!("{what}: {why}; {HINT}"))
    }
}

/// An accepted connection that has not said who it is.
pub(super) struct Caller {
    pub stream: TcpStream,
    hello: Hello,
    heard: usize,
}

impl Caller {
    /// Its rank and the connection's number, once it has sent them. It is an error if it has hung up,
    /// or does not know the secret.
    pub fn identify(&mut self, listener: &Listener) -> io::Result<Option<(usize, usize)>> {
        while self.heard < size_of::<Hello>() {
            match self.stream.read(&mut bytemuck::bytes_of_mut(&mut self.hello)[self.heard..]) {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(count) => self.heard += count,
                Err(why) if is_transient(&why) => return Ok(None),
                Err(why) => return Err(why),
            }
        }
        if !same_secret(&self.hello.secret, &listener.secret) {
            return Err(ErrorKind::PermissionDenied.into());
        }
        Ok(Some((self.hello.rank as usize, self.hello.socket as usize)))
    }

    /// Lets it in. Returns whether that could be sent.
    pub fn welcome(&self) -> bool {
        net::send(&self.stream, &[WELCOME], SendFlags::NOSIGNAL) == Ok(1)
    }
}

/// The connections that `Listener::connect` is making.
struct Meeting<'a> {
    listener: &'a Listener,
    rank: usize,
    peers: &'a [Option<Address>],
    /// Each peer's sockets.
    seats: Vec<Vec<Option<TcpStream>>>,
    dials: Vec<Dial>,
    callers: VecDeque<Caller>,
}

impl<'a> Meeting<'a> {
    fn new(listener: &'a Listener, rank: usize, peers: &'a [Option<Address>]) -> Self {
        let seats = |(&wanted, address): (&usize, &Option<Address>)| {
            let sockets = address.map_or(0, |address| address.sockets).min(wanted).min(MAX_SOCKETS);
            (0..sockets).map(|_| None).collect()
        };
        let seats = listener.wanted.iter().zip(peers).map(seats).collect();
        Self { listener, rank, peers, seats, dials: Vec::new(), callers: VecDeque::new() }
    }

    /// Starts the connections to the lower ranks.
    fn dial(&mut self) -> Result<(), FailedDial> {
        for (peer, seats) in self.seats.iter().enumerate().take(self.rank) {
            let Some(address) = self.peers[peer] else { continue };
            for socket in 0..seats.len() {
                let dial = Dial::start(self.listener, peer, address, (self.rank, socket));
                self.dials.push(dial.map_err(|why| (peer, address.at, why))?);
            }
        }
        Ok(())
    }

    fn first_missing(&self) -> Option<(usize, Address)> {
        let peer = self.seats.iter().position(|seats| seats.iter().any(Option::is_none))?;
        Some((peer, self.peers[peer]?))
    }

    fn follow_dials(&mut self) -> Result<(), FailedDial> {
        for mut dial in std::mem::take(&mut self.dials) {
            match dial.advance(self.listener) {
                Ok(true) => self.seats[dial.peer][dial.hello.socket as usize] = Some(dial.stream),
                Ok(false) => self.dials.push(dial),
                Err(why) => return Err((dial.peer, dial.at, why)),
            }
        }
        Ok(())
    }

    /// The connections that higher ranks have yet to make.
    fn expected(&self) -> usize {
        self.seats[self.rank..].iter().flatten().filter(|seat| seat.is_none()).count()
    }

    /// Returns why accepting has failed, if that may be a stranger's doing and so is not final.
    fn accept(&mut self) -> Result<Option<io::Error>, SetupError> {
        for caller in std::mem::take(&mut self.callers) {
            self.hear(caller);
        }
        let room = self.expected() + STRANGERS;
        for _ in 0..room {
            match self.listener.accept() {
                Ok(Some(caller)) => self.hear(caller),
                Ok(None) => break,
                Err(why) => {
                    let has_made_room = self.callers.pop_front().is_some();
                    if is_out_of_descriptors(&why) && !has_made_room && self.expected() > 0 {
                        return Err(SetupError::during("accepting a rank's connection")(why));
                    }
                    return Ok(Some(why));
                }
            }
            if self.callers.len() > room {
                self.callers.pop_front();
            }
        }
        Ok(None)
    }

    /// Seats the caller, drops it, or keeps it for later.
    fn hear(&mut self, mut caller: Caller) {
        let (rank, socket) = match caller.identify(self.listener) {
            Ok(Some(identity)) => identity,
            Ok(None) => return self.callers.push_back(caller),
            Err(_) => return,
        };
        if rank > self.rank
            && let Some(seats) = self.seats.get_mut(rank)
            && let Some(seat @ None) = seats.get_mut(socket)
            && caller.welcome()
        {
            *seat = Some(caller.stream);
        }
    }

    fn wait(&self, for_callers_too: bool) {
        let mut watched: Vec<_> = (self.dials.iter().map(Dial::poll_fd))
            .chain(self.callers.iter().map(|caller| PollFd::new(&caller.stream, PollFlags::IN)))
            .chain(for_callers_too.then(|| PollFd::new(&self.listener.socket, PollFlags::IN)))
            .collect();
        let _ = poll(&mut watched, Some(&ABORT_CHECK)); // Whatever ended it, all are tried again.
    }
}

fn is_transient(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
}

/// Takes as long for a near miss as for a wild guess.
fn same_secret(ours: &[u8; 16], theirs: &[u8; 16]) -> bool {
    std::hint::black_box(u128::from_ne_bytes(*ours) ^ u128::from_ne_bytes(*theirs)) == 0
}
