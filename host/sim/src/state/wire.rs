//! The simulated network. It does the worst that the ordering contract allows, or follows a link model.
//!
//! When a request is posted, all that it will do is planned as *steps*, each an event at some later time:
//! the copy of each piece, the addition to a signal, the completion. The hostile network
//!
//! - cuts a transfer into pieces that land in any order, and lets later transfers overtake it;
//! - reads a put's source late, and may complete the put before it has landed;
//! - holds back a strong signal only until the lane's earlier writes have landed, and a weak one only for its own put.

use super::bias::SchedulingBias;
use super::scheduler::{Event, Scheduler};
use super::timeline::{ArrowStart, TimelineRecorder};
use crate::injection::FaultInjector;
use crate::link_model::Links;
use crate::memory::allocate;
use crate::race::{RaceChecker, SignalUpdate};
use crate::settings::{NodeLayout, RunSettings};
use gin_proxy::{Allocation, Completion, RETRIES_EXCEEDED, RequestId, Status};
use slab::Slab;
use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;
use std::sync::Arc;

/// How long a NIC retries before it fails a request.
const RETRY_NS: u64 = 2_000_000;
/// A larger put is never buffered in the network, so it has landed by its completion.
const MAX_BUFFERED_BYTES: u64 = 1 << 20;

/// Where a request reads or writes. The engine has checked its range.
#[derive(Clone)]
pub struct Location {
    pub memory: Arc<Allocation>,
    pub offset: u64,
}

impl Location {
    fn plus(&self, bytes: u64) -> Self {
        Self { memory: self.memory.clone(), offset: self.offset + bytes }
    }

    fn pointer(&self, len: u64) -> *mut u8 {
        assert!(self.memory.holds(self.offset, len));
        (self.memory.address() + self.offset) as *mut u8
    }
}

/// What a [`Request`] does.
pub enum Effect {
    /// An RDMA write, which may be cut at multiples of `unit` bytes.
    Write { from: Location, to: Location, len: u64, unit: u64 },
    /// A write of the first `len` bytes of `value`, which travels in the request.
    Value { value: u64, to: Location, len: u64 },
    /// An RDMA read.
    Read { from: Location, to: Location, len: u64 },
    /// An atomic addition to an aligned word.
    Add { to: Location, amount: u64 },
    /// A read that completes only once the lane's earlier writes have landed.
    FlushRead,
}

impl Effect {
    /// The bytes that it sends to the peer, for a link model.
    fn bytes_sent(&self) -> u64 {
        match *self {
            Self::Write { len, .. } | Self::Value { len, .. } => len,
            Self::Read { .. } | Self::Add { .. } | Self::FlushRead => 8,
        }
    }
}

/// A work request, as an engine or an allgather posts it.
pub struct Request {
    /// The index of the endpoint that posts it.
    pub endpoint: usize,
    /// The rank at the other end.
    pub peer: usize,
    pub id: RequestId,
    /// The ring ticket of the descriptor that it comes from.
    pub ticket: u64,
    pub effect: Effect,
}

/// What a kernel has said of a descriptor, and the engine does not pass on in its requests.
#[derive(Clone, Default)]
pub struct DescriptorTag {
    pub is_weak: bool,
    pub update: Option<Rc<SignalUpdate>>,
    pub arrow: Option<ArrowStart>,
}

/// The planned times of one endpoint's requests to one peer.
#[derive(Clone, Copy, Default)]
struct Lane {
    /// When all its writes and additions will have landed.
    landed_by: u64,
    /// The ticket of the latest descriptor that wrote, and when all its requests will have landed.
    last_ticket: Option<(u64, u64)>,
    /// The time of its last completion. Completions come in order.
    completed_by: u64,
    /// Whether the engine has given it up, so that nothing more may land.
    is_abandoned: bool,
}

impl Lane {
    /// When the requests so far of the descriptor with that ticket will have landed, if it has had any.
    fn descriptor_landed_by(&self, ticket: u64) -> Option<u64> {
        self.last_ticket.filter(|&(last, _)| last == ticket).map(|(_, landed)| landed)
    }
}

