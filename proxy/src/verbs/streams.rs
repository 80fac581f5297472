//! The staging agent's streams over verbs, through rings in registered host memory.
//!
//! A sender writes bytes into its peer's ring and then, on the same queue pair, adds their number to a
//! count. The receiver adds what it has taken to another, which is the sender's credit. A count is an
//! atomic, since under adaptive routing a later write can overtake the bytes.
//!
//! The requests go through lanes like any others, and so fail over. Repeating a write does no harm,
//! since the outgoing ring always holds what the peer's should.

use super::failover_thread::FailoverThread;
use super::nic::Nic;
use super::region::{Key, Region, RegisteredMemory};
use super::transport::VerbsTransport;
use crate::error::{Route, SetupError};
use crate::memory::Allocation;
use crate::staging::{StreamError, Streams};
use crate::transport::{
    Completion, LaneId, POLL_BATCH, Place, RequestId, SIGNAL_SLOT, Transport, Usage, Work, encode,
};
use serde::{Deserialize, Serialize};
use std::io::{self, IoSlice, IoSliceMut};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// The rings of one direction share this, within the bounds for each.
const ALL_RINGS: u64 = 1 << 20;
const RING_BOUNDS: (u64, u64) = (16 << 10, 256 << 10);
/// Chains that a queue pair can have outstanding. Each is at most data and a count.
const CHAINS: u32 = 16;
/// The slot of the one region, which holds the counts and rings. Only in this one does a failover
/// find out which additions took effect.
const RINGS: u32 = SIGNAL_SLOT;
/// A peer's two counts, at these offsets. All peers' lie together, to be polled in few cache lines.
const SENT: u64 = 0;
const TAKEN: u64 = 8;
const COUNTS: u64 = 16;

/// Where a peer writes, as offsets.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct ReceiveRing {
    counts: u64,
    ring: u64,
    ring_bytes: u64,
}

struct Stream {
    lane: LaneId,
    /// The address that this end's offsets count from.
    base: u64,
    local: ReceiveRing,
    remote: ReceiveRing,
    /// Where bytes wait for the NIC, each at the offset that it will have in the peer's ring.
    outgoing: u64,
    sent: u64,
    taken: u64,
    /// The `taken` that the peer has been told.
    credited: u64,
    /// Counts of chains.
    posted: u32,
    completed: u32,
    broken: Option<StreamError>,
    closed: bool,
}

pub struct VerbsStreams {
    /// By peer.
    streams: Vec<Option<Stream>>,
    lanes: VerbsTransport,
    memory: Arc<RegisteredMemory>,
    completions: Vec<Completion>,
}

impl VerbsStreams {
    /// `channel` is the context whose NIC the streams share, and that NIC. Streams that carry no
    /// data get the smallest rings.
    pub(super) fn new(
        failover_thread: &Arc<FailoverThread>,
        nics: &[Arc<Nic>],
        channel: (usize, &Arc<Nic>),
        peers: &[bool],
        carries_data: bool,
    ) -> Result<Self, SetupError> {
        let count = peers.iter().filter(|&&wanted| wanted).count().max(1) as u64;
        let share = if carries_data { ALL_RINGS / count.next_power_of_two() } else { 0 };
        let ring_bytes = share.clamp(RING_BOUNDS.0, RING_BOUNDS.1);
        let rings = (count * COUNTS).next_multiple_of(4096);
        let memory = Arc::new(Allocation::private(rings + 2 * count * ring_bytes, None)?);
        let memory = RegisteredMemory::new(nics, &memory, Usage::Signals, None)
            .map_err(SetupError::during("making the staging rings"))?;
        let lanes = VerbsTransport::new(
            failover_thread,
            &[channel],
            &[peers, &[false]].concat(),
            2 * CHAINS,
        )?;
        let mut streams = Vec::from_iter(peers.iter().map(|_| None));
        for (position, peer) in (0..).zip((0..peers.len()).filter(|&peer| peers[peer])) {
            let ring = rings + 2 * position * ring_bytes;
            let local = ReceiveRing { counts: position * COUNTS, ring, ring_bytes };
            streams[peer] = Some(Stream {
                lane: lane_to(peer),
                base: memory.address(),
                local,
                remote: local,
                outgoing: ring + ring_bytes,
                sent: 0,
                taken: 0,
                credited: 0,
                posted: 0,
                completed: 0,
                broken: None,
                closed: false,
            });
        }
        let completions = Vec::with_capacity(POLL_BATCH);
        Ok(Self { streams, lanes, memory: Arc::new(memory), completions })
    }

