//! Leases, which keep memory from being released while another process maps it.
//!
//! CUDA forbids freeing memory that is shared through CUDA IPC, and an application's allocator would give
//! the memory to someone else while a peer still writes it. So each such allocation has one byte of an
//! empty file of the exporter's. The importer first locks that byte, and the exporter releases only what is
//! not locked. The lock needs no message, and ends with the importer however that dies.

use gin_proxy::SetupError;
use gin_proxy::shm::SharedFile;
use memmap2::{Advice, MmapOptions, MmapRaw};
use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Deserialize, Serialize};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicI64, Ordering};

/// This process's empty file, on which its peers take their locks.
static LOCK_FILE: OnceLock<io::Result<OwnedFd>> = OnceLock::new();

/// The byte of the lock file that stands for one allocation. If the application registers the same
/// memory twice, each registration has its own.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct LeaseId(i64);

impl LeaseId {
    pub fn unique() -> Self {
        static NEXT: AtomicI64 = AtomicI64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }

    /// Whether another process may have the memory mapped.
    pub fn is_leased(self) -> bool {
        let Some(Ok(lock_file)) = LOCK_FILE.get() else { return false };
        !matches!(lock(lock_file, libc::F_OFD_GETLK, libc::F_WRLCK, self), Ok(libc::F_UNLCK))
    }
}

/// What another process needs to lease one of this one's allocations.
#[derive(Serialize, Deserialize)]
pub struct LeaseTicket {
    lock_file: SharedFile,
    id: LeaseId,
}

/// A lock on a peer's allocation. A mapping of the file keeps it, since a descriptor for each
/// lease would soon pass the process's limit.
pub struct Lease {
    _mapping: MmapRaw,
}

impl LeaseTicket {
    pub fn new(id: LeaseId) -> Result<Self, SetupError> {
        let lock_file =
            LOCK_FILE.get_or_init(|| Ok(memfd_create("gin-leases", MemfdFlags::CLOEXEC)?));
        let lock_file =
            SharedFile::new(lock_file.as_ref().map_err(SetupError::during("memfd_create"))?)?;
        Ok(Self { lock_file, id })
    }

    pub fn lease(&self) -> Result<Lease, SetupError> {
        let lock_file = self.lock_file.open()?;
        let lease = || {
            lock(&lock_file, libc::F_OFD_SETLK, libc::F_RDLCK, self.id)?;
            let mapping = MmapOptions::new().len(1).map_raw_read_only(&lock_file)?;
            mapping.advise(Advice::DontFork).map(|()| Lease { _mapping: mapping })
        };
        lease().map_err(SetupError::during("leasing a peer's GPU memory"))
    }
}

/// Returns the kind of lock that the call left in its argument.
fn lock(file: &OwnedFd, command: i32, kind: i32, id: LeaseId) -> io::Result<i32> {
    let mut lock = libc::flock {
        l_type: kind as _,
        l_whence: libc::SEEK_SET as _,
        l_start: id.0,
        l_len: 1,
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
    fn an_allocation_is_leased_until_its_last_lease_ends() {
        let ids = [(); 3].map(|()| LeaseId::unique());
        let ticket = LeaseTicket::new(ids[1]).unwrap();
        assert!(!ids[1].is_leased());
        let [first, second] = [(); 2].map(|()| ticket.lease().unwrap());
        assert_eq!(ids.map(LeaseId::is_leased), [false, true, false]);
        drop(first);
        assert!(ids[1].is_leased());
        drop(second);
        // Another test's child may hold the descriptor between its fork and its exec.
        let started = Instant::now();
        while ids[1].is_leased() {
            assert!(started.elapsed() < Duration::from_secs(10));
            std::thread::yield_now();
        }
    }
}
