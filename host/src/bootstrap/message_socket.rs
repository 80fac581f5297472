//! Length-prefixed messages on a socket that never blocks.

use crate::monitor::Monitor;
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
use std::time::{Duration, Instant};

/// Waits are brief, so that an abort is noticed.
const BRIEFLY: Timespec = Timespec { tv_sec: 0, tv_nsec: 10_000_000 };

const MAX_OUTBOX: usize = 4 << 20;

/// When a wait gives up.
pub struct Deadline<'a> {
    pub timeout: Duration,
    pub end: Instant,
    pub monitor: &'a Monitor,
}

impl<'a> Deadline<'a> {
    pub fn new(timeout: Duration, monitor: &'a Monitor) -> Self {
        Self { timeout, end: Instant::now() + timeout, monitor }
    }

    /// Also fails once a peer is known to have failed.
    pub fn check(&self) -> Result<()> {
        self.check_own().and(self.monitor.async_error())
    }

    pub fn check_own(&self) -> Result<()> {
        self.monitor.check_alive()?;
        if Instant::now() >= self.end {
            fail!(Timeout, "gave up after {:?} (GIN_TIMEOUT)", self.timeout);
        }
        Ok(())
    }
}

/// A connection that carries messages. It ends with this process, even if that has forked.
pub struct MessageSocket {
    stream: CloseOnFork<Socket>,
    /// The part of the next frame that has arrived.
    partial: Vec<u8>,
    /// What has been posted and has not found room yet.
    outbox: Vec<u8>,
    has_broken: bool,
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
            outbox: Vec::new(),
            has_broken: false,
            is_finished: false,
        })
    }

    /// The next message, if all of it has arrived. Memory grows only with what really arrives.
    pub fn try_receive<T: DeserializeOwned>(&mut self, limit: usize) -> io::Result<Option<T>> {
        loop {
            let len = self.partial.first_chunk().map(|&header| u32::from_le_bytes(header) as usize);
            if len.is_some_and(|len| len > limit) {
                return Err(not_our_protocol());
            }
            let missing = 4 + len.unwrap_or(0) - self.partial.len();
            if missing == 0 {
                let frame = std::mem::take(&mut self.partial);
                return postcard::from_bytes(&frame[4..]).map(Some).map_err(|_| not_our_protocol());
            }
            match (&*self.stream).take(missing as u64).read_to_end(&mut self.partial) {
                Ok(read) if read < missing => {
                    return Err(io::Error::other("the connection was closed"));
                }
                Ok(_) => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
                Err(error) => {
                    self.note(&error);
                    return Err(error);
                }
            }
        }
    }

    pub fn receive<T: DeserializeOwned>(&mut self, limit: usize, deadline: &Deadline) -> Result<T> {
        loop {
            match self.try_receive(limit) {
                Ok(Some(message)) => return Ok(message),
                Ok(None) => self.await_ready(PollFlags::IN, deadline)?,
                Err(why) => fail!(Setup, "{why}"),
            }
        }
    }

    pub fn send(&mut self, message: &impl Serialize, deadline: &Deadline) -> Result<()> {
        let frame = frame(message).map_err(SetupError::during("encoding a message"))?;
        let mut rest = &frame[..];
        while !rest.is_empty() {
            match self.write(rest) {
                Ok(written) => rest = &rest[written..],
                Err(error)
                    if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
                {
                    self.await_ready(PollFlags::OUT, deadline)?;
                }
                Err(why) => fail!(Setup, "{why}"),
            }
        }
        Ok(())
    }

    /// Sends a short message on a new connection, whose buffer has room whatever the other side does.
    pub fn send_now(&mut self, message: &impl Serialize) -> io::Result<()> {
        let frame = frame(message)?;
        if self.write(&frame)? == frame.len() { Ok(()) } else { Err(ErrorKind::WriteZero.into()) }
    }

    /// Sends without waiting. If the other side takes nothing for long, the message is dropped.
    pub fn post(&mut self, message: &impl Serialize) {
        if self.outbox.len() < MAX_OUTBOX {
            self.outbox.extend(frame(message).unwrap_or_default());
        }
        self.flush();
    }

    /// A failure shows when the wire is next read, after whatever the other side had still sent.
    pub fn flush(&mut self) {
        if !self.outbox.is_empty() {
            match self.write(&self.outbox) {
                Ok(written) => drop(self.outbox.drain(..written)),
                Err(error) => self.note(&error),
            }
        }
    }

    /// The kernel reports a socket's error once, to whichever call comes first.
    fn note(&mut self, error: &io::Error) {
        // A pipe breaks only after the other side has closed it in order.
        let is_harmless = matches!(
            error.kind(),
            ErrorKind::WouldBlock | ErrorKind::Interrupted | ErrorKind::BrokenPipe
        );
        self.has_broken |= !is_harmless;
    }

    /// Whether the connection was reset or timed out, so that the other side's last words may be lost.
    pub fn has_broken(&self) -> bool {
        self.has_broken
    }

    /// Nothing for a Unix socket.
    pub fn state(&self) -> Option<ConnectionState> {
        ConnectionState::of(self)
    }

    /// Sends more of what was posted, and after the last of it the end of the stream.
    pub fn finish(&mut self) {
        self.flush();
        if self.outbox.is_empty() && !self.is_finished {
            self.is_finished = self.stream.shutdown(Shutdown::Write).is_ok();
        }
    }

    /// Whether the other host has acknowledged every message.
    pub fn is_delivered(&self) -> bool {
        let end_of_stream = usize::from(self.is_finished);
        self.outbox.is_empty() && self.state().is_some_and(|it| it.unacknowledged <= end_of_stream)
    }

    /// This end's address, if the other end is on another host.
    pub fn outward_address(&self) -> Option<IpAddr> {
        let own = self.stream.local_addr().ok()?.as_socket()?.ip().to_canonical();
        let other = self.stream.peer_addr().ok()?.as_socket()?.ip().to_canonical();
        (own != other && !own.is_loopback() && !other.is_loopback()).then_some(own)
    }

    pub fn has_hung_up(&self) -> bool {
        let mut watched = [PollFd::new(&self.stream, PollFlags::RDHUP)];
        poll(&mut watched, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
    }

    /// The application may not be ignoring `SIGPIPE`.
    fn write(&self, bytes: &[u8]) -> io::Result<usize> {
        Ok(rustix::net::send(&self.stream, bytes, rustix::net::SendFlags::NOSIGNAL)?)
    }

    fn await_ready(&self, events: PollFlags, deadline: &Deadline) -> Result<()> {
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
pub fn await_input<'a>(sockets: impl Iterator<Item = BorrowedFd<'a>>) {
    let mut watched: Vec<_> =
        sockets.map(|socket| PollFd::from_borrowed_fd(socket, PollFlags::IN)).collect();
    poll_briefly(&mut watched);
}

/// Waits briefly for any of `fds`. Whatever is wrong with one, the caller's next attempt will say.
pub fn poll_briefly(fds: &mut [PollFd]) {
    let _ = poll(fds, Some(&BRIEFLY));
}

fn frame(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut frame = postcard::to_extend(message, vec![0; 4]).map_err(io::Error::other)?;
    let len = u32::try_from(frame.len() - 4)
        .map_err(|_| io::Error::other("a message is longer than 4 GiB"))?;
    frame[..4].copy_from_slice(&len.to_le_bytes());
    Ok(frame)
}

fn not_our_protocol() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "the other side does not speak gin-rt's protocol")
}
