//! The socket on which a process gives its report.
//!
//! It has no name in any namespace. The process keeps a descriptor of the unlinked file, and a
//! client connects through `/proc/PID/fd`. So a crash leaves nothing behind, and a client on the
//! host reaches ranks in containers.

use crate::bootstrap::credentials::peer_credentials;
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::fs::{Mode, OFlags, open};
use rustix::io::Errno;
use rustix::net::{SendFlags, send};
use std::fs::{self, Permissions};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// Clients of every release know the descriptor by this name.
pub const SOCKET_NAME: &str = "gin-status.sock";
/// For a client that does not read.
const PATIENCE: Duration = Duration::from_secs(1);

/// Dropping it ends its thread.
pub struct Server {
    _file: OwnedFd,
    stop: Arc<OwnedFd>,
    thread: Option<JoinHandle<()>>,
}

impl Server {
    pub fn start(report: fn() -> Vec<u8>) -> io::Result<Self> {
        let (listener, file) =
            listen_under(Path::new("/dev/shm")).or_else(|_| listen_under(&std::env::temp_dir()))?;
        listener.set_nonblocking(true)?;
        let stop = Arc::new(eventfd(0, EventfdFlags::CLOEXEC)?);
        let stopped = stop.clone();
        let thread = thread::Builder::new().name("gin-status".into());
        let thread = thread.spawn(move || serve(&listener, &stopped, report))?;
        Ok(Self { _file: file, stop, thread: Some(thread) })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if rustix::io::write(&self.stop, &1u64.to_ne_bytes()).is_ok() {
            let _ = self.thread.take().map(JoinHandle::join); // A panic has been printed.
        }
    }
}

fn listen_under(parent: &Path) -> io::Result<(UnixListener, OwnedFd)> {
    let private = Permissions::from_mode(0o700);
    let folder = tempfile::Builder::new().prefix("gin").permissions(private).tempdir_in(parent)?;
    let path = folder.path().join(SOCKET_NAME);
    let listener = UnixListener::bind(&path)?;
    fs::set_permissions(&path, Permissions::from_mode(0o600))?;
    Ok((listener, open(&path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?))
}

fn serve(listener: &UnixListener, stop: &OwnedFd, report: fn() -> Vec<u8>) {
    loop {
        let mut ready = [PollFd::new(stop, PollFlags::IN), PollFd::new(listener, PollFlags::IN)];
        let polled = poll(&mut ready, None).map_err(io::Error::from);
        if !ready[0].revents().is_empty() {
            return;
        }
        if let Err(why) = polled.and_then(|_| answer(&listener.accept()?.0, report)) {
            tracing::debug!("`gin status` was not answered: {why}");
            // With no descriptor left, the listener stays ready.
            thread::sleep(Duration::from_millis(20));
        }
    }
}

fn answer(client: &UnixStream, report: fn() -> Vec<u8>) -> io::Result<()> {
    let user = peer_credentials(client)?.uid;
    if user != rustix::process::geteuid().as_raw() && user != 0 {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    client.set_write_timeout(Some(PATIENCE))?;
    let report = report();
    let end = Instant::now() + PATIENCE;
    let mut rest = &report[..];
    while !rest.is_empty() && Instant::now() < end {
        // The application may not ignore SIGPIPE.
        match send(client, rest, SendFlags::NOSIGNAL) {
            Err(Errno::INTR) => {}
            sent => rest = &rest[sent?..],
        }
    }
    Ok(())
}
