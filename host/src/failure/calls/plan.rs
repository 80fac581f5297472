//! What the host knows of one plan's calls on this rank: which it has queued, which is stalled, and
//! which are held up by another plan's stall.

use super::counters::{CounterReader, CounterSnapshot, DeviceCounter};
use super::description::Description;
use super::mismatch::{Call, PlanId, Stall};
use gin_base::backend::Running;
use gin_device::collective::{Needs, call_flag, launch_id, record};
use gin_proxy::Allocation;
use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Weak};
use std::time::Duration;

/// How many of a plan's launches the log remembers. It is more than a stream keeps outstanding.
const RECENT_LAUNCHES: usize = 1024;

/// The ages at which a stall is taken to hold up calls that the host has not queued yet.
#[derive(Clone, Copy)]
pub struct StallLimits {
    /// From this age on, a rank with a single stream is not expected to open another for those calls.
    pub single_stream: Duration,
    /// From this age on, the wait is about to time out, and a cycle of such calls is the better error.
    pub near_deadline: Duration,
}

/// Where a launch or a replay was queued.
#[derive(Clone, Copy)]
pub struct Position {
    pub stream: u64,
    /// How many launches and replays the communicator's plans queued before it.
    pub order: u64,
}

/// A graph that the application captured with its own CUDA calls, and the stream that it captured.
/// The host sees neither its replays nor their stream.
#[derive(Clone)]
pub struct ApplicationGraph {
    /// It stands for the graph, and lives as long.
    pub replays: Weak<dyn Running>,
    pub stream: u64,
}

impl ApplicationGraph {
    fn is_same(&self, other: &Self) -> bool {
        self.replays.strong_count() != 0
            && self.replays.ptr_eq(&other.replays)
            && self.stream == other.stream
    }
}

/// What members must agree on beside a call's description. It can change after a graph has been captured.
#[derive(Clone, Default)]
struct Settings {
    masked: Vec<usize>,
    /// Words that follow the description.
    context: String,
}

/// One kernel launch of a call, outside any graph.
struct Launch {
    /// The call's number. It means nothing once the plan has been captured.
    number: u32,
    part: u16,
    position: Position,
    description: Description,
    settings: Arc<Settings>,
}

/// The contents of a stall record.
pub struct StalledLaunch {
    /// As `launch_id` gives it.
    pub id: u64,
    /// It does not yet say which calls it holds up.
    pub stall: Stall,
    /// Where the launch was queued. For a captured plan, this is the plan's latest launch or replay,
    /// which may be a later one. It is unknown if the application replays the plan by itself.
    pub position: Option<Position>,
    /// Whether `position` is that of the stalled launch itself.
    is_position_exact: bool,
    graph: Option<ApplicationGraph>,
}

/// What the host is doing while a launch is stalled.
#[derive(Clone, Copy)]
pub struct HostState {
    /// Whether a thread is in `synchronize` of the stalled launch's stream.
    pub awaits_stream: bool,
    /// Whether the communicator has no other stream that could take a call.
    pub has_one_stream: bool,
    /// Whether the stall is older than [`StallLimits::single_stream`].
    pub is_stall_old: bool,
    /// Whether the plans' snapshots were taken during this stall.
    pub has_snapshots: bool,
}

/// A plan's first call that has not begun, as seen from another plan's stall.
pub struct NextCall {
    pub number: u32,
    /// Whether it cannot begin until the stall has ended.
    pub is_blocked: bool,
}

/// The answer to "what was this rank's call with that number?".
pub enum OwnCall {
    Known(Call),
    NotYetMade,
    /// The log will never know.
    Unknown,
}

/// One plan's entry in the call log.
pub struct PlanLog {
    pub id: PlanId,
    pub limits: StallLimits,
    rank: usize,
    world_size: usize,
    /// The stall record, which lives as long as the plan, or a launch or a graph of it.
    record: Weak<Allocation>,
    counter: DeviceCounter,
    /// The latest copy of `counter`.
    snapshot: Option<CounterSnapshot>,
    /// The number of the next call, unless the plan has been captured.
    next_number: u32,
    /// Oldest first.
    recent: VecDeque<Launch>,
    settings: Arc<Settings>,
    /// Once a plan is in a graph, only the device can number its calls.
    is_captured: bool,
    /// The calls that have been captured, by signature.
    captured: BTreeMap<u64, Description>,
    /// The latest `Stream::replay` of a graph with this plan.
    last_replay: Option<Position>,
    /// The latest of the application's graphs with this plan.
    graph: Option<ApplicationGraph>,
}

