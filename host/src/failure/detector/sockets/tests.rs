//! Whole jobs of failure detectors on one thread, with a clock of their own and cables that can be cut.

use super::*;
use crate::failure::handler::initial_neighbours;
use gin_proxy::tcp::{Connector, Listener};
use gin_proxy::{Failure, FailureKind};
use socket2::{Domain, Socket, Type};
use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, Shutdown};

const TIMEOUT: Duration = Duration::from_secs(10);
const FROZEN: Duration = Duration::from_secs(60);

fn handler(rank: usize, world: usize) -> Arc<FailureHandler> {
    Arc::new(FailureHandler::new(rank, world, Arc::default()))
}

pub fn links(
    handler: &Arc<FailureHandler>,
    world: usize,
    sockets: Vec<(usize, MessageSocket)>,
    now: Instant,
) -> SocketLinks {
    let limits = SilenceLimits { cut_off: TIMEOUT, frozen: FROZEN };
    let hosts = vec!["host".into(); world];
    SocketLinks::new(handler, hosts, sockets, Dialer::default(), Fence::default(), limits, now)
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
            let read = from.read_to_end(&mut bytes);
            let _ = to.write_all(&bytes);
            if !read.is_err_and(|why| why.kind() == ErrorKind::WouldBlock) {
                let _ = to.shutdown(Shutdown::Write);
            }
        }
    }
}

/// Every rank's detector and handler, and the cables between them.
struct Job {
    /// `None` for a rank whose process has ended.
    links: Vec<Option<SocketLinks>>,
    handlers: Vec<Arc<FailureHandler>>,
    cables: Vec<Cable>,
    now: Instant,
}

impl Job {
    fn new(world: usize, nics: usize) -> Self {
        let now = Instant::now();
        let handlers = Vec::from_iter((0..world).map(|rank| handler(rank, world)));
        let links = handlers.iter().map(|handler| Some(links(handler, world, Vec::new(), now)));
        let mut job = Self { links: links.collect(), handlers, cables: Vec::new(), now };
        for a in 0..world {
            for b in initial_neighbours(a, world).into_iter().filter(|&b| a < b) {
                for nic in 0..nics {
                    let ends = [job.plug(a, b), job.plug(b, a)];
                    job.cables.push(Cable { ranks: [a, b], nic, ends, is_cut: false });
                }
            }
        }
        job
    }

    /// Gives `rank` a connection to `peer`, and returns the cable's end of it.
    fn plug(&mut self, rank: usize, peer: usize) -> Socket {
        let (ours, end) = Socket::pair(Domain::UNIX, Type::STREAM, None).unwrap();
        let socket = MessageSocket::new(ours).unwrap();
        let mesh = &mut self.links[rank].as_mut().unwrap().mesh;
        match mesh.neighbour(peer) {
            Some(neighbour) => neighbour.add(socket),
            None => mesh.neighbours.push(Neighbour::new(peer, socket, self.now)),
        }
        end.set_nonblocking(true).unwrap();
        end
    }

    /// Cuts these cables and mends the rest.
    fn cut(&mut self, is_cut: impl Fn(&Cable) -> bool) {
        for cable in &mut self.cables {
            cable.is_cut = is_cut(cable);
        }
    }

    fn leave(&mut self, rank: usize) {
        self.links[rank].take().unwrap().broadcast(&self.handlers[rank].goodbye());
    }

    fn run_for(&mut self, time: Duration) {
        let end = self.now + time;
        while self.now < end {
            self.now += TIMEOUT / 20;
            for links in &mut self.links {
                if let Some(links) = links {
                    links.progress(self.now);
                }
                for cable in self.cables.iter().filter(|cable| !cable.is_cut) {
                    cable.carry();
                }
            }
        }
    }

    fn known_to(&self, rank: usize) -> Vec<(usize, FailureKind)> {
        let failures = self.handlers[rank].health().failures();
        failures.iter().map(|failure| (failure.rank, failure.kind)).collect()
    }

    fn is_well(&self) -> bool {
        (0..self.handlers.len()).all(|rank| self.known_to(rank).is_empty())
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
        job.links[2] = None;
        job.run_for(TIMEOUT / 2);
        assert!([0, 1].iter().all(|&rank| job.known_to(rank) == [(2, FailureKind::Died)]));
    }
}