/// Where one transport is attached to the wire. It is like a completion queue with a queue pair for each peer.
struct Endpoint {
    member: usize,
    process: usize,
    /// By rank, the processes of the member's communicator.
    peers: Arc<[usize]>,
    /// The context whose engine uses it. The allgather of the host's collective calls has none.
    context: Option<u32>,
    completions: Vec<Completion>,
    /// By ticket.
    tags: HashMap<u64, DescriptorTag>,
    /// By the peer's rank.
    lanes: HashMap<usize, Lane>,
}

impl Endpoint {
    fn lane(&mut self, peer: usize) -> &mut Lane {
        self.lanes.entry(peer).or_default()
    }
}

/// What a [`Step`] does.
enum Action {
    /// A link model has carried the request to the peer's NIC, where the rest is planned.
    Reach(Request),
    Copy {
        from: Location,
        to: Location,
        len: u64,
    },
    Store {
        value: u64,
        to: Location,
        len: u64,
    },
    Add {
        to: Location,
        amount: u64,
        update: Option<Rc<SignalUpdate>>,
    },
    /// The whole request has landed, which ends its arrow on the timeline.
    EndArrow(ArrowStart),
    Complete(RequestId),
}

/// One planned part of a request.
struct Step {
    endpoint: usize,
    /// The rank at the other end.
    peer: usize,
    action: Action,
}

/// The plan for one request.
#[derive(Default)]
struct Schedule {
    actions: Vec<(u64, Action)>,
    /// When its data or its addition will have landed. A flush read has neither.
    landed: Option<u64>,
    /// The earliest time at which it may complete.
    done: u64,
}

impl Schedule {
    /// One action, at whose time the request lands and is done.
    fn single(time: u64, action: Action) -> Self {
        Self { actions: vec![(time, action)], landed: Some(time), done: time }
    }

    /// A copy in pieces, each of which lands at a time of its own after `start`.
    fn in_pieces(
        [from, to]: [Location; 2],
        len: u64,
        unit: u64,
        start: u64,
        bias: &mut SchedulingBias,
    ) -> Self {
        let mut actions = Vec::new();
        let mut landed = start;
        for piece in bias.pieces(len, unit) {
            let time = start + bias.flight_time(start);
            let from = from.plus(piece.start);
            let to = to.plus(piece.start);
            actions.push((time, Action::Copy { from, to, len: piece.end - piece.start }));
            landed = landed.max(time);
        }
        Self { actions, landed: Some(landed), done: landed }
    }

    /// A hostile write. Half of them read each piece of the source as it lands. The rest read all of it into
    /// a buffer at `arrival`, complete at once, and land later.
    fn hostile_write(
        [from, to]: [Location; 2],
        len: u64,
        unit: u64,
        now: u64,
        arrival: u64,
        bias: &mut SchedulingBias,
    ) -> Self {
        if len <= MAX_BUFFERED_BYTES
            && bias.random.bool()
            && let Ok(buffer) = allocate(len)
        {
            let buffer = Location { memory: Arc::new(buffer), offset: 0 };
            let mut schedule = Self::in_pieces([buffer.clone(), to], len, unit, arrival, bias);
            schedule.actions.insert(0, (arrival, Action::Copy { from, to: buffer, len }));
            return Self { done: arrival, ..schedule };
        }
        Self::in_pieces([from, to], len, unit, now, bias)
    }
}

/// The network between all processes.
pub struct Wire {
    nodes: NodeLayout,
    /// With a link model the wire is not hostile, and takes exactly the model's times.
    pub links: Option<Links>,
    endpoints: Vec<Endpoint>,
    /// The engines' endpoints, by member and context.
    engine_endpoints: BTreeMap<(usize, u32), usize>,
    /// The steps that have an [`Event::Wire`] in the queue.
    pending: Slab<Step>,
}

/// What a transport calls.
impl Wire {
    pub fn new(settings: &RunSettings) -> Self {
        Self {
            nodes: settings.nodes(),
            links: settings.link_model.map(|model| Links::new(model, settings.ranks)),
            endpoints: Vec::new(),
            engine_endpoints: BTreeMap::new(),
            pending: Slab::new(),
        }
    }