impl PlanLog {
    pub fn new(
        id: PlanId,
        rank: usize,
        world_size: usize,
        record: &Arc<Allocation>,
        counter: DeviceCounter,
        limits: StallLimits,
    ) -> Self {
        Self {
            id,
            limits,
            rank,
            world_size,
            record: Arc::downgrade(record),
            counter,
            snapshot: None,
            next_number: 0,
            recent: VecDeque::new(),
            settings: Arc::default(),
            is_captured: false,
            captured: BTreeMap::new(),
            last_replay: None,
            graph: None,
        }
    }

    /// Whether the plan, or a launch or a graph of it, still exists.
    pub fn is_in_use(&self) -> bool {
        self.record.strong_count() != 0
    }

    pub fn is_captured(&self) -> bool {
        self.is_captured
    }

    pub fn has_history(&self) -> bool {
        self.counter.is_history
    }

    pub fn set_masked(&mut self, ranks: &[usize]) {
        Arc::make_mut(&mut self.settings).masked = ranks.into();
    }

    pub fn set_context(&mut self, text: &str) {
        Arc::make_mut(&mut self.settings).context = format!(" {text}");
    }

    pub fn note_launch(&mut self, description: Description, part: u16, position: Position) {
        let settings = match self.recent.back() {
            // All launches of a call have the settings with which it began.
            Some(last) if part != 0 => last.settings.clone(),
            _ => self.settings.clone(),
        };
        self.next_number = self.next_number.wrapping_add(u32::from(part == 0));
        if self.recent.len() == RECENT_LAUNCHES {
            self.recent.pop_front();
        }
        let number = self.next_number.wrapping_sub(1);
        self.recent.push_back(Launch { number, part, position, description, settings });
    }

    /// Takes back the last launch that was noted, which was not queued after all.
    pub fn forget_launch(&mut self) -> Option<Description> {
        let launch = self.recent.pop_back()?;
        self.next_number = self.next_number.wrapping_sub(u32::from(launch.part == 0));
        Some(launch.description)
    }

    /// The last launch that was noted has gone into a graph, which is ours unless `graph` is given.
    pub fn note_capture(&mut self, graph: Option<ApplicationGraph>) {
        self.is_captured = true;
        if let Some(description) = self.forget_launch() {
            self.captured.insert(description.signature(), description);
        }
        if graph.is_some() {
            self.graph = graph;
        }
    }

    /// Notes the replay if its graph has this plan, which `has_memory` shows by the stall record.
    pub fn note_replay(
        &mut self,
        position: Position,
        has_memory: impl Fn(*const Allocation) -> bool,
    ) {
        if self.is_captured && has_memory(self.record.as_ptr()) {
            self.last_replay = Some(position);
        }
    }

    /// Where the plan's latest launch or replay was queued.
    fn last_position(&self) -> Option<Position> {
        let last_launch = self.recent.back().map(|launch| launch.position);
        last_launch.into_iter().chain(self.last_replay).max_by_key(|position| position.order)
    }

    pub fn start_snapshot(&self, reader: &mut CounterReader) {
        if let Some(record) = self.record.upgrade() {
            reader.start(&self.counter, record);
        }
    }

    /// Call this once the reader is done.
    pub fn finish_snapshot(&mut self) {
        let is_history = self.counter.is_history;
        self.snapshot = self.record.upgrade().map(|it| CounterSnapshot::read(&it, is_history));
    }

    fn call(&self, number: u32, description: &Description, settings: &Settings) -> Call {
        let description = format!("{description}{}", settings.context);
        Call {
            rank: self.rank,
            plan: self.id,
            number,
            description,
            masked: settings.masked.clone(),
        }
    }

    /// Call `number` of a captured plan, which `is_it` knows by its signature.
    fn captured_call(&self, number: u32, is_it: impl Fn(u64) -> bool) -> Option<Call> {
        let launched = self.recent.iter().map(|launch| &launch.description);
        let description =
            self.captured.values().chain(launched).find(|it| is_it(it.signature()))?;
        Some(self.call(number, description, &self.settings))
    }

