//! The data path of a transport: what the engine pushes, and what it polls.

use super::batch::Batch;
use super::work::{RequestId, Work};
use crate::error::{ErrorStatus, Route, Status};
use std::os::fd::BorrowedFd;
use std::time::Duration;

/// The slot of the region that holds each rank's signal words. No window has this slot.
pub const SIGNAL_SLOT: u32 = 0;

/// The most completions that one poll takes from a queue. Lists of completions reserve this many
/// for each channel, so that a burst allocates nothing.
pub const POLL_BATCH: usize = 64;

/// How long an idle proxy sleeps at a time if work may come that cannot wake it.
pub const NAP: Duration = Duration::from_micros(150);

/// Identifies a lane: an in-order connection from one of a transport's channels to one peer.
///
/// With [`Limits::flush_reads`], each channel also has a *flush lane*, whose `peer` is the world
/// size. It loops back to this rank, and carries only flush reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LaneId {
    pub channel: u32,
    pub peer: u32,
}

impl LaneId {
    /// Numbers the lanes densely, channel by channel, with each channel's flush lane last.
    #[inline(always)]
    pub fn index(self, world: usize) -> usize {
        self.channel as usize * (world + 1) + self.peer as usize
    }

    /// The inverse of [`Self::index`].
    #[inline(always)]
    pub fn from_index(index: usize, world: usize) -> Self {
        Self { channel: (index / (world + 1)) as u32, peer: (index % (world + 1)) as u32 }
    }

    /// The flush lane of `channel`.
    #[inline(always)]
    pub fn flush(channel: usize, world: usize) -> Self {
        Self { channel: channel as u32, peer: world as u32 }
    }

    #[inline(always)]
    pub fn is_flush(self, world: usize) -> bool {
        self.peer as usize == world
    }
}

/// The outcome of a request. A success also stands for the lane's earlier requests.
#[derive(Clone, Debug)]
pub struct Completion {
    pub id: RequestId,
    /// `None` for a success. It is boxed to keep completions small.
    pub failure: Option<Box<ErrorStatus>>,
}

impl Completion {
    #[inline]
    pub fn success(id: RequestId) -> Self {
        Self { id, failure: None }
    }

    #[cold]
    pub fn failure(id: RequestId, status: Status, vendor_error: u32) -> Self {
        Self { id, failure: Some(Box::new(ErrorStatus { status, vendor_error })) }
    }
}

/// What a transport can take, which the engine keeps within.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// How many requests a lane can have outstanding.
    pub queue_depth: u32,
    /// The largest request between host memory and host memory.
    pub max_host_message: u32,
    /// The largest request that involves GPU memory.
    pub max_gpu_message: u32,
    /// Whether writes to host and GPU memory can overtake each other, so that the engine must order
    /// them with flush reads.
    pub flush_reads: bool,
}

/// What must end the sleep of an idle proxy, so that its transport serves the peers.
#[derive(Clone, Copy, Debug)]
pub struct Sleep<'a> {
    /// It is readable while a peer has sent something.
    pub sockets: Option<BorrowedFd<'a>>,
    /// The longest sleep, if work can also come in some other way.
    pub limit: Option<Duration>,
}

/// The data path of one proxy thread.
///
/// In each step, the engine calls `push` or `push_batch` for the new requests and then `submit`, and then `serve`
/// and `poll`. No call may block. Every failure comes back from `poll`, as a failed completion.
pub trait Transport {
    /// Every rank's copy of one window, as this transport reaches them.
    type Region: Clone + Send + 'static;
    /// Whether every descriptor must get requests of its own, with a call of `note_ticket` before
    /// each. The engine then forms no batches. Only the simulator needs it.
    const TRACKS_TICKETS: bool = false;

    fn limits(&self) -> Limits;
    /// Installs or removes the region in `slot`, and returns the one that was there.
    fn set_region(&mut self, slot: u32, region: Option<Self::Region>) -> Option<Self::Region>;
    /// Names the descriptor that the next request belongs to.
    #[inline(always)]
    fn note_ticket(&mut self, _ticket: u64) {}
    /// Queues a request. The engine keeps each lane within `Limits::queue_depth`.
    fn push(&mut self, lane: LaneId, id: RequestId, work: Work);
    /// Queues several requests, as `push` would one after another.
    #[inline(always)]
    fn push_batch(&mut self, lane: LaneId, batch: &Batch) {
        for (id, work) in batch.requests() {
            self.push(lane, id, work);
        }
    }
    /// Starts what was pushed, and asks for a completion for each lane's last request.
    fn submit(&mut self);
    /// Appends the completions that have arrived. It is called only while requests are outstanding.
    fn poll(&mut self, completions: &mut Vec<Completion>);
    /// Does the target's part of the peers' requests, if they need any. It is called in every step,
    /// before `poll`, and returns whether it did anything.
    #[inline(always)]
    fn serve(&mut self) -> bool {
        false
    }
    /// Says how the thread may sleep, now that a step has found no work.
    fn sleep(&self) -> Sleep<'_> {
        Sleep { sockets: None, limit: Some(NAP) }
    }
    /// Makes the next `serve` look everywhere, even where it usually saves itself the trouble. It is called
    /// after each sleep.
    fn listen_to_all(&mut self) {}
    /// Says whether targets may delay their acknowledgements for a moment, because no kernel has
    /// lately waited for a completion. At first they may not.
    #[inline(always)]
    fn allow_delayed_acks(&mut self, _allowed: bool) {}
    /// Stops a failed lane's outstanding requests. The engine pushes no more on that lane.
    fn abandon(&mut self, lane: LaneId);
    /// Ignores further requests from `peer`. All lanes to that peer have been abandoned.
    fn stop_serving(&mut self, _peer: usize) {}
    /// The index of the local device that a request on this lane goes to. The engine records it
    /// with the request.
    fn device(&self, lane: LaneId) -> u8;
    /// Describes that device and the lane's ends, for the report of a failed request.
    fn route(&self, device: u8, lane: LaneId) -> Route;
}
