//! Two ranks' NICs, with reliable connections and datagrams over a network that loses and delays.
//! It knows nothing of failover: a connection does what InfiniBand's does.

use crate::program::{Target, write_stamp};
use fastrand::Rng;
use gin_proxy::failover::{LaneKey, Message, Notice, Path};
use gin_proxy::{Place, RETRIES_EXCEEDED, Status, Work};
use std::collections::{BTreeSet, VecDeque};

const FLUSHED: u32 = 5;
/// The retransmission timeout. Like all times here, it is in ticks.
const RESEND_AFTER: u64 = 8;
const RESENDS: u32 = 6;

/// A rank and one of its NICs.
pub type Port = (usize, u8);
/// An index into `Network::ends`.
pub type EndId = usize;

/// What a request asks for: a piece of work, or the value of a signal word.
#[derive(Clone, Copy)]
pub enum Operation {
    Work(Work),
    Word(Place),
}

/// A work request on a connection.
#[derive(Clone, Copy)]
pub struct Request {
    pub sequence: u32,
    pub operation: Operation,
    pub wants_completion: bool,
}

/// One end of a reliable connection.
#[derive(Default)]
pub struct End {
    pub port: Port,
    pub remote: Option<EndId>,
    closed: bool,
    /// The requests that are not acknowledged yet. The first has the number `acknowledged`.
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

/// Something in flight on the network.
enum Packet {
    Request { to: EndId, number: u32, operation: Operation },
    Answer { to: EndId, number: u32, value: u64 },
    Datagram { from: Port, to: Port, message: Message<EndId> },
}

/// What is wrong with one port.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// The port is down, and its rank is told.
    Down,
    /// All its packets are lost, and nobody is told.
    Silent,
    /// Its own packets are lost, so that it carries out requests and never acknowledges them.
    Mute,
    /// Packets to it arrive only much later.
    Late,
}

/// All connections, packets in flight and receivers, and the clock.
pub struct Network {
    pub now: u64,
    pub random: Rng,
    pub faults: Vec<(Port, Fault)>,
    pub ends: Vec<End>,
    /// The packets in flight, each with the time at which it arrives.
    packets: Vec<(u64, Packet)>,
    /// Each rank's memory.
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
            end.progressed = self.now;
            end.resends = 0;
        }
        end.requests.push_back(request);
        let position = end.requests.len() - 1;
        if end.closed { self.close(id) } else { self.transmit(id, position) }
    }

    /// Sends a datagram. Even with no fault, some are lost, and some arrive twice or very late.
    pub fn send_datagram(&mut self, from: Port, to: Port, message: Message<EndId>) {
        for _ in 0..[0, 1, 1, 1, 1, 1, 1, 2][self.random.usize(..8)] {
            let delay = if self.random.u8(..16) == 0 { self.random.u64(..400) } else { 0 };
            self.send_packet(
                [from, to],
                delay,
                Packet::Datagram { from, to, message: message.clone() },
            );
        }
    }

    fn transmit(&mut self, id: EndId, position: usize) {
        let end = &self.ends[id];
        let to = end.remote.unwrap();
        let operation = end.requests[position].operation;
        let number = end.acknowledged + position as u32;
        let ports = [end.port, self.ends[to].port];
        let is_held_up = self.reorders_writes && self.random.u8(..8) == 0;
        let delay = if is_held_up { self.random.u64(..2 * RESEND_AFTER) } else { 0 };
        self.send_packet(ports, delay, Packet::Request { to, number, operation });
    }

    fn send_packet(&mut self, [from, to]: [Port; 2], mut delay: u64, packet: Packet) {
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
            end.progressed = now;
            end.resends += 1;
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
            Packet::Request { to, number, operation } => {
                let end = &mut self.ends[to];
                self.too_late += u64::from(end.closed && number == end.expected);
                if end.closed {
                    return;
                }
                let target = &mut self.targets[end.port.0];
                if number > end.expected {
                    if let Operation::Work(work) = operation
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
                    if let Operation::Work(work) = operation
                        && !end.placed_early.remove(&number)
                    {
                        target.carry_out(work);
                    }
                }
                let value =
                    if let Operation::Word(place) = operation { target.word(place) } else { 0 };
                let from = end.port;
                let to = end.remote.unwrap();
                self.send_packet(
                    [from, self.ends[to].port],
                    0,
                    Packet::Answer { to, number, value },
                );
            }
            Packet::Answer { to, number, value } => {
                let end = &mut self.ends[to];
                let is_next = number == end.acknowledged;
                let Some(request) = is_next.then(|| end.requests.pop_front()).flatten() else {
                    return;
                };
                end.acknowledged = number + 1;
                end.progressed = self.now;
                end.resends = 0;
                match request.operation {
                    Operation::Word(_) => end.word = value,
                    Operation::Work(Work::Read { to, .. }) => {
                        self.targets[end.port.0].got.insert(to.offset);
                    }
                    Operation::Work(_) => {}
                }
                if request.wants_completion {
                    end.completions.push_back((request.sequence, None));
                }
            }
        }
    }
}
