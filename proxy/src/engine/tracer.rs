//! A timeline of an engine's requests, read off its lanes between steps so that the data path keeps none.

use super::dispatcher::Dispatcher;
use super::requests::Request;
use crate::error::RequestKind;
use crate::timeline::{Point, Timeline, TraceFile};
use crate::transport::Transport;
use rustix::time::{ClockId, clock_gettime};
use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};

/// Each rank's first track. Its contexts follow.
const ARRIVALS: u64 = 0;
/// Events are written once there are this many bytes, or after this long.
const BATCH_BYTES: usize = 1 << 20;
const BATCH_NS: u64 = 100_000_000;

pub struct Tracer {
    /// Gone once it is full, or a write has failed.
    file: Option<TraceFile>,
    timeline: Timeline,
    written_at: u64,
    /// By lane, its next sequence number and its outstanding requests, with the times of their posts.
    lanes: Vec<(u32, VecDeque<(Request, u64)>)>,
    /// By channel, since when it has had requests outstanding.
    busy_since: Vec<Option<u64>>,
}

/// The same on all of a node's processes.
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

    /// Comes after every step, while the request table still has what that posted.
    #[cold]
    pub fn record_step<T: Transport>(&mut self, dispatcher: &Dispatcher<T>, moved: bool) {
        let now = now_ns();
        if moved && self.file.is_some() {
            self.record(dispatcher, now);
        }
        if self.timeline.bytes() >= if now - self.written_at >= BATCH_NS { 1 } else { BATCH_BYTES }
        {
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
                for (request, posted) in
                    outstanding.drain(..outstanding.len() - lane.outstanding() as usize)
                {
                    // The lane for flush reads loops back.
                    let peer =
                        Some(lane.id.peer as usize).filter(|&peer| peer < world).unwrap_or(rank);
                    let kind = request.kind();
                    let bytes = request.bytes;
                    let is_read = matches!(kind, RequestKind::Get | RequestKind::FlushRead);
                    let end = Point {
                        rank: if is_read { rank } else { peer },
                        track: ARRIVALS,
                        time_ns: now,
                    };
                    let way = if is_read { "from" } else { "to" };
                    let lost = if lane.failure.is_some() { ", lost" } else { "" };
                    self.timeline.arrow(
                        on_track(posted),
                        end,
                        format_args!("{kind} of {bytes} bytes {way} rank {peer}{lost}"),
                    );
                }
                is_busy |= !outstanding.is_empty();
            }
            if let Some(since) = self.busy_since[channel].take_if(|_| !is_busy) {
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
