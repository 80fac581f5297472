//! The one format of a process's answer, of a dump and of `gin status --json`.
//!
//! Within a version, fields may be added with `#[serde(default)]` and never change their meaning.
//! Kinds are strings, so that a new one is harmless to an old reader.

use super::time::Time;
use serde::{Deserialize, Serialize};
use std::cmp::Reverse;
use std::io::Read;

const VERSION: u64 = 1;
/// The longest input that is read.
const MAX_BYTES: u64 = 256 << 20;
/// Some editors start a file with this mark, and `cat` then leaves one before each report.
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// What one or more processes say of their communicators and errors.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    pub(super) version: u64,
    pub errors: Vec<ErrorEntry>,
    /// The records that did not fit their processes' stores.
    pub errors_dropped: Vec<DroppedErrors>,
    pub communicators: Vec<CommunicatorState>,
    pub unanswered: Vec<Unanswered>,
    /// One for each job. They follow from the other fields, so a reader works them out afresh.
    #[serde(skip_deserializing)]
    pub verdicts: Vec<Verdict>,
}

/// The process that something in a report comes from.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Process {
    pub host: String,
    pub pid: u32,
}

/// A failed request, with the fields of its [`ErrorRecord`](gin_proxy::ErrorRecord).
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ErrorEntry {
    pub time: Time,
    #[serde(flatten)]
    pub process: Process,
    pub sequence: u64,
    pub communicator: u64,
    /// `None` once the communicator has been dropped.
    pub job: Option<String>,
    pub rank: usize,
    pub peer: usize,
    pub status: Option<u32>,
    pub status_name: String,
    pub opcode: Option<String>,
    pub request: String,
    pub bytes: u64,
    pub vendor_error: u32,
    pub device: String,
    pub port: Option<u8>,
    pub link_layer: Option<String>,
    pub local_gid: Option<String>,
    pub remote_gid: Option<String>,
    pub flushed: u64,
    pub survived: bool,
    pub hint: String,
    pub message: String,
}

/// How many error records did not fit a process's store.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DroppedErrors {
    #[serde(flatten)]
    pub process: Process,
    pub count: u64,
}

/// The state of one rank of a communicator at one moment.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CommunicatorState {
    pub time: Time,
    #[serde(flatten)]
    pub process: Process,
    pub id: u64,
    /// The same on all ranks of one communicator.
    pub job: String,
    pub rank: usize,
    pub world_size: usize,
    pub backend: String,
    pub device: String,
    pub nics: Vec<String>,
    pub aborted: bool,
    pub peers: Vec<Peer>,
    pub rings: Vec<Ring>,
    pub waits: Vec<Wait>,
    pub failures: Vec<Failure>,
    pub last_fault: Option<Fault>,
    /// `None` if no lane has ever moved.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failovers: Option<Failovers>,
}

/// How often a rank's lanes have moved between NICs, and where they are now.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failovers {
    /// How often a lane was given a new connection because its old one had failed.
    pub count: u64,
    /// How often a lane went back to its own NICs.
    pub returns: u64,
    pub detours: Vec<Detour>,
}

/// A lane that is not on its own pair of NICs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Detour {
    pub context: usize,
    pub peer: usize,
    pub device: String,
    pub port: Option<u8>,
    pub local_gid: Option<String>,
    pub remote_gid: Option<String>,
}

/// The path to one peer, and the proxies' requests to it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Peer {
    pub rank: usize,
    pub path: String,
    /// `None` if a proxy thread did not answer in time.
    pub requests: Option<Requests>,
}

/// Counts of the requests to one peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Requests {
    pub posted: u64,
    pub outstanding: u64,
    /// Operations that wait for room in a send queue.
    pub backlog: u64,
}

/// How full one context's ring is.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ring {
    pub context: usize,
    /// Operations that the proxy has not read.
    pub queued: u64,
    /// Operations that it has read, counted from the oldest that is not complete.
    pub in_flight: u64,
    pub capacity: u64,
}

/// A wait in a kernel or on the host that has lasted for a while.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Wait {
    pub message: String,
    pub waited_ms: u64,
    /// The ranks that it waits for. It is empty if they are not known.
    pub waiting_for: Vec<usize>,
}

