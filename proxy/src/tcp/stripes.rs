//! One byte stream over several sockets.
//!
//! Both ends move on to the next socket after every `STRIPE` bytes. So bulk data keeps all of them
//! full, a run of small messages stays on one, and order needs no sequence numbers.

use super::state::can_close;
use crate::error::ErrorStatus;
use rustix::io::Errno;
use rustix::net::{SendAncillaryBuffer, SendFlags, sendmsg};
use rustix::pipe::{SpliceFlags, splice};
use std::io::{IoSlice, IoSliceMut};
use std::net::{Shutdown, TcpStream};
use std::os::fd::OwnedFd;

/// The kernel builds packets of just under 64 KiB. A stripe of 256 KiB would need a fifth for its last
/// few bytes.
const STRIPE: usize = 255 << 10;
const MAX_SLICES: usize = 64;

/// A position in one direction of the stream.
#[derive(Default)]
struct Cursor {
    socket: usize,
    used: usize,
}

impl Cursor {
    /// Returns how many more bytes may pass through the current socket, of `sockets` in all.
    fn left(&self, sockets: usize) -> usize {
        if sockets == 1 { usize::MAX } else { STRIPE - self.used }
    }

    fn advance(&mut self, bytes: usize, sockets: usize) {
        self.used += bytes;
        if self.used >= STRIPE {
            *self = Self { socket: (self.socket + 1) % sockets, used: 0 };
        }
    }
}

/// The sockets to one peer, and the position of each direction of the stream in them.
pub struct Stripes {
    sockets: Vec<TcpStream>,
    /// A bit for each socket that epoll has reported as readable.
    ready: u32,
    reading: Cursor,
    writing: Cursor,
    write_error: Option<Errno>,
}

impl Stripes {
    pub fn new(sockets: Vec<TcpStream>) -> Self {
        let (reading, writing) = Default::default();
        Self { sockets, ready: 0, reading, writing, write_error: None }
    }

    /// Notes that a socket has bytes or has ended. Returns whether it is the one to read next.
    pub fn note_ready(&mut self, socket: usize) -> bool {
        self.ready |= 1 << socket;
        socket == self.reading.socket
    }

    pub fn read(&mut self, to: &mut [IoSliceMut]) -> Result<usize, ErrorStatus> {
        let socket = self.reading.socket;
        if self.ready & (1 << socket) == 0 {
            return Ok(0);
        }
        let mut left = self.reading.left(self.sockets.len());
        let mut wanted = 0;
        let mut slices = [IoSliceMut::new(&mut []), IoSliceMut::new(&mut [])];
        for (slice, whole) in slices.iter_mut().zip(to) {
            let len = whole.len().min(left);
            *slice = IoSliceMut::new(&mut whole[..len]);
            left -= len;
            wanted += len;
        }
        let count = match rustix::io::readv(&self.sockets[socket], &mut slices) {
            Ok(0) => return Err(self.ended(self.write_error)),
            Ok(count) => count,
            Err(Errno::AGAIN | Errno::INTR) => 0,
            Err(error) => return Err(self.ended(Some(error))),
        };
        if count < wanted {
            self.ready &= !(1 << socket);
        }
        self.reading.advance(count, self.sockets.len());
        Ok(count)
    }

    pub fn write(&mut self, from: &[IoSlice]) -> usize {
        let mut slices = [IoSlice::new(&[]); MAX_SLICES];
        let mut left = self.writing.left(self.sockets.len());
        let mut count = 0;
        for (slice, whole) in slices.iter_mut().zip(from) {
            let len = whole.len().min(left);
            *slice = IoSlice::new(&whole[..len]);
            count += usize::from(left > 0);
            left -= len;
        }
        let socket = &self.sockets[self.writing.socket];
        let mut none = SendAncillaryBuffer::default();
        self.note_written(sendmsg(socket, &slices[..count], &mut none, SendFlags::NOSIGNAL))
    }

    /// Like `write`, with up to `len` bytes from a pipe.
    pub fn splice(&mut self, pipe: &OwnedFd, len: usize) -> usize {
        let socket = &self.sockets[self.writing.socket];
        let len = len.min(self.writing.left(self.sockets.len()));
        self.note_written(splice(pipe, None, socket, None, len, SpliceFlags::NONBLOCK))
    }

    fn note_written(&mut self, outcome: rustix::io::Result<usize>) -> usize {
        let written = match outcome {
            Ok(written) => written,
            Err(Errno::AGAIN | Errno::INTR) => 0,
            Err(error) => self.stop_writing(error),
        };
        self.writing.advance(written, self.sockets.len());
        written
    }

    /// Whether the peer gets all that was written even if the sockets are closed now.
    pub fn can_close(&self) -> bool {
        self.sockets.iter().all(can_close)
    }

    /// Shuts the sockets down for writing after an error, and returns zero bytes written. If the
    /// peer is still there, it sees the stream end and closes its side, which `read` reports.
    #[cold]
    fn stop_writing(&mut self, error: Errno) -> usize {
        if self.write_error.is_none() {
            self.write_error = Some(error);
            // It fails only on a socket that has ended already.
            for socket in self.sockets.iter() {
                drop(socket.shutdown(Shutdown::Write));
            }
        }
        0
    }

    #[cold]
    fn ended(&self, error: Option<Errno>) -> ErrorStatus {
        ErrorStatus::local(match error {
            None | Some(Errno::PIPE | Errno::CONNRESET) => {
                "the peer has closed the connection: it has exited, failed or dropped its communicator".into()
            }
            Some(error) => format!("the connection has failed: {error}"),
        })
    }
}
