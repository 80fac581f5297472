//! The failure detector's thread, with a neighbour that sends mutated frames.

use super::*;
use crate::failure::detector::neighbour::MAX_FRAME;
use crate::failure::detector::thread::{self, Request};
use crate::failure::gossip::{LinkState, Objection, ShrinkMessage, ShrinkPlan};
use crate::monitor::Monitor;
use gin_base::ErrorKind;
use gin_fuzz::{Case, Target, framed};
use gin_proxy::{
    Allocation, Cause, ControlBlock, ControlBlockLayout, Failure, FailureKind, Health,
};
use rustix::event::{EventfdFlags, eventfd};
use socket2::{Domain, Socket, Type};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::sync::mpsc;
use std::time::SystemTime;

const RANK: usize = 1;
const WORLD: usize = 4;

/// What the thread of a rank runs on.
struct Detector {
    handler: Arc<FailureHandler>,
    links: SocketLinks,
    wakeup: OwnedFd,
}

impl Detector {
    /// A rank whose neighbours are ranks 0 and 2, and their ends of the connections.
    fn new(health: Arc<Health>) -> (Self, [Socket; 2]) {
        let mut sockets = Vec::new();
        let others = [0, 2].map(|rank| {
            let (ours, theirs) = Socket::pair(Domain::UNIX, Type::STREAM, None).unwrap();
            sockets.push((rank, MessageSocket::new(ours).unwrap()));
            theirs
        });
        let handler = Arc::new(FailureHandler::new(RANK, WORLD, health));
        let mut links = super::tests::links(&handler, WORLD, sockets, Instant::now());
        let hour = Duration::from_secs(3600);
        links.limits = SilenceLimits { cut_off: hour, frozen: hour };
        let wakeup = eventfd(1, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).unwrap();
        (Self { handler, links, wakeup }, others)
    }

    /// Goes through the thread's loop once, and says goodbye.
    fn run_once(mut self) {
        let (sender, requests) = mpsc::channel();
        sender.send(Request::Stop).unwrap();
        thread::run(&self.handler, &mut self.links, &self.wakeup, &requests);
    }
}

/// The origin and number of all gossip that came on a connection, which has been closed.
fn gossip_on(socket: Socket) -> Vec<(usize, u64)> {
    let mut socket = MessageSocket::new(socket).unwrap();
    let mut all = Vec::new();
    while let Ok(Some(frame)) = socket.try_receive(MAX_FRAME) {
        if let Frame::Gossip { origin, number, .. } = frame {
            all.push((origin, number));
        }
    }
    all
}

/// Each number is mostly sensible, and otherwise at some boundary.
fn frame(case: &mut Case, number: u64) -> Frame {
    use FailureKind::*;
    let kind = case.pick(&[Died, Silent, Aborted, Unreachable, Left, Faulted, TimedOut]);
    let state =
        case.pick(&[LinkState::Opened, LinkState::Closed, LinkState::Silent, LinkState::Heard]);
    let choice = case.random.u8(..13);
    let mut or_odd = |usual: Option<u64>| match case.one_in(8) {
        true => case.boundary(),
        false => usual.unwrap_or_else(|| case.random.u64(..WORLD as u64)),
    };
    let [origin, rank, culprit, to] = [(); 4].map(|()| or_odd(None) as usize);
    let [number, round, serial, epoch] = [number, 1, 0, 0].map(|usual| or_odd(Some(usual)));
    let cause = Cause { culprit, serial, text: "it failed".into(), at: SystemTime::UNIX_EPOCH };
    let failure = Failure { rank, kind, cause, epoch };
    let plan = ShrinkPlan {
        round,
        members: vec![rank, culprit, to],
        root: "host:1".into(),
        uses_other_interface: false,
    };
    let objection = Objection { rank, kind: ErrorKind::Setup, message: "no".into() };
    let gossip = match choice {
        0 => return Frame::Heartbeat,
        1 => Gossip::TransferLost { to, failure },
        2 => Gossip::Shrink(ShrinkMessage::Join { round, needs_other_interface: epoch != 0 }),
        3 => Gossip::Shrink(ShrinkMessage::Plan(plan)),
        4 => Gossip::Shrink(ShrinkMessage::Outcome { round, objection: Some(objection) }),
        10 => Gossip::Shrink(ShrinkMessage::Vote { round, step: rank }),
        5 | 6 => Gossip::Link { neighbour: rank, state },
        7 => Gossip::Silent(vec![rank, culprit]),
        8 => Gossip::Withdrawn,
        9 => Gossip::Fenced { rank },
        _ => Gossip::Failure(failure),
    };
    Frame::Gossip { origin, number, gossip }
}

#[test]
fn fuzz_the_failure_detectors_frames() {
    let shape = ControlBlockLayout { world: WORLD, contexts: 1, counters: 1, ring_shift: 1 };
    let control_block =
        Arc::new(ControlBlock::new(Arc::new(Allocation::host(shape.bytes()).unwrap()), shape));
    let target = Target { name: "gossip", cost: 2, max_bytes: 32 << 10, least_percent: 50 };
    target.run(|case| {
        let health = Arc::new(Health::default());
        health.attach(&control_block);
        let (detector, [sender, listener]) = Detector::new(health.clone());
        for number in 1..=case.random.u64(1..12) {
            let body = postcard::to_stdvec(&frame(case, number)).unwrap();
            let bytes = if case.one_in(4) { case.mutate_framed(&body) } else { framed(&body) };
            sender.send(&bytes).unwrap();
        }
        if case.one_in(2) {
            sender.shutdown(Shutdown::Write).unwrap();
        }
        case.measure(|| detector.run_once());

        health.acknowledge(&[0, 2]);
        for failure in health.failures() {
            assert!(failure.rank < WORLD && failure.cause.culprit < WORLD, "{failure:?}");
        }
        let error = Monitor(health).async_error().err();
        assert!(error.and_then(|error| error.culprit()) < Some(WORLD));
        gossip_on(listener).iter().any(|&(origin, _)| origin != RANK)
    });
}

#[test]
fn gossip_in_a_ranks_own_name_does_not_upset_its_numbering() {
    let (detector, [sender, listener]) = Detector::new(Arc::default());
    let mut sender = MessageSocket::new(sender).unwrap();
    sender.post(&Frame::Gossip { origin: RANK, number: u64::MAX, gossip: Gossip::Withdrawn });
    detector.run_once();
    assert_eq!(gossip_on(listener), [(RANK, 1)], "only its goodbye");
}
