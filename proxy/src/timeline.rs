//! Timelines in the JSON Trace Event Format, which Perfetto opens. Each rank appears there as a
//! process, and each track as a thread.

use crate::error::SetupError;
use std::collections::BTreeSet;
use std::fmt::{Display, Write};
use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

/// A moment on one of a rank's tracks.
#[derive(Clone, Copy, Debug)]
pub struct Point {
    pub rank: usize,
    pub track: u64,
    pub time_ns: u64,
}

/// A buffer of trace events that have not been written to a file yet.
#[derive(Default)]
pub struct Timeline {
    /// The events as JSON, each preceded by a comma and a line break.
    events: String,
    last_arrow: u64,
}

fn quoted(text: impl Display) -> serde_json::Value {
    text.to_string().into()
}

/// Formats a time exactly, which a float would not.
fn microseconds(nanoseconds: u64) -> String {
    format!("{}.{:03}", nanoseconds / 1000, nanoseconds % 1000)
}

impl Timeline {
    /// Creates a timeline whose arrows have ids above `first_arrow`, so that several timelines can
    /// share a file.
    pub fn numbered_from(first_arrow: u64) -> Self {
        Self { events: String::new(), last_arrow: first_arrow }
    }

    pub fn bytes(&self) -> usize {
        self.events.len()
    }

    fn event(
        &mut self,
        phase: char,
        Point { rank, track, time_ns }: Point,
        rest: std::fmt::Arguments,
    ) {
        // Viewers reserve process 0 for the idle task, and need thread ids to differ between
        // processes.
        let pid = rank + 1;
        let tid = (rank as u64 + 1) * 100_000 + track;
        let ts = microseconds(time_ns);
        let _ = write!(
            self.events,
            ",\n{{\"ph\":\"{phase}\",\"pid\":{pid},\"tid\":{tid},\"ts\":{ts},{rest}}}"
        );
    }

    fn label(&mut self, rank: usize, track: u64, what: &str, name: impl Display) {
        let point = Point { rank, track, time_ns: 0 };
        self.event(
            'M',
            point,
            format_args!("\"name\":\"{what}\",\"args\":{{\"name\":{}}}", quoted(name)),
        );
    }

    pub fn name_rank(&mut self, rank: usize, name: impl Display) {
        self.label(rank, 0, "process_name", name);
    }

    pub fn name_track(&mut self, rank: usize, track: u64, name: impl Display) {
        self.label(rank, track, "thread_name", name);
    }

    /// Adds a span. Two spans on one track must be disjoint or nested.
    pub fn span(&mut self, start: Point, duration_ns: u64, name: impl Display) {
        self.event(
            'X',
            start,
            format_args!("\"dur\":{},\"name\":{}", microseconds(duration_ns), quoted(name)),
        );
    }

    /// Adds an arrow. Each end gets a span of one nanosecond, since an arrow can only join spans.
    pub fn arrow(&mut self, from: Point, to: Point, name: impl Display) {
        self.last_arrow += 1;
        let id = self.last_arrow;
        let to = Point { time_ns: to.time_ns.max(from.time_ns + 1), ..to };
        for (phase, end) in [('s', from), ('f', to)] {
            self.span(end, 1, &name);
            self.event(
                phase,
                end,
                format_args!(
                    "\"name\":\"transfer\",\"cat\":\"gin\",\"id\":\"{id:#x}\",\"bp\":\"e\""
                ),
            );
        }
    }
}

/// A trace file that is valid JSON after every append, and that a node's processes can share.
pub struct TraceFile(File, PathBuf);

/// The start of a file. It includes a first event, so that every other event can start with a
/// comma.
const START: &str =
    "[{\"ph\":\"M\",\"pid\":1,\"name\":\"process_sort_index\",\"args\":{\"sort_index\":0}}";
const END: &str = "\n]\n";
/// No file grows beyond this. A busy job writes over 100 MB a second.
const MAX_FILE_BYTES: u64 = 256 << 20;

fn failed(path: &Path) -> impl FnOnce(io::Error) -> SetupError {
    SetupError::during(format!("writing the timeline to `{}` (GIN_TRACE)", path.display()))
}

impl TraceFile {
    /// Opens a file, and keeps what is in it.
    pub fn open(path: &Path) -> Result<Self, SetupError> {
        let file = OpenOptions::new().write(true).create(true).truncate(false).open(path);
        Ok(Self(file.map_err(failed(path))?, path.into()))
    }

    pub fn create(path: &Path) -> Result<Self, SetupError> {
        Ok(Self(File::create(path).map_err(failed(path))?, path.into()))
    }

    /// Empties the file unless this process has done so before, for another communicator.
    pub fn create_once(path: &Path) -> Result<(), SetupError> {
        static CREATED: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
        let mut created = CREATED.lock().unwrap_or_else(PoisonError::into_inner);
        if !created.contains(path) {
            created.insert(Self::create(path)?.1);
        }
        Ok(())
    }

    /// Moves as many of the timeline's events into the file as fit its limit, and drops the rest.
    /// Returns whether all of them fitted.
    pub fn append(&self, timeline: &mut Timeline) -> Result<bool, SetupError> {
        self.append_within(MAX_FILE_BYTES, timeline)
    }

    fn append_within(&self, limit: u64, timeline: &mut Timeline) -> Result<bool, SetupError> {
        let Self(file, path) = self;
        let events = std::mem::take(&mut timeline.events);
        let append = || {
            file.lock()?;
            let end = file.metadata()?.len().saturating_sub(END.len() as u64);
            let start = if end == 0 { START } else { "" };
            let room = limit.saturating_sub(end + (start.len() + END.len()) as u64);
            let kept = whole_events(&events, room as usize);
            file.write_all_at([start, kept, END].concat().as_bytes(), end)?;
            Ok(kept.len() == events.len())
        };
        let appended = append();
        file.unlock().and(appended).map_err(failed(path))
    }
}

/// Returns the longest prefix of whole events that fits in `room` bytes.
fn whole_events(events: &str, room: usize) -> &str {
    if events.len() <= room {
        return events;
    }
    let line_break = events.as_bytes()[..room].iter().rposition(|&byte| byte == b'\n');
    &events[..line_break.map_or(0, |at| at - 1)]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_stops_growing_at_its_limit_and_stays_whole() {
        let path = std::env::temp_dir().join(format!("gin-trace-{}", std::process::id()));
        for limit in [1000, 1001, 4096] {
            let file = TraceFile::create(&path).unwrap();
            let mut had_room = true;
            for time_ns in 0..40 {
                let mut timeline = Timeline::default();
                for track in 0..3 {
                    timeline.span(Point { rank: 0, track, time_ns }, 1, "two\nlines, é");
                }
                had_room = file.append_within(limit, &mut timeline).unwrap();
            }
            let text = std::fs::read(&path).unwrap();
            assert!(!had_room && (limit - 100..=limit).contains(&(text.len() as u64)));
            assert!(serde_json::from_slice::<Vec<serde_json::Value>>(&text).unwrap().len() > 10);
        }
        std::fs::remove_file(path).unwrap();
    }
}
