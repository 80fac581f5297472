//! Connected ranks, each with a minimal stand-in for the engine on top of its transport.

use super::fake_gpu::{FakeGpu, application_memory};
use gin_proxy::mixed::{Carrier, Mixed, MixedTransport, Options, PeerGpu, Region};
use gin_proxy::{
    Allocation, Batch, Fabric, LaneId, Memory, Offsets, Place, RequestId, SIGNAL_SLOT, Status,
    Transport, Usage, Work,
};
use std::collections::{BTreeMap, VecDeque};
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub const CHANNELS: u32 = 2;
pub const DEPTH: u32 = 32;
/// Only a test that has failed waits this long.
const DEADLINE: Duration = Duration::from_secs(60);

/// Where a window lives.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Host,
    Gpu,
    /// Host memory of the application's, at an odd address.
    Owned,
}

/// The settings of a rank whose peers are all other processes.
pub fn options(rank: usize, carriers: Vec<Carrier>) -> Options {
    Options {
        rank,
        same_process: vec![false; carriers.len()],
        peer_gpus: vec![PeerGpu::Same; carriers.len()],
        inbox: None,
        carriers,
        queue_depth: DEPTH,
        address: Ipv4Addr::LOCALHOST.into(),
        sockets: 3,
        timeout: DEADLINE,
        health: Arc::default(),
    }
}

/// A fabric for a rank with that GPU.
pub fn fabric(options: Options, gpu: Arc<FakeGpu>) -> Mixed {
    Mixed::new(Options { inbox: Some(gpu.inbox.clone()), ..options }, Some(gpu))
}

pub fn at(slot: u32, offset: u64) -> Place {
    Place { slot, offset }
}

fn request_id(lane: LaneId, sequence: u32) -> RequestId {
    RequestId(u64::from(sequence) << 32 | u64::from(lane.channel << 16 | lane.peer))
}

/// The progress of one lane's requests.
#[derive(Default)]
pub struct LaneLog {
    waiting: VecDeque<Work>,
    pushed: u32,
    /// How many requests have succeeded.
    pub done: u32,
    /// The request that failed.
    pub failure: Option<(u32, Status)>,
}

/// One rank's fabric, transport, fake GPU and windows.
pub struct Rank {
    /// Gone once the rank has left.
    pub transport: Option<MixedTransport>,
    pub fabric: Mixed,
    pub gpu: FakeGpu,
    pub windows: BTreeMap<u32, Arc<Allocation>>,
    /// By channel and peer.
    pub lanes: BTreeMap<(u32, u32), LaneLog>,
}

impl Rank {
    pub fn transport(&mut self) -> &mut MixedTransport {
        self.transport.as_mut().unwrap()
    }

    pub fn post(&mut self, channel: u32, peer: usize, work: Work) {
        self.lanes.entry((channel, peer as u32)).or_default().waiting.push_back(work);
    }

    /// Pushes a batch at once. Its lane must have room, and nothing waiting.
    pub fn push_batch(&mut self, channel: u32, peer: usize, work: Work, offsets: &[Offsets]) {
        let lane_id = LaneId { channel, peer: peer as u32 };
        let lane = self.lanes.entry((channel, lane_id.peer)).or_default();
        assert!(lane.waiting.is_empty());
        let first_id = request_id(lane_id, lane.pushed);
        lane.pushed += offsets.len() as u32;
        self.transport().push_batch(lane_id, &Batch { first_id, work, offsets });
    }

    pub fn lane(&self, channel: u32, peer: usize) -> &LaneLog {
        &self.lanes[&(channel, peer as u32)]
    }

    /// Why the lane failed, and at which request.
    pub fn failure(&self, channel: u32, peer: usize) -> (u32, String) {
        let (request, status) = self.lane(channel, peer).failure.as_ref().expect("no failure");
        (*request, status.to_string())
    }

    pub fn is_done(&self) -> bool {
        let is_done = |lane: &LaneLog| lane.waiting.is_empty() && lane.done == lane.pushed;
        self.transport.is_none()
            || self.lanes.values().all(|lane| lane.failure.is_some() || is_done(lane))
    }

    pub fn step(&mut self) {
        self.gpu.step();
        let Some(transport) = &mut self.transport else { return };
        for (&(channel, peer), lane) in &mut self.lanes {
            while lane.failure.is_none()
                && lane.pushed - lane.done < DEPTH
                && let Some(work) = lane.waiting.pop_front()
            {
                let lane_id = LaneId { channel, peer };
                transport.push(lane_id, request_id(lane_id, lane.pushed), work);
                lane.pushed += 1;
            }
        }
        transport.submit();
        transport.serve();
        let mut completions = Vec::new();
        if self.lanes.values().any(|lane| lane.failure.is_none() && lane.done < lane.pushed) {
            transport.poll(&mut completions);
        }
        for completion in completions {
            let id = completion.id.0;
            let request = (id >> 32) as u32;
            let channel = id as u32 >> 16;
            let peer = id as u16 as u32;
            let lane = self.lanes.get_mut(&(channel, peer)).unwrap();
            if lane.failure.is_some() {
                continue;
            }
            assert!((lane.done..lane.pushed).contains(&request), "a completion is out of order");
            match completion.failure {
                None => lane.done = request + 1,
                Some(failure) => {
                    lane.failure = Some((request, failure.status));
                    transport.abandon(LaneId { channel, peer });
                }
            }
        }
    }

