//! The transport that the engine and the allgather step in a simulation.

use crate::state::communicators::Region;
use crate::state::wire::{Effect, End, Request};
use crate::world::WorldId;
use gin_proxy::{Completion, LaneId, Limits, Place, RequestId, Route, Transport, Work};

/// It serves one context, and so has one channel.
pub struct SimTransport {
    world: WorldId,
    socket: usize,
    rank: usize,
    queue_depth: u32,
    /// By slot.
    regions: Vec<Option<Region>>,
    ticket: u64,
    pushed: Vec<Request>,
}

impl SimTransport {
    pub fn new(world: WorldId, socket: usize, rank: usize, queue_depth: usize) -> Self {
        let queue_depth = queue_depth as u32;
        Self {
            world,
            socket,
            rank,
            queue_depth,
            regions: Vec::new(),
            ticket: 0,
            pushed: Vec::new(),
        }
    }

    fn end(&self, rank: usize, Place { slot, offset }: Place) -> End {
        let region = self.regions.get(slot as usize).and_then(Option::as_ref);
        End(region.expect("the engine checks each window")[rank].clone(), offset)
    }
}

impl Transport for SimTransport {
    type Region = Region;

    /// As with a NIC, a completion does not prove that a write is visible.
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
        let rank = self.rank;
        let peer = lane.peer as usize;
        let write = |from, to, len: u32, unit| Effect::Write {
            from: self.end(rank, from),
            to: self.end(peer, to),
            len: len.into(),
            unit,
        };
        let effect = match work {
            Work::Write { from, to, len } => write(from, to, len, 1),
            Work::Packets { from, to, len } => write(from, to, len, 8),
            Work::Value { value, to, len, .. } => {
                Effect::Value { value, to: self.end(peer, to), len: len.into() }
            }
            Work::Read { from, to, len } => {
                Effect::Read { from: self.end(peer, from), to: self.end(rank, to), len: len.into() }
            }
            Work::Add { to, amount, .. } => Effect::Add { to: self.end(peer, to), amount },
            Work::FlushRead { .. } => Effect::FlushRead,
        };
        self.pushed.push(Request { socket: self.socket, peer, id, ticket: self.ticket, effect });
    }

    fn submit(&mut self) {
        if let Ok(world) = self.world.get() {
            for request in self.pushed.drain(..) {
                world.state().send(request);
            }
        }
    }

    fn poll(&mut self, completions: &mut Vec<Completion>) {
        if let Ok(world) = self.world.get() {
            completions.append(&mut world.state().sockets[self.socket].completions);
        }
    }

    fn abandon(&mut self, lane: LaneId) {
        if let Ok(world) = self.world.get() {
            world.state().sockets[self.socket].lane(lane.peer as usize).is_abandoned = true;
        }
    }

    fn device(&self, _: LaneId) -> u8 {
        0
    }

    fn route(&self, _: u8, _: LaneId) -> Route {
        Route::named("the simulated NIC")
    }
}
