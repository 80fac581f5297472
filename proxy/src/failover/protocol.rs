//! One rank's side of the failover protocol.
//!
//! It finds new paths for its own rank's lanes. For the peers' lanes, it closes and replaces this
//! rank's end of their connections. It never waits for a transport to be stepped.

use super::message::{Body, DownPorts, LaneKey, Message, Notice, Path};
use super::paths::{Nics, ProbeHistory, candidates};
use crate::error::Status;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// How often a probe or a `Move` is repeated.
const RESEND_INTERVAL: Duration = Duration::from_millis(20);
/// How long a lane waits for its first choice, once another path has answered.
const FIRST_CHOICE_WAIT: Duration = Duration::from_millis(40);
/// A path that has echoed, but does not answer a `Move` within this time, is given up. The limit
/// doubles with each try, or else a busy peer would always be answering the previous offer.
const MOVE_LIMIT: Duration = Duration::from_secs(1);
/// A search whose peer is known to be alive lasts up to this many times the search timeout.
const MAX_SEARCH_TIMEOUTS: u32 = 4;
/// How often a lane on a detour probes its home path.
const HOME_PROBE_INTERVAL: Duration = Duration::from_millis(125);
/// The least and the greatest time for which a lane's home path must work before the lane returns.
/// The time doubles whenever the path flaps, as one does that carries probes but no data.
const HOLD_DOWN: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(256));
/// A home path flaps if the lane times out there this soon after it has returned.
const FLAP_WINDOW: Duration = Duration::from_secs(60);

/// What the protocol needs of its rank's NICs and lanes.
pub trait Network {
    /// One end of a connection.
    type Connection: Clone;
    /// The address of one end of a connection.
    type Endpoint: Clone;

    /// Sends a datagram, which may be lost.
    fn send(&mut self, peer: usize, path: Path, message: Message<Self::Endpoint>);
    /// Creates one end of a connection on `nic`, which can have `depth` requests outstanding.
    fn open(&mut self, nic: u8, depth: u32) -> Option<(Self::Connection, Self::Endpoint)>;
    /// Connects it to the other end, and returns whether that worked.
    fn connect(&mut self, connection: &Self::Connection, to: Self::Endpoint) -> bool;
    /// Closes one end. Returns whether it is certain that nothing which arrives there takes effect
    /// from now on.
    fn close(&mut self, connection: &Self::Connection) -> bool;
    /// Delivers a notice to one of this rank's lanes.
    fn notify(&mut self, lane: LaneKey, notice: Notice<Self::Connection>);
    /// Whether the peer is known to have left or died, so that no path is worth looking for.
    fn is_gone(&self, _peer: usize) -> bool {
        false
    }
}

/// Describes a connected lane to the protocol.
///
/// A lane's first connection also carries the requests of its twin. Each later connection carries
/// the requests of one lane only.
pub struct LaneRegistration<Connection> {
    pub lane: LaneKey,
    pub peer: usize,
    /// The peer's lane to this rank.
    pub twin: LaneKey,
    /// The number of NICs on which the peer receives datagrams, or zero if the lane cannot move.
    pub peer_nics: u8,
    pub home: Path,
    pub depth: u32,
    pub connection: Connection,
}

/// The limits of one lane's search for a new connection.
#[derive(Clone, Copy)]
struct Search {
    deadline: Duration,
    /// The time up to which echoes can extend `deadline`.
    latest_deadline: Duration,
    move_limit: Duration,
    /// The path to try last.
    avoided: Option<Path>,
}

/// What the protocol is doing for one lane.
enum Stage<N: Network> {
    /// Nothing.
    Settled,
    /// The lane is on a detour, and its home path is being probed.
    Away,
    /// The lane has been told that its home path works, and is completing what it has posted.
    Returning,
    /// The candidate paths are being probed.
    Probing { search: Search, since: Duration, first_echo: Option<Duration> },
    /// A `Move` has been sent to the peer, most recently at `asked`.
    Asking { search: Search, since: Duration, asked: Duration, offer: OfferedConnection<N> },
}

/// This rank's end of a new connection, which the peer has yet to accept.
struct OfferedConnection<N: Network> {
    path: Path,
    connection: N::Connection,
    endpoint: N::Endpoint,
}

