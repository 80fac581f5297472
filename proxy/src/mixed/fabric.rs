//! The set-up side of the mixed transport: connects to each peer by its carrier, and registers
//! windows with every carrier in use.

use super::options::{Carrier, Options, PeerGpu};
use super::region::{CopyAccess, Region, SpareBuffers};
use super::router::Router;
use super::staging_flags::StagingFlags;
use super::streams::MixedStreams;
use super::transport::MixedTransport;
use super::verbs::{RegisteredMemory, Verbs};
use crate::error::SetupError;
use crate::memory::{Allocation, Gpu, Memory};
use crate::shm::{self, Shm};
use crate::staging::{Agent, Buffers, Window};
use crate::tcp::{self, ConnectLimits, Listener, TcpStreams};
use crate::transport::{Fabric, Failovers, Offer, Usage, decode_each, encode};
use serde::{Deserialize, Serialize};
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};

/// The set-up message that one transport sends to the matching transport of one peer. The parts
/// that the pair does not use are empty.
#[derive(Serialize, Deserialize)]
struct Address {
    tcp: Option<tcp::Address>,
    staging_flag: Vec<u8>,
    verbs: Vec<u8>,
    verbs_stream: Vec<u8>,
}

/// What the other ranks need in order to access this rank's copy of a window.
#[derive(Serialize, Deserialize)]
struct Key {
    /// Tells this window from earlier ones in its slot, for staged frames.
    epoch: u32,
    memory: Memory,
    shm: Vec<u8>,
    /// The verbs key, or why registration failed. `None` if the memory was not offered to a NIC.
    verbs: Option<Result<Vec<u8>, String>>,
}

/// Keeps an allocation on offer with every carrier.
pub struct Held {
    allocation: Arc<Allocation>,
    usage: Usage,
    _shm: Option<shm::Held>,
    verbs: Option<Arc<RegisteredMemory>>,
}

/// One rank's fabric for the mixed transport.
pub struct Mixed {
    options: Options,
    shm: Shm,
    verbs: Option<Verbs>,
    next_epoch: AtomicU32,
    spare_buffers: Arc<SpareBuffers>,
    /// How many agents have been created for which no staging buffers have been allocated yet.
    agents_without_buffers: AtomicUsize,
}

impl Mixed {
    pub fn new(options: Options, gpu: Option<Arc<dyn Gpu>>) -> Self {
        let Options { rank, queue_depth, .. } = options;
        let inbox = options.inbox.clone();
        Self {
            shm: Shm { rank, world: options.world(), queue_depth, gpu, inbox },
            options,
            verbs: None,
            next_epoch: AtomicU32::new(0),
            spare_buffers: Arc::default(),
            agents_without_buffers: AtomicUsize::new(0),
        }
    }

    /// Adds the rank's NICs. They must be added exactly if some peer's carrier is `Verbs`.
    #[cfg(feature = "verbs")]
    pub fn with_verbs(self, verbs: Verbs) -> Self {
        Self { verbs: Some(verbs), ..self }
    }

    fn peers(&self) -> std::ops::Range<usize> {
        0..self.options.world()
    }

    fn has_neighbours(&self) -> bool {
        self.peers().any(|peer| self.options.is_neighbour(peer))
    }

    fn stages_over_tcp(&self) -> bool {
        self.options.uses(Carrier::Tcp) || self.has_neighbours()
    }

    /// Opens a listener if any peer needs sockets. It listens beyond loopback only if a peer needs
    /// that.
    fn listen(&self) -> Result<Option<Listener>, SetupError> {
        let options = &self.options;
        let wanted: Vec<_> = self.peers().map(|peer| options.sockets_to(peer)).collect();
        let has_remote_peer =
            self.peers().any(|peer| wanted[peer] > 0 && !options.is_neighbour(peer));
        let ip = if has_remote_peer { options.address } else { Ipv4Addr::LOCALHOST.into() };
        if wanted.iter().all(|&sockets| sockets == 0) {
            return Ok(None);
        }
        Ok(Some(Listener::bind(ip, wanted)?))
    }

