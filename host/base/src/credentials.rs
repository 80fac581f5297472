//! Who is at the other end of a Unix socket.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

/// The process, user and group at the other end (`SO_PEERCRED`).
///
/// The process id is 0 if that process is outside this one's PID namespace. The wrapper in rustix
/// cannot hold that value, so this calls libc.
pub fn peer_credentials(socket: impl AsFd) -> io::Result<libc::ucred> {
    let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: u32::MAX };
    let socket = socket.as_fd().as_raw_fd();
    let mut len = size_of_val(&peer) as libc::socklen_t;
    // SAFETY: the socket is open, and `peer` has room for the `len` bytes that the call writes.
    let code = unsafe {
        libc::getsockopt(
            socket,
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            (&raw mut peer).cast(),
            &mut len,
        )
    };
    if code == 0 { Ok(peer) } else { Err(io::Error::last_os_error()) }
}
