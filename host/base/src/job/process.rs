//! What `/proc` says of the processes on this host.

use rustix::io::Errno;
use rustix::process::{Signal, pidfd_send_signal};
use serde::{Deserialize, Serialize};
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;

// Fields of `/proc/PID/stat`.
const STATE: usize = 3;
const PARENT: usize = 4;
const GROUP: usize = 5;
const SESSION: usize = 6;
const START_TIME: usize = 22;

/// A field of a `stat` file, numbered as in proc(5). Field 2 is the name, which may hold spaces and
/// parentheses, so counting starts after the last `)`.
fn stat_field(stat: &str, field: usize) -> Option<&str> {
    stat.rsplit_once(')')?.1.split_whitespace().nth(field - 3)
}

/// A process on this host, by its id. Each method returns `None` if `/proc` does not show the process.
#[derive(Clone, Copy)]
pub struct Process(pub u32);

impl Process {
    fn read(self, file: &str) -> Option<String> {
        let bytes = fs::read(format!("/proc/{}/{file}", self.0)).ok()?;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    }

    fn stat(self, field: usize) -> Option<u64> {
        stat_field(&self.read("stat")?, field)?.parse().ok()
    }

    pub fn this() -> Self {
        Self(std::process::id())
    }

    pub fn parent(self) -> Option<Self> {
        self.stat(PARENT).filter(|&id| id != 0).map(|id| Self(id as u32))
    }

    pub fn group(self) -> Option<u64> {
        self.stat(GROUP)
    }

    pub fn session(self) -> Option<u64> {
        self.stat(SESSION)
    }

    pub fn command_line(self) -> Option<String> {
        self.read("cmdline")
    }

    /// A unique name for the ancestor that set `variable`, which is the nearest one that was started
    /// without it.
    pub fn name_setter_of(self, variable: &str) -> Option<String> {
        let prefix = format!("{variable}=");
        let inherited = |process: &Self| {
            let environment = process.read("environ").unwrap_or_default();
            environment.split('\0').any(|entry| entry.starts_with(&prefix))
        };
        let mut ancestors = std::iter::successors(self.parent(), |process| process.parent());
        let setter = ancestors.find(|process| !inherited(process))?;
        // Ids are reused, also by other PID namespaces, so the start time goes with it.
        Some(format!("{} {}", setter.0, setter.stat(START_TIME)?))
    }
}

/// The id and start time by which a process names itself to the others on its host.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct ProcessId {
    id: u32,
    started: Option<u64>,
}

impl ProcessId {
    /// The calling process.
    pub fn this() -> Self {
        Self { id: std::process::id(), started: Process::this().stat(START_TIME) }
    }

    /// Opens the process. Returns `None` if it has been reaped, or its id belongs to another one.
    pub fn open(self) -> io::Result<Option<ProcessHandle>> {
        let opened = File::open(format!("/proc/{}", self.id)).and_then(|directory| {
            let handle = ProcessHandle(directory);
            // It is read through the handle, so it is that process's own.
            let stat = fs::read(handle.path("stat"))?;
            let stat = String::from_utf8_lossy(&stat);
            let started = stat_field(&stat, START_TIME).and_then(|time| time.parse().ok());
            Ok((started.is_some() && started == self.started).then_some(handle))
        });
        match opened {
            Err(why) if is_reaped(&why) => Ok(None),
            other => other,
        }
    }
}

fn is_reaped(error: &io::Error) -> bool {
    error.kind() == ErrorKind::NotFound || Errno::from_io_error(error) == Some(Errno::SRCH)
}

/// A descriptor of a process's directory in `/proc`, which Linux accepts as a pidfd. It stays with that
/// process even when another is given the same id.
pub struct ProcessHandle(File);

impl ProcessHandle {
    fn path(&self, file: &str) -> String {
        format!("/proc/thread-self/fd/{}/{file}", self.0.as_raw_fd())
    }

    /// Sends it `SIGKILL`. It is no error if it has ended already.
    pub fn kill(&self) -> io::Result<()> {
        match pidfd_send_signal(&self.0, Signal::KILL) {
            Err(Errno::SRCH) => Ok(()),
            sent => Ok(sent?),
        }
    }

    /// Whether all its threads have exited, which has released its memory and its GPU contexts. Its
    /// parent or a debugger need not have reaped them, as they must before a pidfd polls as readable.
    pub fn has_ended(&self) -> bool {
        let is_running = |thread: fs::DirEntry| match fs::read(thread.path().join("stat")) {
            Ok(stat) => {
                !matches!(stat_field(&String::from_utf8_lossy(&stat), STATE), Some("Z" | "X"))
            }
            Err(why) => !is_reaped(&why),
        };
        match fs::read_dir(self.path("task")) {
            Ok(threads) => !threads.flatten().any(is_running),
            Err(why) => is_reaped(&why),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::process::{Child, Command, Stdio};

    /// A process that runs until its input closes.
    fn start() -> (Child, ProcessId) {
        let child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        let id = ProcessId { id: child.id(), started: Process(child.id()).stat(START_TIME) };
        (child, id)
    }

    #[test]
    fn a_killed_process_has_ended_before_and_after_it_is_reaped() {
        let (mut child, id) = start();
        assert!(ProcessId { started: Some(0), ..id }.open().unwrap().is_none());
        let handle = id.open().unwrap().unwrap();
        assert!(!handle.has_ended());
        handle.kill().unwrap();
        while !handle.has_ended() {
            std::thread::yield_now();
        }
        assert!(!child.wait().unwrap().success());
        assert!(handle.has_ended() && handle.kill().is_ok());
    }

    /// Start times count in ticks of 10 ms, so they do not tell all processes with one id apart.
    #[test]
    #[ignore = "needs root, for a PID namespace"]
    fn a_process_that_is_given_the_same_id_is_not_killed() {
        if std::process::id() != 1 {
            let mut command = Command::new("unshare");
            command.args(["--pid", "--fork", "--mount-proc"]).arg(std::env::current_exe().unwrap());
            command.args(["--ignored", "--exact", std::thread::current().name().unwrap()]);
            return assert!(command.status().unwrap().success());
        }
        loop {
            let (mut first, id) = start();
            let handle = id.open().unwrap().unwrap();
            first.wait().unwrap();
            // This file belongs to the new namespace.
            fs::write("/proc/sys/kernel/ns_last_pid", (id.id - 1).to_string()).unwrap();
            let (mut second, twin) = start();
            assert_eq!(twin.id, id.id);
            handle.kill().unwrap();
            assert!(handle.has_ended());
            assert!(second.wait().unwrap().success(), "it was killed");
            if twin.started == id.started {
                return;
            }
        }
    }
}