    /// Allocates staging buffers for each agent that has none yet.
    fn allocate_buffers(&self, gpu: &dyn Gpu) -> Result<Arc<SpareBuffers>, SetupError> {
        while self.agents_without_buffers.load(Ordering::Relaxed) > 0 {
            self.spare_buffers.put(
                Buffers::new(gpu, self.options.uses(Carrier::Tcp))
                    .map_err(SetupError::during("making staging buffers"))?,
            );
            self.agents_without_buffers.fetch_sub(1, Ordering::Relaxed);
        }
        Ok(self.spare_buffers.clone())
    }

    /// Maps the copies of the ranks that shm reaches, this rank's included. A neighbour's copy that
    /// cannot be mapped will be staged, and `reasons` gets the cause.
    fn map_copies(
        &self,
        held: &Held,
        keys: &[Key],
        reasons: &mut StagingReasons,
    ) -> Result<shm::Region, SetupError> {
        let mut copies = vec![None; keys.len()];
        for (rank, key) in keys.iter().enumerate() {
            if rank == self.options.rank {
                copies[rank] = Some(held.allocation.clone());
            } else if self.options.carriers[rank] == Carrier::Shm {
                match self.shm.map(&key.shm, self.options.is_thread(rank)) {
                    Ok(copy) => copies[rank] = Some(copy),
                    Err(why) if self.options.is_neighbour(rank) => {
                        reasons.add(rank, "cannot be mapped", &why.0)
                    }
                    Err(why) => {
                        return Err(SetupError(format!("mapping rank {rank}'s memory: {why}")));
                    }
                }
            }
        }
        Ok(shm::Region::new(copies))
    }
}

/// The reasons why a region is staged. Ranks mostly fail alike, so each cause is given once.
#[derive(Default)]
struct StagingReasons {
    causes: Vec<String>,
    /// One for each cause, with the first rank that had it.
    sentences: Vec<String>,
}

impl StagingReasons {
    const MAX_CAUSES: usize = 4;

    fn add(&mut self, rank: usize, what: &str, why: &str) {
        if self.causes.len() < Self::MAX_CAUSES && self.causes.iter().all(|cause| cause != why) {
            self.causes.push(why.into());
            self.sentences.push(format!("rank {rank}'s memory {what}: {why}"));
        }
    }

    fn into_text(self) -> Option<String> {
        (!self.sentences.is_empty()).then(|| self.sentences.join("; "))
    }
}

// SAFETY: it gives only what shm has mapped.
unsafe impl Fabric for Mixed {
    type Transport = MixedTransport;
    type Held = Held;

    fn nic(&self, context: usize) -> Option<String> {
        self.verbs.as_ref()?.nic(context)
    }

    fn failovers(&self) -> Failovers {
        self.verbs.as_ref().map(|verbs| verbs.failovers()).unwrap_or_default()
    }

    /// With any TCP peer, signals live in host memory: an agent updates a word there in a fraction
    /// of the time that one in GPU memory takes.
    fn signal_memory(&self) -> Memory {
        match &self.verbs {
            Some(verbs) if !self.options.uses(Carrier::Tcp) => verbs.signal_memory(),
            _ => Memory::Host,
        }
    }

    fn signals_by_cpu(&self) -> bool {
        !self.options.uses(Carrier::Verbs)
    }

