//! The data path of the mixed transport, which hands each request to shm, verbs or the staging
//! agent.
//!
//! A lane uses one of these sub-transports at a time. To keep its requests in order, it switches
//! only once everything that it sent on the old one is complete and visible.

use super::options::Carrier;
use super::region::Region;
use super::router::{Router, SubTransport};
use super::staging_flags::StagingFlags;
use super::streams::MixedStreams;
use super::verbs::VerbsTransport;
use crate::error::{Route, Status};
use crate::shm::ShmTransport;
use crate::staging::Agent;
use crate::tcp::Listener;
use crate::transport::{
    Batch, Completion, LaneId, Limits, NAP, POLL_BATCH, RequestId, Sleep, Transport, Work,
};
use std::sync::Arc;
use std::time::Duration;

/// The longest request over TCP. The agent takes any length, but a lane that completes nothing for
/// a long time counts as stalled.
const MAX_TCP_MESSAGE: u32 = 16 << 20;
/// The low half of a fence's request id, where the engine has a lane index and so never this value.
/// The high half is the fence's lane.
const FENCE: u32 = u32::MAX;
/// Most jobs send no window signal. So until the first has come, the agent polls its verbs streams
/// only once in this many steps.
const IDLE_VERBS_POLL_INTERVAL: u32 = 16;
/// Until then, a proxy with no kernel to serve sleeps for this long between polls.
const IDLE_VERBS_SLEEP: Duration = Duration::from_millis(10);

/// One proxy thread's shm and verbs transports and its staging agent.
pub struct MixedTransport {
    /// Whether every request goes by shm, so that the router can be skipped.
    only_shm: bool,
    shm: ShmTransport,
    pub(super) verbs: Option<VerbsTransport>,
    pub(super) agent: Option<Agent<MixedStreams>>,
    pub(super) staging_flags: StagingFlags,
    /// Accepts the TCP connections. It is `None` once the transport is connected.
    pub(super) listener: Option<Listener>,
    router: Router,
    /// Whether the verbs streams are polled in every step. It is set once a region is staged over
    /// verbs, or a window signal has come that way. It stays set, since a peer may go on using a
    /// region that has been removed here.
    serves_verbs: bool,
    /// Whether the next `serve` polls all streams.
    listens_to_all: bool,
    /// Counts the calls of `serve`.
    serve_calls: u32,
    /// The lanes that hold requests back until they can switch.
    holding: Vec<LaneId>,
    /// How many fences are outstanding.
    fences: usize,
    /// The completions of requests that went to no sub-transport.
    completions: Vec<Completion>,
}

impl MixedTransport {
    pub(super) fn new(
        mut router: Router,
        shm: ShmTransport,
        verbs: Option<VerbsTransport>,
        agent: Option<Agent<MixedStreams>>,
        staging_flags: StagingFlags,
        listener: Option<Listener>,
    ) -> Self {
        Self {
            only_shm: router.reset_lanes_if_unstaged(),
            shm,
            verbs,
            agent,
            staging_flags,
            listener,
            router,
            serves_verbs: false,
            listens_to_all: false,
            serve_calls: 0,
            holding: Vec::new(),
            fences: 0,
            completions: Vec::with_capacity(POLL_BATCH),
        }
    }

    /// Sends a request on, or holds it if its lane must switch first.
    #[inline(never)]
    fn route_request(&mut self, lane: LaneId, id: RequestId, &work: &Work) {
        let via = self.router.choose(lane, work);
        let state = self.router.lane(lane);
        if via == state.via && state.held.is_empty() {
            return self.send(via, lane, id, work);
        }
        state.held.push_back((id, work));
        if state.held.len() == 1 && !self.release(lane) {
            self.holding.push(lane);
        }
    }

    /// Sends a batch on whole if its lane need not switch. The router looks only at regions, so all
    /// requests of a batch go the same way.
    #[inline(never)]
    fn route_batch(&mut self, lane: LaneId, batch: &Batch) {
        let via = self.router.choose(lane, batch.work);
        let state = self.router.lane(lane);
        let stays = via == state.via && state.held.is_empty();
        match (via, &mut self.verbs) {
            (SubTransport::Shm, _) if stays => self.shm.push_batch(lane, batch),
            (SubTransport::Verbs, Some(verbs)) if stays => {
                // This notes what the last request touches. Only flush reads are ever changed.
                self.router.for_verbs(lane, batch.work);
                verbs.push_batch(lane, batch);
            }
            _ => {
                for (id, work) in batch.requests() {
                    self.route_request(lane, id, &work);
                }
            }
        }
    }

