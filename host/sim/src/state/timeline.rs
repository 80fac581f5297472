//! What a run writes to its timeline.

use crate::race::Actor;
use crate::state::State;
use gin_device::abi::opcode;
use gin_device::observe::{Line, Note};
use gin_proxy::{Point, Timeline};
use std::collections::BTreeMap;
use std::rc::Rc;

/// Each rank's first track.
const ARRIVALS: u64 = 0;

/// The call from which an arrow starts.
#[derive(Clone)]
pub struct ArrowStart {
    point: Point,
    name: Rc<str>,
    /// Its arrow ends where it began.
    is_get: bool,
}

pub struct Recorder {
    pub timeline: Timeline,
    tracks: BTreeMap<Actor, u64>,
}

impl Recorder {
    pub fn new(ranks: usize) -> Self {
        let mut timeline = Timeline::default();
        for rank in 0..ranks {
            timeline.name_rank(rank, format_args!("rank {rank} (simulated)"));
            timeline.name_track(rank, ARRIVALS, "arrivals");
        }
        Self { timeline, tracks: BTreeMap::new() }
    }

    fn point(&mut self, agent: Actor, time_ns: u64) -> Point {
        let rank = agent.process();
        let next = self.tracks.len() as u64 + 1;
        let track = *self.tracks.entry(agent).or_insert_with(|| {
            let name = match agent.block_and_thread() {
                Some((block, thread)) => format!("block {block} thread {thread}"),
                None if agent == Actor::host(rank) => "host".into(),
                None => "stream".into(),
            };
            self.timeline.name_track(rank, next, name);
            next
        });
        Point { rank, track, time_ns }
    }
}

pub fn place(at: Option<Line>) -> String {
    at.map(|at| format!(" at {}:{}", at.file(), at.line())).unwrap_or_default()
}

impl State {
    /// A span of `agent`'s that ends now.
    pub fn record_span(&mut self, agent: Actor, since: u64, name: impl FnOnce() -> String) {
        let now = self.now();
        if let Some(recorder) = &mut self.recorder {
            let start = recorder.point(agent, since);
            recorder.timeline.span(start, now - since, name());
        }
    }

    pub fn origin_of(&mut self, agent: Actor, note: &Note) -> Option<ArrowStart> {
        let now = self.agenda.now();
        let recorder = self.recorder.as_mut()?;
        let &Note::Issues { peer, transfer, at, .. } = note else { return None };
        let is_get = transfer.is_some_and(|transfer| transfer.opcode == opcode::GET);
        let what = match transfer {
            Some(transfer) if is_get => format!("get of {} bytes from", transfer.len),
            Some(transfer) => format!("put of {} bytes to", transfer.len),
            None => "signal to".into(),
        };
        let name = format!("{what} rank {peer}{}", place(Some(at))).into();
        Some(ArrowStart { point: recorder.point(agent, now), name, is_get })
    }

    pub fn record_arrival(
        &mut self,
        ArrowStart { point, name, is_get }: ArrowStart,
        receiver: usize,
    ) {
        let end = Point {
            rank: if is_get { point.rank } else { receiver },
            track: ARRIVALS,
            time_ns: self.now(),
        };
        if let Some(recorder) = &mut self.recorder {
            recorder.timeline.arrow(point, end, &name);
        }
    }
}
