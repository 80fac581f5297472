//! Finding, reaping and ending the processes below this one.

use super::signals::{Event, Signals};
use crate::console::print_message;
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
const SWEEP: Duration = Duration::from_millis(50);
/// How long a killed process may take to go. One that holds a GPU needs seconds.
const LAST_WAIT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    Exited(u8),
    Killed(i32),
}

impl Ending {
    /// As a shell has it.
    pub fn code(self) -> u8 {
        match self {
            Self::Exited(code) => code,
            Self::Killed(signal) => 128 + signal as u8,
        }
    }
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Exited(code) => write!(f, "exited with status {code}"),
            Self::Killed(signal) => write!(f, "was ended by {}", ExitStatus::from_raw(signal)),
        }
    }
}

/// Makes this process the parent of any descendant that loses its own.
pub fn adopt_orphans() -> io::Result<()> {
    Ok(set_child_subreaper(Some(getpid()))?)
}

/// The children that have ended: `only` one, or all.
pub fn reap(only: Option<Pid>) -> impl Iterator<Item = (Pid, Ending)> {
    std::iter::from_fn(move || {
        let options = WaitOptions::NOHANG;
        let (pid, status) =
            if only.is_some() { waitpid(only, options) } else { wait(options) }.ok()??;
        let exited = status.exit_status().map(|code| Ending::Exited(code as u8));
        Some((pid, exited.or(status.terminating_signal().map(Ending::Killed))?))
    })
}

fn has_children() -> bool {
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    !matches!(waitid(WaitId::All, options), Err(Errno::CHILD))
}

/// Parents come before their children.
fn descendants() -> Vec<Pid> {
    let number = |text: &str| Pid::from_raw(text.parse().ok()?);
    // The ids in another PID namespace's /proc mean other processes here.
    if fs::read_link("/proc/self").ok().and_then(|own| number(own.to_str()?)) != Some(getpid()) {
        return Vec::new();
    }
    let with_parent = |entry: fs::DirEntry| {
        let pid = number(entry.file_name().to_str()?)?;
        let stat = fs::read(entry.path().join("stat")).ok()?;
        let parent =
            number(String::from_utf8_lossy(&stat).rsplit_once(") ")?.1.split(' ').nth(1)?)?;
        Some((pid, parent))
    };
    let mut children = HashMap::<_, Vec<_>>::new();
    for (pid, parent) in
        fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(with_parent)
    {
        children.entry(parent).or_default().push(pid);
    }
    let mut found = children.remove(&getpid()).unwrap_or_default();
    let mut next = 0;
    while let Some(parent) = found.get(next) {
        found.extend(children.remove(parent).unwrap_or_default());
        next += 1;
    }
    found
}

/// Returns when no descendant is left. Those that are there now get `SIGTERM`, unless they are
/// `asked` already, and whatever is there after `grace` gets `SIGKILL`.
pub fn end_all(signals: &Signals, grace: Duration, ranks: &[Pid], asked: HashSet<Pid>) {
    let start = Instant::now();
    let mut ranks = ranks.to_vec();
    let everyone = |ranks: &[Pid]| {
        let found = descendants();
        if found.is_empty() { ranks.to_vec() } else { found }
    };
    // Only once, since what starts later may be a process's way of cleaning up.
    for pid in everyone(&ranks) {
        if !asked.contains(&pid) {
            let _ = kill_process(pid, Signal::TERM);
        }
        let _ = kill_process(pid, Signal::CONT);
    }
    loop {
        for (pid, _) in reap(None) {
            ranks.retain(|&rank| rank != pid);
        }
        if !has_children() {
            return;
        } else if start.elapsed() >= grace.saturating_add(LAST_WAIT) {
            let left: Vec<_> = everyone(&ranks).iter().map(Pid::to_string).collect();
            return print_message(format_args!(
                "some processes cannot be ended: {}",
                left.join(", ")
            ));
        } else if start.elapsed() >= grace {
            signal_each(&everyone(&ranks), Signal::KILL);
        }
        if let Event::Forward(signal) = signals.next(Some(SWEEP)) {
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
