//! Reads the operating system's state of a TCP connection. A host acknowledges data even while the
//! process that should read it is stopped, so this tells a lost host from a paused process.

use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

/// `TCP_CLOSE` of `<netinet/tcp.h>`: the connection was reset, has timed out, or was closed by both sides.
const CLOSED: u8 = 7;

/// A snapshot of one connection, from `TCP_INFO`.
pub struct ConnectionState {
    /// Whether nothing more will be sent or acknowledged.
    pub has_ended: bool,
    /// How long ago anything came from the other host.
    pub idle: Duration,
    /// How long the other host has not acknowledged anything. It is zero if no answer is due.
    pub unanswered: Duration,
    /// The bytes that were written and have not been acknowledged. A FIN counts as one.
    pub unacknowledged: usize,
}

impl ConnectionState {
    /// Returns `None` if it is not a TCP socket.
    pub fn of(socket: impl AsFd) -> Option<Self> {
        let descriptor = socket.as_fd().as_raw_fd();
        // SAFETY: the struct has only integers.
        let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
        let mut len = size_of_val(&info) as libc::socklen_t;
        // SAFETY: an open socket, and room for `len` bytes.
        let status = unsafe {
            let info = (&raw mut info).cast();
            libc::getsockopt(descriptor, libc::IPPROTO_TCP, libc::TCP_INFO, info, &mut len)
        };
        if status != 0 {
            return None;
        }
        let since_ack = Duration::from_millis(info.tcpi_last_ack_recv.into());
        // With no route, or no room at the receiver, only probes are sent. One may be on its way.
        let is_answer_due = info.tcpi_unacked > 0 || info.tcpi_probes > 1;
        Some(Self {
            has_ended: info.tcpi_state == CLOSED,
            idle: since_ack.min(Duration::from_millis(info.tcpi_last_data_recv.into())),
            unanswered: if is_answer_due { since_ack } else { Duration::ZERO },
            unacknowledged: queued(socket, libc::TIOCOUTQ),
        })
    }
}

/// Whether closing the socket now can lose nothing that was written to it. A socket that is closed with
/// input unread, or that gets input afterwards, is reset and discards what it had still to send.
pub(super) fn can_close(socket: &std::net::TcpStream) -> bool {
    let Some(state) = ConnectionState::of(socket) else { return true };
    // Loopback loses no packet, so there is no need to wait for a delayed acknowledgement.
    let is_loopback = || socket.peer_addr().is_ok_and(|peer| peer.ip().is_loopback());
    state.has_ended
        || state.unacknowledged == 0
        || (is_loopback() && queued(socket, libc::SIOCOUTQNSD as _) == 0)
}

/// The length of a socket's queue by one of the two `SIOCOUTQ` requests, or zero if that fails.
fn queued(socket: impl AsFd, request: libc::Ioctl) -> usize {
    let mut bytes: libc::c_int = 0;
    // SAFETY: an open socket, and both requests store one `int`.
    unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), request, &mut bytes) };
    bytes as usize
}