    /// This rank's call `number`. For a captured plan, that is as of the latest snapshot.
    pub fn own_call(&self, number: u32) -> OwnCall {
        let is_before = |next: u32| (number.wrapping_sub(next) as i32) < 0;
        if !self.is_captured {
            return match self.recent.iter().rfind(|launch| launch.number == number) {
                Some(launch) => {
                    OwnCall::Known(self.call(number, &launch.description, &launch.settings))
                }
                None if is_before(self.next_number) => OwnCall::Unknown,
                None => OwnCall::NotYetMade,
            };
        }
        // Without a history every member waits for every other, so a call that differs stalls too.
        if !self.counter.is_history {
            return OwnCall::Unknown;
        }
        let Some(snapshot) = self.snapshot.filter(|snapshot| is_before(snapshot.next_call()))
        else {
            return OwnCall::NotYetMade;
        };
        let flag = snapshot.flag_of(number);
        let call = self.captured_call(number, |it| Some(call_flag(it, number)) == flag);
        call.map_or(OwnCall::Unknown, OwnCall::Known)
    }

    /// This plan's first call that has not begun, while another plan's launch is `stalled`.
    pub fn next_call(&self, stalled: &StalledLaunch, host: HostState) -> Option<NextCall> {
        let is_on_its_stream =
            |position: Position| stalled.position.is_some_and(|it| it.stream == position.stream);
        let is_behind_it = |position: Position| {
            is_on_its_stream(position)
                && stalled.position.is_some_and(|it| it.order <= position.order)
        };
        let mut first_launches = self.recent.iter().filter(|launch| launch.part == 0);

        let number;
        let is_queued_behind;
        if stalled.is_position_exact && !self.is_captured {
            let queued = first_launches.find(|launch| is_behind_it(launch.position));
            number = queued.map_or(self.next_number, |launch| launch.number);
            is_queued_behind = queued.is_some();
        } else {
            number = self.snapshot.filter(|_| host.has_snapshots)?.next_call();
            is_queued_behind = match (&self.graph, &stalled.graph) {
                (Some(own), Some(theirs)) => own.is_same(theirs),
                (Some(_), None) => false,
                (None, _) if self.is_captured => self.last_position().is_some_and(is_behind_it),
                (None, _) => {
                    first_launches.any(|it| it.number == number && is_on_its_stream(it.position))
                }
            };
        }

        // A call that the host has not made yet could go to any stream, so it needs more evidence.
        let are_streams_known = stalled.position.is_some() && self.graph.is_none();
        let shares_stream = self.last_position().map_or(host.has_one_stream, is_on_its_stream);
        let is_caller_waiting = host.awaits_stream && shares_stream;
        let has_no_other_way = host.has_one_stream && host.is_stall_old;
        let is_blocked =
            is_queued_behind || are_streams_known && (is_caller_waiting || has_no_other_way);
        Some(NextCall { number, is_blocked })
    }

    /// The launch that is stalled now, if one is.
    pub fn stalled_launch(&self) -> Option<StalledLaunch> {
        let memory = self.record.upgrade()?;
        let mut id = 0u64;
        memory.read_host(8 * record::LAUNCH as u64, bytemuck::bytes_of_mut(&mut id));
        if id == 0 {
            return None;
        }
        let mut words = vec![0u64; record::len(self.world_size)];
        memory.read_host(0, bytemuck::cast_slice_mut(&mut words));
        let number = (id >> 32) as u32;
        // While the kernel is still writing the record, no call has this signature.
        let signature = words[record::CHECKSUM] ^ id;
        let (call, position) = if self.is_captured {
            let position = self.last_position().filter(|_| self.graph.is_none());
            (self.captured_call(number, |it| it == signature)?, position)
        } else {
            let launch = self.recent.iter().rfind(|it| launch_id(it.number, it.part) == id)?;
            (self.call(number, &launch.description, &launch.settings), Some(launch.position))
        };

        let mut stall = Stall { is_first_launch: id == launch_id(number, 0), ..Stall::ended(call) };
        for rank in 0..self.world_size {
            let awaits = |needs| words[record::awaited(rank, needs)] == id;
            if awaits(Needs::ThisCall) {
                stall.awaited.push((rank, number));
            }
            if awaits(Needs::PreviousCall) {
                stall.awaited.push((rank, number.wrapping_sub(1)));
            }
            if awaits(Needs::Data) {
                stall.awaited_data.push(rank);
            }
        }
        (!stall.has_ended()).then(|| StalledLaunch {
            id,
            stall,
            position,
            is_position_exact: !self.is_captured,
            graph: self.graph.clone(),
        })
    }
}