/// The protocol's state for one lane.
struct LaneRecord<N: Network> {
    /// Its `connection` is kept up to date.
    registration: LaneRegistration<N::Connection>,
    path: Path,
    epoch: u32,
    /// When the lane last moved.
    moved: Duration,
    /// The latest epoch that was offered to the peer.
    offered: u32,
    hold_down: Duration,
    stage: Stage<N>,
    /// This rank's end of the connection that carries the twin's requests.
    inbound: Inbound<N>,
}

/// The receiving end of a connection that carries a peer's requests.
struct Inbound<N: Network> {
    connection: N::Connection,
    epoch: u32,
    /// The endpoint that was sent in `Moved`, kept in case the peer asks again.
    endpoint: Option<N::Endpoint>,
}

/// The failover state of all of one rank's lanes. Its caller supplies the time.
pub struct FailoverProtocol<N: Network> {
    pub network: N,
    lanes: BTreeMap<LaneKey, LaneRecord<N>>,
    /// The lanes that may not be `Settled`.
    unsettled: BTreeSet<LaneKey>,
    paths: ProbeHistory,
    nics: Nics,
    /// For each peer, the NICs that it last reported as down.
    down: BTreeMap<usize, DownPorts>,
    search_timeout: Duration,
}

impl<N: Network> FailoverProtocol<N> {
    /// A lane whose probes get no echo within `search_timeout` is told that it has no path.
    pub fn new(network: N, nics: u8, search_timeout: Duration) -> Self {
        Self {
            network,
            lanes: BTreeMap::new(),
            unsettled: BTreeSet::new(),
            paths: ProbeHistory::default(),
            nics: Nics { count: nics, down: DownPorts::default() },
            down: BTreeMap::new(),
            search_timeout,
        }
    }

    pub fn register(&mut self, registration: LaneRegistration<N::Connection>) {
        let record = LaneRecord {
            path: registration.home,
            epoch: 0,
            moved: Duration::ZERO,
            offered: 0,
            hold_down: HOLD_DOWN.0,
            stage: Stage::Settled,
            inbound: Inbound {
                connection: registration.connection.clone(),
                epoch: 0,
                endpoint: None,
            },
            registration,
        };
        self.lanes.insert(record.registration.lane, record);
    }

    /// Drops a lane's connections. A `Move` from its twin is refused from now on.
    pub fn forget(&mut self, lane: LaneKey) {
        self.lanes.remove(&lane);
    }

    /// Whether `tick` has anything to do.
    pub fn is_busy(&self) -> bool {
        !self.unsettled.is_empty()
    }

    /// Starts to search for a new connection, for a lane that has stopped its old one.
    pub fn move_lane(&mut self, lane: LaneKey, avoid_path: bool, now: Duration) {
        let Some(record) = self.lanes.get_mut(&lane) else {
            return self.network.notify(lane, Notice::NoPath);
        };
        if avoid_path && record.path == record.registration.home {
            let is_flapping = record.epoch > 0 && now < record.moved + FLAP_WINDOW;
            record.hold_down =
                if is_flapping { (record.hold_down * 2).min(HOLD_DOWN.1) } else { HOLD_DOWN.0 };
        }
        let latest_deadline = now + MAX_SEARCH_TIMEOUTS * self.search_timeout;
        let deadline = if matches!(record.stage, Stage::Returning) {
            latest_deadline
        } else {
            now + self.search_timeout
        };
        let search = Search {
            deadline,
            latest_deadline,
            move_limit: MOVE_LIMIT,
            avoided: avoid_path.then_some(record.path),
        };
        record.stage = Stage::Probing { search, since: now, first_echo: None };
        self.unsettled.insert(lane);
    }

    pub fn port_is_up(&mut self, nic: u8) {
        self.nics.down.set(nic, false);
    }

    /// Makes the lanes on that NIC move. A lane that cannot move is left to its NIC's retries,
    /// which may outlast the outage.
    pub fn port_is_down(&mut self, nic: u8, status: &Status) {
        self.nics.down.set(nic, true);
        self.break_lanes(status, |record| record.path.local == nic);
    }

