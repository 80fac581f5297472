//! The simulated network. It does the worst that the ordering contract allows, or follows a link model.

use crate::memory::allocate;
use crate::race::SignalUpdate;
use crate::state::timeline::ArrowStart;
use crate::state::{Event, State};
use gin_proxy::{Allocation, Completion, RETRIES_EXCEEDED, RequestId, Status};
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

/// How long a NIC tries before it gives up.
const RETRY_NS: u64 = 2_000_000;
/// A larger put is not held in the network after its completion.
const MAX_HELD_BYTES: u64 = 1 << 20;

/// A byte of some memory, whose range the engine has checked.
#[derive(Clone)]
pub struct End(pub Arc<Allocation>, pub u64);

impl End {
    fn at(&self, offset: u64) -> Self {
        Self(self.0.clone(), self.1 + offset)
    }

    fn pointer(&self, len: u64) -> *mut u8 {
        assert!(self.0.holds(self.1, len));
        (self.0.address() + self.1) as *mut u8
    }
}

pub enum Effect {
    /// It may be cut at multiples of `unit`.
    Write {
        from: End,
        to: End,
        len: u64,
        unit: u64,
    },
    Value {
        value: u64,
        to: End,
        len: u64,
    },
    Read {
        from: End,
        to: End,
        len: u64,
    },
    Add {
        to: End,
        amount: u64,
    },
    FlushRead,
}

pub struct Request {
    pub socket: usize,
    /// A rank.
    pub peer: usize,
    pub id: RequestId,
    pub ticket: u64,
    pub effect: Effect,
}

/// What a kernel said of a descriptor, which the engine does not pass on.
#[derive(Clone, Default)]
pub struct Tag {
    pub is_weak: bool,
    pub update: Option<Rc<SignalUpdate>>,
    pub origin: Option<ArrowStart>,
}

#[derive(Default)]
pub struct Lane {
    /// When all its writes and additions so far will have taken effect.
    landed_by: u64,
    /// The latest ticket that wrote, and the same for that.
    latest: (u64, u64),
    completed_by: u64,
    pub is_abandoned: bool,
}

/// A port's end of the network.
pub struct Endpoint {
    pub member: usize,
    /// Nothing for the host's collective calls.
    pub context: Option<u32>,
    pub completions: Vec<Completion>,
    /// By ticket.
    pub tags: HashMap<u64, Tag>,
    lanes: HashMap<usize, Lane>,
}

impl Endpoint {
    pub fn lane(&mut self, peer: usize) -> &mut Lane {
        self.lanes.entry(peer).or_default()
    }
}

enum Action {
    /// A link model has carried it to the other NIC.
    Reach(Request),
    Copy {
        from: End,
        to: End,
        len: u64,
    },
    Add {
        to: End,
        amount: u64,
        update: Option<Rc<SignalUpdate>>,
    },
    /// A put has landed whole, or a signal has, for the timeline.
    Arrive(ArrowStart),
    Complete(RequestId),
}

pub struct Step {
    socket: usize,
    peer: usize,
    action: Action,
}

impl State {
    pub fn open_socket(&mut self, member: usize, context: Option<u32>) -> usize {
        self.sockets.push(Endpoint {
            member,
            context,
            completions: Vec::new(),
            tags: HashMap::new(),
            lanes: HashMap::new(),
        });
        self.sockets.len() - 1
    }

    /// The processes at both ends of a lane.
    fn ends(&self, socket: usize, peer: usize) -> [usize; 2] {
        let member = &self.members[self.sockets[socket].member];
        [member.process, self.groups[member.group].processes[peer]]
    }

    pub fn send(&mut self, request: Request) {
        let socket = request.socket;
        let peer = request.peer;
        let now = self.now();
        let [sender, _] = self.ends(socket, peer);
        let Some(links) = &mut self.links else { return self.carry_out(request) };
        let bytes = match request.effect {
            Effect::Write { len, .. } | Effect::Value { len, .. } => len,
            _ => 8,
        };
        let time = links.send(sender, now, bytes);
        self.agenda
            .at(time, Event::Wire(Box::new(Step { socket, peer, action: Action::Reach(request) })));
    }

