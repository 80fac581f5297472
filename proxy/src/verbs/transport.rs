//! The data path of the verbs transport.
//!
//! `push` builds a work request and links it to its lane's chain. `submit` posts each chain with
//! one `ibv_post_send`, and so one doorbell. Only a chain's last request is signaled, and `poll`
//! takes its completion to stand for the whole chain.

use super::chains::{Chain, Chains};
use super::connection::{CompletionResources, Connection};
use super::failover_network::LaneNotice;
use super::failover_thread::FailoverThread;
use super::lane_io::{LaneConnection, VerbsLaneIo};
use super::loopback_reads::LoopbackReads;
use super::nic::Nic;

use super::region::Region;
use super::sys;
use super::work_request::{WorkRequest, WrId, unregistered};
use crate::error::{ErrorStatus, Route, SetupError, Status};
use crate::failover::{self, LaneKey, Notice, Path};
use crate::transport::{Batch, Completion, LaneId, Limits, POLL_BATCH, RequestId, Transport, Work};
use gin_device::abi::WindowId;

use std::mem;
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};

/// The longest request, unless a peer's port allows less.
const MAX_MESSAGE: u32 = 1 << 30;

/// One lane: its queue pair, its failover state, and the requests that wait to be posted.
pub(super) struct Lane {
    pub link: LaneConnection,
    pub state: failover::Lane,
    /// The requests that wait for `submit`.
    chain: Option<Chain>,
    /// Whether the lane is in `VerbsTransport::moved`.
    listed: bool,
}

/// One proxy thread's queue pairs and completion queues.
pub struct VerbsTransport {
    pub(super) world: usize,
    pub(super) limits: Limits,
    /// Indexed by `LaneId::index`, with `None` for a peer that verbs does not reach. It is dropped
    /// before `regions`, so that no request outlives its memory.
    pub(super) lanes: Vec<Option<Lane>>,
    /// Indexed by channel. It is dropped before `regions` too.
    loopbacks: Vec<LoopbackReads>,
    /// How many of `loopbacks` are holding a flush read back.
    flushes_held: usize,
    /// Each channel's completion queue, which its lanes share until they fail over.
    channel_resources: Vec<Arc<CompletionResources>>,
    /// The lanes that have failed over and may have completions. Each has a queue of its own.
    moved: Vec<usize>,
    /// The windows, indexed by slot.
    regions: Vec<Option<Arc<Region>>>,
    chains: Chains,
    /// The completions that the next `poll` returns.
    finished: Vec<Completion>,
    /// The buffer for `ibv_poll_cq`.
    polled: Box<[sys::ibv_wc]>,
    /// What the failover thread has to tell the lanes.
    notices: Receiver<LaneNotice>,
    pub(super) notice_sender: Sender<LaneNotice>,
    /// The keys by which the failover thread knows the lanes, in the order of `lanes`.
    keys: Range<u32>,
    pub(super) failover_thread: Arc<FailoverThread>,
}

// SAFETY: the raw pointers lead only into the storage of `chains`, which moves with the transport.
unsafe impl Send for VerbsTransport {}

