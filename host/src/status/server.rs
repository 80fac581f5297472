//! The Unix socket on which a process answers `gin status` with its report.
//!
//! The socket has no name in any namespace. The process keeps a descriptor of the unlinked file, and
//! a client connects through `/proc/PID/fd`. So a crash leaves nothing behind, and a client on the
//! host reaches ranks in containers.

use gin_base::credentials::peer_credentials;
use gin_proxy::accept::{Handshake, PendingConnections};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::fs::{Mode, OFlags, open};
use rustix::io::Errno;
use rustix::net::{SendFlags, send};
use socket2::Socket;
use std::fs::{self, Permissions};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// Clients of every release know the descriptor by this name.
pub const SOCKET_NAME: &str = "gin-status.sock";
/// How long a client may take to read its report.
const WRITE_TIMEOUT: Duration = Duration::from_secs(10);
/// How often the server looks at that timeout, or tries again after it could not accept.
const RETRY_INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };

/// The thread that answers `gin status`, and its socket. Dropping it ends the thread.
pub struct Server {
    _socket_file: OwnedFd,
    /// An eventfd that tells the thread to return.
    stop: Arc<OwnedFd>,
    thread: Option<JoinHandle<()>>,
}

impl Server {
    /// Each client gets the bytes of a new call of `report`.
    pub fn start(report: fn() -> Vec<u8>) -> io::Result<Self> {
        let (listener, file) =
            listen_under(Path::new("/dev/shm")).or_else(|_| listen_under(&std::env::temp_dir()))?;
        listener.set_nonblocking(true)?;
        let stop = Arc::new(eventfd(0, EventfdFlags::CLOEXEC)?);
        let stopped = stop.clone();
        let thread = thread::Builder::new().name("gin-status".into());
        let thread = thread.spawn(move || serve(&listener, &stopped, report))?;
        Ok(Self { _socket_file: file, stop, thread: Some(thread) })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if rustix::io::write(&self.stop, &1u64.to_ne_bytes()).is_ok() {
            let _ = self.thread.take().map(JoinHandle::join); // A panic has been printed.
        }
    }
}

/// Binds a socket in a temporary folder under `parent`, and deletes that. Returns the listener, and a
/// descriptor of its unlinked file.
fn listen_under(parent: &Path) -> io::Result<(UnixListener, OwnedFd)> {
    let private = Permissions::from_mode(0o700);
    let folder = tempfile::Builder::new().prefix("gin").permissions(private).tempdir_in(parent)?;
    let path = folder.path().join(SOCKET_NAME);
    let listener = UnixListener::bind(&path)?;
    fs::set_permissions(&path, Permissions::from_mode(0o600))?;
    Ok((listener, open(&path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?))
}

fn serve(listener: &UnixListener, stop: &OwnedFd, report: fn() -> Vec<u8>) {
    let mut clients = PendingConnections::<Client>::default();
    loop {
        let mut fds = vec![PollFd::new(stop, PollFlags::IN)];
        fds.extend(clients.poll_fds(listener));
        let timeout = (!clients.is_idle()).then_some(&RETRY_INTERVAL);
        if poll(&mut fds, timeout).is_err_and(|error| error != Errno::INTR) {
            thread::sleep(Duration::from_millis(20)); // Do not spin on an error that lasts.
        }
        if !fds[0].revents().is_empty() {
            return;
        }
        // Dropping the clients that have their whole report closes their connections.
        drop(clients.advance(listener, 0, |socket, _| Client::new(socket, report)));
        if let Some(why) = clients.accept_error() {
            tracing::debug!("`gin status` was not answered: {why}");
        }
    }
}

/// A connection whose report is being sent. The client says nothing, so this is the whole protocol.
struct Client {
    socket: Socket,
    report: Vec<u8>,
    sent: usize,
    deadline: Instant,
}

impl Client {
    /// Refuses anyone but this process's user and root.
    fn new(socket: Socket, report: fn() -> Vec<u8>) -> io::Result<Self> {
        let user = peer_credentials(&socket)?.uid;
        if user != rustix::process::geteuid().as_raw() && user != 0 {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        Ok(Self { socket, report: report(), sent: 0, deadline: Instant::now() + WRITE_TIMEOUT })
    }
}

impl Handshake for Client {
    type Output = ();

    const WAITS_FOR: PollFlags = PollFlags::OUT;

    fn advance(&mut self) -> io::Result<Option<()>> {
        while self.sent < self.report.len() {
            // The application may not ignore SIGPIPE.
            match send(&self.socket, &self.report[self.sent..], SendFlags::NOSIGNAL) {
                Ok(count) => self.sent += count,
                Err(Errno::INTR) => {}
                Err(Errno::AGAIN) if Instant::now() < self.deadline => return Ok(None),
                Err(error) => return Err(error.into()),
            }
        }
        Ok(Some(()))
    }
}

impl AsFd for Client {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Read;
    use std::os::fd::AsRawFd;
    use std::os::unix::net::UnixStream;

    #[test]
    fn a_client_that_pauses_neither_holds_up_the_next_nor_loses_its_report() {
        const BYTES: usize = 4 << 20; // More than a socket's buffer holds.
        let server = Server::start(|| vec![7; BYTES]).unwrap();
        let path = format!("/proc/self/fd/{}", server._socket_file.as_raw_fd());
        let paused = UnixStream::connect(&path).unwrap();
        let next = UnixStream::connect(&path).unwrap();
        for mut client in [next, paused] {
            assert_eq!(client.read_to_end(&mut Vec::new()).unwrap(), BYTES);
        }
    }
}
