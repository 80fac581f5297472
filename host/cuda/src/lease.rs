//! Leases, which keep memory that is shared through CUDA IPC from being freed too early.
//!
//! CUDA forbids freeing such memory while another process maps it. So the importer first locks the same
//! range of an empty file of the exporter's, and the exporter frees only ranges that are not locked. The
//! lock needs no message, and ends with the importer however that dies.

use gin_proxy::SetupError;
use gin_proxy::shm::SharedFile;
use memmap2::{Advice, MmapOptions, MmapRaw};
use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Deserialize, Serialize};
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::OnceLock;

/// This process's empty file, on which its peers take their locks.
static LOCK_FILE: OnceLock<io::Result<OwnedFd>> = OnceLock::new();

/// What another process needs to lease a range of this one's addresses.
#[derive(Serialize, Deserialize)]
pub struct LeaseTicket {
    lock_file: SharedFile,
    range: Range<u64>,
}

/// A lock on a range of a peer's addresses. A mapping of the file keeps it, since a descriptor for each
/// lease would soon pass the process's limit.
pub struct Lease {
    _mapping: MmapRaw,
}

impl LeaseTicket {
    pub fn new(range: Range<u64>) -> Result<Self, SetupError> {
        let lock_file =
            LOCK_FILE.get_or_init(|| Ok(memfd_create("gin-leases", MemfdFlags::CLOEXEC)?));
        let lock_file =
            SharedFile::new(lock_file.as_ref().map_err(SetupError::during("memfd_create"))?)?;
        Ok(Self { lock_file, range })
    }

    pub fn lease(&self) -> Result<Lease, SetupError> {
        let lock_file = self.lock_file.open()?;
        let lease = || {
            lock(&lock_file, libc::F_OFD_SETLK, libc::F_RDLCK, &self.range)?;
            let mapping = MmapOptions::new().len(1).map_raw_read_only(&lock_file)?;
            mapping.advise(Advice::DontFork).map(|()| Lease { _mapping: mapping })
        };
        lease().map_err(SetupError::during("leasing a peer's GPU memory"))
    }
}

/// Whether another process may have part of `range` mapped.
pub fn is_leased(range: &Range<u64>) -> bool {
    let Some(Ok(lock_file)) = LOCK_FILE.get().filter(|_| !range.is_empty()) else { return false };
    !matches!(lock(lock_file, libc::F_OFD_GETLK, libc::F_WRLCK, range), Ok(libc::F_UNLCK))
}

/// Returns the kind of lock that the call left in its argument.
fn lock(file: &OwnedFd, command: i32, kind: i32, range: &Range<u64>) -> io::Result<i32> {
    let mut lock = libc::flock {
        l_type: kind as _,
        l_whence: libc::SEEK_SET as _,
        l_start: range.start as _,
        l_len: range.end.saturating_sub(range.start).max(1) as _, // Zero would lock all that follows.
        l_pid: 0,
    };
    // SAFETY: an open file, and the argument that both commands take.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &mut lock) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(lock.l_type.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::{Duration, Instant};

    #[test]
    fn a_range_is_leased_until_its_last_lease_ends() {
        let ticket = LeaseTicket::new(0x1000..0x3000).unwrap();
        assert!(!is_leased(&(0x1000..0x3000)));
        let [first, second] = [(); 2].map(|()| ticket.lease().unwrap());
        let ranges = [0..0x1000, 0..0x1001, 0x2000..0x2000, 0x2fff..0x4000, 0x3000..0x4000];
        assert_eq!(ranges.each_ref().map(is_leased), [false, true, false, true, false]);
        drop(first);
        assert!(is_leased(&(0x1000..0x3000)));
        drop(second);
        // Another test's child may hold the descriptor between its fork and its exec.
        let started = Instant::now();
        while is_leased(&(0x1000..0x3000)) {
            assert!(started.elapsed() < Duration::from_secs(10));
            std::thread::yield_now();
        }
    }
}