impl VerbsTransport {
    /// Creates the queue pairs, which `connect` then connects.
    ///
    /// `channels` has each channel's context and NIC. `wanted` says which lanes each channel gets:
    /// it has an entry for each peer, and then one for the flush lane.
    pub(super) fn new(
        failover_thread: &Arc<FailoverThread>,
        channels: &[(usize, &Arc<Nic>)],
        wanted: &[bool],
        queue_depth: u32,
    ) -> Result<Self, SetupError> {
        let world = failover_thread.options.world;
        let keys = failover_thread.reserve(channels.len() * wanted.len());
        let mut lanes = Vec::new();
        let mut channel_resources = Vec::new();
        let count = wanted.iter().filter(|&&wanted| wanted).count().max(1) as u32;
        for &(context, nic) in channels {
            let resources = CompletionResources::new(nic, count * queue_depth)?;
            for (peer, &is_wanted) in wanted.iter().enumerate() {
                if !is_wanted {
                    lanes.push(None);
                    continue;
                }
                let key = LaneKey(keys.start + lanes.len() as u32);
                let peer = if peer < world { peer } else { failover_thread.options.rank };
                let home = Path { local: nic.index, remote: nic.index };
                let connection = Connection::new(&resources, queue_depth)?;
                lanes.push(Some(Lane {
                    link: LaneConnection { connection, key, context, peer, home },
                    state: failover::Lane::new(0, false),
                    chain: None,
                    listed: false,
                }));
            }
            channel_resources.push(resources);
        }
        let (notice_sender, notices) = mpsc::channel();
        Ok(Self {
            world,
            limits: Limits {
                queue_depth,
                max_host_message: MAX_MESSAGE,
                max_gpu_message: MAX_MESSAGE,
                flush_reads: true,
            },
            lanes,
            loopbacks: channels.iter().map(|_| LoopbackReads::default()).collect(),
            flushes_held: 0,
            channel_resources,
            moved: Vec::new(),
            regions: vec![None; WindowId::SLOTS],
            chains: Chains::default(),
            finished: Vec::with_capacity(channels.len() * POLL_BATCH),
            polled: vec![sys::ibv_wc::default(); POLL_BATCH].into(),
            notices,
            notice_sender,
            keys,
            failover_thread: failover_thread.clone(),
        })
    }
}

impl Transport for VerbsTransport {
    type Region = Arc<Region>;

    fn limits(&self) -> Limits {
        self.limits
    }

    fn set_region(&mut self, slot: u32, region: Option<Arc<Region>>) -> Option<Arc<Region>> {
        mem::replace(&mut self.regions[slot as usize], region)
    }

    #[inline]
    fn push(&mut self, lane: LaneId, id: RequestId, work: Work) {
        if lane.is_flush(self.world) && self.loopbacks[lane.channel as usize].are_needed() {
            self.flushes_held += 1;
            return self.loopbacks[lane.channel as usize].hold(id, work);
        }
        self.chain_request(lane.index(self.world), id, work);
    }

    fn push_batch(&mut self, lane: LaneId, batch: &Batch) {
        if !self.chain_batch(lane.index(self.world), batch) {
            for (id, work) in batch.requests() {
                self.push(lane, id, work);
            }
        }
    }

    fn submit(&mut self) {
        for position in 0..self.chains.lanes.len() {
            self.post_chain(self.chains.lanes[position]);
        }
        self.chains.clear();
    }

    fn poll(&mut self, completions: &mut Vec<Completion>) {
        for channel in 0..self.channel_resources.len() {
            let count = self.channel_resources[channel].completions.poll(&mut self.polled).len();
            self.handle_completions(count, 0);
        }
        if !self.moved.is_empty() {
            self.poll_moved();
        }
        if self.flushes_held > 0 {
            self.poll_loopbacks();
        }
        completions.append(&mut self.finished);
    }

    /// One-sided requests need no work at their target, so this only takes the failover thread's
    /// notices. It runs even while the transport is idle.
    #[inline]
    fn serve(&mut self) -> bool {
        let mut had_notices = false;
        while let Ok(notice) = self.notices.try_recv() {
            self.take_notice(notice);
            had_notices = true;
        }
        had_notices
    }

    fn abandon(&mut self, id: LaneId) {
        let index = id.index(self.world);
        let Some(lane) = &mut self.lanes[index] else { return };
        lane.chain = None;
        self.failover_thread.forget(lane.link.key.0..lane.link.key.0 + 1);
        self.with_lane_io(index, |lane, io, _| lane.abandon(io));
        let channel = id.channel as usize;
        if id.is_flush(self.world) {
            let loopbacks = mem::take(&mut self.loopbacks[channel]);
            if loopbacks.is_holding() {
                self.flushes_held -= 1;
            }
        } else {
            self.choose_loopbacks(channel);
        }
    }

