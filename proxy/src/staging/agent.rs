//! The staging agent of one proxy thread, which steps its links to all peers.

use super::buffers::{Buffers, ReceiveBuffer, SendPool};
use super::link::Link;
use super::receive::{Deferred, Receiver};
use super::send_queue::GpuStaging;
use super::streams::Streams;
use super::window::{Window, Windows};
use crate::error::ErrorStatus;
use crate::error::SetupError;
use crate::inbox::{CopyQueue, Inbox};
use crate::transport::{Completion, LaneId, RequestId, Work};
use gin_device::abi::WindowId;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The most reads, and the most writes, of one peer's stream in one step.
const CALLS_PER_STEP: usize = 4;
/// How long a dropped agent tries to send its last acknowledgements.
const LINGER: Duration = Duration::from_millis(250);

/// Carries requests to the peers' agents, and serves theirs. Its methods are those of a
/// `Transport`, except that a success means that the data is visible at its target.
pub struct Agent<S: Streams> {
    rank: usize,
    /// Dropping it waits for the GPU's copies, so it comes before the memory that they use.
    gpu: GpuStaging,
    receive_buffer: ReceiveBuffer,
    allows_delayed_acks: bool,
    streams: S,
    windows: Windows,
    /// Indexed by peer.
    links: Vec<Link>,
    /// The frames of all links whose effects wait for GPU copies, in the order of their marks.
    deferred: VecDeque<Deferred>,
    /// The peers that may have output, in the order in which they next get buffers.
    sending: VecDeque<usize>,
    /// The lanes that may have outstanding requests.
    waiting: Vec<LaneId>,
    /// Whether anything has happened that `poll` could report.
    may_have_completions: bool,
    /// The buffer for `Streams::readable`.
    readable: Vec<usize>,
    steps: usize,
}

impl<S: Streams> Agent<S> {
    pub fn new(
        streams: S,
        (rank, world): (usize, usize),
        channels: usize,
        inbox: Option<Arc<Inbox>>,
    ) -> Result<Self, SetupError> {
        let copies = CopyQueue::new(inbox);
        Ok(Self {
            rank,
            gpu: GpuStaging {
                copies,
                pool: SendPool::default(),
                in_use: VecDeque::new(),
                has_buffers: false,
            },
            receive_buffer: ReceiveBuffer::new(None)?,
            allows_delayed_acks: false,
            streams,
            windows: Windows(vec![None; WindowId::SLOTS]),
            links: (0..world).map(|_| Link::new(channels)).collect(),
            deferred: VecDeque::new(),
            sending: VecDeque::new(),
            waiting: Vec::new(),
            may_have_completions: false,
            readable: Vec::new(),
            steps: 0,
        })
    }

    pub fn streams(&self) -> &S {
        &self.streams
    }

    pub fn streams_mut(&mut self) -> &mut S {
        &mut self.streams
    }

    /// Gives the agent pinned buffers, unless it has them already. It needs them before it handles
    /// GPU memory.
    pub fn take_buffers(&mut self, buffers: impl FnOnce() -> Option<Buffers>) {
        if !self.gpu.has_buffers
            && let Some(Buffers { receive_buffer, pool }) = buffers()
        {
            self.receive_buffer = receive_buffer;
            self.gpu.pool = pool;
            self.gpu.has_buffers = true;
        }
    }

    #[inline]
    pub fn allow_delayed_acks(&mut self, allowed: bool) {
        self.allows_delayed_acks = allowed;
    }

    pub fn set_window(&mut self, slot: u32, window: Option<Window>) {
        self.windows.0[slot as usize] = window;
    }

    /// Whether requests of its own are outstanding.
    #[inline]
    pub fn is_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Whether it has something to do even if no peer sends anything new.
    #[inline]
    pub fn is_busy(&self) -> bool {
        self.is_waiting() || !self.sending.is_empty() || !self.gpu.in_use.is_empty()
    }

    /// Whether `poll` has reported all of the lane's requests as done.
    pub fn is_idle(&self, lane: LaneId) -> bool {
        let lane = &self.links[lane.peer as usize].lanes[lane.channel as usize];
        lane.outstanding() == 0 && !lane.is_stopped()
    }

    pub fn push(&mut self, id: LaneId, request: RequestId, work: Work) {
        let peer = id.peer as usize;
        if !self.links[peer].closed && !self.streams.reaches(peer) {
            self.close(
                peer,
                &ErrorStatus::local("its memory is out of reach, and cannot be staged"),
            );
        }
        let lane = &mut self.links[peer].lanes[id.channel as usize];
        if lane.is_stopped() {
            return;
        }
        lane.push(id, request, work, &self.windows, self.allows_delayed_acks);
        if !std::mem::replace(&mut lane.listed, true) {
            self.waiting.push(id);
        }
        self.schedule_link(peer);
    }

    #[inline]
    pub fn submit(&mut self) {
        if !self.sending.is_empty() {
            self.transmit();
        }
    }

    /// Follows the GPU's copies, and reads and writes the streams. Returns whether the agent is
    /// active.
    pub fn serve(&mut self) -> bool {
        let mut moved = !self.gpu.copies.is_idle() && self.follow_copies();
        self.streams.readable(&mut self.readable);
        // The first peer to be read may fill the receive buffer, so peers take turns at being
        // first.
        self.steps = self.steps.wrapping_add(1);
        let first = self.steps.checked_rem(self.readable.len()).unwrap_or(0);
        self.readable.rotate_left(first);
        while let Some(peer) = self.readable.pop() {
            moved |= self.receive(peer);
        }
        moved |= self.transmit();
        // Copies take only microseconds, so the proxy must not go to sleep while any are running.
        moved || (!self.gpu.in_use.is_empty() && !self.gpu.copies.has_failed())
    }