/// A failure that the reporting rank knows of. It may be its own.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    pub time: Time,
    pub rank: usize,
    pub kind: String,
    /// The rank at the start of the chain, which `time` and `message` are about.
    pub culprit: usize,
    pub message: String,
}

/// The reporting rank's latest failed launch or collective call.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fault {
    pub time: Time,
    pub message: String,
    pub timed_out: bool,
    pub culprit: usize,
    pub waiting_for: Vec<usize>,
}

/// A process that has ranks and gave no report.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Unanswered {
    #[serde(flatten)]
    pub process: Process,
    pub reason: String,
}

/// What the reports of one job add up to.
#[derive(Clone, Debug, Serialize)]
pub struct Verdict {
    pub job: String,
    pub kind: &'static str,
    /// The ranks to look at.
    pub ranks: Vec<usize>,
    pub message: String,
}

impl Report {
    pub(super) fn empty() -> Self {
        Self {
            version: VERSION,
            errors: Vec::new(),
            errors_dropped: Vec::new(),
            communicators: Vec::new(),
            unanswered: Vec::new(),
            verdicts: Vec::new(),
        }
    }

    pub(super) fn to_json(&self) -> Vec<u8> {
        // Serializing these types cannot fail. If it did, the reader would report an empty input.
        serde_json::to_vec(self).unwrap_or_default()
    }

    /// Reads one or more reports that follow each other, and merges them.
    pub(super) fn from_json(source: impl Read) -> Result<Self, String> {
        let mut bytes = Vec::new();
        source.take(MAX_BYTES + 1).read_to_end(&mut bytes).map_err(|why| why.to_string())?;
        if bytes.len() as u64 > MAX_BYTES {
            return Err(format!("it is longer than the limit of {} MiB", MAX_BYTES >> 20));
        } else if matches!(bytes[..], [0xff, 0xfe, ..] | [0xfe, 0xff, ..]) {
            return Err("it is in UTF-16; save it as UTF-8".into());
        }
        let mut reports = Vec::new();
        let mut rest = &bytes[..];
        loop {
            rest = rest.trim_ascii_start();
            rest = rest.strip_prefix(BYTE_ORDER_MARK).unwrap_or(rest);
            let mut values = serde_json::Deserializer::from_slice(rest).into_iter();
            let Some(json) = values.next() else { break };
            let report = json.map_err(malformed).and_then(Self::from_value);
            reports.push(report.map_err(|why| match reports.len() {
                0 => why,
                read => format!("after report {read}, {why}"),
            })?);
            rest = &rest[values.byte_offset()..];
        }
        if reports.is_empty() {
            return Err("it is empty".into());
        }
        Ok(Self::merge(reports))
    }

    fn from_value(json: serde_json::Value) -> Result<Self, String> {
        match json["version"].as_u64() {
            Some(VERSION) => serde_json::from_value(json).map_err(malformed),
            Some(newer) if newer > VERSION => Err(format!(
                "it has format version {newer}, and this gin reads up to {VERSION}; use a newer gin"
            )),
            _ => Err("it is not a gin-rt report: it has no format version".into()),
        }
    }

    /// Makes one report of several. Reports of one process repeat its errors, which are kept once.
    pub(super) fn merge(reports: impl IntoIterator<Item = Self>) -> Self {
        let mut all = Self::empty();
        for report in reports {
            all.errors.extend(report.errors);
            all.errors_dropped.extend(report.errors_dropped);
            all.communicators.extend(report.communicators);
            all.unanswered.extend(report.unanswered);
        }
        let identity = |error: &ErrorEntry| (error.time, error.process.clone(), error.sequence);
        all.errors.sort_by_cached_key(|error| {
            (identity(error), error.job.is_none(), Reverse(error.flushed))
        });
        all.errors.dedup_by_key(|error| identity(error));
        all.errors_dropped.sort_by_key(|dropped| (dropped.process.clone(), Reverse(dropped.count)));
        all.errors_dropped.dedup_by_key(|dropped| dropped.process.clone());
        let moment = |state: &CommunicatorState| (state.job.clone(), state.rank, state.time);
        all.communicators.sort_by_cached_key(moment);
        all.communicators.dedup_by_key(|state| moment(state));
        all.unanswered.sort();
        all.unanswered.dedup();
        all
    }
}

fn malformed(why: serde_json::Error) -> String {
    format!("it is not a gin-rt report: {why}")
}

pub(super) fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}
