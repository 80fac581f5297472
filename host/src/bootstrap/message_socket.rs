//! Messages on a non-blocking stream socket. Each is a 32-bit length and that many bytes of postcard.

use super::deadline::Deadline;
use gin_base::error::{Result, fail};
use gin_proxy::SetupError;
use gin_proxy::fork::CloseOnFork;
use gin_proxy::tcp::ConnectionState;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::{Domain, Socket};
use std::io::{self, ErrorKind, Read};
use std::net::{IpAddr, Shutdown};
use std::os::fd::{AsFd, BorrowedFd};

/// The longest that one `poll` waits, and so how soon an abort is noticed.
const POLL_TIMEOUT: Timespec = Timespec { tv_sec: 0, tv_nsec: 10_000_000 };
/// Beyond this many unsent bytes, `post` drops messages.
const MAX_UNSENT: usize = 4 << 20;
const HEADER_BYTES: usize = size_of::<u32>();

/// A TCP or Unix connection that carries messages.
///
/// A forked child closes its copy, so the other side sees the connection end when this process does.
pub struct MessageSocket {
    stream: CloseOnFork<Socket>,
    /// The part of the next message that has arrived, with its header.
    partial: Vec<u8>,
    /// Bytes from `post` that the socket has had no room for yet.
    unsent: Vec<u8>,
    has_broken: bool,
    /// Whether `finish` has shut down the sending side.
    is_finished: bool,
}

