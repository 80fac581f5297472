//! Shares a memfd with another process, which opens it through `/proc`.

use crate::error::SetupError;
use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};
use std::os::fd::{AsRawFd, OwnedFd};

/// A reference to one of a process's open files. It is valid for as long as that file descriptor is
/// open.
#[derive(Serialize, Deserialize)]
pub struct SharedFile {
    pid: u32,
    descriptor: i32,
    inode: u64,
}

impl SharedFile {
    pub fn new(file: &OwnedFd) -> Result<Self, SetupError> {
        let inode = rustix::fs::fstat(file).map_err(SetupError::during("fstat"))?.st_ino;
        Ok(Self { pid: std::process::id(), descriptor: file.as_raw_fd(), inode })
    }

    /// Opens the file, after checking by its inode that it is the one that was meant.
    pub fn open(&self) -> Result<OwnedFd, SetupError> {
        let path = format!("/proc/{}/fd/{}", self.pid, self.descriptor);
        let hint = format!("opening {path} (shm needs the same user and PID namespace)");
        if rustix::fs::stat(&path).map_err(SetupError::during(&hint))?.st_ino != self.inode {
            return Err(SetupError(format!("{hint}: it is another file")));
        }
        let file = rustix::fs::open(&path, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty());
        file.map_err(SetupError::during(&hint))
    }
}
