//! Finds this node's processes that have ranks, and asks each for its report.

use super::report::{Process, Report, Unanswered, host_name};
use super::server::SOCKET_NAME;
use super::verdict::conclude;
use crate::bootstrap::credentials::peer_credentials;
use gin_base::error::{Result, fail};
use socket2::{Domain, SockAddr, Socket, Type};
use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Read};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// For all processes together.
const PATIENCE: Duration = Duration::from_secs(2);

/// The processes that hold one socket, and their descriptors of it. A fork passes it on.
type Holders = BTreeMap<u32, PathBuf>;

/// The reports of the processes with these ids, or else of all that this user may inspect, merged.
pub fn ask_this_node(pids: &[u32]) -> Result<Report> {
    let sockets = find_sockets(pids);
    if let Some(pid) = pids.iter().find(|pid| !sockets.iter().any(|all| all.contains_key(pid))) {
        fail!(
            InvalidInput,
            "process {pid} does not exist, is another user's or has no communicator"
        );
    }
    let end = Instant::now() + PATIENCE;
    Ok(conclude(std::thread::scope(|scope| {
        let asking =
            Vec::from_iter(sockets.iter().map(|holders| scope.spawn(move || ask(holders, end))));
        Vec::from_iter(asking.into_iter().filter_map(|asking| asking.join().ok()?))
    })))
}

fn find_sockets(pids: &[u32]) -> Vec<Holders> {
    let entries = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten();
    let mut sockets = BTreeMap::<_, Holders>::new();
    let unlinked = format!("{SOCKET_NAME} (deleted)");
    for process in entries(Path::new("/proc")) {
        let pid = process.file_name().to_str().and_then(|name| name.parse().ok());
        let Some(pid) = pid.filter(|pid| pids.is_empty() || pids.contains(pid)) else { continue };
        for path in entries(&process.path().join("fd")).map(|descriptor| descriptor.path()) {
            if fs::read_link(&path).is_ok_and(|target| target.ends_with(&unlinked))
                && let Ok(file) = fs::metadata(&path)
                && file.file_type().is_socket()
            {
                sockets.entry((file.dev(), file.ino())).or_default().insert(pid, path);
            }
        }
    }
    sockets.into_values().collect()
}

/// Nothing if the ranks have gone, and at most a forked child still holds their socket.
fn ask(holders: &Holders, end: Instant) -> Option<Report> {
    let (&first, path) = holders.first_key_value()?;
    let (pid, answer) = match connect(path) {
        Ok((pid, socket)) => (pid, Report::from_json(Until { socket, end })),
        Err(why) if why.kind() == io::ErrorKind::ConnectionRefused => return None,
        Err(why) => (first, Err(why.to_string())),
    };
    answer.map_or_else(|why| holders.get(&pid)?.exists().then(|| unanswered(pid, why)), Some)
}

/// Returns the process that listens, too.
fn connect(path: &Path) -> io::Result<(u32, Socket)> {
    let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    // This also bounds the wait for room in the queue of a process that does not accept.
    socket.set_write_timeout(Some(PATIENCE))?;
    socket.connect(&SockAddr::unix(path)?)?;
    Ok((peer_credentials(&socket)?.pid as u32, socket))
}

fn unanswered(pid: u32, why: String) -> Report {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let stopped = status.lines().any(|line| line.starts_with("State:") && line.contains("stop"));
    let reason = if stopped { "it is stopped, by a signal or a debugger".into() } else { why };
    let mut report = Report::empty();
    report.unanswered.push(Unanswered { process: Process { host: host_name(), pid }, reason });
    report
}

/// Reads until a deadline.
struct Until {
    socket: Socket,
    end: Instant,
}

impl Read for Until {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let late = || io::Error::other(format!("it gave no answer within {PATIENCE:?}"));
        let left = self.end.checked_duration_since(Instant::now()).ok_or_else(late)?;
        self.socket.set_read_timeout(Some(left.max(Duration::from_millis(1))))?;
        let read = self.socket.read(buffer);
        read.map_err(|why| if why.kind() == io::ErrorKind::WouldBlock { late() } else { why })
    }
}