    pub fn poll(&mut self, completions: &mut Vec<Completion>) {
        if !std::mem::take(&mut self.may_have_completions) {
            return;
        }
        self.waiting.retain(|id| {
            let link = &mut self.links[id.peer as usize];
            let lane = &mut link.lanes[id.channel as usize];
            lane.report(completions);
            lane.listed = lane.outstanding() > 0;
            let listed = lane.listed;
            if lane.is_stopped() {
                link.stop(id.channel as u16);
            }
            listed
        });
    }

    pub fn abandon(&mut self, lane: LaneId) {
        let link = &mut self.links[lane.peer as usize];
        link.stop(lane.channel as u16);
        link.lanes[lane.channel as usize].listed = false;
        self.waiting.retain(|&waiting| waiting != lane);
    }

    /// Closes the stream from `peer`, so that none of its later frames is applied.
    pub fn stop_serving(&mut self, peer: usize) {
        if !self.links[peer].closed {
            self.close(peer, &ErrorStatus::local("the peer was given up as frozen or cut off"));
        }
    }

    /// Notes that something has happened on a link, so that it may have output and completions.
    fn schedule_link(&mut self, peer: usize) {
        self.may_have_completions = true;
        if !std::mem::replace(&mut self.links[peer].listed, true) {
            self.sending.push_back(peer);
        }
    }

    /// Applies the effects of the frames whose GPU copies are done. Returns whether any copy has
    /// finished.
    fn follow_copies(&mut self) -> bool {
        let before = self.gpu.copies.reached();
        let reached = match self.gpu.copies.advance() {
            Ok(reached) => reached,
            Err(why) => return self.fail_all_links(&why),
        };
        while self.deferred.front().is_some_and(|next| next.mark <= reached)
            && let Some(Deferred { peer, channel, effect, .. }) = self.deferred.pop_front()
        {
            effect.run(&mut self.links[peer], channel);
            self.schedule_link(peer);
        }
        let done = self.gpu.in_use.partition_point(|&(mark, _)| mark <= reached);
        self.gpu.in_use.drain(..done);
        reached > before
    }

    /// Reads and applies what `peer` has sent. Returns whether there was anything.
    fn receive(&mut self, peer: usize) -> bool {
        if self.links[peer].closed {
            return false;
        }
        let mut receiver = Receiver {
            rank: self.rank,
            peer,
            link: &mut self.links[peer],
            windows: &self.windows,
            gpu: &mut self.gpu,
            deferred: &mut self.deferred,
            last_copy: None,
        };
        for reads in 0..CALLS_PER_STEP {
            match receiver.read(&mut self.streams, &mut self.receive_buffer) {
                Ok(true) => {}
                Ok(false) if reads == 0 => return false,
                Ok(false) => break,
                Err(why) => {
                    self.close(peer, &why);
                    break;
                }
            }
        }
        self.schedule_link(peer);
        true
    }

    /// Builds frames for every scheduled link, and writes them. Returns whether any stream took
    /// bytes.
    fn transmit(&mut self) -> bool {
        for &peer in &self.sending {
            self.links[peer].fill(&mut self.gpu);
        }
        let mut moved = false;
        self.sending.retain(|&peer| {
            let link = &mut self.links[peer];
            for _ in 0..CALLS_PER_STEP {
                if !link.send_queue.send(&mut self.streams, peer, &mut self.gpu) {
                    break;
                }
                moved = true;
            }
            link.listed = link.has_output();
            link.listed
        });
        if moved && !self.sending.is_empty() {
            self.sending.rotate_left(1);
        }
        moved
    }

    #[cold]
    fn close(&mut self, peer: usize, why: &ErrorStatus) {
        self.links[peer].close(why, &mut self.gpu);
        self.streams.close(peer);
        self.may_have_completions = true;
    }

    /// Closes every link after the copy queue has failed, since frames in mid-stream can then never
    /// be finished. Returns whether there was anything left to close.
    #[cold]
    fn fail_all_links(&mut self, why: &str) -> bool {
        if self.links.iter().all(|link| link.closed) && self.deferred.is_empty() {
            return false;
        }
        let why = format!("staging GPU data: {why}");
        tracing::error!(rank = self.rank, "{why}");
        let why = ErrorStatus::local(why);
        self.deferred.clear();
        for peer in 0..self.links.len() {
            for lane in self.links[peer].lanes.iter_mut() {
                lane.lose_copies(why.clone());
            }
            self.close(peer, &why);
        }
        true
    }
}

/// Sends the last acknowledgements. A rank may leave as soon as it has seen its last signal, and
/// the sender must still learn that the signal arrived.
impl<S: Streams> Drop for Agent<S> {
    fn drop(&mut self) {
        while let Some(&lane) = self.waiting.last() {
            self.abandon(lane);
        }
        let end = Instant::now() + LINGER;
        while !(self.sending.is_empty() && self.deferred.is_empty() && self.streams.is_flushed())
            && Instant::now() < end
        {
            if !self.serve() {
                std::thread::yield_now();
            }
        }
    }
}
