//! Sending from the caller's pages without a copy: `vmsplice` puts references to them into a pipe, and
//! `splice` moves those to a socket.
//!
//! `MSG_ZEROCOPY` would need no pipe, but it copies after all if the receiver is on the same host.

use super::stripes::Stripes;
use rustix::pipe::{IoSliceRaw, PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, vmsplice};
use std::io::IoSlice;
use std::os::fd::OwnedFd;

/// Room for the pages of a whole frame.
const PIPE_BYTES: usize = 512 << 10;

/// One agent's pipe, which serves one peer at a time.
#[derive(Default)]
pub struct Splicer {
    /// The reading and the writing end. They are opened on first use, by the proxy thread.
    pipe: Option<(OwnedFd, OwnedFd)>,
    /// The bytes in the pipe, for which the socket to `peer` has had no room yet.
    held: usize,
    peer: usize,
}

impl Splicer {
    /// As `Streams::splice`. It copies if the pipe is in use or cannot be opened.
    pub fn write(&mut self, peer: usize, stripes: &mut Stripes, from: &[u8]) -> usize {
        if self.held == 0 {
            self.held = self.fill(from).unwrap_or(0);
            self.peer = peer;
        }
        match &self.pipe {
            Some((reader, _)) if self.held > 0 && self.peer == peer => {
                let written = stripes.splice(reader, self.held);
                self.held -= written;
                written
            }
            _ => stripes.write(&[IoSlice::new(from)]),
        }
    }

    fn fill(&mut self, from: &[u8]) -> rustix::io::Result<usize> {
        let (_, writer) = match &mut self.pipe {
            Some(pipe) => pipe,
            none => {
                block_sigpipe();
                let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
                fcntl_setpipe_size(&writer, PIPE_BYTES)?;
                none.insert((reader, writer))
            }
        };
        // SAFETY: with a pipe's writing end, the call only takes references to the pages.
        unsafe { vmsplice(writer, &[IoSliceRaw::from_slice(from)], SpliceFlags::NONBLOCK) }
    }

    /// Discards what the pipe holds for `peer`.
    pub fn close(&mut self, peer: usize) {
        if self.held > 0 && self.peer == peer {
            *self = Self::default();
        }
    }
}

/// Keeps `SIGPIPE` from the calling thread. `splice` has no flag like `MSG_NOSIGNAL`, and by default the
/// signal ends the process.
fn block_sigpipe() {
    // SAFETY: a set that is initialised before it is used.
    unsafe {
        let mut signals = std::mem::zeroed();
        libc::sigemptyset(&mut signals);
        libc::sigaddset(&mut signals, libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, &signals, std::ptr::null_mut());
    }
}