    /// Notifies the lanes for whose connections `lost` is true. With `is_fatal`, they do not try
    /// another.
    pub fn lose(&mut self, lost: impl Fn(&N::Connection) -> bool, status: &Status, is_fatal: bool) {
        for (&lane, record) in
            self.lanes.iter().filter(|lane| lost(&lane.1.registration.connection))
        {
            let epoch = record.epoch;
            let status = status.clone();
            let notice = match is_fatal {
                true => Notice::Fatal { epoch, status },
                false => Notice::Broken { epoch, status },
            };
            self.network.notify(lane, notice);
        }
    }

    fn break_lanes(&mut self, status: &Status, is_hit: impl Fn(&LaneRecord<N>) -> bool) {
        for (&lane, record) in &self.lanes {
            if record.registration.peer_nics > 0 && is_hit(record) {
                let epoch = record.epoch;
                let status = status.clone();
                self.network.notify(lane, Notice::Broken { epoch, status });
            }
        }
    }

    /// Handles a datagram that came from `peer` by `path`.
    pub fn receive(
        &mut self,
        peer: usize,
        path: Path,
        Message { down, body }: Message<N::Endpoint>,
        now: Duration,
    ) {
        if let Some(newly_down) = self.down.entry(peer).or_default().update(down) {
            self.break_lanes(&Status::Local("the peer's port is down".into()), |record| {
                record.registration.peer == peer && newly_down.has(record.path.remote)
            });
        }
        let answer = match body {
            Body::Probe { sent } => Some(Body::Echo { sent }),
            Body::Move { lane, twin, epoch, endpoint } => {
                self.replace_inbound(peer, path, lane, twin, epoch, endpoint)
            }
            Body::Echo { sent } => return self.paths.echoed((peer, path), sent),
            Body::Moved { lane, epoch, endpoint } => {
                return self.finish_move(peer, lane, epoch, endpoint, now);
            }
            Body::Refused { lane } => {
                let record =
                    self.lanes.get_mut(&lane).filter(|lane| lane.registration.peer == peer);
                if let Some(LaneRecord { stage: stage @ Stage::Asking { .. }, .. }) = record {
                    *stage = Stage::Settled;
                    self.network.notify(lane, Notice::NoPath);
                }
                return;
            }
        };
        if let Some(body) = answer {
            self.network.send(peer, path, Message { down: self.nics.down, body });
        }
    }

    /// Handles a `Move`: replaces the connection that carries the requests of the peer's lane
    /// `theirs`. Returns the answer. If there is none, the sender asks again or tries another path.
    fn replace_inbound(
        &mut self,
        peer: usize,
        path: Path,
        theirs: LaneKey,
        ours: LaneKey,
        epoch: u32,
        remote: N::Endpoint,
    ) -> Option<Body<N::Endpoint>> {
        let is_twin = |record: &&mut LaneRecord<N>| {
            (record.registration.peer, record.registration.twin) == (peer, theirs)
        };
        let Some(record) = self.lanes.get_mut(&ours).filter(is_twin) else {
            return Some(Body::Refused { lane: theirs });
        };
        if epoch > record.inbound.epoch {
            if record.inbound.epoch == 0 {
                let status = Status::Local("the peer has lost the connection".into());
                self.network.notify(ours, Notice::Broken { epoch: 0, status });
            }
            if !self.network.close(&record.inbound.connection) {
                return None;
            }
            let (connection, endpoint) = self.network.open(path.local, 1)?;
            if !self.network.connect(&connection, remote) {
                return None;
            }
            record.inbound = Inbound { connection, epoch, endpoint: Some(endpoint) };
        }
        let endpoint = record.inbound.endpoint.clone().filter(|_| epoch == record.inbound.epoch)?;
        Some(Body::Moved { lane: theirs, epoch, endpoint })
    }

    /// Handles a `Moved`: connects the offered end, and hands it to the lane.
    fn finish_move(
        &mut self,
        peer: usize,
        lane: LaneKey,
        epoch: u32,
        remote: N::Endpoint,
        now: Duration,
    ) {
        let Some(record) = self.lanes.get_mut(&lane) else { return };
        let Stage::Asking { offer, .. } = &record.stage else { return };
        if (record.registration.peer, record.offered) == (peer, epoch)
            && self.network.connect(&offer.connection, remote)
        {
            let connection = offer.connection.clone();
            record.path = offer.path;
            record.epoch = epoch;
            record.moved = now;
            record.registration.connection = connection.clone();
            let is_home = record.path == record.registration.home;
            record.stage = if is_home { Stage::Settled } else { Stage::Away };
            self.network.notify(lane, Notice::Connected { epoch, connection });
        }
    }