    /// What a kernel would see.
    pub fn read(&self, from: Place, len: usize) -> Vec<u8> {
        // SAFETY: inside the window.
        unsafe { std::slice::from_raw_parts(self.pointer(from, len), len) }.into()
    }

    pub fn word(&self, from: Place) -> u64 {
        bytemuck::pod_read_unaligned(&self.read(from, 8))
    }

    pub fn write(&self, to: Place, bytes: &[u8]) {
        // SAFETY: inside the window.
        unsafe { self.pointer(to, bytes.len()).copy_from(bytes.as_ptr(), bytes.len()) }
    }

    fn pointer(&self, place: Place, len: usize) -> *mut u8 {
        let window = &self.windows[&place.slot];
        assert!(window.holds(place.offset, len as u64));
        (window.kernel_address() + place.offset) as _
    }
}

/// All ranks of a job, which one thread steps in turn.
pub struct Rig {
    pub ranks: Vec<Rank>,
    /// Keeps alive the memory that fake imports point into.
    kept: Vec<Arc<Allocation>>,
}

impl Rig {
    pub fn uniform(world: usize, carrier: Carrier) -> Self {
        Self::new(world, |rank, gpu| fabric(options(rank, vec![carrier; world]), gpu))
    }

    /// Connects the fabrics that `make` returns, and gives each a page of signals in host memory.
    pub fn new(world: usize, make: impl Fn(usize, Arc<FakeGpu>) -> Mixed) -> Self {
        let open = |rank| {
            let gpu = FakeGpu::default();
            let fabric = make(rank, Arc::new(gpu.clone()));
            let (mut transport, addresses) =
                fabric.open(&Vec::from_iter(0..CHANNELS as usize)).unwrap();
            transport.allow_delayed_acks(true);
            let transport = Some(transport);
            let windows = BTreeMap::new();
            let lanes = BTreeMap::new();
            (Rank { transport, fabric, gpu, windows, lanes }, addresses)
        };
        let (mut ranks, addresses): (Vec<_>, Vec<_>) = (0..world).map(open).unzip();
        std::thread::scope(|scope| {
            for (index, Rank { fabric, transport, .. }) in ranks.iter_mut().enumerate() {
                let theirs: Vec<_> = addresses.iter().map(|each| each[index].clone()).collect();
                scope.spawn(move || fabric.connect(transport.as_mut().unwrap(), &theirs).unwrap());
            }
        });
        let mut rig = Self { ranks, kept: Vec::new() };
        rig.add_window(SIGNAL_SLOT, Kind::Host, 4096);
        rig
    }

    /// Offers and attaches a new allocation on each rank, without installing it.
    pub fn register(
        &mut self,
        kind: Kind,
        len: u64,
        usage: Usage,
    ) -> Vec<(Arc<Allocation>, Arc<Region>)> {
        let offer = |rank: &Rank| {
            let memory = Arc::new(match kind {
                Kind::Host => Allocation::host(len).unwrap(),
                Kind::Gpu => application_memory(len, 0, Memory::Device),
                Kind::Owned => application_memory(len, 3, Memory::Host),
            });
            (rank.fabric.offer(&memory, usage).unwrap(), memory)
        };
        let offers: Vec<_> = self.ranks.iter().map(offer).collect();
        let keys: Vec<_> = offers.iter().map(|(offer, _)| offer.key.clone()).collect();
        self.kept.extend(offers.iter().filter(|_| kind == Kind::Gpu).map(|offer| offer.1.clone()));
        let attached = self.ranks.iter().zip(&offers);
        attached
            .map(|(rank, (offer, memory))| {
                (memory.clone(), rank.fabric.attach(&offer.held, &keys).unwrap())
            })
            .collect()
    }

    pub fn add_window(&mut self, slot: u32, kind: Kind, len: u64) -> Vec<Arc<Region>> {
        let usage = if slot == SIGNAL_SLOT { Usage::Signals } else { Usage::Data };
        let registered = self.register(kind, len, usage);
        let install = |(rank, (memory, region)): (&mut Rank, (_, Arc<Region>))| {
            rank.windows.insert(slot, memory);
            rank.transport().set_region(slot, Some(region.clone()));
            region
        };
        self.ranks.iter_mut().zip(registered).map(install).collect()
    }

    /// Steps the ranks in `stepped`, asking `is_over` after every single step.
    pub fn run_some(&mut self, stepped: &[usize], mut is_over: impl FnMut(&[Rank]) -> bool) {
        let end = Instant::now() + DEADLINE;
        for &rank in stepped.iter().cycle() {
            self.ranks[rank].step();
            if is_over(&self.ranks) {
                return;
            }
            assert!(Instant::now() < end, "no progress");
        }
    }

    pub fn run_until(&mut self, is_over: impl FnMut(&[Rank]) -> bool) {
        self.run_some(&Vec::from_iter(0..self.ranks.len()), is_over);
    }

    pub fn finish(&mut self) {
        self.run_until(|ranks| ranks.iter().all(Rank::is_done));
    }
}
