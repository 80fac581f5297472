//! The staging agent's byte streams over verbs, through rings in registered host memory.
//!
//! A sender writes bytes into its peer's ring and then, on the same queue pair, adds their number
//! to the peer's `SENT` counter. The receiver adds what it has consumed to the sender's `TAKEN`
//! counter, which returns credit. The counters are updated by atomics, because under adaptive
//! routing a later write could overtake the bytes.
//!
//! These requests go through ordinary lanes, and so they fail over. Repeating a write does no harm,
//! since the outgoing ring always holds what the peer's ring should.

use super::failover_thread::FailoverThread;
use super::nic::Nic;
use super::region::{Key, Region, RegisteredMemory};
use super::transport::VerbsTransport;
use crate::error::ErrorStatus;
use crate::error::{Route, SetupError};
use crate::memory::Allocation;
use crate::staging::Streams;
use crate::transport::{
    Completion, LaneId, POLL_BATCH, Place, RequestId, SIGNAL_SLOT, Transport, Usage, Work, encode,
};
use serde::{Deserialize, Serialize};
use std::io::{self, IoSlice, IoSliceMut};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// The bytes that all rings of one direction share.
const ALL_RINGS: u64 = 1 << 20;
/// The smallest and largest size of one ring.
const RING_BOUNDS: (u64, u64) = (16 << 10, 256 << 10);
/// How many chains a queue pair can have outstanding. A chain is at most a write and an addition.
const CHAINS: u32 = 16;
/// The slot of the one region, which holds the counters and the rings. It is the signal slot
/// because only there does failover find out which additions took effect.
const RINGS: u32 = SIGNAL_SLOT;
/// The offset, among a peer's counters, of the bytes that the peer has written to this rank.
const SENT: u64 = 0;
/// The offset of the bytes that the peer has consumed of what this rank wrote.
const TAKEN: u64 = 8;
/// The size of one peer's counters. All peers' lie together, so that a poll reads few cache lines.
const COUNTS: u64 = 16;

/// The offsets, in the receiver's memory, of the counters and the ring that one peer writes to.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct ReceiveRing {
    counts: u64,
    ring: u64,
    ring_bytes: u64,
}

/// Both directions of the stream with one peer.
struct Stream {
    lane: LaneId,
    /// The address from which this end's offsets count.
    base: u64,
    local: ReceiveRing,
    remote: ReceiveRing,
    /// The offset of the ring where bytes wait for the NIC, each at the position that it will have
    /// in the peer's ring.
    outgoing: u64,
    /// The bytes written so far.
    sent: u64,
    /// The bytes read so far.
    taken: u64,
    /// The part of `taken` that has been returned to the peer as credit.
    credited: u64,
    /// The chains posted so far.
    posted: u32,
    completed: u32,
    broken: Option<ErrorStatus>,
    closed: bool,
}

/// One staging agent's streams to all of its verbs peers.
pub struct VerbsStreams {
    /// Indexed by peer.
    streams: Vec<Option<Stream>>,
    lanes: VerbsTransport,
    memory: Arc<RegisteredMemory>,
    completions: Vec<Completion>,
}

impl VerbsStreams {
    /// `channel` is the context whose NIC the streams share, and that NIC. Unless `carries_data`,
    /// the streams carry only window signals, and get the smallest rings.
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
        let memory = Arc::new(Allocation::private(rings + 2 * count * ring_bytes)?);
        let memory = RegisteredMemory::new(nics, &memory, Usage::Signals, None)
            .map_err(SetupError::during("making the staging rings"))?;
        let lanes = VerbsTransport::new(
            failover_thread,
            &[channel],
            &[peers, &[false]].concat(),
            2 * CHAINS,
        )?;
        let mut streams = Vec::new();
        streams.resize_with(peers.len(), || None);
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
            if let Some(failure) = failure {
                stream.broken.get_or_insert(*failure);
            }
        }
    }
}

fn lane_to(peer: usize) -> LaneId {
    LaneId { channel: 0, peer: peer as u32 }
}

impl Stream {
    /// Returns how far one of the peer's counters is past `from`. An impossible value, such as one
    /// that the NIC has half written, counts as no advance.
    fn advance_of(&self, count: u64, from: u64, most: u64) -> u64 {
        // SAFETY: an aligned word of the registered memory, which outlives the stream.
        let word = unsafe { AtomicU64::from_ptr((self.base + self.local.counts + count) as _) };
        // Partner: the NIC's atomic, which follows the bytes that it counts.
        let advance = word.load(Ordering::Acquire).wrapping_sub(from);
        if advance <= most { advance } else { 0 }
    }

    /// The bytes that have arrived and have not been read.
    fn arrived(&self) -> u64 {
        self.advance_of(SENT, self.taken, self.local.ring_bytes)
    }

    /// The bytes that the peer's ring has space for.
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
            self.post(lanes, 0..0, TAKEN, amount);
        }
    }

    /// Writes the range `bytes` of the ring to the peer, unless it is empty, and then adds `amount`
    /// to one of the peer's counters.
    fn post(&mut self, lanes: &mut VerbsTransport, bytes: Range<u64>, counter: u64, amount: u64) {
        // An id holds the peer, and the number of chains that are complete once that request is.
        let id = |chains: u32| RequestId(u64::from(self.lane.peer) << 32 | u64::from(chains));
        let place = |start: u64, at| Place { slot: RINGS, offset: start.wrapping_add(at) };
        if !bytes.is_empty() {
            let from = place(self.outgoing, bytes.start);
            let to = place(self.remote.ring, bytes.start);
            let len = (bytes.end - bytes.start) as u32;
            lanes.push(self.lane, id(self.posted), Work::Write { from, to, len });
        }
        self.posted = self.posted.wrapping_add(1);
        let to = place(self.remote.counts, counter);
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

    fn read(&mut self, peer: usize, to: &mut [IoSliceMut]) -> Result<usize, ErrorStatus> {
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
        // At most a quarter of the ring, so that the peer empties one part while the next is on its
        // way.
        let len = stream.room().min(ring - at).min(ring / 4) as usize;
        // SAFETY: bytes of the outgoing ring whose last contents the peer has taken.
        let mut room = unsafe {
            std::slice::from_raw_parts_mut((stream.base + stream.outgoing + at) as *mut u8, len)
        };
        let count = io::Write::write_vectored(&mut room, from).unwrap_or(0);
        if count > 0 {
            stream.sent += count as u64;
            stream.post(&mut self.lanes, at..at + count as u64, SENT, count as u64);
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
