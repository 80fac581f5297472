//! The set-up side of the verbs transport: opens the NICs, creates transports and registers memory.

use super::failover_thread::FailoverThread;
use super::nic::{self, Nic};
use super::options::Options;
use super::region::{Key, Region, RegisteredMemory};
use super::streams::VerbsStreams;
use super::transport::VerbsTransport;
use crate::error::{LinkLayer, SetupError};
use crate::memory::{Allocation, Gpu, Memory};
use crate::transport::{Fabric, Failovers, Offer, Usage, encode};
use std::net::Ipv6Addr;
use std::sync::Arc;

/// The deepest send queue. A ConnectX takes no more, though under older kernels it reports four
/// times as many.
const MAX_DEPTH: u32 = 8192;

/// One rank's open NICs and its failover thread.
pub struct Verbs {
    /// Context `c` uses NIC `c` modulo the number of NICs that are not on standby.
    nics: Vec<Arc<Nic>>,
    failover_thread: Arc<FailoverThread>,
    gpu: Option<Arc<dyn Gpu>>,
}

impl Verbs {
    /// Loads libibverbs, and opens the ports that `options` selects.
    pub fn new(options: Options, gpu: Option<Arc<dyn Gpu>>) -> Result<Self, SetupError> {
        let nics: Vec<_> = nic::open_selected(&options)?.into_iter().map(Arc::new).collect();
        Ok(Self { failover_thread: Arc::new(FailoverThread::spawn(&nics, &options)?), nics, gpu })
    }

    fn nic_of(&self, context: usize) -> &Arc<Nic> {
        &self.nics[context % self.nics.iter().filter(|nic| !nic.is_standby).count()]
    }

    /// Like [`Fabric::open`], but with lanes only to the ranks for which `peers` is true.
    pub(crate) fn open_to(
        &self,
        contexts: &[usize],
        peers: &[bool],
    ) -> Result<(VerbsTransport, Vec<Vec<u8>>), SetupError> {
        // The last lane is the flush lane.
        let wanted = [peers, &[true]].concat();
        let lanes = wanted.iter().filter(|&&wanted| wanted).count() as u32;
        let mut depth = self.failover_thread.options.queue_depth.min(MAX_DEPTH);
        for nic in &self.nics {
            let limits = &nic.device_limits;
            // All of a channel's lanes share one completion queue.
            depth = depth.min(limits.max_qp_wr as u32).min(limits.max_cqe as u32 / lanes);
        }
        let channels =
            Vec::from_iter(contexts.iter().map(|&context| (context, self.nic_of(context))));
        let transport =
            VerbsTransport::new(&self.failover_thread, &channels, &wanted, depth.max(1))?;
        let addresses = (0..peers.len()).map(|peer| transport.address_for(peer));
        let addresses = addresses.collect::<Result<_, _>>()?;
        Ok((transport, addresses))
    }

    /// Creates staging streams on `context`'s NIC to the chosen `peers`, and an address for each
    /// peer.
    pub(crate) fn open_streams(
        &self,
        context: usize,
        peers: &[bool],
        carries_data: bool,
    ) -> Result<(VerbsStreams, Vec<Vec<u8>>), SetupError> {
        let channel = (context, self.nic_of(context));
        let streams =
            VerbsStreams::new(&self.failover_thread, &self.nics, channel, peers, carries_data)?;
        let addresses = streams.addresses()?;
        Ok((streams, addresses))
    }

    pub(crate) fn connect_streams(
        &self,
        streams: &mut VerbsStreams,
        addresses: &[Vec<u8>],
    ) -> Result<(), SetupError> {
        streams.connect(addresses)
    }

    /// Like [`Fabric::attach`], but any rank's copy, this rank's included, may be unregistered.
    pub(crate) fn attach_some(
        &self,
        held: Option<&Arc<RegisteredMemory>>,
        keys: &[Option<&[u8]>],
    ) -> Result<Arc<Region>, SetupError> {
        let mut ranks = Vec::new();
        for (rank, key) in keys.iter().enumerate() {
            ranks.push(match key {
                Some(bytes) => postcard::from_bytes(bytes).map_err(SetupError::during(
                    format_args!("rank {rank} sent a malformed key"),
                ))?,
                None => Key::default(),
            });
        }
        Ok(Arc::new(Region { local: held.cloned(), ranks }))
    }
}

// SAFETY: `mapped` keeps its default, which maps nothing.
unsafe impl Fabric for Verbs {
    type Transport = VerbsTransport;
    type Held = Arc<RegisteredMemory>;

    fn signals_by_cpu(&self) -> bool {
        false
    }

    fn nic(&self, context: usize) -> Option<String> {
        Some(self.nic_of(context).to_string())
    }

    fn failovers(&self) -> Failovers {
        self.failover_thread.counters().report()
    }

    /// Signals live in GPU memory if the GPU keeps the order of RDMA writes. They are then beside
    /// the data, and need no flush read.
    fn signal_memory(&self) -> Memory {
        match &self.gpu {
            Some(gpu) if gpu.orders_rdma_writes() => Memory::Device,
            _ => Memory::Host,
        }
    }

    fn open(&self, contexts: &[usize]) -> Result<(VerbsTransport, Vec<Vec<u8>>), SetupError> {
        self.open_to(contexts, &vec![true; self.failover_thread.options.world])
    }

    fn connect(
        &self,
        transport: &mut VerbsTransport,
        addresses: &[Vec<u8>],
    ) -> Result<(), SetupError> {
        transport.connect(addresses)
    }

    fn offer(
        &self,
        allocation: &Arc<Allocation>,
        usage: Usage,
    ) -> Result<Offer<Self::Held>, SetupError> {
        let registered = RegisteredMemory::new(&self.nics, allocation, usage, self.gpu.as_deref())?;
        let key = encode(&registered.key())?;
        let registration = registered.methods();
        Ok(Offer { key, registration, held: Arc::new(registered) })
    }

    fn attach(&self, held: &Self::Held, keys: &[Vec<u8>]) -> Result<Arc<Region>, SetupError> {
        self.attach_some(Some(held), &Vec::from_iter(keys.iter().map(|key| Some(&key[..]))))
    }
}

/// A port that is in use and the GID that was chosen on it, for `gin doctor`.
pub struct OpenPort {
    pub device: String,
    pub number: u8,
    pub gid_index: u8,
    pub gid: Ipv6Addr,
    /// `None` on InfiniBand.
    pub roce_version: Option<u8>,
}

impl Verbs {
    pub fn open_ports(&self) -> Vec<OpenPort> {
        let mut ports = Vec::new();
        for nic in &self.nics {
            let is_roce = nic.port.link_layer == LinkLayer::Roce;
            let version = if nic.gid.roce_v2 { 2 } else { 1 };
            ports.push(OpenPort {
                device: nic.port.device.clone(),
                number: nic.port.number,
                gid_index: nic.gid.index,
                gid: nic.gid.address,
                roce_version: is_roce.then_some(version),
            });
        }
        ports
    }
}