    fn open(&self, contexts: &[usize]) -> Result<(MixedTransport, Vec<Vec<u8>>), SetupError> {
        let options = &self.options;
        let gpu = &self.shm.gpu;
        if options.uses(Carrier::Verbs) != self.verbs.is_some() {
            return Err(SetupError(
                "verbs must be set up exactly when a peer is reached by it".into(),
            ));
        }
        let by_verbs: Vec<_> = options.carriers.iter().map(|&by| by == Carrier::Verbs).collect();
        let mut verbs_transport = None;
        let mut verbs_streams = None;
        let mut verbs_addresses = Vec::new();
        let mut stream_addresses = Vec::new();
        if let Some(verbs) = &self.verbs {
            let (transport, addresses) = verbs.open_to(contexts, &by_verbs)?;
            verbs_transport = Some(transport);
            verbs_addresses = addresses;
            if let Some(&context) = contexts.first() {
                // A NIC reaches all host memory, so without a GPU the streams carry only window signals.
                let (streams, addresses) = verbs.open_streams(context, &by_verbs, gpu.is_some())?;
                verbs_streams = Some(streams);
                stream_addresses = addresses;
            }
        }

        let listener = self.listen()?;
        let mut staging_flags = StagingFlags::default();
        let staging_flag = if self.has_neighbours() { staging_flags.offer()? } else { Vec::new() };
        if options.uses(Carrier::Tcp) {
            staging_flags.always_listen();
        }
        let mut addresses = Vec::new();
        for peer in self.peers() {
            addresses.push(encode(&Address {
                tcp: listener.as_ref().and_then(|listener| listener.address_for(peer)),
                staging_flag: if options.is_neighbour(peer) {
                    staging_flag.clone()
                } else {
                    Vec::new()
                },
                verbs: verbs_addresses.get(peer).cloned().unwrap_or_default(),
                verbs_stream: stream_addresses.get(peer).cloned().unwrap_or_default(),
            })?);
        }

        let mut agent = None;
        if verbs_streams.is_some() || self.stages_over_tcp() {
            let tcp = TcpStreams::new(options.rank, Vec::new())?;
            let mixed_streams = MixedStreams { tcp, verbs: verbs_streams, listens_to_tcp: false };
            let place = (options.rank, options.world());
            agent = Some(Agent::new(mixed_streams, place, contexts.len(), options.inbox.clone())?);
            self.agents_without_buffers.fetch_add(1, Ordering::Relaxed);
        }
        let router = Router::new(options, contexts.len());
        let shm = self.shm.open(contexts)?.0;
        let transport =
            MixedTransport::new(router, shm, verbs_transport, agent, staging_flags, listener);
        Ok((transport, addresses))
    }

    fn connect(
        &self,
        transport: &mut MixedTransport,
        addresses: &[Vec<u8>],
    ) -> Result<(), SetupError> {
        let options = &self.options;
        let peers: Vec<Address> = decode_each(addresses, options.world())?;
        let each = |part: fn(&Address) -> &Vec<u8>| Vec::from_iter(peers.iter().map(part).cloned());
        if let (Some(verbs), Some(lanes)) = (&self.verbs, &mut transport.verbs) {
            verbs.connect(lanes, &each(|peer| &peer.verbs))?;
        }
        let Some(mixed_streams) = transport.agent.as_mut().map(Agent::streams_mut) else {
            return Ok(());
        };
        if let (Some(verbs), Some(streams)) = (&self.verbs, &mut mixed_streams.verbs) {
            verbs.connect_streams(streams, &each(|peer| &peer.verbs_stream))?;
        }
        if let Some(listener) = transport.listener.take() {
            let neighbours = self.peers().filter(|&peer| options.is_neighbour(peer));
            for peer in neighbours {
                transport.staging_flags.watch(&peers[peer].staging_flag);
            }
            let addresses: Vec<_> = peers.iter().map(|peer| peer.tcp).collect();
            let limits = ConnectLimits { timeout: options.timeout, health: &options.health };
            let sockets = listener.connect(options.rank, &addresses, limits)?;
            mixed_streams.tcp = TcpStreams::new(options.rank, sockets)?;
            // Each neighbour maps this rank's flag before it connects, so all of them have done so
            // by now.
            transport.staging_flags.withdraw_offer();
        }
        Ok(())
    }