    /// Plans all that a request does, and then its completion.
    fn carry_out(&mut self, Request { socket, peer, id, ticket, effect }: Request) {
        let [sender, receiver] = self.ends(socket, peer);
        let now = self.now();
        let is_get = matches!(effect, Effect::Read { .. });
        let modelled = self.links.as_mut().map(|links| match effect {
            Effect::Read { len, .. } => links.send(receiver, now, len),
            Effect::Write { len, .. } | Effect::Value { len, .. } => {
                links.receive(receiver, now, len)
            }
            Effect::Add { .. } | Effect::FlushRead => links.receive(receiver, now, 8),
        });
        let tag = self.sockets[socket].tags.get(&ticket).cloned().unwrap_or_default();
        let Lane { landed_by, latest, .. } = *self.sockets[socket].lane(peer);
        let mut actions = Vec::new();
        let mut first = modelled.unwrap_or_else(|| now + self.whims.flight(now));
        // When it has taken effect, and when the sender may be told that it is complete.
        let (landed, done) =
            match effect {
                Effect::Write { mut from, to, len, unit } if modelled.is_none() => {
                    // Either the source is read piece by piece, or all of it just before the completion.
                    let held = (len <= MAX_HELD_BYTES && self.whims.random.bool())
                        .then(|| allocate(len).ok())
                        .flatten();
                    let read_at = held.map(|held| {
                        let held = End(Arc::new(held), 0);
                        actions.push((
                            first,
                            Action::Copy {
                                from: std::mem::replace(&mut from, held.clone()),
                                to: held,
                                len,
                            },
                        ));
                        first
                    });
                    let landed =
                        self.scatter([from, to], len, unit, read_at.unwrap_or(now), &mut actions);
                    (landed, read_at.unwrap_or(landed))
                }
                Effect::Read { from, to, len } if modelled.is_none() => {
                    let landed = self.scatter([from, to], len, 1, now, &mut actions);
                    (landed, landed)
                }
                Effect::Write { from, to, len, .. } | Effect::Read { from, to, len } => {
                    actions.push((first, Action::Copy { from, to, len }));
                    (first, first)
                }
                Effect::Value { value, to, len } => {
                    let held =
                        allocate(8).ok().inspect(|held| held.write_host(0, &value.to_ne_bytes()));
                    actions.extend(held.map(|held| {
                        (first, Action::Copy { from: End(Arc::new(held), 0), to, len })
                    }));
                    (first, modelled.unwrap_or(now))
                }
                Effect::Add { to, amount } => {
                    self.sockets[socket].tags.remove(&ticket);
                    let own_put = if latest.0 == ticket { latest.1 } else { 0 };
                    first = first.max(if tag.is_weak { own_put } else { landed_by });
                    if !self.drops(socket, &to) {
                        actions.push((first, Action::Add { to, amount, update: tag.update }));
                    }
                    (first, first)
                }
                Effect::FlushRead => (0, first.max(landed_by)),
            };
        // A put and its signal get one arrow, which ends with the put.
        let has_arrow = landed != 0
            && (latest.0 != ticket
                || latest.1 == 0
                || !matches!(actions.last(), Some((_, Action::Add { .. }))));
        actions.extend(
            tag.origin.filter(|_| has_arrow).map(|origin| (landed, Action::Arrive(origin))),
        );
        let acknowledged = match &self.links {
            Some(_) if is_get => done,
            Some(links) => done.saturating_add(links.latency()),
            None => done + self.turn_delay(sender, None),
        };
        let lane = self.sockets[socket].lane(peer);
        if !is_get && landed != 0 {
            lane.landed_by = landed_by.max(landed);
            lane.latest = (ticket, if latest.0 == ticket { latest.1.max(landed) } else { landed });
        }
        lane.completed_by = lane.completed_by.max(acknowledged);
        actions.push((lane.completed_by, Action::Complete(id)));
        for (time, action) in actions {
            self.agenda.at(time, Event::Wire(Box::new(Step { socket, peer, action })));
        }
    }

