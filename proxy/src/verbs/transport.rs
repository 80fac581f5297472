//! The data path: each lane's requests are chained behind one doorbell, and only the last of a
//! chain asks for a completion.

use super::connection::{CompletionResources, Connection};
use super::failover_network::{ControlAddress, LaneNotice};
use super::failover_thread::FailoverThread;
use super::lane_io::{LaneConnection, VerbsLaneIo};
use super::loopback_reads::LoopbackReads;
use super::nic::Nic;
use super::queue_pair::{Endpoint, INLINE_BYTES};
use super::region::Region;
use super::sys;
use super::work_request::{WorkRequest, WrId, unregistered};
use crate::error::{Route, SetupError, Status};
use crate::failover::{self, LaneKey, LaneRegistration, Notice, Path};
use crate::transport::{
    Completion, LaneId, Limits, POLL_BATCH, RequestId, Transport, Work, encode,
};
use gin_device::abi::WindowId;
use serde::{Deserialize, Serialize};
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::{mem, ptr};

/// Requests that can wait for `submit`. A turn with more submits early.
const MAX_CHAINED: usize = 512;
const MAX_MESSAGE: u32 = 1 << 30;

/// What one transport tells one peer's.
#[derive(Default, Serialize, Deserialize)]
struct Address {
    /// By channel.
    lanes: Vec<(LaneKey, Endpoint)>,
    protocol: ControlAddress,
}

struct Lane {
    link: LaneConnection,
    state: failover::Lane,
    /// The first and last staged request.
    chain: Option<(usize, usize)>,
    /// Whether it is among the transport's `moved`.
    listed: bool,
}

pub struct VerbsTransport {
    world: usize,
    limits: Limits,
    /// By `LaneId::index`, for the peers that verbs reaches. Dropped before the regions, so that no
    /// request outlives its memory.
    lanes: Vec<Option<Lane>>,
    /// By channel. Dropped before the regions too.
    loopbacks: Vec<LoopbackReads>,
    /// How many of those hold a request.
    flushes_held: usize,
    /// By channel, for the lanes that have never moved.
    channel_resources: Vec<Arc<CompletionResources>>,
    /// The other lanes, while they may have completions.
    moved: Vec<usize>,
    regions: Vec<Option<Arc<Region>>>,
    /// Never grows, since staged requests point into it.
    work_requests: Box<[WorkRequest]>,
    work_request_count: usize,
    chained: Vec<usize>,
    /// Completions that came about outside `poll`.
    finished: Vec<Completion>,
    polled: Box<[sys::ibv_wc]>,
    notices: (Sender<LaneNotice>, Receiver<LaneNotice>),
    /// Those of the lanes, in their order.
    keys: Range<u32>,
    failover_thread: Arc<FailoverThread>,
}

// SAFETY: the raw pointers lead only into `work_requests`, which moves with the transport.
unsafe impl Send for VerbsTransport {}