#[test]
fn a_rank_that_says_goodbye_has_not_died_even_if_a_request_to_it_failed() {
    let mut job = Job::new(2, 1);
    job.handlers[0].health().record_failure(Failure::of(1, FailureKind::Unreachable, ""));
    job.leave(1);
    job.run_for(TIMEOUT / 2);
    assert_eq!(job.known_to(0), [(1, FailureKind::Unreachable)]);
}

fn listener() -> Listener {
    Listener::bind(Ipv4Addr::LOCALHOST.into(), Vec::new()).unwrap()
}

/// Of 12 ranks, 1 to 4 have left. Rank 0 then dials rank 5, which is not its neighbour, at `target`.
fn job_in_which_rank_0_dials(target: &Listener) -> Job {
    let mut job = Job::new(12, 1);
    let dialer = &mut job.links[0].as_mut().unwrap().mesh.dialer;
    dialer.keep_listening(Connector::new(listener(), 0), vec![Some(target.address()); 12]);
    for rank in 1..=4 {
        job.leave(rank);
    }
    job
}

impl Job {
    /// What each rank that is still there knows of `rank`.
    fn verdicts_on(&self, rank: usize) -> Vec<Option<FailureKind>> {
        let others = (0..self.links.len()).filter(|&it| it != rank && self.links[it].is_some());
        others.map(|other| Some(self.handlers[other].health().gone(rank)?.kind)).collect()
    }
}

#[test]
fn a_dial_that_is_never_answered_expels_no_rank_that_others_hear() {
    let never_accepts = listener();
    let mut job = job_in_which_rank_0_dials(&never_accepts);
    job.run_for(FROZEN + 2 * TIMEOUT);
    assert_eq!(job.verdicts_on(5), [None; 7]);
    // Once the others do not hear it either, it is declared failed.
    job.cut(|cable| cable.ranks.contains(&5));
    job.run_for(2 * TIMEOUT);
    assert_eq!(job.verdicts_on(5), [Some(FailureKind::Silent); 7]);
}

/// A firewall may refuse one host's connections while the rank is alive and well.
#[test]
fn a_refused_dial_expels_a_rank_only_once_no_other_link_leads_to_it() {
    let closed = listener();
    let mut job = job_in_which_rank_0_dials(&closed);
    drop(closed);
    job.run_for(2 * TIMEOUT);
    assert_eq!(job.verdicts_on(5), [None; 7]);
    // Its other neighbours leave, and its own goodbye reaches nobody.
    for rank in [6, 7, 8, 9] {
        job.leave(rank);
    }
    job.links[5] = None;
    job.run_for(TIMEOUT);
    assert_eq!(job.verdicts_on(5), [Some(FailureKind::Left); 3]);
}

fn tcp_pair() -> [Socket; 2] {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let caller = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    [caller.into(), listener.accept().unwrap().0.into()]
}

#[test]
fn a_silent_rank_whose_host_answers_is_declared_failed_only_at_the_longer_limit() {
    let [ours, _never_read] = tcp_pair();
    let start = Instant::now();
    let handler = handler(0, 2);
    let mut links = links(&handler, 2, vec![(1, MessageSocket::new(ours).unwrap())], start);
    for second in 0..=FROZEN.as_secs() {
        assert!(handler.health().gone(1).is_none(), "after {second} s");
        links.progress(start + Duration::from_secs(second));
    }
    assert_eq!(handler.health().gone(1).unwrap().kind, FailureKind::Silent);
}

#[test]
fn a_reset_is_a_death_unless_it_follows_an_outage() {
    for (idle_ms, kind) in [(0, FailureKind::Died), (1200, FailureKind::Silent)] {
        let [ours, theirs] = tcp_pair();
        let now = Instant::now();
        let handler = handler(0, 2);
        let mut links = links(&handler, 2, vec![(1, MessageSocket::new(ours).unwrap())], now);
        links.limits.cut_off = Duration::from_secs(if idle_ms == 0 { 60 } else { 2 });
        std::thread::sleep(Duration::from_millis(idle_ms));
        theirs.set_linger(Some(Duration::ZERO)).unwrap();
        drop(theirs);
        while handler.health().gone(1).is_none() {
            links.progress(now);
        }
        assert_eq!(handler.health().gone(1).unwrap().kind, kind);
    }
}
