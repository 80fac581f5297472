//! Finding, reaping and ending the processes below this one.

use super::signals::{Event, Signals};
use crate::command::console::print_message;
use rustix::io::Errno;
use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, WaitOptions, getpid, kill_process, set_child_subreaper,
    wait, waitid, waitpid,
};
use std::collections::{HashMap, HashSet};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};
use std::{fmt, fs, io};

/// How often to look for new processes while the job ends.
const SCAN_INTERVAL: Duration = Duration::from_millis(50);
/// How long a process may take to disappear after `SIGKILL`. One that holds a GPU needs seconds.
const KILL_TIMEOUT: Duration = Duration::from_secs(30);

/// How a process ended: with an exit status, or by a signal.
#[derive(Clone, Copy, PartialEq)]
pub enum Exit {
    Status(u8),
    Killed(i32),
}

impl Exit {
    /// The status that a shell would report.
    pub fn shell_status(self) -> u8 {
        match self {
            Self::Status(code) => code,
            Self::Killed(signal) => 128 + signal as u8,
        }
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Status(code) => write!(f, "exited with status {code}"),
            Self::Killed(signal) => write!(f, "was ended by {}", ExitStatus::from_raw(signal)),
        }
    }
}

/// Makes this process the parent of any descendant that loses its own.
pub fn adopt_orphans() -> io::Result<()> {
    Ok(set_child_subreaper(Some(getpid()))?)
}

/// Reaps the children that have ended: `only` that one, or all. It does not wait.
pub fn reap(only: Option<Pid>) -> impl Iterator<Item = (Pid, Exit)> {
    std::iter::from_fn(move || {
        let options = WaitOptions::NOHANG;
        let reaped = if only.is_some() { waitpid(only, options) } else { wait(options) };
        let (pid, status) = reaped.ok()??;
        let exit = match status.exit_status() {
            Some(code) => Exit::Status(code as u8),
            None => Exit::Killed(status.terminating_signal()?),
        };
        Some((pid, exit))
    })
}

fn has_children() -> bool {
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    !matches!(waitid(WaitId::All, options), Err(Errno::CHILD))
}

/// Every process below this one, with parents before their children. It is empty if `/proc` cannot tell.
fn descendants() -> Vec<Pid> {
    // The ids in another PID namespace's /proc would mean other processes here.
    let own_entry = fs::read_link("/proc/self").ok();
    if own_entry.and_then(|entry| parse_pid(entry.to_str()?)) != Some(getpid()) {
        return Vec::new();
    }
    let Ok(entries) = fs::read_dir("/proc") else { return Vec::new() };
    let mut children = HashMap::<_, Vec<_>>::new();
    for entry in entries.flatten() {
        if let Some(pid) = entry.file_name().to_str().and_then(parse_pid)
            && let Some(parent) = parent_of(pid)
        {
            children.entry(parent).or_default().push(pid);
        }
    }
    // A breadth-first search, in which `found` is also the queue.
    let mut found = children.remove(&getpid()).unwrap_or_default();
    let mut next = 0;
    while let Some(parent) = found.get(next) {
        found.extend(children.remove(parent).unwrap_or_default());
        next += 1;
    }
    found
}

fn parse_pid(text: &str) -> Option<Pid> {
    Pid::from_raw(text.parse().ok()?)
}

fn parent_of(pid: Pid) -> Option<Pid> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The line starts `PID (NAME) STATE PARENT`, and the name may hold any bytes.
    let stat = String::from_utf8_lossy(&stat);
    let (_, after_name) = stat.rsplit_once(") ")?;
    parse_pid(after_name.split(' ').nth(1)?)
}

/// Ends every descendant, and returns when none is left.
///
/// Those that exist now get `SIGTERM`, unless they are in `already_signalled`. Whatever exists after `grace`
/// gets `SIGKILL`. Meanwhile, signals to this process are forwarded to `ranks`.
pub fn terminate_all(
    signals: &Signals,
    grace: Duration,
    ranks: &[Pid],
    already_signalled: HashSet<Pid>,
) {
    let start = Instant::now();
    let mut ranks = ranks.to_vec();
    // Without a usable /proc, only the ranks are known.
    let remaining = |ranks: &[Pid]| {
        let found = descendants();
        if found.is_empty() { ranks.to_vec() } else { found }
    };
    // `SIGTERM` is sent only once, since a process that starts later may be another's way of cleaning up.
    for pid in remaining(&ranks) {
        if !already_signalled.contains(&pid) {
            let _ = kill_process(pid, Signal::TERM);
        }
        // A stopped process handles no signal until it is continued.
        let _ = kill_process(pid, Signal::CONT);
    }
    loop {
        for (pid, _) in reap(None) {
            ranks.retain(|&rank| rank != pid);
        }
        if !has_children() {
            return;
        }
        if start.elapsed() >= grace.saturating_add(KILL_TIMEOUT) {
            let left: Vec<_> = remaining(&ranks).iter().map(Pid::to_string).collect();
            print_message(format_args!("some processes cannot be ended: {}", left.join(", ")));
            return;
        }
        if start.elapsed() >= grace {
            signal_each(&remaining(&ranks), Signal::KILL);
        }
        if let Event::Forward(signal) = signals.next(Some(SCAN_INTERVAL)) {
            signal_each(&ranks, signal);
        }
    }
}

pub fn signal_each(processes: &[Pid], signal: Signal) {
    for &pid in processes {
        // It may have ended meanwhile.
        let _ = kill_process(pid, signal);
    }
}
