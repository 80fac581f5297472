//! The handshake on a TCP connection between two ranks.
//!
//! The connecting rank sends a [`Hello`] with the listener's secret. The listening rank answers with
//! one byte, `WELCOME`, or else closes the connection.

use crate::accept::Handshake;
use bytemuck::{Pod, Zeroable};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SendFlags, SocketFlags, SocketType};
use socket2::{SockRef, Socket};
use std::io::{self, ErrorKind, Read};
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

const WELCOME: u8 = b'+';

/// The random bytes that a listener asks of each client. Peers learn them during bootstrap.
pub type Secret = [u8; 16];

/// The first bytes that the connecting rank sends.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Hello {
    pub secret: Secret,
    /// The connecting rank.
    pub rank: u32,
    /// The connection's index among those of this pair of ranks.
    pub socket: u32,
}

/// A network interface that connections must use, whatever the routing table prefers.
#[derive(Clone)]
pub struct Interface {
    pub name: String,
    pub ip: IpAddr,
}

/// The connecting side: a connection to another rank that has not been welcomed yet.
pub struct Outgoing {
    pub stream: TcpStream,
    pub peer: usize,
    pub to: SocketAddr,
    pub hello: Hello,
    via: Option<Interface>,
    /// The bytes of `hello` that have been sent.
    sent: usize,
}

impl Outgoing {
    /// Starts to connect, without blocking.
    pub fn start(
        peer: usize,
        to: SocketAddr,
        via: Option<Interface>,
        hello: Hello,
    ) -> io::Result<Self> {
        let stream = start_connecting(to, via.as_ref())?;
        Ok(Self { stream, peer, to, hello, via, sent: 0 })
    }

    /// Does what can be done without blocking. Returns whether the peer has welcomed the connection.
    pub fn advance(&mut self) -> io::Result<bool> {
        let Err(error) = self.send_hello_and_read_answer() else { return Ok(true) };
        match error.kind() {
            ErrorKind::WouldBlock | ErrorKind::Interrupted => Ok(false),
            // The listener may have closed the connection to make room, so connect again. If the
            // listener itself has gone, that is refused.
            ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => {
                std::thread::sleep(Duration::from_millis(1));
                self.stream = start_connecting(self.to, self.via.as_ref())?;
                self.sent = 0;
                Ok(false)
            }
            _ => Err(error),
        }
    }

    /// What to poll in order to call `advance` as soon as it can make progress.
    pub fn poll_fd(&self) -> PollFd<'_> {
        let next = if self.sent < size_of::<Hello>() { PollFlags::OUT } else { PollFlags::IN };
        PollFd::new(&self.stream, next)
    }

    fn send_hello_and_read_answer(&mut self) -> io::Result<()> {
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
}

fn start_connecting(to: SocketAddr, via: Option<&Interface>) -> io::Result<TcpStream> {
    let family = if to.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(family, SocketType::STREAM, flags, None)?;
    net::sockopt::set_tcp_nodelay(&socket, true)?;
    if let Some(interface) = via {
        SockRef::from(&socket).bind_device(Some(interface.name.as_bytes()))?;
        net::bind(&socket, &SocketAddr::new(interface.ip, 0))?;
    }
    match net::connect(&socket, &to) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(socket.into()),
        Err(error) => Err(error.into()),
    }
}

/// The listening side: an accepted connection whose [`Hello`] has not all arrived yet.
pub struct Incoming {
    stream: TcpStream,
    /// The secret that the hello must have.
    secret: Secret,
    hello: Hello,
    /// The bytes of `hello` that have arrived.
    received: usize,
}

impl Incoming {
    pub fn new(socket: Socket, secret: Secret) -> io::Result<Self> {
        socket.set_tcp_nodelay(true)?;
        Ok(Self { stream: socket.into(), secret, hello: Hello::zeroed(), received: 0 })
    }

    /// Tells the other rank that it is admitted. Returns the connection, unless that has broken.
    pub fn welcome(self) -> Option<TcpStream> {
        let sent = net::send(&self.stream, &[WELCOME], SendFlags::NOSIGNAL);
        (sent == Ok(1)).then_some(self.stream)
    }
}

impl Handshake for Incoming {
    /// It has the right secret. Its numbers are only claims, and may be out of range.
    type Output = Hello;

    fn advance(&mut self) -> io::Result<Option<Hello>> {
        while self.received < size_of::<Hello>() {
            let rest = &mut bytemuck::bytes_of_mut(&mut self.hello)[self.received..];
            match self.stream.read(rest) {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(count) => self.received += count,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
                Err(error) => return Err(error),
            }
        }
        if !constant_time_eq(&self.hello.secret, &self.secret) {
            return Err(ErrorKind::PermissionDenied.into());
        }
        Ok(Some(self.hello))
    }
}

impl AsFd for Incoming {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}

fn constant_time_eq(a: &Secret, b: &Secret) -> bool {
    std::hint::black_box(u128::from_ne_bytes(*a) ^ u128::from_ne_bytes(*b)) == 0
}
