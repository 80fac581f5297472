//! Two ranks' NICs, with reliable connections and datagrams over a network that loses and delays.
//! It knows nothing of failover: a connection does what InfiniBand's does.

use crate::program::{Target, write_stamp};
use fastrand::Rng;
use gin_proxy::failover::{LaneKey, Message, Notice, Path};
use gin_proxy::{Place, RETRIES_EXCEEDED, Status, Work};
use std::collections::{BTreeSet, VecDeque};

const FLUSHED: u32 = 5;
/// In ticks, as all times here are.
const RESEND_AFTER: u64 = 8;
const RESENDS: u32 = 6;

/// A rank and one of its NICs.
pub type Port = (usize, u8);
/// An index into `Network::ends`.
pub type EndId = usize;

#[derive(Clone, Copy)]
pub enum Ask {
    Work(Work),
    Word(Place),
}

#[derive(Clone, Copy)]
pub struct Request {
    pub sequence: u32,
    pub ask: Ask,
    pub wants_completion: bool,
}

#[derive(Default)]
pub struct End {
    pub port: Port,
    pub remote: Option<EndId>,
    closed: bool,
    /// Not acknowledged yet. The first has the number `acknowledged`.
    requests: VecDeque<Request>,
    acknowledged: u32,
    progressed: u64,
    resends: u32,
    /// The number of the next request that it will carry out.
    expected: u32,
    /// The numbers of the writes that it has placed ahead of their turn.
    placed_early: BTreeSet<u32>,
    pub completions: VecDeque<(u32, Option<Status>)>,
    pub word: u64,
}

enum Packet {
    Request { to: EndId, number: u32, ask: Ask },
    Answer { to: EndId, number: u32, value: u64 },
    Datagram { from: Port, to: Port, message: Message<EndId> },
}

/// What is wrong with one port.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// Its rank is told.
    Down,
    Silent,
    /// Its own packets are lost, so that it carries out requests and never acknowledges them.
    Mute,
    /// Packets to it arrive only much later.
    Late,
}

pub struct Network {
    pub now: u64,
    pub random: Rng,
    pub faults: Vec<(Port, Fault)>,
    pub ends: Vec<End>,
    /// With the time at which each arrives.
    packets: Vec<(u64, Packet)>,
    /// By rank.
    pub targets: [Target; 2],
    pub datagrams: [Vec<(Path, Message<EndId>)>; 2],
    pub notices: [VecDeque<(LaneKey, Notice<EndId>)>; 2],
    /// Requests that arrived at an end after it was closed.
    pub too_late: u64,
    /// As with adaptive routing: some requests are held up, and a write is placed as soon as it
    /// arrives. Reads and additions still wait for all that was posted before them.
    pub reorders_writes: bool,
}

impl Network {
    pub fn new(random: Rng) -> Self {
        Self {
            now: 0,
            random,
            faults: Vec::new(),
            ends: Vec::new(),
            packets: Vec::new(),
            targets: Default::default(),
            datagrams: Default::default(),
            notices: Default::default(),
            too_late: 0,
            reorders_writes: false,
        }
    }

    pub fn open(&mut self, port: Port) -> EndId {
        self.ends.push(End { port, ..End::default() });
        self.ends.len() - 1
    }

    pub fn close(&mut self, end: EndId) {
        let end = &mut self.ends[end];
        end.closed = true;
        let flush = |request: Request| (request.sequence, Some(Status::Verbs(FLUSHED)));
        end.completions.extend(end.requests.drain(..).map(flush));
    }

    pub fn post(&mut self, id: EndId, request: Request) {
        let end = &mut self.ends[id];
        if end.requests.is_empty() {
            (end.progressed, end.resends) = (self.now, 0);
        }
        end.requests.push_back(request);
        let position = end.requests.len() - 1;
        if end.closed { self.close(id) } else { self.transmit(id, position) }
    }