    #[inline]
    fn device(&self, lane: LaneId) -> u8 {
        self.lanes[lane.index(self.world)]
            .as_ref()
            .map_or(0, |lane| lane.link.connection.pair.local.nic)
    }

    /// Ignores the device that the engine noted, since failover may have posted the request again
    /// on another.
    fn route(&self, _: u8, lane: LaneId) -> Route {
        match &self.lanes[lane.index(self.world)] {
            Some(Lane { state, link, .. }) => {
                state.failed_route().cloned().unwrap_or_else(|| link.connection.route())
            }
            None => Route::named("verbs"),
        }
    }
}

impl VerbsTransport {
    /// Builds the work request for `work`, and appends it to the chain of the lane at `index`. If
    /// the lane is failing over, its journal holds the request instead.
    #[inline(always)]
    fn chain_request(&mut self, index: usize, id: RequestId, work: Work) {
        if self.chains.room() == 0 {
            self.submit();
        }
        let Some(lane) = &mut self.lanes[index] else {
            return self.finished.push(Completion::failure(id, unregistered(), 0));
        };
        let Some(sequence) = lane.state.admit(id, work) else {
            return self.with_lane_io(index, |lane, io, out| lane.hold(io, id, work, out));
        };
        let LaneConnection { connection, peer, .. } = &lane.link;
        let wr_id = WrId::new(index, sequence);
        let Some(request) = WorkRequest::new(&self.regions, connection, *peer, wr_id, work) else {
            lane.chain = None;
            return self.with_lane_io(index, |lane, io, out| {
                lane.refuse(io, sequence, unregistered(), out);
            });
        };
        self.chains.append(index, &mut lane.chain, request);
    }

    /// Appends a batch to the chain of the lane at `index`, with one lookup of its keys. Returns false,
    /// having done nothing, if the lane is not running or the memory is not registered.
    #[inline(always)]
    fn chain_batch(&mut self, index: usize, batch: &Batch) -> bool {
        if self.chains.room() < batch.offsets.len() {
            self.submit();
        }
        let Some(lane) = &mut self.lanes[index] else { return false };
        let LaneConnection { connection, peer, .. } = &lane.link;
        let model = WorkRequest::new(&self.regions, connection, *peer, WrId(0), batch.work);
        let (Some(model), Some(&model_offsets)) = (model, batch.offsets.last()) else {
            return false;
        };
        for ((id, work), &offsets) in batch.requests().zip(batch.offsets) {
            // Admitting does not change the lane's state, so this can fail only for the first.
            let Some(sequence) = lane.state.admit(id, work) else { return false };
            let request = model.moved(WrId::new(index, sequence), model_offsets, offsets);
            self.chains.append(index, &mut lane.chain, request);
        }
        true
    }

    /// Posts the lane's chain, which rings its doorbell once.
    fn post_chain(&mut self, index: usize) {
        let Some(lane) = &mut self.lanes[index] else { return };
        let Some(chain) = lane.chain.take() else { return };
        lane.list_if_moved(index, &mut self.moved);
        let posted = self.chains.post(chain, &lane.link.connection);
        if let Err((wr_id, status)) = posted {
            self.with_lane_io(index, |lane, io, out| {
                lane.post_failed(io, wr_id.sequence(), status, out)
            });
        }
    }

    /// Hands the first `count` entries of `polled` to their lanes. They come from connections of
    /// `epoch`.
    #[inline]
    fn handle_completions(&mut self, count: usize, epoch: u32) {
        for position in 0..count {
            let done = &self.polled[position];
            let wr_id = WrId(done.wr_id);
            if done.status != sys::IBV_WC_SUCCESS {
                let error = ErrorStatus {
                    status: Status::Verbs(done.status),
                    vendor_error: done.vendor_err,
                };
                self.with_lane_io(wr_id.lane(), |lane, io, out| {
                    lane.failed(io, epoch, wr_id.sequence(), error, out)
                });
            } else if let Some(Some(lane)) = self.lanes.get_mut(wr_id.lane())
                && lane.state.succeeded(epoch, wr_id.sequence(), &mut self.finished)
            {
                self.with_lane_io(wr_id.lane(), |lane, io, out| lane.advance(io, out));
            }
        }
    }

