//! Whole jobs of watches on one thread, with a clock of their own and cables that can be cut.

use super::*;
use crate::failure::watch::reach::neighbours;
use socket2::{Domain, Socket, Type};
use std::io::{Read, Write};
use std::net::Shutdown;
use std::sync::Arc;

const TIMEOUT: Duration = Duration::from_secs(10);
const FROZEN: Duration = Duration::from_secs(60);

fn watch(wires: Vec<(usize, Wire)>, world: usize, now: Instant) -> Sockets {
    let limits = SilenceLimits { cut_off: TIMEOUT, frozen: FROZEN };
    Sockets::new(wires, LateLinks::default(), vec!["host".into(); world], limits, now)
}

/// Carries the bytes between two ranks' sockets.
struct Cable {
    ranks: [usize; 2],
    nic: usize,
    ends: [Socket; 2],
    is_cut: bool,
}

impl Cable {
    fn carry(&self) {
        for (mut from, mut to) in [(&self.ends[0], &self.ends[1]), (&self.ends[1], &self.ends[0])] {
            let mut bytes = Vec::new();
            let is_open = from
                .read_to_end(&mut bytes)
                .is_err_and(|why| why.kind() == std::io::ErrorKind::WouldBlock);
            let _ = to.write_all(&bytes);
            if !is_open {
                let _ = to.shutdown(Shutdown::Write);
            }
        }
    }
}

struct Job {
    /// Nothing for a rank whose process has ended.
    watches: Vec<Option<Sockets>>,
    inboxes: Vec<Inbox>,
    cables: Vec<Cable>,
    now: Instant,
}

impl Job {
    fn new(world: usize, nics: usize) -> Self {
        let now = Instant::now();
        let watch = |_| watch(Vec::new(), world, now);
        let mut watches = Vec::from_iter((0..world).map(watch));
        let mut cables = Vec::new();
        let pairs = (0..world).flat_map(|a| neighbours(a, world).into_iter().map(move |b| [a, b]));
        for ranks @ [a, b] in pairs.filter(|[a, b]| a < b) {
            for nic in 0..nics {
                let ends = [(a, b), (b, a)].map(|(rank, other)| {
                    let (ours, end) = Socket::pair(Domain::UNIX, Type::STREAM, None).unwrap();
                    let known = &mut watches[rank].neighbours;
                    let wire = Wire::new(ours).unwrap();
                    match known.iter_mut().find(|each| each.rank == other) {
                        Some(neighbour) => neighbour.add(wire),
                        None => known.push(Neighbour::new(other, wire, now)),
                    }
                    end.set_nonblocking(true).unwrap();
                    end
                });
                cables.push(Cable { ranks, nic, ends, is_cut: false });
            }
        }
        let inboxes = (0..world).map(|rank| Inbox::new(rank, world, Arc::default())).collect();
        Self { watches: watches.into_iter().map(Some).collect(), inboxes, cables, now }
    }

    /// Cuts these cables and mends the rest.
    fn cut(&mut self, is_cut: impl Fn(&Cable) -> bool) {
        for cable in &mut self.cables {
            cable.is_cut = is_cut(cable);
        }
    }

    fn run_for(&mut self, time: Duration) {
        let end = self.now + time;
        while self.now < end {
            self.now += TIMEOUT / 20;
            for (watch, inbox) in self.watches.iter_mut().zip(&self.inboxes) {
                for watch in watch.iter_mut() {
                    watch.take_turn(inbox, self.now);
                }
                self.cables.iter().filter(|cable| !cable.is_cut).for_each(Cable::carry);
            }
        }
    }

    fn known_to(&self, rank: usize) -> Vec<(usize, FailureKind)> {
        let failures = self.inboxes[rank].health.failures();
        failures.iter().map(|failure| (failure.rank, failure.kind)).collect()
    }

    fn is_well(&self) -> bool {
        (0..self.inboxes.len()).all(|rank| self.known_to(rank).is_empty())
    }
}

