//! What the engine needs of a network.

use crate::error::{RequestKind, Route, Status};

/// The table slot that holds each rank's signal words. No window has it.
pub const SIGNAL_SLOT: u32 = 0;

/// Completions that one poll takes from a queue. Their lists start with this room for each channel,
/// so that a burst allocates nothing.
pub const POLL_BATCH: usize = 64;

/// A byte in one of the registered regions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Place {
    pub slot: u32,
    pub offset: u64,
}

/// An in-order connection from one of a transport's channels to one peer.
///
/// A channel serves one context. With `Limits::flush_reads`, each also has a lane whose `peer` is
/// the world size: it loops back to this rank and carries only flush reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LaneId {
    pub channel: u32,
    pub peer: u32,
}

impl LaneId {
    /// Numbers the lanes densely, the flush lanes included.
    #[inline(always)]
    pub fn index(self, world: usize) -> usize {
        self.channel as usize * (world + 1) + self.peer as usize
    }
}

/// One request, whose ranges the engine has checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    Write {
        from: Place,
        to: Place,
        len: u32,
    },
    /// A write of aligned 8-byte words, each of which a reader sees whole or not at all.
    Packets {
        from: Place,
        to: Place,
        len: u32,
    },
    /// Writes the first `len` bytes of `value`, with one store if they are an aligned integer.
    Value {
        value: u64,
        to: Place,
        len: u32,
        /// Its receiver polls it, so it must not arrive twice.
        is_packet: bool,
    },
    Read {
        from: Place,
        to: Place,
        len: u32,
    },
    /// Adds to an aligned word in any region, after the lane's earlier writes. With `after_reads`, also
    /// after its reads. No other transport adds to a word of the signal table, and over verbs no other lane
    /// does. Any sender may add to a word of a window.
    Add {
        to: Place,
        amount: u64,
        after_reads: bool,
    },
    /// Reads one byte and drops it.
    FlushRead {
        from: Place,
    },
}

impl Work {
    #[inline(always)]
    pub fn kind_and_bytes(&self) -> (RequestKind, u32) {
        match *self {
            Self::Write { len, .. } | Self::Packets { len, .. } => (RequestKind::Put, len),
            Self::Value { len, .. } => (RequestKind::PutValue, len),
            Self::Read { len, .. } => (RequestKind::Get, len),
            Self::Add { .. } => (RequestKind::Signal, 8),
            Self::FlushRead { .. } => (RequestKind::FlushRead, 1),
        }
    }
}

/// The engine's has a lane's index in the low half, and the request's number there in the high half.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RequestId(pub u64);

/// The outcome of a request. A success stands for the lane's earlier requests too.
#[derive(Clone, Debug)]
pub struct Completion {
    pub id: RequestId,
    /// The status and the vendor's code.
    pub failure: Option<Box<(Status, u32)>>,
}

impl Completion {
    #[inline]
    pub fn success(id: RequestId) -> Self {
        Self { id, failure: None }
    }

    #[cold]
    pub fn failure(id: RequestId, status: Status, vendor_error: u32) -> Self {
        Self { id, failure: Some(Box::new((status, vendor_error))) }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Requests that a lane can have outstanding.
    pub queue_depth: u32,
    /// The largest request between host memory and host memory.
    pub max_host_message: u32,
    /// The largest request that involves GPU memory.
    pub max_gpu_message: u32,
    /// Whether writes to host and GPU memory can overtake each other, so that reads must order them.
    pub flush_reads: bool,
}

/// The data path of one proxy thread. No call blocks, and every failure comes back from `poll`.
pub trait Transport {
    /// Every rank's copy of one window, as this transport reaches them.
    type Region: Clone + Send + 'static;

    fn limits(&self) -> Limits;
    /// Returns what the slot held.
    fn set_region(&mut self, slot: u32, region: Option<Self::Region>) -> Option<Self::Region>;
    /// The descriptor that the next request is part of, which only the simulator needs to know.
    #[inline(always)]
    fn note_ticket(&mut self, _ticket: u64) {}
    /// Queues a request. The engine keeps each lane within `Limits::queue_depth`.
    fn push(&mut self, lane: LaneId, id: RequestId, work: Work);
    /// Starts what was pushed, and asks for a completion for each lane's last request.
    fn submit(&mut self);
    /// It is called only while requests are outstanding.
    fn poll(&mut self, completions: &mut Vec<Completion>);
    /// Does the target's part of peers' requests. It is called in every step, before any `poll`, and
    /// returns whether it did anything.
    #[inline(always)]
    fn serve(&mut self) -> bool {
        false
    }
    /// Whether targets may put off their acknowledgements for a moment, since no kernel has lately waited
    /// for a completion. At first they may not.
    #[inline(always)]
    fn allow_delayed_acks(&mut self, _allowed: bool) {}
    /// Stops a failed lane's outstanding requests. It gets no more.
    fn abandon(&mut self, lane: LaneId);
    /// Takes no more requests from `peer`, whose lanes have all been abandoned.
    fn stop_serving(&mut self, _peer: usize) {}
    /// The local device that a request on this lane goes to.
    fn device(&self, lane: LaneId) -> u8;
    fn route(&self, device: u8, lane: LaneId) -> Route;
}
