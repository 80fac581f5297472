//! Passing a file descriptor to another process of the same user.
//!
//! A descriptor of GPU memory cannot be reopened through `/proc`, as a file of host memory is. So its
//! owner listens on an abstract Unix socket, and sends it with `SCM_RIGHTS` to whoever asks by its id.

use gin_base::credentials::peer_credentials;
use gin_proxy::Health;
use gin_proxy::fork::CloseOnFork;
use rustix::io::Errno;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::Weak;
use std::thread;
use std::time::{Duration, Instant};

/// The longest reply, which is the text of an error.
const REPLY_BYTES: usize = 512;
/// The pause after a failed `accept`, such as for want of descriptors.
const RETRY_PAUSE: Duration = Duration::from_millis(10);

/// How often a wait for a peer looks for an abort.
const ABORT_INTERVAL: Duration = Duration::from_millis(20);

/// What ends a wait for a peer that does not answer: a timeout, or an abort of the communicator.
pub struct WaitLimit {
    pub timeout: Duration,
    pub health: Weak<Health>,
}

/// Opens the descriptor that an id stands for, or says why it cannot.
pub type Opener = fn(u64) -> Result<OwnedFd, String>;

/// Starts a thread that answers `fetch` until the process ends, and returns the name of its socket.
pub fn serve(open: Opener) -> io::Result<String> {
    let random = gin_base::job::random_bytes().map_err(io::Error::other)?;
    let name = format!("gin-memory-{:032x}", u128::from_ne_bytes(random));
    let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
    let listener = CloseOnFork::new(listener);
    thread::Builder::new().name("gin-memory".into()).spawn(move || {
        loop {
            if accept(&listener, open).is_err() {
                thread::sleep(RETRY_PAUSE);
            }
        }
    })?;
    Ok(name)
}

/// Each request gets a thread, so that a client which is paused holds up no other.
fn accept(listener: &UnixListener, open: Opener) -> io::Result<()> {
    let (socket, _) = listener.accept()?;
    if is_same_user(&socket)? {
        let socket = CloseOnFork::new(socket);
        thread::Builder::new().name("gin-memory".into()).spawn(move || answer(&socket, open))?;
    }
    Ok(())
}

fn is_same_user(socket: &UnixStream) -> io::Result<bool> {
    Ok(peer_credentials(socket)?.uid == rustix::process::geteuid().as_raw())
}

fn answer(mut socket: &UnixStream, open: Opener) -> io::Result<()> {
    let mut id = [0; 8];
    socket.read_exact(&mut id)?;
    let descriptor = match open(u64::from_ne_bytes(id)) {
        Ok(descriptor) => descriptor,
        Err(why) => return send(socket, why.as_bytes(), &mut SendAncillaryBuffer::default()),
    };
    let descriptors = [descriptor.as_fd()];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    // A descriptor travels only with at least one byte.
    send(socket, &[0], &mut control)
}

fn send(socket: &UnixStream, bytes: &[u8], control: &mut SendAncillaryBuffer) -> io::Result<()> {
    sendmsg(socket, &[IoSlice::new(bytes)], control, SendFlags::NOSIGNAL)?;
    Ok(())
}

/// Asks the process that listens at `name` for the descriptor that `id` stands for.
pub fn fetch(name: &str, id: u64, limit: &WaitLimit) -> io::Result<OwnedFd> {
    let socket = UnixStream::connect_addr(&SocketAddr::from_abstract_name(name)?)?;
    if !is_same_user(&socket)? {
        return Err(io::Error::other("its process belongs to another user"));
    }
    let deadline = Instant::now() + limit.timeout;
    send(&socket, &id.to_ne_bytes(), &mut SendAncillaryBuffer::default())?;

    let mut reply = [0; REPLY_BYTES];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let len = loop {
        // A signal would restart the socket's own timeout.
        let left = deadline.saturating_duration_since(Instant::now());
        if left.is_zero() {
            return Err(ErrorKind::TimedOut.into());
        }
        if limit.health.upgrade().is_some_and(|health| health.aborted()) {
            return Err(io::Error::other("the communicator was aborted"));
        }
        socket.set_read_timeout(Some(left.min(ABORT_INTERVAL)))?;
        let buffers = &mut [IoSliceMut::new(&mut reply)];
        match recvmsg(&socket, buffers, &mut control, RecvFlags::CMSG_CLOEXEC) {
            Ok(received) => break received.bytes,
            Err(Errno::AGAIN | Errno::INTR) => {}
            Err(errno) => return Err(errno.into()),
        }
    };
    if let Some(RecvAncillaryMessage::ScmRights(mut descriptors)) = control.drain().next()
        && let Some(descriptor) = descriptors.next()
    {
        return Ok(descriptor);
    }
    Err(io::Error::other(match &reply[..len] {
        [] => "its process has ended".into(),
        [0] => "this process has too many open files".into(),
        why => String::from_utf8_lossy(why),
    }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Write;
    use std::os::unix::thread::JoinHandleExt;

    /// A pipe that holds the id's digits.
    fn open(id: u64) -> Result<OwnedFd, String> {
        match id {
            0 => return Err("there is no 0".into()),
            1 => thread::sleep(Duration::from_secs(60)),
            _ => {}
        }
        let (reader, mut writer) = io::pipe().unwrap();
        write!(writer, "{id}").unwrap();
        Ok(reader.into())
    }

    fn within(millis: u64) -> WaitLimit {
        WaitLimit { timeout: Duration::from_millis(millis), health: Weak::new() }
    }

    #[test]
    fn an_abort_ends_the_wait_for_a_paused_peer() {
        let name = serve(open).unwrap();
        let health = std::sync::Arc::<Health>::default();
        let limit = WaitLimit { health: std::sync::Arc::downgrade(&health), ..within(30_000) };
        let fetching = thread::spawn(move || fetch(&name, 1, &limit));
        thread::sleep(Duration::from_millis(50));
        health.abort();
        assert!(fetching.join().unwrap().unwrap_err().to_string().contains("aborted"));
    }

    #[test]
    fn a_descriptor_arrives_though_other_requests_are_stuck() {
        let name = serve(open).unwrap();
        let _silent = UnixStream::connect_addr(&SocketAddr::from_abstract_name(&name).unwrap());
        let stuck = fetch(&name, 1, &within(10));
        assert_eq!(stuck.unwrap_err().kind(), ErrorKind::TimedOut);

        let limit = within(30_000);
        let file = std::fs::File::from(fetch(&name, 42, &limit).unwrap());
        assert_eq!(io::read_to_string(file).unwrap(), "42");
        assert_eq!(fetch(&name, 0, &limit).unwrap_err().to_string(), "there is no 0");
    }

    /// A sampling profiler sends signals like this.
    #[test]
    fn signals_do_not_extend_the_timeout() {
        extern "C" fn do_nothing(_: i32) {}
        // SAFETY: the handler does nothing, and no other test uses this signal.
        unsafe { libc::signal(libc::SIGURG, do_nothing as *const () as _) };
        let name = serve(open).unwrap();
        let fetching = thread::spawn(move || fetch(&name, 1, &within(300)));
        let started = Instant::now();
        while !fetching.is_finished() {
            assert!(started.elapsed() < Duration::from_secs(10), "it is still waiting");
            // SAFETY: the thread has not been joined.
            unsafe { libc::pthread_kill(fetching.as_pthread_t(), libc::SIGURG) };
            thread::sleep(Duration::from_millis(1));
        }
        assert_eq!(fetching.join().unwrap().unwrap_err().kind(), ErrorKind::TimedOut);
    }
}
