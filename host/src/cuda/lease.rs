//! CUDA forbids freeing memory that another process still maps. So that process first locks the same
//! range of an empty file of the exporter's. The lock ends with it, however it dies.

use gin_proxy::SetupError;
use gin_proxy::shm::SharedFile;
use memmap2::{Advice, MmapOptions, MmapRaw};
use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Deserialize, Serialize};
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::OnceLock;

static LEDGER: OnceLock<io::Result<OwnedFd>> = OnceLock::new();

/// What another process needs to lease a range of this one's addresses.
#[derive(Serialize, Deserialize)]
pub struct Deed {
    ledger: SharedFile,
    range: Range<u64>,
}

/// A mapping keeps the lock, since a descriptor for each would soon pass the process's limit.
pub struct Lease {
    _mapping: MmapRaw,
}

impl Deed {
    pub fn new(range: Range<u64>) -> Result<Self, SetupError> {
        let ledger = LEDGER.get_or_init(|| Ok(memfd_create("gin-leases", MemfdFlags::CLOEXEC)?));
        let ledger = SharedFile::new(ledger.as_ref().map_err(SetupError::during("memfd_create"))?)?;
        Ok(Self { ledger, range })
    }

    pub fn lease(&self) -> Result<Lease, SetupError> {
        let ledger = self.ledger.open()?;
        let lease = || {
            lock(&ledger, libc::F_OFD_SETLK, libc::F_RDLCK, &self.range)?;
            let mapping = MmapOptions::new().len(1).map_raw_read_only(&ledger)?;
            mapping.advise(Advice::DontFork).map(|()| Lease { _mapping: mapping })
        };
        lease().map_err(SetupError::during("leasing a peer's GPU memory"))
    }
}

/// Whether another process may have part of `range` mapped.
pub fn is_leased(range: &Range<u64>) -> bool {
    let Some(Ok(ledger)) = LEDGER.get().filter(|_| !range.is_empty()) else { return false };
    !matches!(lock(ledger, libc::F_OFD_GETLK, libc::F_WRLCK, range), Ok(libc::F_UNLCK))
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
        let deed = Deed::new(0x1000..0x3000).unwrap();
        assert!(!is_leased(&(0x1000..0x3000)));
        let [first, second] = [(); 2].map(|()| deed.lease().unwrap());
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
