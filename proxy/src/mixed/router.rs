//! Chooses the sub-transport for each request, and keeps what a lane must remember in order to
//! switch.

use super::options::{Carrier, Options};
use super::region::{CopyAccess, Region};
use crate::transport::{LaneId, Place, RequestId, SIGNAL_SLOT, Work};
use gin_device::abi::WindowId;
use std::collections::VecDeque;
use std::sync::Arc;

/// One of the three parts of the mixed transport.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SubTransport {
    Shm,
    Verbs,
    Staged,
}

impl SubTransport {
    /// The sub-transport for windows that `carrier` reaches without trouble.
    fn usual(carrier: Carrier) -> Self {
        match carrier {
            Carrier::Shm => Self::Shm,
            Carrier::Verbs => Self::Verbs,
            Carrier::Tcp => Self::Staged,
        }
    }
}

/// The routing state of one lane.
pub struct Lane {
    pub carrier: Carrier,
    /// The sub-transport that has all of the lane's outstanding requests, except those that are
    /// held.
    pub via: SubTransport,
    /// A request that waits for the lane to switch sub-transports, and those behind it.
    pub held: VecDeque<(RequestId, Work)>,
    /// The last place in host memory (index 0) and in GPU memory (index 1) that the NIC accessed
    /// for this lane since its last fence. A flush lane has the last place that one of its
    /// channel's gets wrote.
    pub touched: [Option<Place>; 2],
    /// Whether a *fence* is outstanding: a flush read that the transport issued itself, in order to
    /// leave verbs.
    pub fencing: bool,
}

/// The lanes' routing state, and the regions that it depends on.
pub struct Router {
    rank: usize,
    pub world: usize,
    channels: usize,
    regions: Vec<Option<Arc<Region>>>,
    /// How many regions need the agent on a carrier that is usually one-sided.
    staged_regions: usize,
    pub lanes: Vec<Lane>,
}

impl Router {
    pub fn new(options: &Options, channels: usize) -> Self {
        let lane = |&carrier: &Carrier| Lane {
            carrier,
            via: SubTransport::usual(carrier),
            held: VecDeque::new(),
            touched: [None; 2],
            fencing: false,
        };
        let flush = if options.uses(Carrier::Verbs) { Carrier::Verbs } else { Carrier::Shm };
        let carriers = (0..channels).flat_map(|_| options.carriers.iter().chain([&flush]));
        Self {
            rank: options.rank,
            world: options.world(),
            channels,
            regions: vec![None; WindowId::SLOTS],
            staged_regions: 0,
            lanes: carriers.map(lane).collect(),
        }
    }

    #[inline(always)]
    pub fn lane(&mut self, lane: LaneId) -> &mut Lane {
        &mut self.lanes[lane.index(self.world)]
    }

    pub fn uses(&self, carrier: Carrier) -> bool {
        self.lanes.iter().take(self.world).any(|lane| lane.carrier == carrier)
    }

    pub fn set_region(&mut self, slot: u32, region: Option<Arc<Region>>) -> Option<Arc<Region>> {
        let is_staged = |region: &Option<Arc<Region>>| {
            usize::from(region.as_ref().is_some_and(|region| region.needs_agent()))
        };
        self.staged_regions += is_staged(&region);
        let old = std::mem::replace(&mut self.regions[slot as usize], region);
        self.staged_regions -= is_staged(&old);
        if old.is_some() {
            // The old region cannot be read any more, but a fence must still wait for its requests.
            // So the fence reads the signal table instead.
            let signals = self.regions[SIGNAL_SLOT as usize].as_ref();
            let signals = signals.map(|_| Place { slot: SIGNAL_SLOT, offset: 0 });
            for lane in &mut self.lanes {
                for touched in &mut lane.touched {
                    if touched.is_some_and(|place| place.slot == slot) {
                        *touched = signals;
                    }
                }
            }
        }
        old
    }