impl VerbsTransport {
    /// `channels` has each one's context and NIC. `wanted` says which lanes each is to have: by peer,
    /// and then the flush lane.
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
            for (peer, wanted) in wanted.iter().enumerate() {
                let key = LaneKey(keys.start + lanes.len() as u32);
                let peer = if peer < world { peer } else { failover_thread.options.rank };
                let home = Path { local: nic.index, remote: nic.index };
                let connection = wanted.then(|| Connection::new(&resources, queue_depth));
                lanes.push(connection.transpose()?.map(|connection| Lane {
                    link: LaneConnection { connection, key, context, peer, home },
                    state: failover::Lane::new(0, false),
                    chain: None,
                    listed: false,
                }));
            }
            channel_resources.push(resources);
        }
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
            work_requests: vec![WorkRequest::default(); MAX_CHAINED].into(),
            work_request_count: 0,
            chained: Vec::with_capacity(MAX_CHAINED),
            finished: Vec::with_capacity(channels.len() * POLL_BATCH),
            polled: vec![sys::ibv_wc::default(); POLL_BATCH].into(),
            notices: mpsc::channel(),
            keys,
            failover_thread: failover_thread.clone(),
        })
    }

    /// For `peer`'s `connect`.
    pub(super) fn address_for(&self, peer: usize) -> Result<Vec<u8>, SetupError> {
        let lanes = self.lanes.iter().skip(peer).step_by(self.world + 1).flatten();
        let lanes =
            Vec::from_iter(lanes.map(|lane| (lane.link.key, lane.link.connection.pair.local)));
        let protocol = if lanes.is_empty() {
            ControlAddress::default()
        } else {
            self.failover_thread.control_address.clone()
        };
        encode(&Address { lanes, protocol })
    }

    pub(super) fn connect(&mut self, addresses: &[Vec<u8>]) -> Result<(), SetupError> {
        let FailoverThread { options, control_address: own, .. } = &*self.failover_thread;
        // A rank that reaches nobody by verbs sends nothing.
        let decode =
            |rank| addresses.get(rank).and_then(|bytes: &Vec<u8>| postcard::from_bytes(bytes).ok());
        let peers: Vec<Address> =
            (0..self.world).map(|rank| decode(rank).unwrap_or_default()).collect();
        let mut registration = Vec::new();
        let depth = self.limits.queue_depth;
        for (index, lane) in self.lanes.iter_mut().enumerate() {
            let Some(Lane { link, state, .. }) = lane else { continue };
            let channel = index / (self.world + 1);
            let peer = link.peer;
            let Connection { pair, resources } = &*link.connection;
            let (twin, theirs) = match peers.get(index % (self.world + 1)) {
                Some(address) => (address.lanes.get(channel).copied(), &address.protocol),
                None => (Some((link.key, pair.local)), own),
            };
            let (twin, remote) = twin.ok_or_else(|| {
                SetupError(format!("rank {peer} has fewer contexts, or has chosen another path"))
            })?;
            // When a large job starts, some answer to an ARP request is late.
            pair.connect(&resources.nic, remote, options, 10)
                .map_err(SetupError::during(format_args!("connecting to rank {peer}")))?;
            let most = remote.max_message.clamp(INLINE_BYTES, self.limits.max_host_message);
            (self.limits.max_host_message, self.limits.max_gpu_message) = (most, most);

            let can_move = own.endpoints.len() * theirs.endpoints.len() > 1;
            (link.home, *state) = (link.path(), failover::Lane::new(depth, can_move));
            let peer_nics = if can_move { theirs.endpoints.len() as u8 } else { 0 };
            let lane = link.key;
            let home = link.home;
            let connection = link.connection.clone();
            registration.push(LaneRegistration {
                lane,
                peer,
                twin,
                peer_nics,
                home,
                depth,
                connection,
            });
        }
        let peer_addresses = peers.into_iter().map(|address| address.protocol).enumerate();
        let peer_addresses =
            peer_addresses.filter(|(_, control_address)| !control_address.endpoints.is_empty());
        let peer_addresses = peer_addresses.chain([(options.rank, own.clone())]).collect();
        self.failover_thread.register(registration, peer_addresses, self.notices.0.clone());
        Ok(())
    }

    /// The lane is idle, and the staging agent carries out `work` in its place.
    #[inline]
    pub(crate) fn note_staged(&mut self, lane: LaneId, work: Work) {
        if let Some(lane) = &mut self.lanes[lane.index(self.world)] {
            lane.state.note_staged(work);
        }
    }

    /// Lets a lane act on its connection.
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
        lane.list(index, &mut self.moved);
    }

    fn post(&mut self, index: usize) {
        let Some(lane) = &mut self.lanes[index] else { return };
        let Some((first, last)) = lane.chain.take() else { return };
        lane.list(index, &mut self.moved);
        let work_requests = self.work_requests.as_mut_ptr();
        // SAFETY: `push` has linked them.
        let posted = unsafe {
            WorkRequest::post(
                &lane.link.connection,
                work_requests.add(first),
                work_requests.add(last),
            )
        };
        if let Err((wr_id, status)) = posted {
            self.with_lane_io(index, |lane, io, out| {
                lane.post_failed(io, wr_id.sequence(), status, out)
            });
        }
    }

    /// Hands the first `count` of `polled`, which are from connections of `epoch`, to their lanes.
    #[inline]
    fn deliver(&mut self, count: usize, epoch: u32) {
        for position in 0..count {
            let done = &self.polled[position];
            let wr_id = WrId(done.wr_id);
            if done.status != sys::IBV_WC_SUCCESS {
                let which = (epoch, wr_id.sequence());
                let how = (Status::Verbs(done.status), done.vendor_err);
                self.with_lane_io(wr_id.lane(), |lane, io, out| lane.failed(io, which, how, out));
            } else if let Some(Some(lane)) = self.lanes.get_mut(wr_id.lane())
                && lane.state.succeeded(epoch, wr_id.sequence(), &mut self.finished)
            {
                self.with_lane_io(wr_id.lane(), |lane, io, out| lane.advance(io, out));
            }
        }
    }

    #[inline(never)]
    fn poll_moved(&mut self) {
        for position in (0..self.moved.len()).rev() {
            let Some(lane) = &mut self.lanes[self.moved[position]] else { continue };
            if lane.state.expects_completions() {
                let count = lane.link.connection.resources.completions.poll(&mut self.polled).len();
                let epoch = lane.state.epoch();
                self.deliver(count, epoch);
            } else {
                lane.listed = false;
                self.moved.swap_remove(position);
            }
        }
    }

    #[cold]
    fn take_notice(&mut self, (key, notice): LaneNotice) {
        self.submit(); // A chain is built for one connection.
        let index = key.0.wrapping_sub(self.keys.start) as usize;
        let is_move = matches!(notice, Notice::Connected { .. });
        self.with_lane_io(index, |lane, io, out| lane.notice(io, notice, out));
        if is_move {
            self.choose_loopbacks(index / (self.world + 1));
        }
    }

    /// The NICs that the channel's gets come in by, other than the one that serves its flush lane.
    fn choose_loopbacks(&mut self, channel: usize) {
        let lanes = self.lanes.chunks(self.world + 1).nth(channel).and_then(<[_]>::split_last);
        let Some((Some(flush_lane), lanes)) = lanes else { return };
        let lanes = lanes.iter().flatten().filter(|lane| !lane.state.has_failed());
        let nics = lanes.map(|lane| &lane.link.connection.resources.nic);
        let served_by = flush_lane.link.path().remote;
        self.loopbacks[channel].set_nics(nics.filter(|nic| nic.index != served_by));
    }

    #[inline(never)]
    fn poll_loopbacks(&mut self) {
        for channel in 0..self.loopbacks.len() {
            let options = &self.failover_thread.options;
            if let Some((id, work)) = self.loopbacks[channel].poll(&self.regions, options) {
                self.flushes_held -= 1;
                self.chain_request(channel * (self.world + 1) + self.world, id, work);
                self.submit();
            }
        }
    }

    #[inline(always)]
    fn chain_request(&mut self, index: usize, id: RequestId, work: Work) {
        if self.work_request_count == MAX_CHAINED {
            self.submit();
        }
        let Some(lane) = &mut self.lanes[index] else {
            return self.finished.push(Completion::failure(id, unregistered(), 0));
        };
        let Some(sequence) = lane.state.admit(id, work) else {
            return self.with_lane_io(index, |lane, io, out| lane.hold(io, id, work, out));
        };
        let to = (&*lane.link.connection, lane.link.peer);
        let wr_id = WrId::new(index, sequence);
        let Some(request) = WorkRequest::new(&self.regions, to, wr_id, work) else {
            lane.chain = None;
            return self.with_lane_io(index, |lane, io, out| {
                lane.refuse(io, sequence, unregistered(), out);
            });
        };
        let work_requests = self.work_requests.as_mut_ptr();
        let position = self.work_request_count;
        self.work_request_count += 1;
        // SAFETY: both positions are below `MAX_CHAINED`, and only raw pointers reach the array.
        unsafe {
            let previous = lane.chain.map_or(ptr::null_mut(), |(_, last)| work_requests.add(last));
            work_requests.add(position).write(request);
            WorkRequest::link(work_requests.add(position), previous);
        }
        if lane.chain.is_none() {
            self.chained.push(index);
        }
        lane.chain = Some((lane.chain.map_or(position, |(first, _)| first), position));
    }
}