#[test]
fn each_side_of_a_split_learns_of_the_whole_other_side() {
    for group in [1, 2, 6] {
        let mut job = Job::new(12, 1);
        job.cut(|cable| (cable.ranks[0] < group) != (cable.ranks[1] < group));
        job.run_for(TIMEOUT * 5 / 4);
        for rank in 0..12 {
            let others = if rank < group { group..12 } else { 0..group };
            let others = Vec::from_iter(others.map(|other| (other, FailureKind::Silent)));
            assert_eq!(job.known_to(rank), others, "rank {rank}, with {group} cut off");
        }
    }
}

#[test]
fn a_broken_link_expels_nobody_and_counts_again_once_it_is_mended() {
    let mut job = Job::new(3, 1);
    for broken in [[0, 1], [3, 3], [0, 2]] {
        job.cut(|cable| cable.ranks == broken);
        job.run_for(2 * TIMEOUT);
        assert!(job.is_well(), "{broken:?}");
    }
    job.cut(|cable| cable.ranks[0] == 0);
    job.run_for(2 * TIMEOUT);
    assert!([1, 2].iter().all(|&rank| job.known_to(rank) == [(0, FailureKind::Silent)]));
}

#[test]
fn a_lost_nic_is_no_failure_even_when_its_connections_end_and_a_death_is_still_one() {
    for connections_end in [false, true] {
        let mut job = Job::new(3, 2);
        job.cut(|cable| cable.nic == 0);
        job.run_for(2 * TIMEOUT);
        job.cables.retain(|cable| !(cable.is_cut && connections_end));
        job.run_for(2 * TIMEOUT);
        assert!(job.is_well());
        job.watches[2] = None;
        job.run_for(TIMEOUT / 2);
        assert!([0, 1].iter().all(|&rank| job.known_to(rank) == [(2, FailureKind::Died)]));
    }
}

#[test]
fn a_rank_that_says_goodbye_has_not_died_even_if_a_request_to_it_failed() {
    let mut job = Job::new(2, 1);
    job.inboxes[0].health.record_failure(Failure::of(1, FailureKind::Unreachable, ""));
    let goodbye = News::Failure(Failure::of(1, FailureKind::Left, ""));
    job.watches[1].take().unwrap().flood(1, goodbye);
    job.run_for(TIMEOUT / 2);
    assert_eq!(job.known_to(0), [(1, FailureKind::Unreachable)]);
}

fn tcp_pair() -> [Socket; 2] {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let caller = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    [caller.into(), listener.accept().unwrap().0.into()]
}

#[test]
fn a_silent_rank_whose_host_answers_is_given_up_only_at_the_longer_limit() {
    let [ours, _never_read] = tcp_pair();
    let start = Instant::now();
    let inbox = Inbox::new(0, 2, Arc::default());
    let mut watch = watch(vec![(1, Wire::new(ours).unwrap())], 2, start);
    for second in 0..=FROZEN.as_secs() {
        assert!(inbox.health.gone(1).is_none(), "after {second} s");
        watch.take_turn(&inbox, start + Duration::from_secs(second));
    }
    assert_eq!(inbox.health.gone(1).unwrap().kind, FailureKind::Silent);
}

#[test]
fn a_reset_is_a_death_unless_it_follows_an_outage() {
    for (idle_ms, kind) in [(0, FailureKind::Died), (1200, FailureKind::Silent)] {
        let [ours, theirs] = tcp_pair();
        let now = Instant::now();
        let inbox = Inbox::new(0, 2, Arc::default());
        let mut watch = watch(vec![(1, Wire::new(ours).unwrap())], 2, now);
        watch.limits.cut_off = Duration::from_secs(if idle_ms == 0 { 60 } else { 2 });
        std::thread::sleep(Duration::from_millis(idle_ms));
        theirs.set_linger(Some(Duration::ZERO)).unwrap();
        drop(theirs);
        while inbox.health.gone(1).is_none() {
            watch.take_turn(&inbox, now);
        }
        assert_eq!(inbox.health.gone(1).unwrap().kind, kind);
    }
}