    /// Puts all lanes back on their usual sub-transports, if no region needs the agent. No request
    /// may be staged or held. Returns whether every request then goes by shm.
    pub fn reset_lanes_if_unstaged(&mut self) -> bool {
        if self.staged_regions > 0 {
            return false;
        }
        for lane in &mut self.lanes {
            lane.via = SubTransport::usual(lane.carrier);
        }
        self.lanes.iter().all(|lane| lane.via == SubTransport::Shm)
    }

    #[inline(always)]
    fn region(&self, place: Place) -> Option<&Region> {
        self.regions.get(place.slot as usize)?.as_deref()
    }

    /// Returns how `rank`'s copy of a place can be accessed. A place in no region counts as
    /// one-sided, so that the usual sub-transport reports the error.
    #[inline(always)]
    fn access(&self, rank: usize, place: Place) -> CopyAccess {
        let copy = self.region(place).and_then(|region| region.copies.get(rank));
        copy.copied().unwrap_or(CopyAccess { one_sided: true, takes_atomics: true, on_gpu: false })
    }

    /// Returns the sub-transport that must carry `work`.
    #[inline(always)]
    pub fn choose(&self, id: LaneId, work: Work) -> SubTransport {
        let lane = &self.lanes[id.index(self.world)];
        // Senders may share a window's word, and a NIC's atomics are not atomic with respect to a CPU's,
        // a GPU's or another NIC's. So the target's agent makes these additions.
        if let Work::Add { to, .. } = work
            && to.slot != SIGNAL_SLOT
            && lane.carrier == Carrier::Verbs
        {
            return SubTransport::Staged;
        }
        if self.staged_regions == 0 && lane.via != SubTransport::Staged {
            return lane.via;
        }
        let (remote, local) = match work {
            Work::FlushRead { .. } => return lane.via,
            // A signal follows its staged data, which saves the lane a switch. The exception is a
            // word that contexts share over shm, since this rank and the peer's agent must not both
            // add to it.
            Work::Add { to: Place { slot: SIGNAL_SLOT, .. }, .. }
                if lane.via == SubTransport::Staged
                    && self.staged_regions > 0
                    && (lane.carrier != Carrier::Shm || self.channels == 1) =>
            {
                return SubTransport::Staged;
            }
            Work::Add { to, .. } if !self.access(id.peer as usize, to).takes_atomics => {
                return SubTransport::Staged;
            }
            Work::Add { to, .. } | Work::Value { to, .. } => (to, None),
            Work::Write { from, to, .. } | Work::Packets { from, to, .. } => (to, Some(from)),
            Work::Read { from, to, .. } => (from, Some(to)),
        };
        let unregistered = |local| self.region(local).is_some_and(|region| !region.registered);
        let one_sided = self.access(id.peer as usize, remote).one_sided
            && !(lane.carrier == Carrier::Verbs && local.is_some_and(unregistered));
        if one_sided { SubTransport::usual(lane.carrier) } else { SubTransport::Staged }
    }

    /// Notes what a request that goes by verbs touches, and returns the work to post for it. A
    /// flush read is redirected to a place that the NIC can reach, or dropped if the NIC has
    /// touched nothing that it could flush.
    #[inline(always)]
    pub fn for_verbs(&mut self, id: LaneId, work: Work) -> Option<Work> {
        let peer = id.peer as usize;
        let remote = match work {
            Work::FlushRead { from }
                if peer == self.world || !self.access(peer, from).one_sided =>
            {
                let [host, gpu] = self.lane(id).touched;
                return gpu.or(host).map(|from| Work::FlushRead { from });
            }
            Work::Read { from, to, .. } => {
                if self.access(self.rank, to).on_gpu {
                    self.lane(LaneId { peer: self.world as u32, ..id }).touched[1] = Some(to);
                }
                from
            }
            Work::FlushRead { from } => from,
            Work::Write { to, .. }
            | Work::Packets { to, .. }
            | Work::Value { to, .. }
            | Work::Add { to, .. } => to,
        };
        let on_gpu = self.access(peer, remote).on_gpu;
        self.lane(id).touched[usize::from(on_gpu)] = Some(remote);
        Some(work)
    }
}