    #[inline(always)]
    fn send(&mut self, via: SubTransport, lane: LaneId, id: RequestId, work: Work) {
        match (via, &mut self.verbs, &mut self.agent) {
            (SubTransport::Shm, ..) => self.shm.push(lane, id, work),
            (SubTransport::Verbs, Some(verbs), _) => match self.router.for_verbs(lane, work) {
                Some(work) => verbs.push(lane, id, work),
                None => self.completions.push(Completion::success(id)),
            },
            (SubTransport::Staged, verbs, Some(agent)) => {
                if let Some(verbs) = verbs {
                    verbs.note_staged(lane, work);
                }
                if self.router.lane(lane).carrier == Carrier::Shm {
                    self.staging_flags.set_own(true);
                }
                agent.push(lane, id, work);
            }
            _ => {
                let why = Status::Local("its memory is out of reach, and cannot be staged".into());
                self.completions.push(Completion::failure(id, why, 0));
            }
        }
    }

    /// Sends the lane's held requests, as far as it can switch for them. Returns whether it sent
    /// all.
    #[inline(never)]
    fn release(&mut self, lane: LaneId) -> bool {
        while let Some(&(id, work)) = self.router.lane(lane).held.front() {
            let via = self.router.choose(lane, work);
            if via != self.router.lane(lane).via && !self.can_leave(lane) {
                return false;
            }
            let state = self.router.lane(lane);
            state.via = via;
            state.held.pop_front();
            self.send(via, lane, id, work);
        }
        true
    }

    /// Returns whether the lane may leave its current sub-transport now.
    ///
    /// A NIC's acknowledgement does not prove that data is visible. So a lane leaves verbs only
    /// after a fence for each kind of memory that it touched, and this starts the next such fence.
    /// The engine counts the held request against the queue depth, which leaves room for it.
    fn can_leave(&mut self, lane: LaneId) -> bool {
        let index = lane.index(self.router.world);
        let state = self.router.lane(lane);
        match (state.via, &mut self.verbs) {
            (SubTransport::Shm, _) => self.shm.is_idle(lane),
            (SubTransport::Verbs, Some(verbs)) => {
                if !state.fencing
                    && let Some(from) = state.touched.iter_mut().find_map(Option::take)
                {
                    state.fencing = true;
                    self.fences += 1;
                    // This gives the last request before the fence a completion of its own.
                    verbs.submit();
                    let id = RequestId((index as u64) << 32 | u64::from(FENCE));
                    verbs.push(lane, id, Work::FlushRead { from });
                }
                !state.fencing
            }
            _ => self.agent.as_ref().is_none_or(|agent| agent.is_idle(lane)),
        }
    }

    /// Removes the fences' completions from `completions[first..]`. A fence that failed is reported
    /// as a failure of the request that waits for it.
    fn collect_fences(&mut self, completions: &mut Vec<Completion>, first: usize) {
        let mut position = first;
        while let Some(done) = completions.get_mut(position) {
            let is_fence = done.id.0 as u32 == FENCE;
            let lane = self.router.lanes.get_mut((done.id.0 >> 32) as usize);
            let Some(lane) = lane.filter(|lane| is_fence && lane.fencing) else {
                position += 1;
                continue;
            };
            self.fences -= 1;
            // After a failure the lane stays fenced, so that it sends nothing more.
            lane.fencing = done.failure.is_some();
            if lane.fencing
                && let Some(&(waiting, _)) = lane.held.front()
            {
                done.id = waiting;
                position += 1;
            } else {
                completions.remove(position);
            }
        }
    }

    #[inline(never)]
    fn poll_others(&mut self, completions: &mut Vec<Completion>) {
        if let Some(verbs) = &mut self.verbs {
            let first = completions.len();
            verbs.poll(completions);
            if self.fences > 0 {
                self.collect_fences(completions, first);
            }
        }
        if let Some(agent) = &mut self.agent {
            agent.poll(completions);
        }
        if !self.holding.is_empty() {
            let mut holding = std::mem::take(&mut self.holding);
            holding.retain(|&lane| !self.release(lane));
            self.holding = holding;
            self.submit();
        }
    }
}

impl Transport for MixedTransport {
    type Region = Arc<Region>;

    fn limits(&self) -> Limits {
        let shm = self.shm.limits();
        let tcp =
            Limits { max_host_message: MAX_TCP_MESSAGE, max_gpu_message: MAX_TCP_MESSAGE, ..shm };
        let in_use = [
            self.router.uses(Carrier::Shm).then_some(shm),
            self.router.uses(Carrier::Tcp).then_some(tcp),
            self.verbs.as_ref().map(|verbs| verbs.limits()),
        ];
        let stricter = |a: Limits, b: Limits| Limits {
            queue_depth: a.queue_depth.min(b.queue_depth),
            max_host_message: a.max_host_message.min(b.max_host_message),
            max_gpu_message: a.max_gpu_message.min(b.max_gpu_message),
            flush_reads: a.flush_reads | b.flush_reads,
        };
        in_use.into_iter().flatten().reduce(stricter).unwrap_or(shm)
    }