    /// Sends the probes and offers that are due. While `is_busy`, call it every few milliseconds.
    pub fn tick(&mut self, now: Duration) {
        let mut unsettled = std::mem::take(&mut self.unsettled);
        unsettled.retain(|&lane| self.tick_lane(lane, now));
        self.unsettled = unsettled;
    }

    /// Advances one lane's search or return. Returns whether the lane is still unsettled.
    fn tick_lane(&mut self, lane: LaneKey, now: Duration) -> bool {
        let Self { network, paths, nics, search_timeout, .. } = self;
        let Some(record) = self.lanes.get_mut(&lane) else { return false };
        let LaneRegistration { peer, twin, peer_nics, home, depth, .. } = record.registration;
        let down = self.down.get(&peer).copied().unwrap_or_default();
        let theirs = Nics { count: peer_nics, down };
        if nics.is_down(home.local) || theirs.is_down(home.remote) {
            // A port that is down explains any timeout, so the path does not count as flapping.
            record.hold_down = HOLD_DOWN.0;
        }
        let is_gone = network.is_gone(peer);
        let message = |body| Message { down: nics.down, body };
        let mut probe = |path: Path, interval| {
            if !nics.is_down(path.local) && paths.claim_probe((peer, path), now, interval) {
                network.send(peer, path, message(Body::Probe { sent: now }));
            }
        };
        match &mut record.stage {
            Stage::Settled | Stage::Returning => return false,
            Stage::Away => {
                probe(home, HOME_PROBE_INTERVAL);
                if paths.worked((peer, home), record.moved) >= Some(record.hold_down) {
                    record.stage = Stage::Returning;
                    network.notify(lane, Notice::HomeIsBack { epoch: record.epoch });
                }
            }
            Stage::Probing { search, .. } | Stage::Asking { search, .. }
                if now >= search.deadline || is_gone =>
            {
                record.stage = Stage::Settled;
                network.notify(lane, Notice::NoPath);
            }
            &mut Stage::Probing { ref mut search, since, ref mut first_echo } => {
                let choices = candidates(home, *nics, theirs, search.avoided);
                for &path in &choices {
                    probe(path, RESEND_INTERVAL);
                }
                let works = |&path: &Path| paths.worked((peer, path), since).is_some();
                let Some(best) = choices.iter().position(works) else { return true };
                // The peer has answered, so it is alive, and the search gets more time.
                let extended =
                    (now + search.move_limit + *search_timeout).min(search.latest_deadline);
                search.deadline = search.deadline.max(extended);
                // Offer the first choice at once, and another path only after waiting for a better
                // one.
                if (best == 0 || now >= *first_echo.get_or_insert(now) + FIRST_CHOICE_WAIT)
                    && let Some((connection, endpoint)) = network.open(choices[best].local, depth)
                {
                    record.offered += 1;
                    let offer = OfferedConnection { path: choices[best], connection, endpoint };
                    record.stage =
                        Stage::Asking { search: *search, since: now, asked: Duration::ZERO, offer };
                    return self.tick_lane(lane, now);
                }
            }
            Stage::Asking { search, since, offer, .. }
                if now >= *since + search.move_limit || nics.is_down(offer.path.local) =>
            {
                // The offer has gone unanswered. Probe again, with this path as the last choice.
                let move_limit = (2 * search.move_limit).min(search.latest_deadline);
                let search = Search { move_limit, avoided: Some(offer.path), ..*search };
                record.stage = Stage::Probing { search, since: now, first_echo: None };
            }
            Stage::Asking { asked, offer, .. } => {
                if now >= *asked + RESEND_INTERVAL {
                    *asked = now;
                    let epoch = record.offered;
                    let endpoint = offer.endpoint.clone();
                    let body = Body::Move { lane, twin, epoch, endpoint };
                    network.send(peer, offer.path, message(body));
                }
            }
        }
        true
    }
}