    /// Attaches the engine of a member's `context`, or with none its allgather. `peers` has the process of
    /// each rank. Returns the endpoint's index.
    pub fn attach(
        &mut self,
        member: usize,
        process: usize,
        peers: Arc<[usize]>,
        context: Option<u32>,
    ) -> usize {
        let index = self.endpoints.len();
        self.endpoints.push(Endpoint {
            member,
            process,
            peers,
            context,
            completions: Vec::new(),
            tags: HashMap::new(),
            lanes: HashMap::new(),
        });
        if let Some(context) = context {
            self.engine_endpoints.insert((member, context), index);
        }
        index
    }

    /// Whether an engine has been attached for that context.
    pub fn has_engine(&self, member: usize, context: u32) -> bool {
        self.engine_endpoints.contains_key(&(member, context))
    }

    /// Keeps a descriptor's tag until the engine posts its requests.
    pub fn tag(&mut self, member: usize, context: u32, ticket: u64, tag: DescriptorTag) {
        if let Some(&endpoint) = self.engine_endpoints.get(&(member, context)) {
            self.endpoints[endpoint].tags.insert(ticket, tag);
        }
    }

    pub fn post(
        &mut self,
        request: Request,
        scheduler: &mut Scheduler,
        injector: &mut FaultInjector,
    ) {
        let Some(links) = &mut self.links else { return self.plan(request, scheduler, injector) };
        let Request { endpoint, peer, .. } = request;
        let sender = self.endpoints[endpoint].process;
        let time = links.send(sender, scheduler.now(), request.effect.bytes_sent());
        let step = self.pending.insert(Step { endpoint, peer, action: Action::Reach(request) });
        scheduler.at(time, Event::Wire(step));
    }

    /// Moves an endpoint's completions to `to`.
    pub fn poll(&mut self, endpoint: usize, to: &mut Vec<Completion>) {
        to.append(&mut self.endpoints[endpoint].completions);
    }

    /// Lets nothing more land of an endpoint's requests to rank `peer`.
    pub fn abandon(&mut self, endpoint: usize, peer: usize) {
        self.endpoints[endpoint].lane(peer).is_abandoned = true;
    }

    /// The time by which all the puts and signals that a member's engines have posted will have landed.
    pub fn landed_by(&self, member: usize) -> u64 {
        let mut time = 0;
        for (_, &endpoint) in self.engine_endpoints.range((member, 0)..(member + 1, 0)) {
            for lane in self.endpoints[endpoint].lanes.values() {
                time = time.max(lane.landed_by);
            }
        }
        time
    }
}

/// Planning a request, and taking its steps.
impl Wire {
    /// Plans all that a request does, and then its completion.
    fn plan(&mut self, request: Request, scheduler: &mut Scheduler, injector: &mut FaultInjector) {
        let Request { endpoint: index, peer, id, ticket, effect } = request;
        let now = scheduler.now();
        let endpoint = &mut self.endpoints[index];
        let receiver = endpoint.peers[peer];
        let is_hostile = self.links.is_none();
        let is_read = matches!(effect, Effect::Read { .. });
        let tag = endpoint.tags.get(&ticket).cloned().unwrap_or_default();
        let mut lane = *endpoint.lane(peer);
        let descriptor_landed_by = lane.descriptor_landed_by(ticket);
        let mut arrow = tag.arrow;

        // When the request would take effect if it came in one piece, and waited for nothing.
        let arrival = match (&mut self.links, &effect) {
            (Some(links), &Effect::Read { len, .. }) => links.send(receiver, now, len),
            (Some(links), _) => links.receive(receiver, now, effect.bytes_sent()),
            (None, _) => now + scheduler.bias.flight_time(now),
        };
        let mut schedule = match effect {
            Effect::Write { from, to, len, unit } if is_hostile => {
                Schedule::hostile_write([from, to], len, unit, now, arrival, &mut scheduler.bias)
            }
            Effect::Read { from, to, len } if is_hostile => {
                Schedule::in_pieces([from, to], len, 1, now, &mut scheduler.bias)
            }
            Effect::Write { from, to, len, .. } | Effect::Read { from, to, len } => {
                Schedule::single(arrival, Action::Copy { from, to, len })
            }
            Effect::Value { value, to, len } => {
                // It has no source to wait for, so a hostile network completes it at once.
                let done = if is_hostile { now } else { arrival };
                Schedule { done, ..Schedule::single(arrival, Action::Store { value, to, len }) }
            }
            Effect::Add { to, amount } => {
                endpoint.tags.remove(&ticket); // An addition is its descriptor's last request.
                if descriptor_landed_by.is_some() {
                    arrow = None; // A put and its signal get one arrow, which ends with the put.
                }
                let covered =
                    if tag.is_weak { descriptor_landed_by.unwrap_or(0) } else { lane.landed_by };
                let is_lost = endpoint.context.is_none()
                    && gin_proxy::is_clear_to_send(endpoint.peers.len(), to.offset)
                    && injector.drops_clear_to_send(endpoint.process);
                let action = Action::Add { to, amount, update: tag.update };
                let mut schedule = Schedule::single(arrival.max(covered), action);
                if is_lost {
                    schedule.actions.clear();
                }
                schedule
            }
            Effect::FlushRead => {
                Schedule { done: arrival.max(lane.landed_by), ..Default::default() }
            }
        };

        if let Some(landed) = schedule.landed {
            schedule.actions.extend(arrow.map(|arrow| (landed, Action::EndArrow(arrow))));
            if !is_read {
                lane.landed_by = lane.landed_by.max(landed);
                lane.last_ticket = Some((ticket, landed.max(descriptor_landed_by.unwrap_or(0))));
            }
        }
        let acknowledged = match &self.links {
            Some(_) if is_read => schedule.done,
            Some(links) => schedule.done.saturating_add(links.latency()),
            None => schedule.done + scheduler.process_delay(endpoint.process),
        };
        lane.completed_by = lane.completed_by.max(acknowledged);
        schedule.actions.push((lane.completed_by, Action::Complete(id)));
        *endpoint.lane(peer) = lane;
        for (time, action) in schedule.actions {
            let step = self.pending.insert(Step { endpoint: index, peer, action });
            scheduler.at(time, Event::Wire(step));
        }
    }

