//! The watch's thread, with a neighbour that sends mutated frames.

use super::*;
use crate::failure::watch::links::Links;
use crate::failure::watch::neighbour::MAX_FRAME;
use crate::failure::watch::{Herald, post};
use crate::monitor::Monitor;
use gin_base::error::ErrorKind;
use gin_fuzz::{Case, Target, framed};
use gin_proxy::{Allocation, Board, BoardShape, Cause};
use rustix::event::{EventfdFlags, eventfd};
use socket2::{Domain, Socket, Type};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};
use std::time::SystemTime;

const RANK: usize = 1;
const WORLD: usize = 4;

type Post = (Herald, Links, OwnedFd);

/// A rank whose neighbours are ranks 0 and 2, and their ends of the links.
fn post(inbox: &Arc<Inbox>) -> (Post, [Socket; 2]) {
    let now = Instant::now();
    let mut wires = Vec::new();
    let others = [0, 2].map(|rank| {
        let (ours, theirs) = Socket::pair(Domain::UNIX, Type::STREAM, None).unwrap();
        wires.push((rank, Wire::new(ours).unwrap()));
        theirs
    });
    let hour = Duration::from_secs(3600);
    let limits = SilenceLimits { cut_off: hour, frozen: hour };
    let hosts = vec!["host".into(); WORLD];
    let sockets = Box::new(Sockets::new(wires, LateLinks::default(), hosts, limits, now));
    let rung = eventfd(1, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).unwrap();
    ((Herald::of(inbox.clone()), Links::Sockets(sockets), rung), others)
}

/// With nobody to give orders, it takes one turn and says goodbye.
fn run((herald, links, doorbell): Post) {
    let orders = mpsc::channel().1;
    post::run(herald, links, &doorbell, &orders);
}

/// The origin of each piece of news that came on a link, which has been closed.
fn news_on(link: Socket) -> Vec<(usize, u64)> {
    let mut wire = Wire::new(link).unwrap();
    let frames = std::iter::from_fn(|| wire.try_receive(MAX_FRAME).ok().flatten());
    let news = |frame| match frame {
        Frame::News { origin, number, .. } => Some((origin, number)),
        Frame::Heartbeat => None,
    };
    frames.filter_map(news).collect()
}

/// Each number is mostly sensible, and otherwise at some boundary.
fn frame(case: &mut Case, number: u64) -> Frame {
    use FailureKind::*;
    let kind = case.pick(&[Died, Silent, Aborted, Unreachable, Left, Faulted, TimedOut]);
    let choice = case.random.u8(..12);
    let mut or_odd = |usual: Option<u64>| match case.one_in(8) {
        true => case.boundary(),
        false => usual.unwrap_or_else(|| case.random.u64(..WORLD as u64)),
    };
    let [origin, rank, culprit, to] = [(); 4].map(|()| or_odd(None) as usize);
    let [number, round, serial, epoch] = [number, 1, 0, 0].map(|usual| or_odd(Some(usual)));
    let cause = Cause { culprit, serial, text: "it failed".into(), at: SystemTime::UNIX_EPOCH };
    let failure = Failure { rank, kind, cause, epoch };
    let news = match choice {
        0 => return Frame::Heartbeat,
        1 => News::Lost { to, failure },
        2 => News::Volunteer { rank, round },
        3 => News::Plan { round, members: vec![rank, culprit, to], root: "host:1".into() },
        4 => News::Link { neighbour: rank, is_heard: epoch != 0 },
        5 => News::Silent(vec![rank, culprit]),
        6 => News::Withdrawn { rank },
        7 => News::Vote { rank, round, objection: Some((ErrorKind::Setup, "no".into())) },
        8 => News::NewLink { neighbour: rank },
        9 => News::Fenced { rank },
        _ => News::Failure(failure),
    };
    Frame::News { origin, number, news }
}

#[test]
fn fuzz_the_watchs_frames() {
    let shape = BoardShape { world: WORLD, contexts: 1, counters: 1, ring_shift: 1 };
    let board =
        Arc::new(Board::new(Arc::new(Allocation::host(shape.bytes(), None).unwrap()), shape));
    let target = Target { name: "watch", cost: 2, max_bytes: 32 << 10, least_percent: 50 };
    target.run(|case| {
        let monitor = Monitor::default();
        monitor.0.attach(&board);
        let (post, [sender, listener]) =
            post(&Arc::new(Inbox::new(RANK, WORLD, monitor.0.clone())));
        for number in 1..=case.random.u64(1..12) {
            let body = postcard::to_stdvec(&frame(case, number)).unwrap();
            let bytes = match case.one_in(4) {
                true => case.mutate_framed(&body),
                false => framed(&body),
            };
            sender.send(&bytes).unwrap();
        }
        if case.one_in(2) {
            sender.shutdown(Shutdown::Write).unwrap();
        }
        case.measure(|| run(post));

        monitor.0.acknowledge(&[0, 2]);
        for failure in monitor.0.failures() {
            assert!(failure.rank < WORLD && failure.cause.culprit < WORLD, "{failure:?}");
        }
        assert!(monitor.async_error().err().and_then(|error| error.culprit()) < Some(WORLD));
        news_on(listener).iter().any(|&(origin, _)| origin != RANK)
    });
}

#[test]
fn news_in_a_ranks_own_name_does_not_upset_its_numbering() {
    let (post, [sender, listener]) = post(&Arc::new(Inbox::new(RANK, WORLD, Arc::default())));
    let news = News::Volunteer { rank: 0, round: 1 };
    let mut sender = Wire::new(sender).unwrap();
    sender.post(&Frame::News { origin: RANK, number: u64::MAX, news });
    run(post);
    assert_eq!(news_on(listener), [(RANK, 1)], "only its goodbye");
}