    pub(super) fn addresses(&self) -> Result<Vec<Vec<u8>>, SetupError> {
        let address = |(peer, stream): (usize, &Option<Stream>)| match stream {
            Some(stream) => {
                encode(&(stream.local, self.memory.key(), self.lanes.address_for(peer)?))
            }
            None => Ok(Vec::new()),
        };
        self.streams.iter().enumerate().map(address).collect()
    }

    pub(super) fn connect(&mut self, addresses: &[Vec<u8>]) -> Result<(), SetupError> {
        let mut ranks = Vec::new();
        let mut lanes = Vec::new();
        for (peer, (stream, address)) in self.streams.iter_mut().zip(addresses).enumerate() {
            let mut key = Key::default();
            let mut lane = Vec::new();
            if let Some(stream) = stream {
                (stream.remote, key, lane) = postcard::from_bytes(address).map_err(
                    SetupError::during(format_args!("connecting to rank {peer} for staging")),
                )?;
                let most = stream.local.ring_bytes;
                stream.local.ring_bytes = stream.remote.ring_bytes.clamp(RING_BOUNDS.0, most);
            }
            ranks.push(key);
            lanes.push(lane);
        }
        let region = Region { local: Some(self.memory.clone()), ranks };
        self.lanes.set_region(RINGS, Some(Arc::new(region)));
        self.lanes.connect(&lanes).map_err(SetupError::during("setting up staging"))
    }

    pub fn route_to(&self, peer: usize) -> Route {
        self.lanes.route(self.lanes.device(lane_to(peer)), lane_to(peer))
    }

    fn collect_completions(&mut self) {
        self.lanes.serve();
        self.lanes.poll(&mut self.completions);
        for Completion { id, failure } in self.completions.drain(..) {
            let Some(Some(stream)) = self.streams.get_mut((id.0 >> 32) as usize) else { continue };
            stream.completed = id.0 as u32;
            if let Some((status, vendor_error)) = failure.map(|failure| *failure) {
                stream.broken.get_or_insert(StreamError { status, vendor_error });
            }
        }
    }
}

fn lane_to(peer: usize) -> LaneId {
    LaneId { channel: 0, peer: peer as u32 }
}

impl Stream {
    /// How far one of the peer's counts is past `from`. A value that cannot be, as one that the NIC
    /// is half-way through writing, is no news.
    fn advance_of(&self, count: u64, from: u64, most: u64) -> u64 {
        // SAFETY: an aligned word of the registered memory, which outlives the stream.
        let word = unsafe { AtomicU64::from_ptr((self.base + self.local.counts + count) as _) };
        // Partner: the NIC's atomic, which follows the bytes that it counts.
        let advance_of = word.load(Ordering::Acquire).wrapping_sub(from);
        if advance_of <= most { advance_of } else { 0 }
    }

    fn arrived(&self) -> u64 {
        self.advance_of(SENT, self.taken, self.local.ring_bytes)
    }

    fn room(&self) -> u64 {
        let ring = self.local.ring_bytes;
        self.advance_of(TAKEN, self.sent.wrapping_sub(ring), ring)
    }

    fn can_post(&self) -> bool {
        self.posted.wrapping_sub(self.completed) < CHAINS && self.broken.is_none()
    }