    /// Tells an idle lane that the staging agent carries out `work` in its place, so that its
    /// totals of the peer's signals stay right.
    #[inline]
    pub(crate) fn note_staged(&mut self, lane: LaneId, work: Work) {
        if let Some(lane) = &mut self.lanes[lane.index(self.world)] {
            lane.state.note_staged(work);
        }
    }

    /// Calls a slow-path method of a lane's failover state, with access to the lane's connection.
    #[cold]
    fn with_lane_io(
        &mut self,
        index: usize,
        act: impl FnOnce(&mut failover::Lane, &mut VerbsLaneIo, &mut Vec<Completion>),
    ) {
        let Some(Some(lane)) = self.lanes.get_mut(index) else { return };
        let regions = &self.regions[..];
        let failover_thread = &*self.failover_thread;
        let mut io = VerbsLaneIo { link: &mut lane.link, index, regions, failover_thread };
        act(&mut lane.state, &mut io, &mut self.finished);
        lane.list_if_moved(index, &mut self.moved);
    }

    /// Polls the completion queues of the lanes that have failed over.
    #[inline(never)]
    fn poll_moved(&mut self) {
        for position in (0..self.moved.len()).rev() {
            let Some(lane) = &mut self.lanes[self.moved[position]] else { continue };
            if lane.state.expects_completions() {
                let count = lane.link.connection.resources.completions.poll(&mut self.polled).len();
                let epoch = lane.state.epoch();
                self.handle_completions(count, epoch);
            } else {
                lane.listed = false;
                self.moved.swap_remove(position);
            }
        }
    }

    #[cold]
    fn take_notice(&mut self, (key, notice): LaneNotice) {
        self.submit(); // A chain has the keys of the current connection, which may now change.
        let index = key.0.wrapping_sub(self.keys.start) as usize;
        let is_move = matches!(notice, Notice::Connected { .. });
        self.with_lane_io(index, |lane, io, out| lane.notice(io, notice, out));
        if is_move {
            self.choose_loopbacks(LaneId::from_index(index, self.world).channel as usize);
        }
    }

    /// Works out which NICs need a loopback read: those that the channel's gets arrive by, except
    /// the one that serves its flush lane.
    fn choose_loopbacks(&mut self, channel: usize) {
        let lanes = self.lanes.chunks(self.world + 1).nth(channel).and_then(<[_]>::split_last);
        let Some((Some(flush_lane), lanes)) = lanes else { return };
        let lanes = lanes.iter().flatten().filter(|lane| !lane.state.has_failed());
        let nics = lanes.map(|lane| &lane.link.connection.resources.nic);
        let served_by = flush_lane.link.path().remote;
        self.loopbacks[channel].set_nics(nics.filter(|nic| nic.index != served_by));
    }

    /// Posts each held flush read whose loopback reads are done.
    #[inline(never)]
    fn poll_loopbacks(&mut self) {
        for channel in 0..self.loopbacks.len() {
            let options = &self.failover_thread.options;
            if let Some((id, work)) = self.loopbacks[channel].poll(&self.regions, options) {
                self.flushes_held -= 1;
                self.chain_request(LaneId::flush(channel, self.world).index(self.world), id, work);
                self.submit();
            }
        }
    }
}

impl Lane {
    /// Adds the lane to `moved` if it has failed over, so that its own completion queue is polled.
    #[inline]
    fn list_if_moved(&mut self, index: usize, moved: &mut Vec<usize>) {
        if self.state.epoch() > 0 && !mem::replace(&mut self.listed, true) {
            moved.push(index);
        }
    }
}

impl Drop for VerbsTransport {
    fn drop(&mut self) {
        // The failover thread shares the connections. Wait until it has dropped them, or a queue
        // pair could outlive the regions.
        let _ = self.failover_thread.forget(self.keys.clone()).recv();
    }
}
