//! Which way each request goes, and what a lane must remember in order to change ways.

use super::options::{Carrier, Options};
use super::region::{CopyAccess, Region};
use crate::transport::{LaneId, Place, RequestId, SIGNAL_SLOT, Work};
use gin_device::abi::WindowId;
use std::collections::VecDeque;
use std::sync::Arc;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SubTransport {
    Shm,
    Verbs,
    Staged,
}

impl SubTransport {
    fn usual(carrier: Carrier) -> Self {
        match carrier {
            Carrier::Shm => Self::Shm,
            Carrier::Verbs => Self::Verbs,
            Carrier::Tcp => Self::Staged,
        }
    }
}

pub struct Lane {
    pub carrier: Carrier,
    /// Where all of its outstanding requests are, but for those that are held.
    pub via: SubTransport,
    /// Requests that wait for the lane to leave its way, and those behind them.
    pub held: VecDeque<(RequestId, Work)>,
    /// The last place in host memory, and in GPU memory, that the NIC reached for this lane since a
    /// fence. For a flush lane: that one of the channel's gets wrote.
    pub touched: [Option<Place>; 2],
    /// Whether a fence, which is a flush read of the transport's own, is outstanding.
    pub fencing: bool,
}

pub struct Router {
    rank: usize,
    pub world: usize,
    channels: usize,
    regions: Vec<Option<Arc<Region>>>,
    /// The regions that shm or verbs does not reach everywhere.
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
            let signals = self.regions[SIGNAL_SLOT as usize].as_ref();
            let signals = signals.map(|_| Place { slot: SIGNAL_SLOT, offset: 0 });
            let touched = self.lanes.iter_mut().flat_map(|lane| &mut lane.touched);
            for at in touched.filter(|at| at.is_some_and(|at| at.slot == slot)) {
                *at = signals;
            }
        }
        old
    }

    /// With nothing staged or held, puts all lanes back on their usual ways if no region needs another.
    /// Returns whether every request then goes by shm.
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

    /// A place in no region counts as reached, so that the usual way reports it.
    #[inline(always)]
    fn access(&self, rank: usize, place: Place) -> CopyAccess {
        let copy = self.region(place).and_then(|region| region.copies.get(rank));
        copy.copied().unwrap_or(CopyAccess { one_sided: true, takes_atomics: true, on_gpu: false })
    }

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
            // Contexts may share a signal word, and then shm and the peer's agent must not both add.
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

    /// Notes a request that goes by verbs, and returns what to post for it. A flush read gets a place
    /// that the NIC reaches, or is dropped if the NIC has touched nothing that it could flush.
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