    fn offer(&self, allocation: &Arc<Allocation>, usage: Usage) -> Result<Offer<Held>, SetupError> {
        let memory = allocation.memory();
        let mut registrations = Vec::new();
        let epoch = self.next_epoch.fetch_add(1, Ordering::Relaxed);
        let mut key = Key { epoch, memory, shm: Vec::new(), verbs: None };
        let mut held = Held { allocation: allocation.clone(), usage, _shm: None, verbs: None };
        if let Some(verbs) = &self.verbs
            && usage != Usage::Direct
        {
            match verbs.offer(allocation, usage) {
                Ok(offer) => {
                    key.verbs = Some(Ok(offer.key));
                    held.verbs = Some(offer.held);
                    registrations.push(offer.registration);
                }
                // Without GPUDirect, a window in GPU memory is staged.
                Err(why) if memory == Memory::Device && usage == Usage::Data => {
                    key.verbs = Some(Err(why.0));
                    registrations.push("staged through host memory".into());
                }
                Err(why) => return Err(why),
            }
        }
        if self.options.uses(Carrier::Shm) {
            let offer = self.shm.offer(allocation, usage)?;
            key.shm = offer.key;
            held._shm = Some(offer.held);
            registrations.push(offer.registration);
        }
        drop(allocation.take_file());
        if self.options.uses(Carrier::Tcp) {
            registrations.push(match memory {
                Memory::Device => "staged through host memory for tcp".into(),
                Memory::Host => "host memory for tcp".into(),
            });
        }
        Ok(Offer { key: encode(&key)?, registration: registrations.join("; "), held })
    }

    fn attach(&self, held: &Held, keys: &[Vec<u8>]) -> Result<Arc<Region>, SetupError> {
        let Options { rank: own, carriers, .. } = &self.options;
        let keys = decode_each::<Key>(keys, carriers.len())?;
        let mut reasons = StagingReasons::default();
        let shm = self.map_copies(held, &keys, &mut reasons)?;

        let mut verbs_keys = vec![None; keys.len()];
        let mut staged_over_verbs = false;
        for rank in self.peers().filter(|&rank| rank == *own || carriers[rank] == Carrier::Verbs) {
            match &keys[rank].verbs {
                Some(Ok(key)) => verbs_keys[rank] = Some(&key[..]),
                Some(Err(why)) => {
                    reasons.add(rank, "cannot be registered", why);
                    staged_over_verbs = true;
                }
                None => {}
            }
        }
        let verbs =
            self.verbs.as_ref().map(|verbs| verbs.attach_some(held.verbs.as_ref(), &verbs_keys));

        let access = |rank: usize| CopyAccess {
            one_sided: match carriers[rank] {
                Carrier::Shm => shm.of(rank).is_some(),
                Carrier::Verbs => verbs_keys[rank].is_some(),
                Carrier::Tcp => false,
            },
            takes_atomics: carriers[rank] != Carrier::Shm
                || keys[rank].memory == Memory::Host
                || self.options.peer_gpus[rank] != PeerGpu::WithoutAtomics,
            on_gpu: keys[rank].memory == Memory::Device,
        };
        // A neighbour that failed to map this rank's copy does not say so, and must be served all
        // the same.
        let on_gpu = held.allocation.memory() == Memory::Device && held.usage != Usage::Direct;
        let needs_buffers = staged_over_verbs || (on_gpu && self.stages_over_tcp());
        let spare_buffers = match &self.shm.gpu {
            Some(gpu) if needs_buffers => Some(self.allocate_buffers(&**gpu)?),
            _ => None,
        };
        Ok(Arc::new(Region {
            copies: self.peers().map(access).collect(),
            registered: held.verbs.is_some(),
            shm,
            verbs: verbs.transpose()?,
            window: Window {
                memory: held.allocation.clone(),
                epochs: keys.iter().map(|key| key.epoch).collect(),
            },
            why_staged: reasons.into_text(),
            staged_over_verbs,
            spare_buffers,
        }))
    }

    fn mapped(&self, region: &Arc<Region>, rank: usize) -> Option<Arc<Allocation>> {
        region.shm.of(rank).filter(|_| self.options.carriers[rank] == Carrier::Shm).cloned()
    }

    fn why_staged(&self, region: &Arc<Region>) -> Option<String> {
        region.why_staged.clone()
    }
}