    fn return_credit(&mut self, lanes: &mut VerbsTransport) {
        if self.taken - self.credited >= self.local.ring_bytes / 4 && self.can_post() {
            let amount = self.taken - std::mem::replace(&mut self.credited, self.taken);
            self.post(lanes, (0, 0), (TAKEN, amount));
        }
    }

    /// Writes `len` bytes at `at` in the ring, if there are any, and then adds to one of the counts.
    fn post(
        &mut self,
        lanes: &mut VerbsTransport,
        (at, len): (u64, u64),
        (count, amount): (u64, u64),
    ) {
        // An id has the peer, and how many chains are complete once that request is.
        let id = |chains: u32| RequestId(u64::from(self.lane.peer) << 32 | u64::from(chains));
        let place = |start: u64, at| Place { slot: RINGS, offset: start.wrapping_add(at) };
        if len > 0 {
            let from = place(self.outgoing, at);
            let to = place(self.remote.ring, at);
            lanes.push(self.lane, id(self.posted), Work::Write { from, to, len: len as u32 });
        }
        self.posted = self.posted.wrapping_add(1);
        let to = place(self.remote.counts, count);
        lanes.push(self.lane, id(self.posted), Work::Add { to, amount, after_reads: false });
        lanes.submit();
    }
}

impl Streams for VerbsStreams {
    fn reaches(&self, peer: usize) -> bool {
        self.streams.get(peer).is_some_and(Option::is_some)
    }

    fn readable(&mut self, peers: &mut Vec<usize>) {
        self.collect_completions();
        for (peer, stream) in self.streams.iter_mut().enumerate() {
            let Some(stream) = stream.as_mut().filter(|stream| !stream.closed) else { continue };
            stream.return_credit(&mut self.lanes);
            if stream.arrived() > 0 || stream.broken.is_some() {
                peers.push(peer);
            }
        }
    }

    fn read(&mut self, peer: usize, to: &mut [IoSliceMut]) -> Result<usize, StreamError> {
        let Some(stream) = &mut self.streams[peer] else { return Ok(0) };
        let at = stream.taken % stream.local.ring_bytes;
        let arrived = stream.arrived();
        if arrived == 0 {
            return stream.broken.clone().map_or(Ok(0), Err);
        }
        let len = arrived.min(stream.local.ring_bytes - at) as usize;
        // SAFETY: bytes of the ring that have arrived, and that the peer has no credit to overwrite.
        let mut bytes = unsafe {
            std::slice::from_raw_parts((stream.base + stream.local.ring + at) as *const u8, len)
        };
        let count = io::Read::read_vectored(&mut bytes, to).unwrap_or(0);
        stream.taken += count as u64;
        stream.return_credit(&mut self.lanes);
        Ok(count)
    }

    fn write(&mut self, peer: usize, from: &[IoSlice]) -> usize {
        let Some(stream) = self.streams[peer].as_mut().filter(|stream| stream.can_post()) else {
            return 0;
        };
        let ring = stream.local.ring_bytes;
        let at = stream.sent % stream.local.ring_bytes;
        // In parts, so that the peer empties one while the next is on its way.
        let len = stream.room().min(ring - at).min(ring / 4) as usize;
        // SAFETY: bytes of the outgoing ring whose last contents the peer has taken.
        let mut room = unsafe {
            std::slice::from_raw_parts_mut((stream.base + stream.outgoing + at) as *mut u8, len)
        };
        let count = io::Write::write_vectored(&mut room, from).unwrap_or(0);
        if count > 0 {
            stream.sent += count as u64;
            stream.post(&mut self.lanes, (at, count as u64), (SENT, count as u64));
        }
        count
    }

    fn close(&mut self, peer: usize) {
        if let Some(stream) = &mut self.streams[peer] {
            stream.closed = true;
            self.lanes.abandon(stream.lane);
        }
    }

    fn is_flushed(&self) -> bool {
        let is_done = |stream: &Stream| {
            stream.completed == stream.posted || stream.closed || stream.broken.is_some()
        };
        self.streams.iter().flatten().all(is_done)
    }
}
