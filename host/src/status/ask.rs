//! Finds this node's processes that have ranks, and asks each for its report.

use super::report::{Process, Report, Unanswered, host_name};
use super::server::SOCKET_NAME;
use super::verdict::conclude;
use gin_base::credentials::peer_credentials;
use gin_base::error::{Result, fail};
use socket2::{Domain, SockAddr, Socket, Type};
use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Read};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// How long the processes have to answer. They are all asked at once.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);

/// The processes that have one status socket open, each with the path of its descriptor. There are
/// several after a fork.
type Holders = BTreeMap<u32, PathBuf>;

/// Asks the processes with these ids for their reports, and merges them. With no ids, it asks all
/// that this user may inspect.
pub fn ask_this_node(pids: &[u32]) -> Result<Report> {
    let sockets = find_sockets(pids);
    if let Some(pid) = pids.iter().find(|pid| !sockets.iter().any(|all| all.contains_key(pid))) {
        fail!(
            InvalidInput,
            "process {pid} does not exist, is another user's or has no communicator"
        );
    }
    let deadline = Instant::now() + ANSWER_TIMEOUT;
    let reports = std::thread::scope(|scope| {
        let mut threads = Vec::new();
        for holders in &sockets {
            threads.push(scope.spawn(move || ask(holders, deadline)));
        }
        Vec::from_iter(threads.into_iter().filter_map(|thread| thread.join().ok()?))
    });
    Ok(conclude(reports))
}

/// Searches `/proc` for open status sockets.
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

/// The report behind one socket. It is `None` if the ranks have gone, and at most a forked child
/// still has their socket open.
fn ask(holders: &Holders, deadline: Instant) -> Option<Report> {
    let (&first, path) = holders.first_key_value()?;
    let (pid, answer) = match connect(path) {
        Ok((pid, socket)) => (pid, Report::from_json(DeadlineReader { socket, deadline })),
        Err(why) if why.kind() == io::ErrorKind::ConnectionRefused => return None,
        Err(why) => (first, Err(why.to_string())),
    };
    match answer {
        Ok(report) => Some(report),
        Err(why) if holders.get(&pid)?.exists() => Some(unanswered(pid, why)),
        Err(_) => None, // It has closed the socket meanwhile.
    }
}

/// Returns the id of the process that listens, and the connection.
fn connect(path: &Path) -> io::Result<(u32, Socket)> {
    let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    // This also bounds the wait for room in the queue of a process that does not accept.
    socket.set_write_timeout(Some(ANSWER_TIMEOUT))?;
    socket.connect(&SockAddr::unix(path)?)?;
    Ok((peer_credentials(&socket)?.pid as u32, socket))
}

/// A report which says only that process `pid` gave none.
fn unanswered(pid: u32, why: String) -> Report {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let stopped = status.lines().any(|line| line.starts_with("State:") && line.contains("stop"));
    let reason = if stopped { "it is stopped, by a signal or a debugger".into() } else { why };
    let mut report = Report::empty();
    report.unanswered.push(Unanswered { process: Process { host: host_name(), pid }, reason });
    report
}

/// Reads from a socket until a deadline.
struct DeadlineReader {
    socket: Socket,
    deadline: Instant,
}

impl Read for DeadlineReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let late = || io::Error::other(format!("it gave no answer within {ANSWER_TIMEOUT:?}"));
        let left = self.deadline.checked_duration_since(Instant::now()).ok_or_else(late)?;
        self.socket.set_read_timeout(Some(left.max(Duration::from_millis(1))))?;
        let read = self.socket.read(buffer);
        read.map_err(|why| if why.kind() == io::ErrorKind::WouldBlock { late() } else { why })
    }
}