impl MessageSocket {
    pub fn new(stream: Socket) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        if stream.domain()? != Domain::UNIX {
            stream.set_tcp_nodelay(true)?;
        }
        Ok(Self {
            stream: CloseOnFork::new(stream),
            partial: Vec::new(),
            unsent: Vec::new(),
            has_broken: false,
            is_finished: false,
        })
    }

    /// The next message, if all of it has arrived. It is an error if that is longer than `limit`.
    /// The buffer grows with the bytes that arrive, and not with the length that the header claims.
    pub fn try_receive<T: DeserializeOwned>(&mut self, limit: usize) -> io::Result<Option<T>> {
        loop {
            let len = self.partial.first_chunk().map(|&header| u32::from_le_bytes(header) as usize);
            if len.is_some_and(|len| len > limit) {
                return Err(not_our_protocol());
            }
            let missing = HEADER_BYTES + len.unwrap_or(0) - self.partial.len();
            if missing == 0 {
                let frame = std::mem::take(&mut self.partial);
                return postcard::from_bytes(&frame[HEADER_BYTES..])
                    .map(Some)
                    .map_err(|_| not_our_protocol());
            }
            match (&*self.stream).take(missing as u64).read_to_end(&mut self.partial) {
                Ok(read) if read < missing => {
                    return Err(io::Error::other("the connection was closed"));
                }
                Ok(_) => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
                Err(error) => {
                    self.record_error(&error);
                    return Err(error);
                }
            }
        }
    }

    /// Waits for the next message.
    pub fn receive<T: DeserializeOwned>(&mut self, limit: usize, deadline: &Deadline) -> Result<T> {
        loop {
            match self.try_receive(limit) {
                Ok(Some(message)) => return Ok(message),
                Ok(None) => self.wait_until_ready(PollFlags::IN, deadline)?,
                Err(why) => fail!(Setup, "{why}"),
            }
        }
    }

    /// Sends a message, and waits until the socket has taken all of it.
    pub fn send(&mut self, message: &impl Serialize, deadline: &Deadline) -> Result<()> {
        let frame = frame(message).map_err(SetupError::during("encoding a message"))?;
        let mut rest = &frame[..];
        while !rest.is_empty() {
            match self.write(rest) {
                Ok(written) => rest = &rest[written..],
                Err(error)
                    if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
                {
                    self.wait_until_ready(PollFlags::OUT, deadline)?;
                }
                Err(why) => fail!(Setup, "{why}"),
            }
        }
        Ok(())
    }

    /// Sends without waiting, or fails. It is for a short message on a new connection, whose buffer
    /// has room whatever the other side does.
    pub fn send_now(&mut self, message: &impl Serialize) -> io::Result<()> {
        let frame = frame(message)?;
        if self.write(&frame)? == frame.len() { Ok(()) } else { Err(ErrorKind::WriteZero.into()) }
    }

    /// Queues a message, and sends what it can without waiting. If the other side has read nothing
    /// for so long that the queue is full, the message is dropped.
    pub fn post(&mut self, message: &impl Serialize) {
        if self.unsent.len() < MAX_UNSENT {
            self.unsent.extend(frame(message).unwrap_or_default());
        }
        self.flush();
    }

    /// Sends more of what was posted. An error shows at the next `try_receive`, after the messages
    /// that the other side had still sent.
    pub fn flush(&mut self) {
        if !self.unsent.is_empty() {
            match self.write(&self.unsent) {
                Ok(written) => drop(self.unsent.drain(..written)),
                Err(error) => self.record_error(&error),
            }
        }
    }

    /// The kernel reports a socket's error once, to whichever call comes first, so each call records it.
    fn record_error(&mut self, error: &io::Error) {
        // `BrokenPipe` comes only after the other side has closed the connection in an orderly way.
        let is_harmless = matches!(
            error.kind(),
            ErrorKind::WouldBlock | ErrorKind::Interrupted | ErrorKind::BrokenPipe
        );
        self.has_broken |= !is_harmless;
    }

    /// Whether the connection was reset or timed out, so that the other side's last messages may be lost.
    pub fn has_broken(&self) -> bool {
        self.has_broken
    }

    /// The kernel's view of the TCP connection, or `None` for a Unix socket.
    pub fn state(&self) -> Option<ConnectionState> {
        ConnectionState::of(self)
    }

    /// Sends more of what was posted, and shuts down the sending side once all of it has gone.
    pub fn finish(&mut self) {
        self.flush();
        if self.unsent.is_empty() && !self.is_finished {
            self.is_finished = self.stream.shutdown(Shutdown::Write).is_ok();
        }
    }

    /// Whether the other host has acknowledged every message.
    pub fn is_delivered(&self) -> bool {
        // The FIN counts as one byte.
        let end_of_stream = usize::from(self.is_finished);
        self.unsent.is_empty() && self.state().is_some_and(|it| it.unacknowledged <= end_of_stream)
    }

    /// This end's address, if the other end is on another host.
    pub fn outward_address(&self) -> Option<IpAddr> {
        let own = self.stream.local_addr().ok()?.as_socket()?.ip().to_canonical();
        let other = self.stream.peer_addr().ok()?.as_socket()?.ip().to_canonical();
        (own != other && !own.is_loopback() && !other.is_loopback()).then_some(own)
    }

    /// Whether the other side has closed the connection. There may still be messages to read.
    pub fn has_hung_up(&self) -> bool {
        let mut watched = [PollFd::new(&self.stream, PollFlags::RDHUP)];
        poll(&mut watched, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
    }

    /// A write that raises no `SIGPIPE`, which the application may not be ignoring.
    fn write(&self, bytes: &[u8]) -> io::Result<usize> {
        Ok(rustix::net::send(&self.stream, bytes, rustix::net::SendFlags::NOSIGNAL)?)
    }

    fn wait_until_ready(&self, events: PollFlags, deadline: &Deadline) -> Result<()> {
        deadline.check()?;
        poll_briefly(&mut [PollFd::new(&self.stream, events)]);
        Ok(())
    }
}

impl AsFd for MessageSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}

/// Waits briefly for any of `sockets` to have something to read or accept.
pub fn poll_readable<'a>(sockets: impl IntoIterator<Item = BorrowedFd<'a>>) {
    let mut watched: Vec<_> =
        sockets.into_iter().map(|socket| PollFd::from_borrowed_fd(socket, PollFlags::IN)).collect();
    poll_briefly(&mut watched);
}

/// Waits briefly for any of `fds`. Whatever is wrong with one, the caller's next attempt will say.
pub fn poll_briefly(fds: &mut [PollFd]) {
    let _ = poll(fds, Some(&POLL_TIMEOUT));
}

/// The bytes of `message`, after a header with their number.
fn frame(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut frame =
        postcard::to_extend(message, vec![0; HEADER_BYTES]).map_err(io::Error::other)?;
    let len = u32::try_from(frame.len() - HEADER_BYTES)
        .map_err(|_| io::Error::other("a message is longer than 4 GiB"))?;
    frame[..HEADER_BYTES].copy_from_slice(&len.to_le_bytes());
    Ok(frame)
}

fn not_our_protocol() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "the other side does not speak gin-rt's protocol")
}