    /// Copies in pieces, in any order, after `start`. Returns when the last has landed.
    fn scatter(
        &mut self,
        [from, to]: [End; 2],
        len: u64,
        unit: u64,
        start: u64,
        actions: &mut Vec<(u64, Action)>,
    ) -> u64 {
        let mut landed = start;
        for piece in self.whims.pieces(len, unit) {
            let time = start + self.whims.flight(start);
            let len = piece.end - piece.start;
            actions.push((
                time,
                Action::Copy { from: from.at(piece.start), to: to.at(piece.start), len },
            ));
            landed = landed.max(time);
        }
        landed
    }

    /// Whether this addition is the clear-to-send that is to be lost.
    fn drops(&mut self, socket: usize, word: &End) -> bool {
        let Endpoint { member, context, .. } = self.sockets[socket];
        let process = self.members[member].process;
        let world = self.groups[self.members[member].group].processes.len();
        let is_clear_to_send = context.is_none() && gin_proxy::is_clear_to_send(world, word.1);
        is_clear_to_send && std::mem::take(&mut self.processes[process].drops_clear_to_send)
    }

    pub fn take_wire_step(&mut self, Step { socket, peer, action }: Step) {
        let ends @ [sender, receiver] = self.ends(socket, peer);
        let needs_nics = sender != receiver && !self.plan.is_direct(sender, receiver);
        let is_cut = ends
            .iter()
            .map(|&end| &self.processes[end])
            .any(|end| end.is_dead || end.has_lost_nic && needs_nics);
        let is_lost = is_cut || self.sockets[socket].lane(peer).is_abandoned;
        match action {
            Action::Reach(request) => self.carry_out(request),
            Action::Complete(id) if is_cut => self.complete(
                socket,
                Completion::failure(id, Status::Verbs(RETRIES_EXCEEDED), 0),
                RETRY_NS,
            ),
            Action::Complete(id) => self.complete(socket, Completion::success(id), 0),
            _ if is_lost => {}
            Action::Copy { from, to, len } => {
                // SAFETY: both ranges are in live memory, and nothing else runs meanwhile.
                unsafe { to.pointer(len).copy_from(from.pointer(len), len as usize) };
                self.touch(receiver);
            }
            Action::Add { to, amount, update } => {
                let word = to.pointer(8).cast::<u64>();
                // SAFETY: an aligned word in live memory, and nothing else runs meanwhile.
                let sum = unsafe { word.read() }.wrapping_add(amount);
                // SAFETY: as above.
                unsafe { word.write(sum) };
                for (checker, update) in self.checker.iter_mut().zip(update) {
                    checker.arrive(&update, sum);
                }
                self.touch(receiver);
            }
            Action::Arrive(origin) => self.record_arrival(origin, receiver),
        }
    }

    /// Its owner looks after `delay`.
    fn complete(&mut self, socket: usize, completion: Completion, delay: u64) {
        let Endpoint { member, context, ref mut completions, .. } = self.sockets[socket];
        completions.push(completion);
        match context {
            Some(context) => self.wake_engine(member, context, delay),
            None => self.touch(self.members[member].process),
        }
    }

    /// When the last put of `member`'s that is in the network will have landed.
    pub fn lands_by(&self, member: usize) -> u64 {
        let sockets = self.members[member].sockets.values().map(|&socket| &self.sockets[socket]);
        sockets
            .flat_map(|socket| socket.lanes.values())
            .map(|lane| lane.landed_by)
            .max()
            .unwrap_or(0)
    }
}
