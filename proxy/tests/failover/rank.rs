//! One rank on the fake network: its failover protocol, its one lane, and a sender that uses the
//! lane.

use crate::network::{EndId, Network, Operation, Request};
use gin_proxy::failover::{
    self, FailoverProtocol, Lane, LaneIo, LaneKey, LaneRegistration, LossCause, Message, Notice,
    Path,
};
use gin_proxy::{Completion, Place, RequestId, Route, Status, Work};
use std::cell::RefCell;
use std::time::Duration;

pub const TICK: Duration = Duration::from_millis(4);
pub const SEARCH_TIMEOUT: Duration = Duration::from_secs(5);
const DEPTH: usize = 16;

/// The fake network, as one rank's protocol reaches it.
pub struct FakeNics<'a> {
    network: &'a RefCell<Network>,
    rank: usize,
}

impl failover::Network for FakeNics<'_> {
    type Connection = EndId;
    type Endpoint = EndId;

    fn send(&mut self, peer: usize, path: Path, message: Message<EndId>) {
        let from = (self.rank, path.local);
        let to = (peer, path.remote);
        self.network.borrow_mut().send_datagram(from, to, message);
    }

    fn open(&mut self, nic: u8, _: u32) -> Option<(EndId, EndId)> {
        let end = self.network.borrow_mut().open((self.rank, nic));
        Some((end, end))
    }

    fn connect(&mut self, &end: &EndId, to: EndId) -> bool {
        self.network.borrow_mut().ends[end].remote.replace(to).is_none()
    }

    fn close(&mut self, &end: &EndId) -> bool {
        self.network.borrow_mut().close(end);
        true
    }

    fn notify(&mut self, lane: LaneKey, notice: Notice<EndId>) {
        self.network.borrow_mut().notices[self.rank].push_back((lane, notice));
    }
}

/// The fake network, as one rank's lane reaches it.
pub struct FakeLaneIo<'a> {
    network: &'a RefCell<Network>,
    end: EndId,
    wants_to_move: Option<bool>,
    pub moves_asked: u64,
    pub failovers: u64,
}

impl FakeLaneIo<'_> {
    fn start(&self, sequence: u32, operation: Operation, wants_completion: bool) {
        self.network.borrow_mut().post(self.end, Request { sequence, operation, wants_completion });
    }

    pub fn path(&self) -> Path {
        let ends = &self.network.borrow().ends;
        Path { local: ends[self.end].port.1, remote: ends[ends[self.end].remote.unwrap()].port.1 }
    }
}

impl LaneIo for FakeLaneIo<'_> {
    type Connection = EndId;

    fn post(&mut self, sequence: u32, work: Work) -> Result<(), Status> {
        self.start(sequence, Operation::Work(work), true);
        Ok(())
    }

    fn read_word(&mut self, from: Place) -> Result<(), Status> {
        self.start(0, Operation::Word(from), true);
        Ok(())
    }

    fn word(&self) -> u64 {
        self.network.borrow().ends[self.end].word
    }

    fn stop(&mut self) {
        self.network.borrow_mut().close(self.end);
    }

    fn ask_to_move(&mut self, avoid_path: bool) {
        assert!(self.wants_to_move.replace(avoid_path).is_none());
        self.moves_asked += 1;
    }

    fn adopt(&mut self, end: EndId) {
        self.end = end;
    }

    fn moved(&mut self, cause: Option<&LossCause>) {
        self.failovers += u64::from(cause.is_some());
    }

    fn route(&self) -> Route {
        Route::named(&format!("{:?}", self.path()))
    }
}

/// A rank that pushes its program through its lane, and checks each completion.
pub struct Rank<'a> {
    rank: usize,
    pub protocol: FailoverProtocol<FakeNics<'a>>,
    pub lane: Lane,
    pub io: FakeLaneIo<'a>,
    pub home: Path,
    pub program: Vec<Work>,
    pushed: usize,
    pub completed: usize,
    pub failure: Option<Status>,
}