    fn set_region(&mut self, slot: u32, region: Option<Arc<Region>>) -> Option<Arc<Region>> {
        let new = region.as_deref();
        self.shm.set_region(slot, new.map(|region| region.shm.clone()));
        if let Some(verbs) = &mut self.verbs {
            verbs.set_region(slot, new.and_then(|region| region.verbs.clone()));
        }
        if let Some(agent) = &mut self.agent {
            agent.take_buffers(|| new?.spare_buffers.as_ref()?.take());
            agent.set_window(slot, new.map(|region| region.window.clone()));
        }
        self.serves_verbs |= new.is_some_and(|region| region.staged_over_verbs);
        let old = self.router.set_region(slot, region);
        let at_rest =
            self.holding.is_empty() && !self.agent.as_ref().is_some_and(Agent::is_waiting);
        self.only_shm = at_rest && self.router.reset_lanes_if_unstaged();
        old
    }

    #[inline(always)]
    fn push(&mut self, lane: LaneId, id: RequestId, work: Work) {
        match self.only_shm {
            true => self.shm.push(lane, id, work),
            // This passes a copy. With a reference to `work` itself, the shm arm too would have to
            // keep it in memory.
            false => self.route_request(lane, id, &{ work }),
        }
    }

    #[inline]
    fn push_batch(&mut self, lane: LaneId, batch: &Batch) {
        match self.only_shm {
            true => self.shm.push_batch(lane, batch),
            false => self.route_batch(lane, batch),
        }
    }

    #[inline]
    fn submit(&mut self) {
        self.shm.submit();
        if let Some(verbs) = &mut self.verbs {
            verbs.submit();
        }
        if let Some(agent) = &mut self.agent {
            agent.submit();
        }
    }

    #[inline]
    fn poll(&mut self, completions: &mut Vec<Completion>) {
        if self.only_shm {
            return self.shm.poll(completions);
        }
        // These were pushed before anything else that their lanes have outstanding.
        completions.append(&mut self.completions);
        self.shm.poll(completions);
        self.poll_others(completions);
    }

    #[inline]
    fn serve(&mut self) -> bool {
        self.shm.serve();
        let had_notices = self.verbs.as_mut().is_some_and(|verbs| verbs.serve());
        let Some(agent) = &mut self.agent else { return had_notices };
        let is_busy = agent.is_busy();
        if !is_busy {
            self.staging_flags.set_own(false);
        }
        let listens_to_all = std::mem::take(&mut self.listens_to_all);
        let listens_to_tcp = listens_to_all || self.staging_flags.any_raised();
        agent.streams_mut().listens_to_tcp = listens_to_tcp;
        self.serve_calls = self.serve_calls.wrapping_add(1);
        let is_poll_due = self.verbs.is_some()
            && (listens_to_all || self.serve_calls.is_multiple_of(IDLE_VERBS_POLL_INTERVAL));
        let moved =
            (listens_to_tcp || is_busy || self.serves_verbs || is_poll_due) && agent.serve();
        self.serves_verbs |= is_poll_due && moved;
        moved | had_notices
    }

    fn sleep(&self) -> Sleep<'_> {
        let sockets = self.agent.as_ref().and_then(|agent| agent.streams().tcp.descriptor());
        // The verbs streams are written by the peers' NICs, which raises no event here.
        let limit = if self.serves_verbs || self.agent.as_ref().is_some_and(Agent::is_busy) {
            Some(NAP)
        } else {
            self.verbs.as_ref().map(|_| IDLE_VERBS_SLEEP)
        };
        Sleep { sockets, limit }
    }

    fn listen_to_all(&mut self) {
        self.listens_to_all = true;
    }

    #[inline]
    fn allow_delayed_acks(&mut self, allowed: bool) {
        if let Some(agent) = &mut self.agent {
            agent.allow_delayed_acks(allowed);
        }
    }

    fn abandon(&mut self, lane: LaneId) {
        self.router.lane(lane).held.clear();
        self.shm.abandon(lane);
        if let Some(verbs) = &mut self.verbs {
            verbs.abandon(lane);
        }
        if let Some(agent) = &mut self.agent
            && !lane.is_flush(self.router.world)
        {
            agent.abandon(lane);
        }
    }

    fn stop_serving(&mut self, peer: usize) {
        if let Some(agent) = &mut self.agent {
            agent.stop_serving(peer);
        }
    }

    #[inline(always)]
    fn device(&self, lane: LaneId) -> u8 {
        self.verbs.as_ref().map_or(0, |verbs| verbs.device(lane))
    }

    fn route(&self, device: u8, lane: LaneId) -> Route {
        let state = &self.router.lanes[lane.index(self.router.world)];
        match (state.via, &self.verbs, &self.agent) {
            (SubTransport::Staged, _, Some(agent)) => agent.streams().route(lane.peer as usize),
            (SubTransport::Verbs | SubTransport::Staged, Some(verbs), _) => {
                verbs.route(device, lane)
            }
            _ => self.shm.route(device, lane),
        }
    }
}
