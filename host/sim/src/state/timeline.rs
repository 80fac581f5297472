//! Records a run's timeline, for `GIN_TRACE`.

use crate::race::Actor;
use crate::settings::RunSettings;
use gin_device::abi::opcode;
use gin_device::observe::{SourceLine, Transfer};
use gin_proxy::{Point, Timeline};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Each rank's first track, on which arrows end.
const ARRIVALS: u64 = 0;

/// The call of an operation, from which an arrow will lead to its arrival.
#[derive(Clone)]
pub struct ArrowStart {
    point: Point,
    name: Rc<str>,
    /// A get's data arrives at the rank that called it.
    is_get: bool,
}

/// Writes spans and arrows to a run's timeline. If the run has none, its calls do nothing.
pub struct TimelineRecorder {
    timeline: Option<Timeline>,
    /// Each host, stream and thread gets a track when it first needs one.
    tracks: BTreeMap<Actor, u64>,
    clock: Arc<AtomicU64>,
}

/// " at file:line", or nothing.
pub fn source_suffix(at: Option<SourceLine>) -> String {
    at.map(|at| format!(" at {}:{}", at.file(), at.line())).unwrap_or_default()
}

impl TimelineRecorder {
    pub fn new(settings: &RunSettings, clock: Arc<AtomicU64>) -> Self {
        let timeline = settings.config.trace.is_some().then(|| {
            let mut timeline = Timeline::default();
            for rank in 0..settings.ranks {
                timeline.name_rank(rank, format_args!("rank {rank} (simulated)"));
                timeline.name_track(rank, ARRIVALS, "arrivals");
            }
            timeline
        });
        Self { timeline, tracks: BTreeMap::new(), clock }
    }

    /// Ends the recording.
    pub fn take(&mut self) -> Option<Timeline> {
        self.timeline.take()
    }

    /// A point on `actor`'s track.
    fn point(&mut self, actor: Actor, time_ns: u64) -> Option<Point> {
        let timeline = self.timeline.as_mut()?;
        let rank = actor.process();
        let new_track = self.tracks.len() as u64 + 1;
        let track = *self.tracks.entry(actor).or_insert_with(|| {
            let name = match actor.block_and_thread() {
                Some((block, thread)) => format!("block {block} thread {thread}"),
                None if actor == Actor::host(rank) => "host".into(),
                None => "stream".into(),
            };
            timeline.name_track(rank, new_track, name);
            new_track
        });
        Some(Point { rank, track, time_ns })
    }

    /// Records a span of `actor`'s that ends now.
    pub fn span(&mut self, actor: Actor, since: u64, name: impl FnOnce() -> String) {
        if let Some(start) = self.point(actor, since)
            && let Some(timeline) = &mut self.timeline
        {
            timeline.span(start, self.clock.load(Relaxed) - since, name());
        }
    }

    /// Starts the arrow of an operation with rank `peer`. Without a `transfer`, it is a signal.
    pub fn start_arrow(
        &mut self,
        actor: Actor,
        peer: usize,
        transfer: Option<Transfer>,
        at: SourceLine,
    ) -> Option<ArrowStart> {
        let point = self.point(actor, self.clock.load(Relaxed))?;
        let is_get = transfer.is_some_and(|transfer| transfer.opcode == opcode::GET);
        let what = match transfer {
            Some(transfer) if is_get => format!("get of {} bytes from", transfer.len),
            Some(transfer) => format!("put of {} bytes to", transfer.len),
            None => "signal to".into(),
        };
        let name = format!("{what} rank {peer}{}", source_suffix(Some(at))).into();
        Some(ArrowStart { point, name, is_get })
    }

    /// Ends the arrow of an operation with process `peer`, whose data has just arrived.
    pub fn end_arrow(&mut self, start: ArrowStart, peer: usize) {
        let rank = if start.is_get { start.point.rank } else { peer };
        let end = Point { rank, track: ARRIVALS, time_ns: self.clock.load(Relaxed) };
        if let Some(timeline) = &mut self.timeline {
            timeline.arrow(start.point, end, &start.name);
        }
    }
}
