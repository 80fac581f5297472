//! The transport through which the real engine and the real allgather use the simulated wire.

use crate::state::{Effect, Location, Region, Request};
use crate::world::{World, WorldId};
use gin_proxy::{Completion, LaneId, Limits, Place, RequestId, Route, Transport, Work};

/// A transport that turns work into the wire's requests. It serves one context, and so has one lane to each
/// peer.
pub struct SimTransport {
    world: WorldId,
    /// The index of its endpoint on the wire.
    endpoint: usize,
    rank: usize,
    queue_depth: u32,
    /// By slot.
    regions: Vec<Option<Region>>,
    /// The ring ticket of the descriptor whose work is being pushed.
    ticket: u64,
    /// Requests that have been pushed and not submitted.
    pushed: Vec<Request>,
}

impl SimTransport {
    /// The transport for the engine of a member's `context`, or with none for its allgather.
    pub fn attach(world: &World, member: usize, context: Option<u32>, queue_depth: usize) -> Self {
        let mut state = world.state();
        let rank = state.communicators.member(member).rank;
        let peers = state.communicators.shared(member).processes.clone();
        Self {
            world: world.id(),
            endpoint: state.wire.attach(member, peers[rank], peers, context),
            rank,
            queue_depth: queue_depth as u32,
            regions: Vec::new(),
            ticket: 0,
            pushed: Vec::new(),
        }
    }

    /// Finds a place in `rank`'s copy of a region.
    fn locate(&self, rank: usize, Place { slot, offset }: Place) -> Location {
        let region = self.regions.get(slot as usize).and_then(Option::as_ref);
        Location { memory: region.expect("the engine checks each window")[rank].clone(), offset }
    }
}

impl Transport for SimTransport {
    type Region = Region;
    const TRACKS_TICKETS: bool = true;

    /// As with a NIC, a completion does not prove that a write is visible, so a quiet needs flush reads.
    fn limits(&self) -> Limits {
        Limits {
            queue_depth: self.queue_depth,
            max_host_message: 1 << 30,
            max_gpu_message: 1 << 30,
            flush_reads: true,
        }
    }

    fn set_region(&mut self, slot: u32, region: Option<Region>) -> Option<Region> {
        self.regions.resize(self.regions.len().max(slot as usize + 1), None);
        std::mem::replace(&mut self.regions[slot as usize], region)
    }

    fn note_ticket(&mut self, ticket: u64) {
        self.ticket = ticket;
    }

    fn push(&mut self, lane: LaneId, id: RequestId, work: Work) {
        let peer = lane.peer as usize;
        let local = |place| self.locate(self.rank, place);
        let remote = |place| self.locate(peer, place);
        let effect = match work {
            Work::Write { from, to, len } => {
                Effect::Write { from: local(from), to: remote(to), len: len.into(), unit: 1 }
            }
            Work::Packets { from, to, len } => {
                Effect::Write { from: local(from), to: remote(to), len: len.into(), unit: 8 }
            }
            Work::Value { value, to, len, .. } => {
                Effect::Value { value, to: remote(to), len: len.into() }
            }
            Work::Read { from, to, len } => {
                Effect::Read { from: remote(from), to: local(to), len: len.into() }
            }
            Work::Add { to, amount, .. } => Effect::Add { to: remote(to), amount },
            Work::FlushRead { .. } => Effect::FlushRead,
        };
        self.pushed.push(Request {
            endpoint: self.endpoint,
            peer,
            id,
            ticket: self.ticket,
            effect,
        });
    }

    fn submit(&mut self) {
        let Ok(world) = self.world.get() else { return };
        let state = &mut *world.state();
        for request in self.pushed.drain(..) {
            state.wire.post(request, &mut state.scheduler, &mut state.injector);
        }
    }

    fn poll(&mut self, completions: &mut Vec<Completion>) {
        if let Ok(world) = self.world.get() {
            world.state().wire.poll(self.endpoint, completions);
        }
    }

    fn abandon(&mut self, lane: LaneId) {
        if let Ok(world) = self.world.get() {
            world.state().wire.abandon(self.endpoint, lane.peer as usize);
        }
    }

    fn device(&self, _: LaneId) -> u8 {
        0
    }

    fn route(&self, _: u8, _: LaneId) -> Route {
        Route::named("the simulated NIC")
    }
}
