//! Writes a timeline of an engine's requests. It reads them off the lanes between steps, so the
//! data path does nothing for it.

use super::dispatcher::Dispatcher;
use super::requests::Request;
use crate::error::RequestKind;
use crate::timeline::{Point, Timeline, TraceFile};
use crate::transport::Transport;
use rustix::time::{ClockId, clock_gettime};
use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};

/// The track of a rank on which transfers end. Context `c` has track `c + 1`.
const ARRIVALS: u64 = 0;
/// Events are written once there are this many bytes, or after this long.
const BATCH_BYTES: usize = 1 << 20;
const BATCH_NS: u64 = 100_000_000;

/// Compares an engine's lanes after each step with what it saw before, and records the differences
/// as events.
pub struct Tracer {
    /// `None` once the file is full, or a write has failed.
    file: Option<TraceFile>,
    timeline: Timeline,
    written_at: u64,
    /// For each lane, the next sequence number to record, and the outstanding requests with the
    /// times at which they were posted.
    lanes: Vec<(u32, VecDeque<(Request, u64)>)>,
    /// For each channel, since when it has had requests outstanding.
    busy_since: Vec<Option<u64>>,
}

/// Reads a clock that all processes of a node share.
fn now_ns() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

impl Tracer {
    pub fn new<T: Transport>(file: TraceFile, dispatcher: &Dispatcher<T>) -> Self {
        let rank = dispatcher.settings.rank;
        let mut timeline = Timeline::numbered_from(RandomState::new().hash_one(()) >> 1);
        timeline.name_rank(rank, format_args!("rank {rank}"));
        timeline.name_track(rank, ARRIVALS, "arrivals");
        for context in dispatcher.contexts() {
            timeline.name_track(rank, context as u64 + 1, format_args!("context {context}"));
        }
        let lanes = vec![Default::default(); dispatcher.lanes.len()];
        let busy_since = vec![None; dispatcher.channels.len()];
        Self { file: Some(file), timeline, written_at: now_ns(), lanes, busy_since }
    }

    /// Call it after every step, while the request table still has the requests that the step
    /// posted.
    #[cold]
    pub fn record_step<T: Transport>(&mut self, dispatcher: &Dispatcher<T>, moved: bool) {
        let now = now_ns();
        if moved && self.file.is_some() {
            self.record(dispatcher, now);
        }
        let bytes = self.timeline.bytes();
        if bytes >= BATCH_BYTES || (bytes > 0 && now - self.written_at >= BATCH_NS) {
            self.write();
        }
    }

    fn record<T: Transport>(&mut self, dispatcher: &Dispatcher<T>, now: u64) {
        let rank = dispatcher.settings.rank;
        let world = dispatcher.world();
        let channels = dispatcher.lanes.chunks(world + 1).zip(self.lanes.chunks_mut(world + 1));
        for (channel, (lanes, seen)) in channels.enumerate() {
            let on_track = |time_ns| Point {
                rank,
                track: dispatcher.channels[channel].context as u64 + 1,
                time_ns,
            };
            let mut is_busy = false;
            for (lane, (next, outstanding)) in lanes.iter().zip(seen) {
                while *next != lane.tail {
                    outstanding.push_back((*dispatcher.requests.get(lane, *next), now));
                    self.busy_since[channel].get_or_insert(now);
                    *next = next.wrapping_add(1);
                }
                let peer = if lane.id.is_flush(world) { rank } else { lane.id.peer as usize };
                let completed = outstanding.len() - lane.outstanding() as usize;
                for (request, posted) in outstanding.drain(..completed) {
                    let kind = request.kind();
                    let bytes = request.bytes;
                    let is_read = matches!(kind, RequestKind::Get | RequestKind::FlushRead);
                    let end = Point {
                        rank: if is_read { rank } else { peer },
                        track: ARRIVALS,
                        time_ns: now,
                    };
                    let direction = if is_read { "from" } else { "to" };
                    let lost = if lane.failure.is_some() { ", lost" } else { "" };
                    self.timeline.arrow(
                        on_track(posted),
                        end,
                        format_args!("{kind} of {bytes} bytes {direction} rank {peer}{lost}"),
                    );
                }
                is_busy |= !outstanding.is_empty();
            }
            if !is_busy && let Some(since) = self.busy_since[channel].take() {
                self.timeline.span(on_track(since), now - since + 1, "waiting for completions");
            }
        }
    }

    fn write(&mut self) {
        self.written_at = now_ns();
        let Some(file) = &self.file else { return };
        match file.append(&mut self.timeline) {
            Ok(true) => return,
            Ok(false) => tracing::warn!("the timeline (GIN_TRACE) is full, and ends here"),
            Err(error) => tracing::warn!("{error}; the timeline ends here"),
        }
        self.file = None;
    }
}

impl Drop for Tracer {
    fn drop(&mut self) {
        self.write();
    }
}