impl Lane {
    #[inline]
    fn list(&mut self, index: usize, moved: &mut Vec<usize>) {
        if self.state.epoch() > 0 && !mem::replace(&mut self.listed, true) {
            moved.push(index);
        }
    }
}

impl Drop for VerbsTransport {
    fn drop(&mut self) {
        // Until the warden lets go, a queue pair could outlive the regions.
        let _ = self.failover_thread.forget(self.keys.clone()).recv();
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
        if lane.peer as usize == self.world && self.loopbacks[lane.channel as usize].are_needed() {
            self.flushes_held += 1;
            return self.loopbacks[lane.channel as usize].hold(id, work);
        }
        self.chain_request(lane.index(self.world), id, work);
    }

    fn submit(&mut self) {
        for position in 0..self.chained.len() {
            self.post(self.chained[position]);
        }
        self.chained.clear();
        self.work_request_count = 0;
    }

    fn poll(&mut self, completions: &mut Vec<Completion>) {
        for channel in 0..self.channel_resources.len() {
            let count = self.channel_resources[channel].completions.poll(&mut self.polled).len();
            self.deliver(count, 0);
        }
        if !self.moved.is_empty() {
            self.poll_moved();
        }
        if self.flushes_held > 0 {
            self.poll_loopbacks();
        }
        completions.append(&mut self.finished);
    }

    /// Peers need nothing of it. This is where it hears from the warden, idle or not.
    #[inline]
    fn serve(&mut self) -> bool {
        let mut heard = false;
        while let Ok(notice) = self.notices.1.try_recv() {
            self.take_notice(notice);
            heard = true;
        }
        heard
    }

    fn abandon(&mut self, lane: LaneId) {
        let index = lane.index(self.world);
        let Some(lane) = &mut self.lanes[index] else { return };
        lane.chain = None;
        self.failover_thread.forget(lane.link.key.0..lane.link.key.0 + 1);
        self.with_lane_io(index, |lane, io, _| lane.abandon(io));
        let channel = index / (self.world + 1);
        if index % (self.world + 1) == self.world {
            self.flushes_held -= usize::from(mem::take(&mut self.loopbacks[channel]).is_holding());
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

    /// A request may have been posted again since its device was noted, so the lane knows better.
    fn route(&self, _: u8, lane: LaneId) -> Route {
        match &self.lanes[lane.index(self.world)] {
            Some(Lane { state, link, .. }) => {
                state.failed_route().cloned().unwrap_or_else(|| link.connection.route())
            }
            None => Route::named("verbs"),
        }
    }
}