    /// Some are lost, and some come twice or very late, with no fault at all.
    pub fn send_datagram(&mut self, from: Port, to: Port, message: Message<EndId>) {
        for _ in 0..[0, 1, 1, 1, 1, 1, 1, 2][self.random.usize(..8)] {
            let delay = if self.random.u8(..16) == 0 { self.random.u64(..400) } else { 0 };
            self.launch([from, to], delay, Packet::Datagram { from, to, message: message.clone() });
        }
    }

    fn transmit(&mut self, id: EndId, position: usize) {
        let end = &self.ends[id];
        let to = end.remote.unwrap();
        let ask = end.requests[position].ask;
        let number = end.acknowledged + position as u32;
        let ports = [end.port, self.ends[to].port];
        let is_held_up = self.reorders_writes && self.random.u8(..8) == 0;
        let delay = if is_held_up { self.random.u64(..2 * RESEND_AFTER) } else { 0 };
        self.launch(ports, delay, Packet::Request { to, number, ask });
    }

    fn launch(&mut self, [from, to]: [Port; 2], mut delay: u64, packet: Packet) {
        for &(port, fault) in &self.faults {
            match fault {
                Fault::Down | Fault::Silent if port == from || port == to => return,
                Fault::Mute if port == from => return,
                Fault::Late if port == to => delay += 60 + self.now % 128,
                _ => {}
            }
        }
        self.packets.push((self.now + 1 + delay, packet));
    }

    pub fn tick(&mut self) {
        self.now += 1;
        let now = self.now;
        let arrivals = Vec::from_iter(self.packets.extract_if(.., |packet| packet.0 <= now));
        for (_, packet) in arrivals {
            self.arrive(packet);
        }
        for id in 0..self.ends.len() {
            let end = &mut self.ends[id];
            if end.requests.is_empty() || now < end.progressed + RESEND_AFTER {
                continue;
            }
            (end.progressed, end.resends) = (now, end.resends + 1);
            if end.resends <= RESENDS {
                for position in 0..end.requests.len() {
                    self.transmit(id, position);
                }
            } else if let Some(first) = end.requests.pop_front() {
                end.completions.push_back((first.sequence, Some(Status::Verbs(RETRIES_EXCEEDED))));
                self.close(id);
            }
        }
    }

    fn arrive(&mut self, packet: Packet) {
        match packet {
            Packet::Datagram { from, to, message } => {
                self.datagrams[to.0].push((Path { local: to.1, remote: from.1 }, message));
            }
            Packet::Request { to, number, ask } => {
                let end = &mut self.ends[to];
                self.too_late += u64::from(end.closed && number == end.expected);
                if end.closed {
                    return;
                }
                let target = &mut self.targets[end.port.0];
                if number > end.expected {
                    if let Ask::Work(work) = ask
                        && self.reorders_writes
                        && write_stamp(work).is_some()
                        && end.placed_early.insert(number)
                    {
                        target.carry_out(work);
                    }
                    return;
                }
                if number == end.expected {
                    end.expected += 1;
                    if let Ask::Work(work) = ask
                        && !end.placed_early.remove(&number)
                    {
                        target.carry_out(work);
                    }
                }
                let value = if let Ask::Word(place) = ask { target.word(place) } else { 0 };
                let from = end.port;
                let to = end.remote.unwrap();
                self.launch([from, self.ends[to].port], 0, Packet::Answer { to, number, value });
            }
            Packet::Answer { to, number, value } => {
                let end = &mut self.ends[to];
                let is_next = number == end.acknowledged;
                let Some(request) = is_next.then(|| end.requests.pop_front()).flatten() else {
                    return;
                };
                (end.acknowledged, end.progressed, end.resends) = (number + 1, self.now, 0);
                match request.ask {
                    Ask::Word(_) => end.word = value,
                    Ask::Work(Work::Read { to, .. }) => {
                        self.targets[end.port.0].got.insert(to.offset);
                    }
                    Ask::Work(_) => {}
                }
                if request.wants_completion {
                    end.completions.push_back((request.sequence, None));
                }
            }
        }
    }
}
