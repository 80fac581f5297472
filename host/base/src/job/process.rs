//! What `/proc` says of the processes on this host.

use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};
use std::fs;

// Fields of `/proc/PID/stat`.
const PARENT: usize = 4;
const GROUP: usize = 5;
const SESSION: usize = 6;
const START_TIME: usize = 22;

/// A process on this host, by its id. Each method returns `None` if `/proc` does not show the process.
#[derive(Clone, Copy)]
pub struct Process(pub u32);

impl Process {
    fn read(self, file: &str) -> Option<String> {
        let bytes = fs::read(format!("/proc/{}/{file}", self.0)).ok()?;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// A field of `stat`, numbered as in proc(5). Field 2 is the name, which may hold spaces and
    /// parentheses, so counting starts after the last `)`.
    fn stat(self, field: usize) -> Option<u64> {
        let stat = self.read("stat")?;
        stat.rsplit_once(')')?.1.split_whitespace().nth(field - 3)?.parse().ok()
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

/// The id and start time of a process on this host. Unlike an id alone, the pair is never reused.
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

    fn exists(self) -> bool {
        self.started.is_some() && Process(self.id).stat(START_TIME) == self.started
    }

    /// Sends it `SIGKILL`, unless its id now belongs to another process.
    pub fn kill(self) {
        let pid = i32::try_from(self.id).ok().and_then(Pid::from_raw);
        if let Some(pid) = pid.filter(|_| self.exists()) {
            // If this is refused, `has_ended` stays false.
            let _ = kill_process(pid, Signal::KILL);
        }
    }

    /// Whether all its threads have exited, which has released its memory and its GPU contexts. Its
    /// parent or a debugger need not have reaped them.
    pub fn has_ended(self) -> bool {
        let is_running = |thread: fs::DirEntry| {
            let stat = fs::read_to_string(thread.path().join("stat")).unwrap_or_default();
            let state = stat.rsplit_once(')').map(|(_, fields)| fields.trim_start());
            state.is_some_and(|state| !state.starts_with(['Z', 'X']))
        };
        match fs::read_dir(format!("/proc/{}/task", self.id)) {
            Ok(threads) => !threads.flatten().any(is_running) || !self.exists(),
            Err(why) => why.kind() == std::io::ErrorKind::NotFound,
        }
    }
}