impl<'a> Rank<'a> {
    /// `nics` has how many each rank has. The ends 0 and 1 are the ranks' first connection.
    pub fn new(
        network: &'a RefCell<Network>,
        rank: usize,
        nics: [u8; 2],
        program: Vec<Work>,
    ) -> Self {
        let io =
            FakeLaneIo { network, end: rank, wants_to_move: None, moves_asked: 0, failovers: 0 };
        let mut protocol =
            FailoverProtocol::new(FakeNics { network, rank }, nics[rank], SEARCH_TIMEOUT);
        let peer = 1 - rank;
        let home = io.path();
        let depth = DEPTH as u32;
        let [lane, twin] = [rank, peer].map(|rank| LaneKey(rank as u32));
        let peer_nics = nics[peer];
        protocol.register(LaneRegistration {
            lane,
            peer,
            twin,
            peer_nics,
            home,
            depth,
            connection: rank,
        });
        let lane = Lane::new(depth, true);
        Self { rank, protocol, lane, io, home, program, pushed: 0, completed: 0, failure: None }
    }

    pub fn is_done(&self) -> bool {
        self.failure.is_some() || self.completed == self.program.len()
    }

    pub fn step_protocol(&mut self) {
        let now = TICK * self.io.network.borrow().now as u32;
        if let Some(avoid_path) = self.io.wants_to_move.take() {
            self.protocol.move_lane(LaneKey(self.rank as u32), avoid_path, now);
        }
        let arrived = std::mem::take(&mut self.io.network.borrow_mut().datagrams[self.rank]);
        for (path, message) in arrived {
            self.protocol.receive(1 - self.rank, path, message, now);
        }
        self.protocol.tick(now);
    }

    /// Pushes a chain of up to `most` requests, and takes notices and completions.
    pub fn step_lane(&mut self, most: usize) {
        let lane = &mut self.lane;
        let io = &mut self.io;
        let mut out = Vec::new();
        let network = io.network;
        let end = (self.pushed + most).min(self.completed + DEPTH).min(self.program.len());
        for index in std::mem::replace(&mut self.pushed, end)..end {
            let id = RequestId(index as u64);
            let work = self.program[index];
            match lane.admit(id, work) {
                Some(sequence) => io.start(sequence, Operation::Work(work), index + 1 == end),
                None => lane.hold(io, id, work, &mut out),
            }
        }
        // A connection that the lane has left may still have completions.
        let polled = io.end;
        let epoch = lane.epoch();
        let notices = std::mem::take(&mut network.borrow_mut().notices[self.rank]);
        for (_, notice) in notices {
            lane.notice(io, notice, &mut out);
        }
        let completions = std::mem::take(&mut network.borrow_mut().ends[polled].completions);
        for (sequence, failure) in completions {
            match failure {
                Some(status) => lane.failed(io, epoch, sequence, status.into(), &mut out),
                None if lane.succeeded(epoch, sequence, &mut out) => lane.advance(io, &mut out),
                None => {}
            }
        }
        for completion in out {
            self.complete(completion);
        }
    }

    fn complete(&mut self, Completion { id, failure }: Completion) {
        let index = id.0 as usize;
        assert!(self.failure.is_some() || (self.completed..self.pushed).contains(&index));
        if let Some(failure) = failure {
            self.failure.get_or_insert(failure.status);
            return;
        }
        let targets = &self.io.network.borrow().targets;
        for work in &self.program[self.completed..=index] {
            let has_happened = match work {
                Work::Write { from, .. } => targets[1 - self.rank].written.contains(&from.offset),
                Work::Read { to, .. } => targets[self.rank].got.contains(&to.offset),
                _ => true,
            };
            assert!(has_happened, "{work:?} completed too early");
        }
        self.completed = index + 1;
    }
}