    /// Takes the pending step of that number, whose time has come.
    pub fn take_step(
        &mut self,
        step: usize,
        scheduler: &mut Scheduler,
        injector: &mut FaultInjector,
        checker: Option<&mut RaceChecker>,
        timeline: &mut TimelineRecorder,
    ) {
        let Step { endpoint, peer, action } = self.pending.remove(step);
        let endpoint = &mut self.endpoints[endpoint];
        let sender = endpoint.process;
        let receiver = endpoint.peers[peer];
        let needs_nics = sender != receiver && !self.nodes.is_direct(sender, receiver);
        let is_down =
            |process| injector.is_dead(process) || needs_nics && injector.has_lost_nic(process);
        let is_broken = is_down(sender) || is_down(receiver);
        match action {
            Action::Reach(request) => self.plan(request, scheduler, injector),
            Action::Complete(id) => {
                let (completion, delay_ns) = if is_broken {
                    (Completion::failure(id, Status::Verbs(RETRIES_EXCEEDED), 0), RETRY_NS)
                } else {
                    (Completion::success(id), 0)
                };
                endpoint.completions.push(completion);
                match endpoint.context {
                    Some(context) => {
                        scheduler.schedule_engine(sender, endpoint.member, context, delay_ns)
                    }
                    None => scheduler.notify(sender),
                }
            }
            _ if is_broken || endpoint.lane(peer).is_abandoned => {}
            Action::Copy { from, to, len } => {
                // SAFETY: `pointer` checks that both ranges are in live memory, and nothing else is running.
                unsafe { to.pointer(len).copy_from(from.pointer(len), len as usize) };
                scheduler.notify(receiver);
            }
            Action::Store { value, to, len } => {
                to.memory.write_host(to.offset, &value.to_ne_bytes()[..len as usize]);
                scheduler.notify(receiver);
            }
            Action::Add { to, amount, update } => {
                let word = to.pointer(8).cast::<u64>();
                // SAFETY: the word is in live memory, the engine has checked its alignment, and nothing else
                // is running.
                let sum = unsafe {
                    *word = (*word).wrapping_add(amount);
                    *word
                };
                if let (Some(checker), Some(update)) = (checker, update) {
                    checker.update_arrived(&update, sum);
                }
                scheduler.notify(receiver);
            }
            Action::EndArrow(start) => timeline.end_arrow(start, receiver),
        }
    }
}
